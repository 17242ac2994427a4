"""Makes a run that is already recorded the baseline of a job."""

from __future__ import annotations

from collections.abc import Callable

from reprotrack.audit import baselines, tags
from reprotrack.audit.suite import is_suite_file, read_suite
from reprotrack.errors import ReprotrackError
from reprotrack.publish.push import push
from reprotrack.results.audit import BaselineKey, NewBlessing
from reprotrack.schema.record import Record
from reprotrack.store import keys, location
from reprotrack.store.client import Store
from reprotrack.store.refs import resolve
from reprotrack.store.tracking import connect

_RUNS_SEARCHED = 100  # for the suite that a job belongs to


def bless_run(
    ref: str,
    *,
    suite: str | None = None,
    job: str | None = None,
    platform: str | None = None,
    reason: str | None = None,
    tell: Callable[[str], None] | None = None,
) -> NewBlessing:
    """`suite` is a suite's name or file. What is not given comes from the audit that made the run."""
    record = resolve(ref, tell=tell)
    baselines.check_blessable(record)
    key = _key(record, suite, job, platform)
    run_id = push(record.folder, uri=location.tracking_uri(), tell=tell)
    with connect() as store:
        previous = baselines.current_blessing(store, key)
        blessing = baselines.bless(store, key, record, run_id, reason)
    return NewBlessing(**vars(blessing), replaces=previous)


def _key(record: Record, suite: str | None, job: str | None, platform: str | None) -> BaselineKey:
    audited = tags.key_in(record.info.tags)
    job = job or audited.job
    if not job:
        raise ReprotrackError(
            f'"{record.info.name}" was not run by an audit. Name its job: --suite SUITE.yaml --job NAME.', "job-needed"
        )
    if suite and is_suite_file(suite):
        suite = _name_of_suite_file(suite, job)
    suite = suite or audited.suite
    if not suite:
        with connect() as store:
            suite = _only_suite_with(store, job)
    return BaselineKey(suite, job, platform or audited.platform or baselines.platform_of(record.facts))


def _name_of_suite_file(path: str, job: str) -> str:
    """Also checks that the suite has this job."""
    suite = read_suite(path)
    names = [selected.name for selected in suite.only([job]).jobs]
    if job not in names:
        raise ReprotrackError(f'"{job}" is not one job of {path}. Name one, such as "{names[0]}".', "unknown-job")
    return suite.name


def _only_suite_with(store: Store, job: str) -> str:
    known = [blessing.key for blessing in baselines.blessings_of_job(store, job)]
    if experiment := store.find_experiment():
        runs = store.runs(keys.equals(keys.tag(tags.JOB), job), [experiment], limit=_RUNS_SEARCHED)
        known += [tags.key_in(run.data.tags) for run in runs]
    suites = sorted({key.suite for key in known if key.job == job})
    if len(suites) == 1:
        return suites[0]
    problem = f"the suites {', '.join(suites)} each have" if suites else "no audit has yet run"
    raise ReprotrackError(f'{problem} a job "{job}". Name the suite: --suite SUITE.yaml.', "job-needed")
