"""Puts a comparison, and its explanation, on the candidate's run."""

from __future__ import annotations

from reprotrack.publish.target import Target
from reprotrack.report.comparison import place_text
from reprotrack.report.html import comparison_page
from reprotrack.report.markdown import description
from reprotrack.results.comparison import Comparison
from reprotrack.results.explanation import Explanation
from reprotrack.store import keys
from reprotrack.store.links import Links


def fingerprint(comparison: Comparison) -> str:
    return f"{comparison.baseline.id} {comparison.verdict} {comparison.steps_compared} {comparison.tolerance}"


def store_comparison(target: Target, comparison: Comparison, explanation: Explanation | None = None) -> None:
    c, first = comparison, comparison.first_divergence
    is_repeat = (target.tags.get(keys.BASELINE_ID), target.tags.get(keys.VERDICT)) == (c.baseline.id, c.verdict)
    report = target.artifact(keys.REPORT)
    if explanation or not (is_repeat and keys.OUTCOME in target.tags):  # keep a report that has the reruns
        target.store.log_text(target.run_id, comparison_page(c, explanation), report)
        link = Links("").artifact(target.experiment_id, target.run_id, report)
        tags: dict[str, str | None] = {} if is_repeat else {keys.OUTCOME: None, keys.CAUSE: None}
        tags |= described(target, description(c, explanation, link))
        tags |= {
            keys.BASELINE: c.baseline.name,
            keys.BASELINE_ID: c.baseline.id,
            keys.FIRST_STEP: str(first.step) if first else None,
            keys.FIRST_SITE: f"{first.phase} {first.label}" if first else None,
            keys.SUSPECT: c.suspects[0].id if c.suspects else None,
            keys.VERDICT: c.verdict,
        }
        target.add_params(_verdict_param(c))
        target.set_tags(tags)
    target.note(report=report, judged=fingerprint(c))


def _verdict_param(c: Comparison) -> dict[str, str]:
    """Params lead the Compare view but cannot change, so this one says only what stays true of the two records."""
    if first := c.first_divergence:
        value = f"{'diverged' if c.verdict == 'diverged' else 'differs'} at {place_text(first)}"
    elif c.verdict == "identical" and not c.resume:
        value = "identical"
    else:
        return {}
    return {param_against(keys.VERDICT_PARAM, c): value}


def param_against(prefix: str, c: Comparison) -> str:
    return f"{prefix}{c.baseline.name[:100]}-{c.baseline.id[:8]}"


def described(target: Target, summary: str) -> dict[str, str | None]:
    """The tags that make `summary` the start of the run's description. What a person wrote there is kept."""
    summary = keys.safe_value(summary)
    theirs = target.tags.get(keys.DESCRIPTION, "").replace(target.tags.get(keys.SUMMARY, ""), "", 1).strip()
    text = f"{summary}\n\n{theirs}" if theirs else summary
    if not target.own or keys.safe_value(text) != text:
        return {} if target.own else {keys.SUMMARY: summary}
    return {keys.SUMMARY: summary, keys.DESCRIPTION: text}
