"""Orders the differing facts, with each root before its echoes."""

from __future__ import annotations

from dataclasses import replace

from reprotrack.diff.ranking.changes import Change, find_changes
from reprotrack.diff.ranking.coincidence import same_change
from reprotrack.diff.ranking.evidence import Evidence
from reprotrack.diff.ranking.reading import Reader
from reprotrack.diff.ranking.roles import words_of
from reprotrack.diff.ranking.weighing import ACTS_THROUGH, Scales, Weight
from reprotrack.results.comparison import Suspect
from reprotrack.schema.record import Record

_LINKED = 60  # the best this many are searched for roots and echoes
_SETTERS = ("arg", "config", "env", "file", "code", "module", "launcher")


def unranked(baseline: Record, candidate: Record) -> tuple[Suspect, ...]:
    """The differing facts of runs that did not diverge."""
    changes = sorted(find_changes(baseline, candidate), key=lambda change: -change.kind.prior)
    return tuple(change.suspect("it changed no digest that was compared") for change in changes)


def _link(root: Change, root_weight: Weight, echo: Change, echo_weight: Weight) -> int:
    """How surely the root set the echo, from 0 (no sign of it) to 4."""
    if echo.base_id.startswith(ACTS_THROUGH.get(root.base_id, "\0")):
        return 4
    if root.family not in _SETTERS or (root.family == "env" and root.kind.kernel):
        return 0
    if any(same_change(values, echo.values) for values in root_weight.values):
        return 3
    if echo.family == "file" and echo.one_sided and any(value and value.endswith(echo.name) for value in root.values):
        return 3
    name = echo.name.rpartition(".")[2] if echo.base_id.startswith("observed.optimizer.") else echo.name
    if words_of([name]) & root_weight.words:
        return 2
    return 1 if root_weight.roles & echo_weight.roles else 0


def rank(baseline: Record, candidate: Record, evidence: Evidence) -> tuple[tuple[Suspect, ...], tuple[Suspect, ...]]:
    """The suspects, most likely first, and the differences that were folded away."""
    changes = list(find_changes(baseline, candidate))
    scales = Scales(evidence, Reader(baseline, candidate), changes)
    weights = {change: scales.weigh(change) for change in changes}
    live = sorted((change for change in changes if weights[change].score), key=lambda change: -weights[change].score)

    roots: dict[Change, Change] = {}
    lifted: dict[Change, Weight] = {}
    for echo in (change for change in live[:_LINKED] if change.kind.echo):
        links = {root: _link(root, weights[root], echo, weights[echo]) for root in live[:_LINKED] if not root.kind.echo}
        root = max(links, key=lambda root: (links[root], weights[root].score), default=None)
        if root and links[root]:
            roots[echo] = root
            own, effect = weights[root], weights[echo]
            if root not in lifted:  # echoes come best first, and one is enough
                score = max(own.score, effect.score) + 0.05 * links[root] * effect.score
                lifted[root] = replace(own, score=score)
    weights |= lifted

    suspects = [
        change.suspect(
            f"probably an effect of {roots[change].id}" if change in roots else weights[change].reason,
            weights[change].score * (0.5 if change in roots else 1),
            roots[change].id if change in roots else None,
        )
        for change in live
    ]
    idle = sorted((change for change in changes if not weights[change].score), key=lambda change: -change.kind.prior)
    return (
        tuple(sorted(suspects, key=lambda suspect: -suspect.score)),
        tuple(change.suspect(weights[change].reason) for change in idle),
    )
