"""A comparison as JSON. Every field here is public; docs/compare.md lists them."""

from __future__ import annotations

from typing import Any

from reprotrack.report.plain import JSON_FORMAT, jsonable
from reprotrack.results.comparison import (
    Comparison,
    Divergence,
    GrowthPoint,
    Location,
    Measurement,
    ReplicaMismatch,
    Subject,
    Suspect,
)

Json = dict[str, Any]


def comparison_json(comparison: Comparison) -> Json:
    c, resume, tolerance = comparison, comparison.resume, comparison.tolerance
    body = {
        "format": JSON_FORMAT,
        "verdict": c.verdict,
        "reason": c.reason,
        "baseline": subject_json(c.baseline),
        "candidate": subject_json(c.candidate),
        "first_divergence": c.first_divergence and divergence_json(c.first_divergence),
        "nearest_measured": c.nearest_measured and measurement_json(c.nearest_measured),
        "differing_sites": [measurement_json(site) for site in c.differing_sites],
        "suspects": [suspect_json(suspect) for suspect in c.suspects],
        "folded": [suspect_json(suspect) for suspect in c.folded],
        "steps_compared": c.steps_compared,
        "steps_differing": c.steps_differing,
        "growth": [growth_json(point) for point in c.growth] if c.first_divergence else [],
        "tolerance": tolerance and {"ulp": tolerance.ulp, "atol": tolerance.atol, "rtol": tolerance.rtol},
        "beyond_tolerance": c.beyond_tolerance and measurement_json(c.beyond_tolerance),
        "one_sided": [{"side": gap.side, "sites": gap.sites, **_location(gap.first)} for gap in c.gaps],
        "replicas": [{"side": mismatch.side, **replica_json(mismatch)} for mismatch in c.replicas],
        "resume": resume
        and {
            "step": resume.step,
            "faithful": resume.faithful,
            "not_restored": [{"state": item.state, "reason": item.reason} for item in resume.unrestored],
        },
        "notes": [{"slug": note.slug, "text": note.text} for note in c.notes],
    }
    return jsonable(body)


def subject_json(subject: Subject) -> Json:
    return {
        "name": subject.name,
        "id": subject.id or None,
        "path": subject.folder or None,
        "steps": subject.steps,
        "incomplete": subject.incomplete,
    }


def _location(at: Location) -> Json:
    return {
        "step": at.step,
        "phase": at.phase,
        "site": at.site,
        "path": at.path,
        "call": at.call,
        "no_grad": at.no_grad,
        "rank": at.rank,
        "trace": at.trace,
    }


def replica_json(mismatch: ReplicaMismatch) -> Json:
    return {**_location(mismatch.at), "other_rank": mismatch.other_rank}


def measurement_json(site: Measurement) -> Json:
    found, measured = site.difference, site.max_ulp is not None
    return {
        **_location(site),
        "max_ulp": site.max_ulp,
        "mean_ulp": found.mean_ulp if found and measured else None,
        "max_abs": found and found.max_abs,
        "max_rel": found and found.max_rel,
        "values": found and found.total,
        "values_differing": found and found.differing,
        "values_nonfinite": found and found.nonfinite,
        "lower_bound": site.sampled,
        "baseline": {"dtype": site.baseline_form.dtype, "shape": site.baseline_form.shape},
        "candidate": {"dtype": site.candidate_form.dtype, "shape": site.candidate_form.shape},
    }


def divergence_json(first: Divergence) -> Json:
    return {**measurement_json(first), "inputs_equal": first.inputs_equal, "weights_equal": first.weights_equal}


def suspect_json(suspect: Suspect) -> Json:
    return {
        "id": suspect.id,
        "category": suspect.category,
        "baseline": suspect.baseline,
        "candidate": suspect.candidate,
        "reason": suspect.reason,
        "echo_of": suspect.echo_of,
        "keys": [{"key": key, "baseline": a, "candidate": b} for key, a, b in suspect.keys],
        "lines": list(suspect.lines),
    }


def growth_json(point: GrowthPoint) -> Json:
    return {
        "step": point.step,
        "differs": point.differs,
        "baseline_loss": point.baseline_loss,
        "candidate_loss": point.candidate_loss,
        "loss_ulp": point.loss_ulp,
        "output_ulp": point.max_ulp,
        "sites_differing": point.differing_sites,
    }
