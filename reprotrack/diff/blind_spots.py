"""What could differ between two runs without any fact showing it."""

from __future__ import annotations

import os
from collections.abc import Callable

from reprotrack.facts.details import WrittenFiles
from reprotrack.facts.hidden_text import are_comparable
from reprotrack.facts.placeholders import PLACEHOLDER
from reprotrack.facts.table import edition_of
from reprotrack.schema.facts import Fact
from reprotrack.schema.record import Record
from reprotrack.text import first_few

_NAMED = 3  # things in one phrase


def blind_spots(baseline: Record, candidate: Record) -> tuple[str, ...]:
    """Those that apply to these records, the most telling first. Each completes "the records do not show ..."."""
    facts = [*baseline.facts.values(), *candidate.facts.values()]

    def names(applies: Callable[[Fact], bool]) -> list[str]:
        return [fact.id.partition(".")[2] for fact in facts if applies(fact)]

    def ids(applies: Callable[[Fact], bool]) -> list[str]:
        return [fact.id for fact in facts if applies(fact)]

    def values(fact_id: str) -> list[str]:
        of_any_rank = [fact.value for fact in facts if fact.id.partition("@")[0] == fact_id and fact.value]
        return [item for value in of_any_rank for item in value.split(", ")]

    def hides_text(fact: Fact) -> bool:
        sides = [record.facts.get(fact.id, fact) for record in (baseline, candidate)]
        return _is_partly_hidden_file(fact) and not are_comparable(*(side.detail.get("tag") for side in sides))

    editions = edition_of(baseline.facts), edition_of(candidate.facts)
    older = [record.info.name for record in (baseline, candidate) if edition_of(record.facts) < max(editions)]
    late = [record.info.name for record in (baseline, candidate) if record.info.entry != "run"]
    ours, theirs = (WrittenFiles.of(record.facts.get("files.written")) for record in (baseline, candidate))
    leftovers = {*ours.missed} & {*theirs.found} | {*ours.found} & {*theirs.missed}
    phrases = (
        ("the effect of {}, which one run found and the other did not", sorted(map(os.path.basename, leftovers))),
        ("the value of {}, hidden as a secret", ids(_is_hidden_value)),
        ("the parts of {} between the blocks that were hashed", names(_is_sampled)),
        ("what was hidden as a secret in {}", names(hides_text)),
        ("whether {} was edited in both runs", names(_is_edited) if older else []),
        ("the content of the files past the limit (files.more)", values("files.more")),
        ("what came over the network from {}", values("unseen.network")),
        ("the files and variables that subprocesses read ({})", values("unseen.programs")),
        ("the files and variables that spawned workers read", values("unseen.workers")),
        ("the files and variables that native code read ({})", values("unseen.native")),
        ("what the script read from standard input", values("unseen.input")),
        ("the content of {}", values("unseen.system")),
        ("the variables that the script found by going through os.environ", values("unseen.variables")),
        ("edited packages, files that were only looked up and some settings, in the older record {}", older),
        ("what the script read before recording began, in {}", late),
        ("{}, which could not be read", ids(_is_unread)),
    )
    return tuple(phrase.format(first_few(things, _NAMED)) for phrase, things in phrases if things)


def _is_hidden_value(fact: Fact) -> bool:
    """Of those that the script used: a token that merely lies in the environment is no blind spot."""
    is_used = fact.id.startswith(("arg.", "config.", "launcher.")) or fact.detail.get("read_by") == "script"
    return is_used and PLACEHOLDER.search(fact.value or "") is not None


def _is_sampled(fact: Fact) -> bool:
    return "hashed" in fact.detail


def _is_edited(fact: Fact) -> bool:
    return fact.id.startswith("edited.") and "shipped" in fact.detail


def _is_partly_hidden_file(fact: Fact) -> bool:
    if not fact.id.startswith(("file.", "code.", "edited.")):
        return False
    return "redacted" in fact.detail or (fact.value or "").startswith("credentials")


def _is_unread(fact: Fact) -> bool:
    """Most variables are stored by name alone, and git's facts only repeat those of the files."""
    return fact.value is None and not fact.id.startswith(("env.", "git."))
