"""Runs the six reruns, in an order in which each tells the next what to look at."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from reprotrack.observed.trial.probe.log import Probed, roundoff
from reprotrack.results.comparison import Side
from reprotrack.schema.selection import Selection
from reprotrack.schema.sites import RESULT_PHASES, Site
from reprotrack.verifier.findings import Undecided
from reprotrack.verifier.mathematics import MathematicsCheck
from reprotrack.verifier.pairing import Pair, PairedRound, pair_round
from reprotrack.verifier.precision import PrecisionCheck
from reprotrack.verifier.records import RecordCheck
from reprotrack.verifier.reruns import SIDES, RerunFailed, SideLogs, SideReruns
from reprotrack.verifier.rounds import Round, is_state, split_into_rounds
from reprotrack.verifier.values import coarsest
from reprotrack.verifier.window import Window

_EQUAL = {"float64": 1e-6, "float32": 1e-3}  # the relative distance within which values are paired as equal
_OUT_OF_MEMORY = ("out of memory", "outofmemory", "memoryerror", "allocate memory", "exit code -9", "exit code 137")


@dataclass(frozen=True)
class RerunChecks:
    rounds: list[PairedRound]
    logs: dict[Side, SideLogs]
    wide: str
    calls: int | None  # of the outermost modules, if the only round was cut short
    mathematics: MathematicsCheck
    precision: PrecisionCheck
    records: list[RecordCheck]


def gather_evidence(
    reruns: Mapping[Side, SideReruns], window: Window, renames: Mapping[str, str], wide: str = "float64"
) -> RerunChecks:
    """Raises RerunFailed, OutOfBudget or Undecided.

    1. The exact reruns show which values correspond.
    2. The native reruns store those values.
    3. The followers take over the ones that both native reruns have. So both measure their errors over the same
       stretches of the model, also where one run is compiled and shows nothing of its inside.
    """
    wide = _run_exact(reruns, window, wide)
    logs = {side: reruns[side].logs for side in SIDES}
    for side in SIDES:
        _drop_ignored(logs[side], reruns[side].record.selection)
    rounds, calls = _pair_rounds(logs, renames, wide)
    for side in SIDES:
        reruns[side].run_native(_values_to_follow(rounds, side, None))
    for side in SIDES:
        reruns[side].run_follower(_values_to_follow(rounds, side, logs))
    mathematics = MathematicsCheck(rounds, logs, wide)
    records = [RecordCheck(side, reruns[side].record, logs[side], rounds) for side in SIDES]
    return RerunChecks(rounds, logs, wide, calls, mathematics, PrecisionCheck(rounds, logs, mathematics), records)


def _run_exact(reruns: Mapping[Side, SideReruns], window: Window, wide: str) -> str:
    """Returns the dtype that it took."""
    try:
        for side in SIDES:
            reruns[side].run_exact(window, wide)
    except RerunFailed as failure:
        is_too_large = wide == "float64" and any(words in str(failure).lower() for words in _OUT_OF_MEMORY)
        if not is_too_large:
            raise
        if not all("float16" in _dtypes_of(reruns[side]) for side in SIDES):
            raise Undecided(
                f"The {failure.side} does not fit into memory in float64, and float32 is no wider than the runs are.",
                "record both runs with a smaller batch or fewer layers",
            ) from None
        return _run_exact(reruns, window, "float32")
    return wide


def _dtypes_of(reruns: SideReruns) -> str:
    fact = reruns.record.facts.get("observed.dtype")
    return (fact and fact.value) or ""


def _drop_ignored(logs: SideLogs, selection: Selection) -> None:
    def counts(value: Probed) -> bool:
        site = Site(value.phase, value.name, value.path, added=True, file=value.file)
        return value.phase not in RESULT_PHASES or selection.counts(site)

    for log in logs.exact:
        log.values = list(filter(counts, log.values))


def _pair_rounds(
    logs: Mapping[Side, SideLogs], renames: Mapping[str, str], wide: str
) -> tuple[list[PairedRound], int | None]:
    ours, theirs = (_whole_rounds(logs[side]) for side in SIDES)
    cuts = [log.cut_at_call for side in SIDES for log in logs[side].exact if log.cut_at_call]
    calls = min(cuts) if cuts and not (ours[0].updates and theirs[0].updates) else None
    if calls:
        ours, theirs = ([Round([v for v in rounds[0].values if v.outer_call <= calls])] for rounds in (ours, theirs))
    unwidened = coarsest(value.unwidened for rounds in (ours, theirs) for value in rounds[-1].values)
    equal = max(_EQUAL[wide], 20 * roundoff(unwidened))
    paired = []
    for number, (one, other) in enumerate(zip(ours, theirs, strict=False)):
        if number and one.updates != other.updates:  # one has stopped training
            break
        step = ours[0].step + number if one.is_by_hand or (number and ours[0].is_by_hand) else one.step
        paired.append(pair_round(step, one, other, equal=equal, renames=renames, whole=calls is None))
    return paired, calls


def _whole_rounds(logs: SideLogs) -> list[Round]:
    """Of a rerun that was stopped, the last round may lack its end: its update, or a second optimizer's."""
    rounds = split_into_rounds(log.values for log in logs.exact)
    if not rounds:
        raise Undecided("A rerun computed no tensor in the steps that were to be checked.")
    if logs.reached_end or len(rounds) == 1:
        return rounds
    lengths = [one.last_step - one.step for one in rounds]
    return rounds if rounds[-1].updates and lengths[-1] >= lengths[-2] else rounds[:-1]


def _values_to_follow(
    rounds: list[PairedRound], side: Side, natives: Mapping[Side, SideLogs] | None
) -> Iterator[Probed]:
    """All but inner outputs without a partner. With `natives`, the partner must also be in its native rerun."""

    def is_shown_by_both(pair: Pair) -> bool:
        return natives is None or all(natives[one].as_run(pair.of(one).parts) is not None for one in SIDES)

    for paired in rounds:
        for pair in paired.pairs:
            if pair.phase != "argument" and is_shown_by_both(pair):
                yield from pair.of(side).parts
        for value in paired.rounds[side].values:
            if is_state(value) or not value.inner:
                yield value
