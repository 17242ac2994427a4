"""Blessings: which run is the baseline of a job, by whom, when and why.

Each is a run of its own in a second experiment. So it outlives the run that it names, and deleting that run leaves a
finding rather than a silent return to the baseline before.
"""

from __future__ import annotations

import getpass
import json
import os
import socket
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING

from xxhash import xxh3_128_hexdigest

from reprotrack.audit import tags
from reprotrack.errors import ReprotrackError
from reprotrack.facts.redact import redact_text
from reprotrack.report.markdown import escaped
from reprotrack.results.audit import Blessing, Key
from reprotrack.schema.facts import Fact
from reprotrack.schema.record import Record
from reprotrack.store import keys
from reprotrack.store.client import PAGE, Store
from reprotrack.store.failures import StoreError
from reprotrack.store.links import Links
from reprotrack.store.refs import open_run
from reprotrack.store.search import summarize

if TYPE_CHECKING:
    from mlflow.entities import Run

NO_REASON = "no reason given"


class BaselineLost(ReprotrackError):
    def __init__(self, blessing: Blessing, problem: str) -> None:
        super().__init__(f'the baseline "{blessing.run_name}" ({blessing.run_id}) {problem}', "baseline-lost")


def platform_of(facts: Mapping[str, Fact]) -> str:
    """The model of the device that computed, and nothing finer: an upgrade must show as a divergence."""

    def value(name: str) -> str:
        return (facts[name].value if name in facts else None) or ""

    if "cuda" in value("observed.device"):
        return value("gpu.model") or "unknown GPU"
    return value("cpu.model") or "unknown CPU"


def current_user() -> str:
    for name in ("GITHUB_ACTOR", "GITLAB_USER_LOGIN"):
        if actor := os.environ.get(name):
            return actor
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # a container's user can have no name
        user = f"uid {os.getuid()}"
    return f"{user}@{socket.gethostname()}"


def check_blessable(record: Record) -> None:
    if why := record.incomplete:
        raise ReprotrackError(
            f'"{record.info.name}" cannot be a baseline: {why}. Bless a run that finished.', "not-blessable"
        )


def bless(store: Store, key: Key, record: Record, run_id: str, why: str | None) -> Blessing:
    """`run_id` is the record's copy in this store."""
    check_blessable(record)
    earlier = blessings(store, key)
    blessing = Blessing(
        key,
        run_id,
        record.info.name,
        record.hash,
        current_user(),
        time.time(),
        redact_text((why or "").strip()) or NO_REASON,
        earlier[-1].number + 1 if earlier else 1,
    )
    experiment = store.experiment()
    run = store.run(run_id)
    link = Links("").run(run.info.experiment_id if run else experiment, run_id)
    labels = {
        tags.KEY: _digest(key),
        **key_tags(key),
        tags.NUMBER: str(blessing.number),
        tags.RUN_ID: run_id,
        tags.RUN_NAME: blessing.run_name,
        tags.HASH: blessing.run_hash,
        tags.WHO: blessing.who,
        tags.WHY: blessing.why,
        "mlflow.user": blessing.who,
        keys.DESCRIPTION: f"[The baseline]({link}), blessed by {escaped(blessing.who)}: {escaped(blessing.why)}",
    }
    # One request, so a blessing is there whole or not at all.
    name = f"{key.suite} {key.job} #{blessing.number}"
    entry = store.create_run(store.experiment(_experiment_name(store, experiment)), name, blessing.when, labels)
    store.end_run(entry.info.run_id, "FINISHED")
    return blessing


def key_tags(key: Key) -> dict[str, str]:
    return {tags.SUITE: key.suite, tags.JOB: key.job, tags.PLATFORM: key.platform}


def blessings(store: Store, key: Key | None = None, *, job: str | None = None) -> list[Blessing]:
    """Those of one key, of one job's name, or all. Oldest first, so the last of a key names its baseline."""
    from mlflow.entities import ViewType

    own = store.find_experiment()
    if not (experiment := own and store.find_experiment(_experiment_name(store, own))):
        return []
    clause = f"{keys.tag(tags.KEY)} != ''" if job is None else keys.equals(keys.tag(tags.JOB), job)
    clause = keys.equals(keys.tag(tags.KEY), _digest(key)) if key else clause
    found: list[Blessing] = []
    token = None
    while True:
        # Deleted ones count too: tidying the runs table must not move a baseline.
        page = store.client.search_runs(
            [experiment], clause, ViewType.ALL, PAGE, ["attributes.start_time ASC"], page_token=token
        )
        found += map(_blessing, page)
        if not (token := page.token):
            break
    found = [blessing for blessing in found if job in (None, blessing.key.job)]
    return sorted(found, key=lambda blessing: (blessing.number, blessing.when))


def open_baseline(store: Store, blessing: Blessing) -> Record:
    run = store.run(blessing.run_id) if blessing.run_id.isalnum() else None
    if run is None:
        raise BaselineLost(blessing, "is no longer in MLflow")
    if run.info.lifecycle_stage != "active":
        raise BaselineLost(blessing, f"was deleted; `mlflow runs restore --run-id {blessing.run_id}` brings it back")
    try:
        record = open_run(summarize(run))
    except ReprotrackError as error:
        if isinstance(error, StoreError) and error.slug != "store-failed":
            raise
        raise BaselineLost(blessing, f"cannot be read: {error.message.rstrip('.')}") from None
    if record.hash != blessing.run_hash or record.incomplete:
        raise BaselineLost(blessing, "no longer holds the digests that were blessed")
    return record


def _experiment_name(store: Store, experiment: str) -> str:
    return store.client.get_experiment(experiment).name + tags.BASELINES_SUFFIX


def _digest(key: Key) -> str:
    """MLflow's filters cannot spell every name, and some databases ignore letter case."""
    return xxh3_128_hexdigest(json.dumps([key.suite, key.job, key.platform]).encode())


def _blessing(run: Run) -> Blessing:
    def tag(name: str) -> str:
        return run.data.tags.get(name, "")

    number = tag(tags.NUMBER)
    return Blessing(
        Key(tag(tags.SUITE), tag(tags.JOB), tag(tags.PLATFORM)),
        tag(tags.RUN_ID),
        tag(tags.RUN_NAME),
        tag(tags.HASH),
        tag(tags.WHO),
        min(max(run.info.start_time or 0, 0) / 1000, 1e11),
        tag(tags.WHY),
        int(number) if number.isdecimal() and len(number) < 10 else 10**10,  # a mangled one must not yield to an older
    )
