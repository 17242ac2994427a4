import math
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from reprotrack.audit.fan_out import decode_result
from reprotrack.diff.compare import compare_records
from reprotrack.errors import ReprotrackError
from reprotrack.report.plain import strict_json
from reprotrack.results.audit import JobResult
from reprotrack.results.explanation import Explanation, Operator, OperatorSide
from reprotrack.results.public_comparison import public_comparison
from tests.support.audits import made_up_run
from tests.support.commands import write

JOBS = """
jobs:
  - {name: meet, command: python meet.py, matrix: {--me: [a, b]}, check: true, timeout: 300}
  - {name: crash, command: python job.py, env: {CODE: 1}}
  - {name: threads, command: python threads.py}
"""


@pytest.mark.slow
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


def test_jobs_that_a_launcher_loses_do_not_pass(audit, monkeypatch):
    monkeypatch.setenv("REPROTRACK_HOME", "it's a,b ${c}\\")  # the path goes through Hydra's grammar
    result = audit("launcher: {name: joblib, n_jobs: 0}" + JOBS)
    assert {job.verdict for job in result.jobs} == {"not_run"}
    assert "n_jobs" in result.jobs[0].output
    assert Path(result.folder, "launcher", "multirun.yaml").is_file()


def test_a_result_comes_back_from_a_worker_with_its_nans_infinities_and_undecodable_names():
    comparison = public_comparison(compare_records(made_up_run(1), made_up_run(2)))
    point = replace(comparison.growth[0], baseline_loss=math.nan, candidate_loss=-math.inf)
    call = OperatorSide("mm", error=math.nan)
    operator = Operator(0, "output", call, call, None, None, False, (), max_abs=np.float64("inf"))
    explanation = Explanation("confirmed", "why", "a", "b", operator=operator)
    sent = JobResult("job", "diverged", "", comparison=replace(comparison, growth=(point,)), explanation=explanation)
    sent = replace(sent, log=os.fsdecode(b"caf\xe9.log"))
    received = decode_result(strict_json(sent).encode())
    assert strict_json(received) == strict_json(sent)
    assert received.explanation.operator.max_abs == math.inf


@pytest.mark.parametrize(
    ("launcher", "message"), [("joblb", 'Did you mean "joblib"'), ("{name: joblib, njobs: 2}", "hydra.launcher.njobs")]
)
def test_a_bad_launcher_is_refused_before_any_job_runs(audit, launcher, message):
    with pytest.raises(ReprotrackError, match=message):
        audit(f"launcher: {launcher}" + JOBS)
