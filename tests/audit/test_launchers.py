import pytest

from reprotrack.errors import ReprotrackError
from tests.support.commands import write

JOBS = """
jobs:
  - {name: meet, command: python meet.py, matrix: {--me: [a, b]}, check: true, timeout: 300}
  - {name: crash, command: python job.py, env: {CODE: 1}}
  - {name: threads, command: python threads.py}
"""


def test_joblib_runs_jobs_side_by_side_with_the_bits_of_a_plain_audit(audit, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)  # joblib sets it in its workers where it is unset
    write("threads.py", "import os, reprotrack; reprotrack.watch('cap', int(os.environ.get('OMP_NUM_THREADS', 0)))")
    write(
        "meet.py",
        """
        import os, sys, time
        open(sys.argv[1][-1], "w").close()
        while not (os.path.exists("a") and os.path.exists("b")):
            time.sleep(0.05)
        """,
    )
    audit("jobs: [{name: threads, command: python threads.py}]", bless=True)
    result = audit("launcher: {name: joblib, n_jobs: 2}" + JOBS)
    assert [job.verdict for job in result.jobs] == ["check_passed", "check_passed", "crashed", "identical"]
    assert result.jobs[3].notes == ()
    assert all(job.run_id for job in result.jobs)


def test_jobs_that_a_launcher_loses_do_not_pass(audit):
    result = audit("launcher: {name: joblib, n_jobs: 0}" + JOBS)
    assert {job.verdict for job in result.jobs} == {"not_run"}
    assert "n_jobs" in result.jobs[0].output


@pytest.mark.parametrize(
    ("launcher", "message"), [("joblb", 'Did you mean "joblib"'), ("{name: joblib, njobs: 2}", "hydra.launcher.njobs")]
)
def test_a_bad_launcher_is_refused_before_any_job_runs(audit, launcher, message):
    with pytest.raises(ReprotrackError, match=message):
        audit(f"launcher: {launcher}" + JOBS)
