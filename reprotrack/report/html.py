"""A comparison as one page that needs no script and makes no request."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from os.path import commonprefix
from typing import TypeVar

import jinja2
from markupsafe import Markup, escape

from reprotrack.report import charts
from reprotrack.report.comparison import count, place_text, replica_text, size_text, verdict_text
from reprotrack.results.comparison import Comparison, Divergence, Suspect
from reprotrack.results.explanation import Change, Explanation
from reprotrack.text import printable

_TEXT_BYTES = 800  # of any one text, once escaped
_VALUE = 200
_OPEN_ROWS = 20
_TABLE_BYTES = 100_000  # of one category's differences
_CATEGORIES = {"config": "Config", "code": "Code", "data": "Data", "rng": "Seeds", "environment": "Environment"}

T = TypeVar("T")


@dataclass(frozen=True)
class _Row:
    fact: Suspect
    suspected: bool
    left_out: int  # of its lines and keys


@dataclass(frozen=True)
class _Table:
    title: str
    rows: tuple[_Row, ...]
    left_out: int
    open: bool


def comparison_page(comparison: Comparison, explanation: Explanation | None = None) -> str:
    first = comparison.first_divergence
    measured = comparison.nearest_measured or first
    found = measured.difference if measured else None
    return _template().render(
        c=comparison,
        first=first,
        arrays=not comparison.baseline.id,
        explanation=explanation,
        state=_state(first) if first else "",
        map=charts.site_map(comparison),
        growth=charts.growth(comparison),
        measured=measured,
        bars=charts.histogram(found.histogram, found.nonfinite) if found else (),
        tables=_tables(comparison),
        standing=_standing(explanation),
        next=_next(comparison) if not explanation else None,
    )


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("reprotrack.report"),
        autoescape=True,
        finalize=_bounded,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        place=place_text,
        size=size_text,
        replica=replica_text,
        verdict=verdict_text,
        counted=count,
        grouped="{:,}".format,
    )
    environment.globals.update(sides=_sides)
    return environment.get_template("report.jinja")


def _bounded(value: object) -> object:
    """Every value on the page passes through here."""
    if not isinstance(value, str) or isinstance(value, Markup):
        return value
    length = _TEXT_BYTES
    while len(escape(text := printable(value[:length])).encode()) > _TEXT_BYTES:
        length = length * 3 // 4
    return text + "…" * (length < len(value))


def _sides(baseline: str | None, candidate: str | None) -> tuple[str, str]:
    """Long values are cut around the place where they begin to differ."""
    same = len(commonprefix([baseline or "", candidate or ""]))  # noqa: RUF071  (these are not paths)

    def shown(value: str | None) -> str:
        text = "(absent)" if value is None else value or '""'
        if len(text) > _VALUE and same > _VALUE // 2:
            text = "…" + text[same - _VALUE // 4 :]
        return text if len(text) <= _VALUE else text[:_VALUE] + "…"

    return shown(baseline), shown(candidate)


def _state(first: Divergence) -> str:
    known = {"inputs": first.inputs_equal, "weights": first.weights_equal}
    equal = " and ".join(name for name, state in known.items() if state)
    other = " and ".join(name for name, state in known.items() if state is False)
    return "; ".join([f"{equal} were identical"] * bool(equal) + [f"{other} differed"] * bool(other))


def _next(comparison: Comparison) -> str | None:
    a, b = comparison.baseline, comparison.candidate
    if comparison.verdict != "diverged" or not a.id or comparison.resume:
        return None
    return shlex.join(["reprotrack", "explain", *((a.name, b.name) if a.name != b.name else (a.id[:12], b.id[:12]))])


def _standing(explanation: Explanation | None) -> dict[str, str]:
    """What the reruns showed of each fact."""
    if not explanation:
        return {}
    effects = [effect for cause in explanation.causes for effect in cause.effects]
    groups: dict[str, Iterable[Change]] = {
        "untested": explanation.remaining,
        "cleared": explanation.cleared,
        "effect": effects,
        "cause": explanation.causes,
    }
    return {change.id: standing for standing, changes in groups.items() for change in changes}


def _tables(comparison: Comparison) -> list[_Table]:
    facts = [*((fact, True) for fact in comparison.suspects), *((fact, False) for fact in comparison.folded)]
    tables = []
    for category, title in _CATEGORIES.items():
        own = [(fact, suspected) for fact, suspected in facts if fact.category == category]
        rows, room = [], _TABLE_BYTES
        for fact, suspected in own:
            if room <= 0:
                break
            room -= _bytes(fact.id, fact.reason, fact.baseline, fact.candidate)
            # One file's changes take at most a third of what is left, so that the next files are shown too.
            keys, spent = _affordable(fact.keys, room // 3, lambda key: _bytes(*key))
            lines, more = _affordable(fact.lines, room // 3, _bytes)
            room -= spent + more
            left_out = len(fact.keys) + len(fact.lines) - len(keys) - len(lines)
            rows.append(_Row(replace(fact, keys=keys, lines=lines), suspected, left_out))
        if rows:
            is_open = rows[0].suspected or (not comparison.suspects and len(own) <= _OPEN_ROWS)
            tables.append(_Table(title, tuple(rows), len(own) - len(rows), is_open))
    return tables


def _bytes(*texts: str | None) -> int:
    """On the page, with an allowance for the tags around each."""
    return sum(60 + len(escape(_bounded(text or "")).encode()) for text in texts)


def _affordable(items: Sequence[T], room: int, cost: Callable[[T], int]) -> tuple[tuple[T, ...], int]:
    """The first items that fit, and what they cost."""
    spent = 0
    for number, item in enumerate(items):
        if spent + cost(item) > room:
            return tuple(items[:number]), spent
        spent += cost(item)
    return tuple(items), spent
