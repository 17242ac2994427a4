"""What could differ between two runs without any fact showing it."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from reprotrack.facts.placeholders import PLACEHOLDER
from reprotrack.schema.facts import Fact
from reprotrack.schema.record import Record

_NAMED = 3  # things in one phrase


def blind_spots(baseline: Record, candidate: Record) -> tuple[str, ...]:
    """Those that apply to these records, the most telling first. Each completes "the records do not show ..."."""
    facts = [*baseline.facts.values(), *candidate.facts.values()]

    def names(applies: Callable[[Fact], bool]) -> list[str]:
        return [fact.id.partition(".")[2] for fact in facts if applies(fact)]

    def ids(applies: Callable[[Fact], bool]) -> list[str]:
        return [fact.id for fact in facts if applies(fact)]

    def values(fact_id: str) -> list[str]:
        return [item for fact in facts if fact.id == fact_id and fact.value for item in fact.value.split(", ")]

    late = [record.info.name for record in (baseline, candidate) if record.info.entry != "run"]
    phrases = (
        ("the value of {}, hidden as a secret", ids(_is_hidden_value)),
        ("the parts of {} between the blocks that were hashed", names(_is_sampled)),
        ("what was hidden as a secret in {}", names(_is_partly_hidden_file)),
        ("the content of the files past the limit (files.more)", values("files.more")),
        ("what came over the network from {}", values("unseen.network")),
        ("the files and variables that subprocesses read ({})", values("unseen.programs")),
        ("the files and variables that spawned workers read", values("unseen.workers")),
        ("the files and variables that native code read ({})", values("unseen.native")),
        ("what the script read before recording began, in {}", late),
        ("{}, which could not be read", ids(_is_unread)),
    )
    return tuple(phrase.format(_first_few(things)) for phrase, things in phrases if things)


def _is_hidden_value(fact: Fact) -> bool:
    """Of those that the script used: a token that merely lies in the environment is no blind spot."""
    is_used = fact.id.startswith(("arg.", "config.", "launcher.")) or fact.detail.get("read_by") == "script"
    return is_used and PLACEHOLDER.search(fact.value or "") is not None


def _is_sampled(fact: Fact) -> bool:
    return "hashed" in fact.detail


def _is_partly_hidden_file(fact: Fact) -> bool:
    if not fact.id.startswith(("file.", "code.")):
        return False
    return "redacted" in fact.detail or (fact.value or "").startswith("credentials")


def _is_unread(fact: Fact) -> bool:
    """Most variables are stored by name alone, and git's facts only repeat those of the files."""
    return fact.value is None and not fact.id.startswith(("env.", "git."))


def _first_few(things: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(things))
    shown = ", ".join(distinct[:_NAMED])
    if len(distinct) > _NAMED:
        shown += f" and {len(distinct) - _NAMED} more"
    return shown
