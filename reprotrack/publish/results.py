"""Stores answers in MLflow: what is found of a pair on the candidate's run, and checks on runs of their own."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from pathlib import Path

from reprotrack.errors import ReprotrackError, swallowed
from reprotrack.facts.table import environment_hash
from reprotrack.publish.answers import Answers, keep_answers, local_answers, subject_of
from reprotrack.publish.metrics import MetricLogger
from reprotrack.publish.pairs import store_comparison, stored_answers, summed_up
from reprotrack.publish.target_run import TargetRun, fact_params, reopen
from reprotrack.report.plain import strict_json
from reprotrack.results.comparison import Comparison
from reprotrack.results.explanation import Explanation
from reprotrack.results.verification import Verification
from reprotrack.schema.facts import Fact
from reprotrack.schema.record import open_traces
from reprotrack.schema.unseal import read_run
from reprotrack.store import keys
from reprotrack.store.links import links_for
from reprotrack.store.receipt import read_receipt, usable_uri
from reprotrack.store.tracking import connect, connect_quickly, exists
from reprotrack.store.wait_limit import WaitLimit, unless_too_slow

_CHECK_VERDICTS = {True: "passed", False: "failed", None: "inconclusive"}
_CHECK_LINES = 30  # of a check's text, in its run's description


def log_comparison(comparison: Comparison) -> list[str]:
    """Stores the verdict, description, report and ULP curves on the candidate's run. Returns warnings; never raises.

    Costs nothing for a run that was never uploaded, or that has this very comparison already.
    """
    if comparison.candidate.id in ("", comparison.baseline.id):  # an array file, or a run against itself
        return []
    receipt = read_receipt(Path(comparison.candidate.folder))
    if receipt is None or receipt.judged == summed_up(comparison, local_answers(comparison)):
        return []
    return _log_pair(comparison, "verdict")


def log_explanation(comparison: Comparison, explanation: Explanation) -> list[str]:
    """Keeps an explanation with its pair: in the candidate's folder, and on its run. Returns warnings."""
    return _log_pair(comparison, "explanation", Answers(subject_of(comparison), explanation=explanation))


def log_verification(comparison: Comparison, verification: Verification) -> list[str]:
    """As `log_explanation`, for what `verify` found."""
    return _log_pair(comparison, "verification", Answers(subject_of(comparison), verification=verification))


def known_answers(comparison: Comparison) -> Answers:
    """What reruns have shown of this pair, on any machine. If the store fails, what this machine knows."""

    def fetch(target: TargetRun) -> None:
        keep_answers(comparison, stored_answers(target, comparison), is_newer=False)

    if not comparison.of_arrays and comparison.verdict != "identical":
        _with_run(Path(comparison.candidate.folder), "answer", fetch)
    return local_answers(comparison)


def log_check(name: str, passed: bool | None, result: object, text: str, facts: Iterable[Fact] = ()) -> str:
    """Makes a run for `doctor`, `soak` or `ops` and returns its link. `passed=None` is inconclusive.

    Raises ReprotrackError if the store fails.
    """
    facts = list(facts)
    verdict = _CHECK_VERDICTS[passed]
    tags = {
        keys.CHECK: name,
        keys.VERDICT: verdict,
        keys.ENVIRONMENT_HASH: environment_hash(facts),
        # Indented, so that Markdown leaves it as text.
        keys.DESCRIPTION: "".join(f"    {line}\n" for line in text.splitlines()[:_CHECK_LINES]),
    }
    rows = [{"id": fact.id, "category": fact.category, "value": fact.value, "unknown": fact.unknown} for fact in facts]
    with connect() as store:
        run = store.create_run(store.experiment(), name, time.time(), tags).info
        store.end_run(run.run_id, "FAILED" if verdict == "failed" else "FINISHED")
        store.log(run.run_id, params={keys.ENVIRONMENT_HASH_PARAM: tags[keys.ENVIRONMENT_HASH], **fact_params(facts)})
        store.log_text(run.run_id, strict_json(result), "result.json")
        store.log_text(run.run_id, text, "result.txt")
        store.log_text(run.run_id, strict_json({"facts": rows}), "facts.json")
        return links_for(store.uri).run(run.experiment_id, run.run_id) or f"run {run.run_id} in {store.uri}"


def _log_pair(comparison: Comparison, what: str, news: Answers | None = None) -> list[str]:
    if news:
        keep_answers(comparison, news)

    def write(target: TargetRun) -> None:
        judged = store_comparison(target, comparison, news)
        metrics = MetricLogger(target)
        if not metrics.has_distances(comparison):
            metrics.complete_distances(open_traces(comparison.baseline.folder), open_traces(target.folder), comparison)
        target.update_receipt(judged=judged)

    return _with_run(Path(comparison.candidate.folder), what, write)


def _with_run(folder: Path, what: str, write: Callable[[TargetRun], None]) -> list[str]:
    """Calls `write` if the folder is wholly uploaded. A store that fails or is slow gives a warning."""
    receipt = read_receipt(folder)
    if receipt is None or not receipt.run_id or not receipt.uploaded:
        return []
    uri = usable_uri(receipt.uri, receipt.origin, folder)
    if uri is None or not exists(uri):
        return []

    def work(wait_limit: WaitLimit) -> None:
        with connect_quickly(uri, wait_limit=wait_limit) as store:
            if target := reopen(store, folder, read_run(folder)):
                write(target)

    try:
        unless_too_slow(work, uri)
    except (ReprotrackError, OSError) as error:
        swallowed(error)
        problem = error.message if isinstance(error, ReprotrackError) else error
        return [f"warning: the {what} was not stored in MLflow: {problem} [not-stored]"]
    return []
