"""Stores the answers of `compare`, `explain` and the machine checks in MLflow."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from reprotrack.errors import ReprotrackError
from reprotrack.facts.table import environment_hash
from reprotrack.publish.comparisons import fingerprint, param_against, store_comparison
from reprotrack.publish.curves import Curves
from reprotrack.publish.mirror import fact_params
from reprotrack.publish.target import Target, reopen
from reprotrack.report.explanation import explanation_text
from reprotrack.report.plain import strict_json
from reprotrack.results.comparison import Comparison
from reprotrack.results.explanation import Explanation
from reprotrack.schema.facts import Fact
from reprotrack.schema.record import open_record
from reprotrack.schema.run import read_run
from reprotrack.store import keys
from reprotrack.store.links import links_for
from reprotrack.store.patience import Patience, within_patience
from reprotrack.store.receipt import read_receipt, usable_uri
from reprotrack.store.tracking import connect, exists


def log_comparison(comparison: Comparison) -> list[str]:
    """Stores the verdict, description, report and ULP curves on the candidate's run. Returns warnings; never raises.

    Costs nothing for a run that was never uploaded, or that has this very comparison already.
    """
    folder = Path(comparison.candidate.folder)
    receipt = read_receipt(folder) if comparison.candidate.id not in ("", comparison.baseline.id) else None
    if receipt is None or receipt.judged == fingerprint(comparison):
        return []

    def store(target: Target) -> None:
        store_comparison(target, comparison)
        _chart(target, comparison)

    return _on_run(folder, "verdict", store)


def log_explanation(comparison: Comparison, explanation: Explanation) -> list[str]:
    """Stores an explanation, with the verdict that it explains, on the candidate's run. Returns warnings."""
    causes = ", ".join(cause.id for cause in explanation.causes)

    def store(target: Target) -> None:
        store_comparison(target, comparison, explanation)
        _chart(target, comparison)
        if causes:
            target.add_params({param_against(keys.CAUSE_PARAM, comparison): causes})
        target.store.log_text(target.run_id, strict_json(explanation), target.artifact("explanation.json"))
        target.store.log_text(target.run_id, explanation_text(explanation), target.artifact("explanation.txt"))
        target.set_tags({keys.CAUSE: causes or None, keys.OUTCOME: explanation.outcome})

    return _on_run(Path(comparison.candidate.folder), "explanation", store)


def log_check(
    name: str,
    passed: bool | None,
    result: object,
    text: str,
    facts: Iterable[Fact] = (),
    *,
    tags: Mapping[str, str] | None = None,
) -> str:
    """Makes a run for `doctor`, `soak` or `ops` and returns its link. `passed=None` is inconclusive.

    Raises ReprotrackError if the store fails.
    """
    facts = list(facts)
    verdict = "inconclusive" if passed is None else "passed" if passed else "failed"
    labels = {**(tags or {}), keys.CHECK: name, keys.VERDICT: verdict, keys.ENVIRONMENT_HASH: environment_hash(facts)}
    quoted = "".join(f"    {line}\n" for line in text.splitlines()[:30])  # indented, so Markdown leaves it as text
    rows = [{"id": fact.id, "category": fact.category, "value": fact.value, "unknown": fact.unknown} for fact in facts]
    with connect() as store:
        run = store.create_run(store.experiment(), name, time.time(), {**labels, keys.DESCRIPTION: quoted}).info
        store.end_run(run.run_id, "FAILED" if passed is False else "FINISHED")
        store.log(run.run_id, params={keys.ENVIRONMENT_HASH_PARAM: environment_hash(facts), **fact_params(facts)})
        store.log_text(run.run_id, strict_json(result), "result.json")
        store.log_text(run.run_id, text, "result.txt")
        store.log_text(run.run_id, strict_json({"facts": rows}), "facts.json")
        return links_for(store.uri).run(run.experiment_id, run.run_id)


def _chart(target: Target, comparison: Comparison) -> None:
    """For a run that was recorded without a baseline."""
    if keys.CHARTED not in target.tags and not comparison.resume:
        first = comparison.first_divergence
        record, baseline = open_record(target.folder), open_record(comparison.baseline.folder)
        Curves(target).log(record, baseline, final=True, also=first.trace if first else None)


def _on_run(folder: Path, what: str, action: Callable[[Target], None]) -> list[str]:
    receipt = read_receipt(folder)
    uri = usable_uri(receipt.uri, receipt.origin, folder) if receipt and receipt.run_id and receipt.uploaded else None
    if uri is None or not exists(uri):
        return []

    def work(patience: Patience) -> None:
        with connect(uri, patience=patience) as store:
            if target := reopen(store, folder, read_run(folder)):
                action(target)

    try:
        within_patience(work, uri)
    except (ReprotrackError, OSError) as error:
        return [f"warning: the {what} was not stored in MLflow: {getattr(error, 'message', error)} [not-stored]"]
    return []
