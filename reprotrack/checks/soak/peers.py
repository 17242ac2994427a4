"""Compares devices of one model with each other, which catches a fault that a device makes the same way every time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from reprotrack.checks.soak.plan import TripDigests, first_differing_site

_ROUNDS_KEPT = 1000  # a device that falls further behind than this is not waited for


@dataclass(frozen=True)
class PeerMismatch:
    round: int
    suspects: tuple[int, ...]  # workers; all of them where no majority decides
    site: int
    faulty: TripDigests  # the first suspect's; empty without a majority
    healthy: TripDigests  # the majority's; empty without one


class Peers:
    """Workers of one platform. A round is judged when all have reported it."""

    def __init__(self, workers: int) -> None:
        self.rounds_compared = 0
        self._workers = workers
        self._open_rounds: dict[int, dict[int, TripDigests]] = {}  # by round, then by worker

    def add(self, worker: int, round_number: int, digests: TripDigests) -> PeerMismatch | None:
        reports = self._open_rounds.setdefault(round_number, {})
        reports[worker] = digests
        if len(reports) < self._workers:
            if len(self._open_rounds) > _ROUNDS_KEPT:
                del self._open_rounds[round_number]
            return None
        # Workers report in order, so an earlier round that is still open has lost a report and would stay for ever.
        self._open_rounds = {number: later for number, later in self._open_rounds.items() if number > round_number}
        self.rounds_compared += 1
        return _vote(round_number, reports)


def _vote(round_number: int, reports: Mapping[int, TripDigests]) -> PeerMismatch | None:
    (commonest, votes), *others = Counter(reports.values()).most_common()
    if not others:
        return None
    site = min(first_differing_site(commonest, other) or 0 for other, _ in others)
    if 2 * votes <= len(reports):
        return PeerMismatch(round_number, tuple(sorted(reports)), site, faulty=(), healthy=())
    suspects = tuple(sorted(worker for worker, digests in reports.items() if digests != commonest))
    return PeerMismatch(round_number, suspects, site, faulty=reports[suspects[0]], healthy=commonest)
