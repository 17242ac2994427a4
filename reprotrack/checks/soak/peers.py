"""Compares devices of one model with each other, which catches a fault that a device makes the same way every time."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from reprotrack.checks.soak.result import first_difference

_ROUNDS_KEPT = 1000  # a device that falls further behind than this is not waited for


@dataclass(frozen=True)
class Disagreement:
    round: int
    suspects: tuple[int, ...]  # workers; all of them where no majority decides
    site: int
    faulty: list[int]  # the first suspect's digests
    healthy: list[int]  # the majority's; empty without one


class Peers:
    """Workers of one platform. A round is judged when all have reported it."""

    def __init__(self, workers: int) -> None:
        self.compared = 0
        self._workers = workers
        self._rounds: dict[int, dict[int, list[int]]] = {}

    def add(self, worker: int, round_number: int, digests: list[int]) -> Disagreement | None:
        reports = self._rounds.setdefault(round_number, {})
        reports[worker] = digests
        if len(reports) < self._workers:
            if len(self._rounds) > _ROUNDS_KEPT:
                del self._rounds[round_number]
            return None
        del self._rounds[round_number]
        self.compared += 1
        (commonest, votes), *others = Counter(map(tuple, reports.values())).most_common()
        if not others:
            return None
        healthy = list(commonest) if 2 * votes > len(reports) else []
        suspects = tuple(sorted(worker for worker in reports if reports[worker] != healthy))
        site = min(first_difference(list(commonest), list(other)) or 0 for other, _ in others)
        return Disagreement(round_number, suspects, site, reports[suspects[0]], healthy)
