"""Finds which values of one round correspond in two runs."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from reprotrack.observed.trial.probe.log import Probed
from reprotrack.results.comparison import Side
from reprotrack.verifier.rounds import Round, is_state, plain_path
from reprotrack.verifier.values import Distance, Value, distance

How = Literal["name", "value", "pool", "order"]

_PLAUSIBLE = 0.3  # relative distance up to which a shared name counts for more than a likeness to another tensor
_ALIKE = 0.05
_ALIKE_IN_ANY_ORDER = 1e-3  # bags of unrelated tensors can be as near as 0.01
_NEAREST = 8  # tensors, by their norm, among which a partner is sought


@dataclass(frozen=True, eq=False)
class Pair:
    baseline: Value
    candidate: Value
    how: How
    in_any_order: bool = True

    @cached_property
    def distance(self) -> Distance:
        return distance(self.baseline, self.candidate, may_rearrange=self.in_any_order)

    @property
    def first(self) -> Probed:
        return self.candidate.first

    @property
    def phase(self) -> str:
        return self.first.phase

    def of(self, side: Side) -> Value:
        return self.baseline if side == "baseline" else self.candidate


class PairedRound(NamedTuple):
    step: int
    pairs: list[Pair]  # in the candidate's order of computation
    alone: dict[Side, list[Value]]
    rounds: dict[Side, Round]


class _SiteKey(NamedTuple):
    name: str
    path: str
    no_grad: bool


_Sites = dict[_SiteKey, list[Probed]]  # each with all its calls, on all ranks


def pair_round(
    step: int, baseline: Round, candidate: Round, *, equal: float, renames: Mapping[str, str], whole: bool = True
) -> PairedRound:
    """Values within the relative distance `equal` are taken for the same. `renames` is by the baseline's prefixes.

    Of a round that is not `whole`, only calls that correspond one to one are paired.
    """
    ours, theirs = _by_kind(baseline.values, renames), _by_kind(candidate.values, {})
    pairs: list[Pair] = []
    alone: dict[Side, list[Value]] = {"baseline": [], "candidate": []}
    for kind in dict.fromkeys([*ours, *theirs]):
        pairer = _Pairer(ours[kind], theirs[kind])
        pairer.run(equal, whole=whole)
        pairs += pairer.pairs
        alone["baseline"] += [Value(tuple(parts)) for parts in pairer.baseline.values()]
        alone["candidate"] += [Value(tuple(parts)) for parts in pairer.candidate.values()]
    pairs += _outputs_that_are_inner_elsewhere(alone, baseline, candidate, equal)
    places = _places(candidate)
    pairs.sort(key=lambda pair: places[id(pair.first)])
    return PairedRound(step, pairs, alone, {"baseline": baseline, "candidate": candidate})


def _places(of_round: Round) -> dict[int, int]:
    """By the id of each value: its place on its own rank."""
    counts: dict[str, int] = defaultdict(int)
    places = {}
    for value in of_round.values:
        places[id(value)] = counts[value.trace]
        counts[value.trace] += 1
    return places


def renamed(name: str, renames: Mapping[str, str]) -> str:
    for old in sorted(renames, key=len, reverse=True):
        if name == old or name.startswith(f"{old}."):
            return renames[old] + name.removeprefix(old)
    return name


def _by_kind(values: Iterable[Probed], renames: Mapping[str, str]) -> dict[tuple[str, bool], _Sites]:
    kinds: dict[tuple[str, bool], _Sites] = defaultdict(dict)
    for value in values:
        key = _SiteKey(renamed(value.name, renames), plain_path(value), value.no_grad)
        kinds[value.phase, value.inner and not is_state(value)].setdefault(key, []).append(value)
    return kinds


class _Pairer:
    """Pairs the sites of one phase, by ever weaker evidence. Each pass takes what it pairs out of both sides.

    A wrong pair cannot make unequal runs look equal, since its values are compared all the same. It can only show a
    difference that is none. So equal values come before equal names, and the order of the calls comes last.
    """

    def __init__(self, baseline: _Sites, candidate: _Sites) -> None:
        self.baseline = dict(baseline)
        self.candidate = dict(candidate)
        self.pairs: list[Pair] = []
        self._all = baseline, candidate

    def run(self, equal: float, *, whole: bool) -> None:
        self._by_name(equal, whole=whole)
        self._by_value(lambda found: found.relative <= equal)
        self._by_name(_PLAUSIBLE, whole=whole)
        self._by_value(lambda found: found.relative <= (_ALIKE_IN_ANY_ORDER if found.rearranged else _ALIKE))
        self._by_name(math.inf, whole=whole)
        if not (whole and self.baseline and self.candidate):
            return
        example = next(iter(self.baseline.values()))[0]
        if is_state(example) and example.phase != "final":
            self._by_pools()
        if example.phase not in ("final", "saved", "watch"):
            self._by_order()

    def _take(self, ours: Iterable[_SiteKey], theirs: Iterable[_SiteKey], pairs: Iterable[Pair]) -> None:
        self.pairs += pairs
        for key in ours:
            del self.baseline[key]
        for key in theirs:
            del self.candidate[key]

    def _by_name(self, limit: float, *, whole: bool) -> None:
        for key in [key for key in self.baseline if key in self.candidate]:
            pairs = _pair_sites(self.baseline[key], self.candidate[key], "name")
            if not whole and any(len(pair.baseline.parts + pair.candidate.parts) > 2 for pair in pairs):
                continue
            if pairs and min(pair.distance.relative for pair in pairs) <= limit:
                self._take([key], [key], pairs)

    def _by_value(self, is_near: Callable[[Distance], bool]) -> None:
        """The nearest first. Among equals, such as fresh norm weights, the order decides."""
        theirs: dict[int, list[tuple[_SiteKey, Value]]] = defaultdict(list)
        for key, parts in self.candidate.items():
            value = _as_one(parts)
            theirs[value.count].append((key, value))
        norms = {count: np.array([value.norm for _, value in values]) for count, values in theirs.items()}
        offers = []
        for key, parts in self.baseline.items():
            value = _as_one(parts)
            if value.count not in theirs:
                continue
            gaps = np.abs(norms[value.count] - value.norm)
            widest = np.sort(gaps)[:_NEAREST][-1]
            for place in np.flatnonzero(gaps <= min(widest, 2 * _ALIKE * value.norm)):
                other_key, other = theirs[value.count][place]
                found = distance(value, other)
                if is_near(found):
                    offers.append((found.relative, key, other_key))
        for _, key, other_key in sorted(offers, key=lambda offer: offer[0]):
            if key in self.baseline and other_key in self.candidate:
                self._take([key], [other_key], _pair_sites(self.baseline[key], self.candidate[other_key], "value"))

    def _by_pools(self) -> None:
        """Fused and split weights: all that is left within one module, or else anywhere, is taken as one tensor."""
        deepest = max(key.name.count(".") for key in [*self.baseline, *self.candidate])
        for depth in range(deepest, -1, -1):
            ours, theirs = _by_module(self.baseline, depth), _by_module(self.candidate, depth)
            for module in [module for module in ours if module in theirs]:
                one = [_as_one(self.baseline[key]) for key in ours[module]]
                other = [_as_one(self.candidate[key]) for key in theirs[module]]
                is_renamed_only = [value.shape for value in one] == [value.shape for value in other]
                pair = Pair(_joined(one), _joined(other), "pool")
                if pair.baseline.count == pair.candidate.count and not is_renamed_only:
                    self._take(ours[module], theirs[module], [pair])

    def _by_order(self) -> None:
        """Sites of one size that follow the same pair on both sides."""
        waiting: dict[object, list[_SiteKey]] = defaultdict(list)
        for key, place in self._places_after_pairs("baseline"):
            waiting[place].append(key)
        for key, place in list(self._places_after_pairs("candidate")):
            if waiting[place]:
                ours = waiting[place].pop(0)
                self._take([ours], [key], _pair_sites(self.baseline[ours], self.candidate[key], "order"))

    def _places_after_pairs(self, side: Side) -> Iterator[tuple[_SiteKey, object]]:
        pair_of = {id(part): pair for pair in self.pairs for part in pair.of(side).parts}
        left, every = (self.baseline, self._all[0]) if side == "baseline" else (self.candidate, self._all[1])
        last_pair = None
        for key, parts in every.items():
            if key in left:
                yield key, (last_pair, key.no_grad, _as_one(parts).count)
            else:
                last_pair = pair_of.get(id(parts[0]), last_pair)


def _by_module(sites: _Sites, depth: int) -> dict[str, list[_SiteKey]]:
    modules: dict[str, list[_SiteKey]] = defaultdict(list)
    for key in sites:
        modules[".".join(key.name.split(".")[:depth])].append(key)
    return modules


def _joined(values: Iterable[Value]) -> Value:
    return Value(tuple(part for value in values for part in value.parts))


def _as_one(parts: list[Probed]) -> Value:
    """Ranks that hold copies count once."""
    is_copied = is_state(parts[0]) and all(part.summary == parts[0].summary for part in parts)
    return Value(tuple(parts[:1] if is_copied else parts))


def _pair_sites(ours: list[Probed], theirs: list[Probed], how: How) -> list[Pair]:
    """Call by call if that fits, and else all the calls of each side as one. Empty if neither does."""
    joined = Pair(_as_one(ours), _as_one(theirs), how)
    fits_joined = joined.baseline.count == joined.candidate.count
    if len(ours) == len(theirs) and not joined.baseline.is_loss:
        pairs = [Pair(Value((one,)), Value((other,)), how) for one, other in zip(ours, theirs, strict=True)]
        if all(pair.baseline.count == pair.candidate.count for pair in pairs):
            worst = max(pair.distance.relative for pair in pairs)
            is_only_reordered = len(pairs) > 1 and joined.distance.relative < _ALIKE_IN_ANY_ORDER**2 * worst
            return [joined] if fits_joined and is_only_reordered else pairs
    if fits_joined:
        return [joined]
    if is_state(ours[0]) and len({math.prod(part.shape) for part in ours + theirs}) == 1:  # ranks that disagree
        ranks = range(max(len(ours), len(theirs)))
        return [Pair(Value((ours[rank % len(ours)],)), Value((theirs[rank % len(theirs)],)), how) for rank in ranks]
    return []


def _outputs_that_are_inner_elsewhere(
    alone: dict[Side, list[Value]], baseline: Round, candidate: Round, equal: float
) -> Iterator[Pair]:
    """One run may call a model's parts itself, where the other calls the model."""
    others: dict[Side, Round] = {"baseline": candidate, "candidate": baseline}
    for side, other in others.items():
        for value in [value for value in alone[side] if value.first.phase == "forward" and not value.first.inner]:
            for parts in _by_kind(other.values, {})["forward", True].values():
                partner = Value(tuple(parts))
                if partner.count == value.count and distance(value, partner).relative <= equal:
                    alone[side].remove(value)
                    yield Pair(value, partner, "value") if side == "baseline" else Pair(partner, value, "value")
                    break
