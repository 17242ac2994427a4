"""A comparison as `compare --json` gives it, field for field. docs/compare.md describes it.

A `Comparison` also holds what only the reports and the searches need, such as the site map. These types leave that
out, so that they can be printed, stored in an audit's result, and decoded again by msgspec.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Literal

from reprotrack.numerics.difference import ErrorSource, Tolerance
from reprotrack.results.comparison import (
    Comparison,
    ComparisonTable,
    Covered,
    Divergence,
    GrowthPoint,
    Location,
    Measurement,
    Resume,
    Side,
    Subject,
    Suspect,
    UnreadableRun,
    Verdict,
    WrittenFile,
)
from reprotrack.schema.facts import Category

JSON_FORMAT = 1

# JSON has no spelling for these floats, so they come back as text.
Number = float | Literal["nan", "inf", "-inf"]


@dataclass(frozen=True)
class PublicSubject:
    name: str
    id: str | None
    path: str | None
    steps: int
    incomplete: str | None


@dataclass(frozen=True)
class PublicLocation:
    step: int
    phase: str
    site: str
    path: str
    call: int
    no_grad: bool
    rank: int
    trace: str


@dataclass(frozen=True)
class PublicForm:
    dtype: str
    shape: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class PublicMeasurement(PublicLocation):
    relative_error: Number | None = None
    relative_error_from: ErrorSource | None = None
    relative_error_tensors: int | None = None
    relative_error_at_most: bool = False
    max_ulp: int | None = None
    mean_ulp: float | None = None
    max_abs: Number | None = None
    max_rel: float | None = None
    values: int | None = None
    values_differing: int | None = None
    values_nonfinite: int | None = None
    file: str | None = None
    lower_bound: bool
    baseline: PublicForm
    candidate: PublicForm


@dataclass(frozen=True, kw_only=True)
class PublicDivergence(PublicMeasurement):
    inputs_equal: bool | None
    weights_equal: bool | None
    arguments_equal: bool | None = None


@dataclass(frozen=True)
class PublicGap(PublicLocation):
    side: Side
    sites: int


@dataclass(frozen=True)
class PublicMismatch(PublicLocation):
    other_rank: int


@dataclass(frozen=True)
class PublicSideMismatch(PublicMismatch):
    side: Side | None


@dataclass(frozen=True)
class PublicKey:
    key: str
    baseline: str | None
    candidate: str | None


@dataclass(frozen=True)
class PublicSuspect:
    id: str
    category: Category
    baseline: str | None
    candidate: str | None
    reason: str
    echo_of: str | None
    keys: tuple[PublicKey, ...]
    lines: tuple[str, ...]


@dataclass(frozen=True)
class PublicGrowthPoint:
    step: int
    differs: bool
    baseline_loss: Number | None
    candidate_loss: Number | None
    loss_ulp: int | None
    output_ulp: int | None
    sites_differing: int | None
    # An audit's stored result may lack these.
    baseline_losses: int | None = None
    candidate_losses: int | None = None
    output_error: Number | None = None
    gradient_error: Number | None = None
    weight_error: Number | None = None


@dataclass(frozen=True)
class PublicNote:
    slug: str
    text: str


@dataclass(frozen=True)
class PublicComparison:
    format: int  # a field of its own, since it is also given where a comparison is nested in other JSON
    verdict: Verdict
    reason: str
    baseline: PublicSubject
    candidate: PublicSubject
    first_divergence: PublicDivergence | None
    nearest_measured: PublicMeasurement | None
    differing_sites: tuple[PublicMeasurement, ...]
    suspects: tuple[PublicSuspect, ...]
    folded: tuple[PublicSuspect, ...]
    steps_compared: int
    steps_differing: int
    growth: tuple[PublicGrowthPoint, ...]
    tolerance: Tolerance | None
    beyond_tolerance: PublicMeasurement | None
    one_sided: tuple[PublicGap, ...]
    replicas: tuple[PublicSideMismatch, ...]
    resume: Resume | None
    notes: tuple[PublicNote, ...]
    # An audit's stored result may lack these.
    covered: Covered = field(default_factory=Covered)
    files: tuple[WrittenFile, ...] = ()
    blind_spots: tuple[str, ...] = ()
    tensors_estimated: int = 0


@dataclass(frozen=True)
class PublicUnreadable:
    candidate: PublicSubject
    reason: str


@dataclass(frozen=True)
class PublicTable:
    verdict: str  # the worst; an unreadable run counts as inconclusive
    baseline: PublicSubject
    comparisons: tuple[PublicComparison, ...]
    unreadable: tuple[PublicUnreadable, ...]


def public_table(table: ComparisonTable) -> PublicTable:
    comparisons = []
    unreadable = []
    for row in table.rows:
        if isinstance(row, UnreadableRun):
            unreadable.append(PublicUnreadable(_subject(row.candidate), row.reason))
        else:
            comparisons.append(public_comparison(row))
    verdict = "inconclusive" if table.verdict == UnreadableRun.verdict else table.verdict
    return PublicTable(verdict, _subject(table.baseline), tuple(comparisons), tuple(unreadable))


def public_comparison(comparison: Comparison) -> PublicComparison:
    first = comparison.first_divergence
    nearest = comparison.nearest_measured
    beyond = comparison.beyond_tolerance
    return PublicComparison(
        format=JSON_FORMAT,
        verdict=comparison.verdict,
        reason=comparison.reason,
        baseline=_subject(comparison.baseline),
        candidate=_subject(comparison.candidate),
        first_divergence=_divergence(first) if first else None,
        nearest_measured=_measurement(nearest) if nearest else None,
        differing_sites=tuple(map(_measurement, comparison.differing_sites)),
        suspects=tuple(map(_suspect, comparison.suspects)),
        folded=tuple(map(_suspect, comparison.folded)),
        steps_compared=comparison.steps_compared,
        steps_differing=comparison.steps_differing,
        growth=tuple(map(_growth_point, comparison.growth)) if first else (),
        tolerance=comparison.tolerance,
        beyond_tolerance=_measurement(beyond) if beyond else None,
        one_sided=tuple(
            PublicGap(**vars(public_location(gap.first)), side=gap.side, sites=gap.sites) for gap in comparison.gaps
        ),
        replicas=tuple(
            PublicSideMismatch(**vars(public_location(mismatch.at)), other_rank=mismatch.other_rank, side=mismatch.side)
            for mismatch in comparison.replicas
        ),
        resume=comparison.resume,
        notes=tuple(PublicNote(note.slug, note.text) for note in comparison.notes),
        covered=comparison.covered,
        files=comparison.files,
        blind_spots=comparison.blind_spots,
        tensors_estimated=comparison.tensors_estimated,
    )


def _subject(subject: Subject) -> PublicSubject:
    return PublicSubject(subject.name, subject.id or None, subject.folder or None, subject.steps, subject.incomplete)


def public_location(at: Location) -> PublicLocation:
    return PublicLocation(at.step, at.phase, at.site, at.path, at.call, at.no_grad, at.rank, at.trace)


def _measurement(site: Measurement) -> PublicMeasurement:
    public = PublicMeasurement(
        **vars(public_location(site)),
        file=site.file or None,
        lower_bound=site.sampled,
        baseline=PublicForm(*site.baseline_form),
        candidate=PublicForm(*site.candidate_form),
    )
    if site.l2:
        public = replace(
            public,
            relative_error=site.l2.relative,
            relative_error_from=site.l2.source,
            relative_error_tensors=site.l2.tensors,
            relative_error_at_most=site.l2.at_most,
        )
    difference = site.difference
    if difference is None:
        return public
    return replace(
        public,
        max_ulp=site.max_ulp,
        mean_ulp=None if site.max_ulp is None else difference.mean_ulp,
        max_abs=difference.max_abs,
        max_rel=difference.max_rel,
        values=difference.total,
        values_differing=difference.differing,
        values_nonfinite=difference.nonfinite,
    )


def _divergence(first: Divergence) -> PublicDivergence:
    measurement = _measurement(first)
    return PublicDivergence(
        **vars(measurement),
        inputs_equal=first.inputs_equal,
        weights_equal=first.weights_equal,
        arguments_equal=first.arguments_equal,
    )


def _suspect(suspect: Suspect) -> PublicSuspect:
    return PublicSuspect(
        id=suspect.id,
        category=suspect.category,
        baseline=suspect.baseline,
        candidate=suspect.candidate,
        reason=suspect.reason,
        echo_of=suspect.echo_of,
        keys=tuple(PublicKey(*key) for key in suspect.keys),
        lines=suspect.lines,
    )


def _growth_point(point: GrowthPoint) -> PublicGrowthPoint:
    return PublicGrowthPoint(
        step=point.step,
        differs=point.differs,
        baseline_loss=point.baseline_loss,
        candidate_loss=point.candidate_loss,
        loss_ulp=point.loss_ulp,
        output_ulp=point.max_ulp,
        sites_differing=point.differing_sites,
        baseline_losses=point.baseline_losses,
        candidate_losses=point.candidate_losses,
        output_error=point.output_error,
        gradient_error=point.gradient_error,
        weight_error=point.weight_error,
    )
