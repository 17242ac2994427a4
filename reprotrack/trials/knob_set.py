"""Rebuilds the candidate from its record, and makes a knob of each difference that a trial can undo."""

from __future__ import annotations

import json
import os
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from reprotrack.facts.redact import missing_secrets
from reprotrack.facts.table import describe
from reprotrack.observed.fingerprint.arguments import with_argument
from reprotrack.observed.fingerprint.variables import IGNORED
from reprotrack.observed.torch.settings import SETTINGS
from reprotrack.results.comparison import Suspect
from reprotrack.schema.facts import Fact
from reprotrack.schema.record import Record
from reprotrack.trials.files import Files, is_file_fact, listed_in, with_files
from reprotrack.trials.knob import Depth, Knob, has_fact
from reprotrack.trials.recipe import Recipe, Source

# torchrun sets these for each rank. Given to torchrun itself, they would make it look like one.
_PER_RANK = re.compile(r"((LOCAL|GROUP|ROLE)_)?(RANK|WORLD_SIZE)|ROLE_NAME|MASTER_(ADDR|PORT)|TORCHELASTIC_.*")
_VARIABLE = re.compile(r"(?!_?REPROTRACK_)[^=@\0]+")
_PYTHON = re.compile(r"python[\d.]*t?")
_EXISTS = re.compile(r"FileExistsError: .*: '([^'\\]+)'")


class KnobSet:
    """`knobs` are in the order of `differences`. `fixed` says why each of the others cannot be set."""

    def __init__(
        self,
        baseline: Record,
        candidate: Record,
        differences: Sequence[Suspect],
        scratch: Path,
        environ: Mapping[str, str],
    ) -> None:
        self._baseline, self._candidate, self._differences, self._environ = baseline, candidate, differences, environ
        cwd = (
            candidate.info.cwd
            if os.path.isabs(candidate.info.cwd) and os.path.isdir(candidate.info.cwd)
            else os.getcwd()
        )
        self.files = Files(baseline, candidate, cwd, scratch / "files", environ)
        recipe = Recipe(candidate.info.command, cwd, self._variables(), listings=self._listings())
        recipe = self._with_interpreter(recipe, _value(candidate.facts.get("python.executable")))
        self.base = with_files(recipe, self.files.of_candidate())
        self._left_by_baseline = self.files.left_by_baseline()
        self.knobs: dict[str, Knob] = {}
        self.fixed: dict[str, str] = {}
        self._build()

    def recipe(self, ids: Iterable[str]) -> Recipe:
        """The candidate with these facts as the baseline had them."""
        recipe, chosen = self.base, set(ids)
        chosen.update(name for fact_id in list(chosen) for name in self._companions.get(fact_id, ()))
        for knob in sorted((knob for knob in self.knobs.values() if knob.id in chosen), key=lambda knob: knob.depth):
            recipe = knob.turn(recipe)
        return replace(recipe, random_hash=recipe.variables.get("PYTHONHASHSEED") in (None, "", "random"))

    @property
    def missing_secrets(self) -> list[str]:
        """The variables that would fill the placeholders in what trials run."""
        texts = [*self.base.command, *filter(None, self.base.variables.values())]
        return sorted({*missing_secrets(texts, self._environ), *self.files.missing_secrets})

    def took(self, fact_id: str, trial: Record) -> bool:
        """Whether the trial's record shows the baseline's value."""
        knob = self.knobs.get(fact_id)
        if knob and knob.reads_back:
            return knob.reads_back(trial)
        return has_fact(trial, fact_id, self._baseline.facts.get(fact_id))

    def repair(self, control: Record | None, error: str) -> bool:
        """After a control that failed, undoes what has happened here since the candidate ran. False if nothing has."""
        recorded, since = self._candidate.facts, self._candidate.info.started - 1
        seen = control.facts if control else {}
        paths = [self.files.path(name) for name in seen if is_file_fact(name) and name not in recorded]
        paths += [os.path.normpath(os.path.join(self.base.cwd, path)) for path in _EXISTS.findall(error)]
        newer = [path for path in paths if os.path.lexists(path) and os.lstat(path).st_ctime >= since]
        # A folder that the script refuses to overwrite goes too, unless it holds the script's inputs.
        inputs = [self.files.path(name) for name in recorded if is_file_fact(name)]
        hidden = {path: Source(None) for path in newer if not any(Path(kept).is_relative_to(path) for kept in inputs)}
        settings = {
            name: _timetable(fact)
            for name, fact in recorded.items()
            if _can_set(fact) and control and name in seen and not has_fact(control, name, fact)
        }
        before = self.base
        self.base = replace(with_files(before, hidden), settings={**settings, **before.settings})
        if self.base == before and self._left_by_baseline:
            self.base, self._left_by_baseline = with_files(before, self._left_by_baseline), {}
        self._build()
        return self.base != before

    def _build(self) -> None:
        self.knobs, self.fixed = {}, {}
        for difference in self._differences:
            found = self._knob(difference.id)
            if isinstance(found, Knob):
                self.knobs[found.id] = found
            elif found:
                self.fixed[difference.id] = found
        roots = [knob.id for knob in self.knobs.values() if knob.depth == Depth.ROOT]
        self._companions = {fact_id: list(self.files.named_by(fact_id)) for fact_id in roots}

    def _knob(self, fact_id: str) -> Knob | str | None:
        """None for a fact that only follows from others."""
        old, new = self._baseline.facts.get(fact_id), self._candidate.facts.get(fact_id)
        kind, name = describe(fact_id, old, new), fact_id.partition(".")[2]
        if "@" in fact_id and fact_id.rpartition("@")[0] in self._baseline.facts.keys() | self._candidate.facts.keys():
            return None
        if kind.knob == "file":
            return self.files.knob(fact_id, self.base)
        if kind.knob in ("argument", "hydra"):
            return self._argument(fact_id, old, new, echo=kind.echo)
        if kind.knob == "variable" and self._is_ours_to_set(name):
            return _variable(fact_id, name, old, Depth.ROOT)
        if fact_id.startswith("observed.env.") and old and old.value not in (None, "unset"):
            return _variable(fact_id, name.removeprefix("env."), old, Depth.FORCED)
        if kind.knob == "setting" and old and _can_set(old):
            turn = {fact_id: _timetable(old)}
            fix = f"set {fact_id} to {old.value} in the script"
            return Knob(fact_id, Depth.FORCED, lambda recipe: replace(recipe, settings=recipe.settings | turn), fix)
        if kind.knob == "import-order" and not kind.echo and old and new:
            return _import_order(old, new)
        if kind.knob == "listing" and old and new:
            order = {self.files.path(fact_id): _merged(listed_in(old, "names"), listed_in(new, "names"))}
            depth, fix = Depth.FORCED if kind.echo else Depth.ROOT, f"sort the listing of {name} in the script"
            return Knob(fact_id, depth, lambda recipe: replace(recipe, listings=recipe.listings | order), fix)
        if kind.knob == "interpreter" and (python := _value(old)):
            if not _is_program(python):
                return "the baseline's interpreter is not on this machine"
            return Knob(
                fact_id, Depth.ROOT, lambda recipe: self._with_interpreter(recipe, python), f"run with {python}"
            )
        return None if kind.echo or kind.knob else "a rerun cannot set it"

    def _argument(self, fact_id: str, old: Fact | None, new: Fact | None, *, echo: bool) -> Knob | str | None:
        changed = with_argument(self.base.command, new, old)
        if changed is None:
            return None if echo else "the recorded command does not set it"
        words, replaced = _typed(old), _typed(new)
        words = words if words != replaced else [word for word in changed if word not in self.base.command]
        fix = f"pass {shlex.join(words)}" if words else f"leave out {shlex.join(replaced)}"

        def turn(recipe: Recipe) -> Recipe:
            return replace(recipe, command=tuple(with_argument(recipe.command, new, old) or recipe.command))

        def reads_back(trial: Record) -> bool:
            """An option that is left out takes its default from the code, which may be another knob."""
            seen = trial.facts.get(fact_id)
            return has_fact(trial, fact_id, old) or (not (echo or _typed(old) or _typed(seen)) and seen != new)

        return Knob(fact_id, Depth.FORCED if echo else Depth.ROOT, turn, fix, reads_back)

    def _is_ours_to_set(self, name: str) -> bool:
        elastic = any("env.TORCHELASTIC_RUN_ID" in record.facts for record in (self._baseline, self._candidate))
        return bool(_VARIABLE.fullmatch(name)) and not (elastic and _PER_RANK.fullmatch(name))

    def _variables(self) -> dict[str, str | None]:
        """A record names every variable that was set. Where it did not store the value, this shell's is used."""
        facts = {name[4:]: fact for name, fact in self._candidate.facts.items() if name.startswith("env.")}
        stored = {name: fact.value for name, fact in facts.items() if fact.value is not None}
        absent = dict.fromkeys(
            name for name in self._environ if facts and name not in facts and not IGNORED.fullmatch(name)
        )
        return {name: value for name, value in {**absent, **stored}.items() if self._is_ours_to_set(name)}

    def _listings(self) -> dict[str, tuple[str, ...]]:
        return {
            self.files.path(name): _merged(listed_in(fact, "names"), listed_in(self._baseline.facts.get(name), "names"))
            for name, fact in self._candidate.facts.items()
            if name.startswith("listing.")
        }

    def _with_interpreter(self, recipe: Recipe, python: str | None) -> Recipe:
        """PATH is for a wrapper script, or a launcher that stands beside the interpreter."""
        if not (python and _is_program(python) and recipe.command):
            return recipe
        program, *rest = recipe.command
        beside = os.path.join(os.path.dirname(python), os.path.basename(program))
        if _PYTHON.fullmatch(os.path.basename(program)):
            program = python
        elif os.path.isabs(program) and os.path.isfile(os.path.join(os.path.dirname(program), "python")):
            program = beside if _is_program(beside) else program
        path = (self._environ.get("PATH") or os.defpath).split(os.pathsep)
        first = [] if path[0] == os.path.dirname(python) else [os.path.dirname(python)]
        variables = {**recipe.variables, "PATH": os.pathsep.join(first + path)}
        return replace(recipe, command=(program, *rest), variables=variables)


def _value(fact: Fact | None) -> str | None:
    return fact.value if fact else None


def _is_program(path: str) -> bool:
    return os.path.isabs(path) and os.path.isfile(path) and os.access(path, os.X_OK)


def _typed(fact: Fact | None) -> list[str]:
    try:
        return [str(word) for group in json.loads(fact.detail.get("typed", "[]")) for word in group] if fact else []
    except (ValueError, TypeError, RecursionError):
        return []


def _can_set(fact: Fact) -> bool:
    return fact.value is not None and fact.id in SETTINGS and SETTINGS[fact.id].setter is not None


def _timetable(fact: Fact) -> tuple[tuple[int, str], ...]:
    return ((0, fact.value or ""), *fact.changes)


def _variable(fact_id: str, name: str, old: Fact | None, depth: Depth) -> Knob | str:
    if old and old.value is None:
        return "the baseline's value was not stored"
    value = _value(old)

    def reads_back(trial: Record) -> bool:
        seen = trial.facts.get(f"observed.env.{name}") if depth == Depth.FORCED else None
        return _value(seen or trial.facts.get(f"env.{name}")) == value

    fix = f"unset {name}" if value is None else f"export {name}={shlex.quote(value)}"
    return Knob(
        fact_id, depth, lambda recipe: replace(recipe, variables={**recipe.variables, name: value}), fix, reads_back
    )


def _import_order(old: Fact, new: Fact) -> Knob:
    def shared(fact: Fact | None) -> list[str]:
        return [name for name in (_value(fact) or "").split(", ") if name in common]

    common = set((old.value or "").split(", ")) & set((new.value or "").split(", "))
    wanted, present = shared(old), shared(new)
    last = max(index for index, name in enumerate(wanted) if name != present[index])
    first = tuple(name for name in wanted[: last + 1] if name.isidentifier())
    return Knob(
        old.id,
        Depth.FORCED,
        lambda recipe: replace(recipe, imports=first),
        f"import first, in this order: {', '.join(first)}",
        lambda trial: shared(trial.facts.get(old.id)) == wanted,
    )


def _merged(names: list[str], others: list[str]) -> tuple[str, ...]:
    """`names`, with each name that only `others` has after the one that it follows there."""
    merged, known = list(names), set(names)
    for index, name in enumerate(others):
        if name not in known:
            merged.insert(merged.index(others[index - 1]) + 1 if index else 0, name)
    return tuple(merged)
