"""Makes a run that is already recorded the baseline of a job."""

from __future__ import annotations

from collections.abc import Callable

from reprotrack.audit import baselines, tags
from reprotrack.audit.suite import is_suite_file, read_suite
from reprotrack.errors import ReprotrackError
from reprotrack.publish.push import push
from reprotrack.results.audit import Blessing, Key
from reprotrack.schema.record import Record
from reprotrack.store import keys, location
from reprotrack.store.client import Store
from reprotrack.store.refs import resolve
from reprotrack.store.tracking import connect


def bless_run(
    ref: str,
    *,
    suite: str | None = None,
    job: str | None = None,
    platform: str | None = None,
    reason: str | None = None,
    tell: Callable[[str], None] | None = None,
) -> tuple[Blessing, Blessing | None]:
    """The new blessing, and the one that it replaces. `suite` is a suite's name or file."""
    record = resolve(ref, tell=tell)
    baselines.check_blessable(record)
    own = record.info.tags
    job = job or own.get(tags.JOB)
    if not job:
        raise ReprotrackError(
            f'"{record.info.name}" was not run by an audit. Name its job: --suite SUITE.yaml --job NAME.', "job-needed"
        )
    suite = _suite_name(suite, job) if suite else own.get(tags.SUITE)
    if not suite:
        with connect() as store:
            suite = _only_suite(store, job)
    key = Key(suite, job, platform or _platform(record))
    run_id = push(record.folder, uri=location.tracking_uri(), tell=tell)
    with connect() as store:
        earlier = baselines.blessings(store, key)
        return baselines.bless(store, key, record, run_id, reason), earlier[-1] if earlier else None


def _platform(record: Record) -> str:
    return record.info.tags.get(tags.PLATFORM) or baselines.platform_of(record.facts)


def _suite_name(suite: str, job: str) -> str:
    """A file also vouches for the job's name."""
    if not is_suite_file(suite):
        return suite
    found = read_suite(suite)
    names = [candidate.name for candidate in found.only([job]).jobs]
    if job not in names:
        raise ReprotrackError(f'"{job}" is not one job of {suite}. Name one, such as "{names[0]}".', "unknown-job")
    return found.name


def _only_suite(store: Store, job: str) -> str:
    experiment = store.find_experiment()
    runs = store.runs(keys.equals(keys.tag(tags.JOB), job), [experiment], limit=100) if experiment else []
    known = {run.data.tags.get(tags.SUITE, "") for run in runs if run.data.tags[tags.JOB] == job}
    known |= {blessing.key.suite for blessing in baselines.blessings(store, job=job)}
    if len(known) != 1:
        which = f"the suites {', '.join(sorted(known))} each have" if known else "no audit has yet run"
        raise ReprotrackError(f'{which} a job "{job}". Name the suite: --suite SUITE.yaml.', "job-needed")
    return known.pop()
