"""Ranks that are started one by one, with the variables of Slurm's tasks."""

import sys
from pathlib import Path

import pytest

import reprotrack
from reprotrack.observed.attendance import CLUSTER_JOB
from reprotrack.schema.record import open_record
from tests.support.clusters import IMPATIENT, RANK_SCRIPT, RUN, outputs, ranks_of, records, start
from tests.support.commands import write
from tests.support.servers import wait_for

pytestmark = pytest.mark.slow


def until(name):
    return f"while not os.path.exists('{name}'): time.sleep(0.02)"


@pytest.fixture(autouse=True)
def script():
    write("rank.py", RANK_SCRIPT)


def task(rank, name="job", *, size=2, change=0, command=None, **env):
    variables = {"SLURM_JOB_ID": 1, "SLURM_STEP_ID": 0, "SLURM_PROCID": rank, "SLURM_NTASKS": size}
    return start(command or [sys.executable, "rank.py", change, name], {**variables, **env})


@pytest.mark.parametrize("out", [False, True])
def test_the_record_does_not_depend_on_who_comes_first(out):
    for name, late in (("a", 0), ("b", 2)):
        said = outputs(*(task(rank, name, size=3, LATE=late, OUT=name if out else None) for rank in range(3)))
        assert f'recorded "{name}"' in said[0] and "WARNING" not in said[0] and said[1:] == ["", ""]
    a, b = [open_record(name) for name in "ab"] if out else records()
    assert (ranks_of(a), a.hash, a.info.notes) == (["0", "1", "2"], b.hash, (CLUSTER_JOB,))
    assert not list(Path().rglob(".claims")) and not list(Path().glob(".reprotrack/jobs/*.[0-9]"))


def test_jobs_that_run_at_once_or_in_turn_stay_apart():
    twice = ["sh", "-c", "python rank.py 0 first; python rank.py 1 second"]
    outputs(
        *(task(rank, command=twice, LATE=1) for rank in (0, 1)),
        *(task(rank, "step", change=1, SLURM_STEP_ID=1) for rank in (0, 1)),
        *(task(rank, "array", SLURM_JOB_ID=2) for rank in (0, 1)),
    )
    hashes = {record.info.name: (ranks_of(record), record.hash) for record in records()}
    assert len(records()) == 4 and hashes["first"] == hashes["array"] != hashes["second"] == hashes["step"]


def test_a_missing_rank_is_a_gap_until_it_comes():
    (said,) = outputs(task(0, BEFORE=IMPATIENT))
    assert "it lacks rank 1 of 2 [missing-ranks]" in said and "REPROTRACK_JOB=off" in said
    assert reprotrack.compare("job", "job").verdict == "inconclusive"
    outputs(task(1))
    assert [ranks_of(record) for record in records()] == [["0", "1"]]


def test_a_job_at_the_same_address_does_not_complete_an_earlier_one():
    for rank in (0, 1):
        outputs(task(0, size=1, RANK=rank, WORLD_SIZE=2, MASTER_ADDR="localhost", MASTER_PORT=1, BEFORE=IMPATIENT))
    assert [record.incomplete for record in records()] == ["it lacks rank 1 of 2", "it lacks rank 0 of 2"]


@pytest.mark.parametrize(("then", "code", "problem"), [("", 0, None), ("1 / 0", 1, "it failed (rank 1: ZeroDiv")])
def test_a_rank_that_ends_late_ends_the_run_again(then, code, problem):
    late = task(1, INSIDE=f"open('begun', 'w').close()\n{until('go')}\n{then}")
    (said,) = outputs(task(0, BEFORE=IMPATIENT, INSIDE=until("begun")))
    assert "[unfinished-ranks]" in said and records()[0].incomplete
    write("go", "")
    outputs(late, codes=[code])
    (record,) = records()
    assert (record.incomplete and record.incomplete[: len(problem)]) == problem


def test_a_killed_rank_is_a_gap_and_its_job_takes_in_no_later_rank():
    kill = "os.kill(os.getpid(), 9)"
    outputs(task(1, INSIDE=kill), codes=[-9])
    leader = task(0, INSIDE=f"open('led', 'w').close()\n{until('begun')}")
    outputs(leader, task(1, BEFORE=until("led"), INSIDE=f"open('begun', 'w').close(); {kill}"), codes=[0, -9])
    first, second = records()
    assert (first.info.status, list(second.traces)) == ("killed", ["0", "1"]) and second.incomplete


def test_each_launch_exits_as_its_own_rank_does():
    command = [*RUN, "--no-mlflow", "--out", "out", "--", "python", "rank.py", 0]
    outputs(*(task(rank, command=command, INSIDE="sys.exit(3 * rank)") for rank in (0, 1)), codes=[0, 3])
    assert open_record("out").incomplete == "it failed (rank 1: exit code 3)"


def test_a_folder_of_another_job_is_refused():
    other = task(0, OUT="out", SLURM_STEP_ID=1, BEFORE=IMPATIENT, INSIDE=until("go"))
    wait_for(Path("out/trace-0.bin").exists, what="the other job")
    assert "[folder-in-use]" in outputs(task(1, OUT="out"), codes=[1])[0]
    write("go", "")
    outputs(other)


def test_a_rank_that_comes_after_the_end_goes_on_and_a_restart_gets_a_folder_of_its_own():
    torchrun = {"size": 1, "WORLD_SIZE": 2, "MASTER_ADDR": "localhost", "MASTER_PORT": 1, "OUT": "out/"}
    outputs(task(0, RANK=0, BEFORE=IMPATIENT, **torchrun))
    assert "ended before this rank began" in outputs(task(0, RANK=1, **torchrun))[0]
    outputs(*(task(0, RANK=rank, TORCHELASTIC_RESTART_COUNT=1, **torchrun) for rank in (0, 1)))
    assert (open_record("out").incomplete, ranks_of(open_record("out-restart1"))) == (
        "it lacks rank 1 of 2",
        ["0", "1"],
    )


def test_a_batch_script_and_tasks_that_opt_out_are_runs_of_their_own():
    outputs(task(0, "batch", SLURM_STEP_ID=None), *(task(rank, f"own{rank}", REPROTRACK_JOB="off") for rank in (0, 1)))
    assert [(ranks_of(record), record.notes) for record in records()] == [(["0"], ())] * 3


def test_a_rank_that_escapes_the_recording_is_a_gap():
    write("job.sh", "export PMI_SIZE=2; PMI_RANK=0 python rank.py 0; PMI_RANK=1 python -E rank.py 0")
    outputs(start([*RUN, "--no-mlflow", "--", "sh", "job.sh"]))
    assert records()[0].incomplete == "it lacks rank 1 of 2"


def test_the_child_of_a_rank_that_computes_nothing_has_its_rank():
    launcher = ["python", "-c", "import subprocess; subprocess.run(['python', 'rank.py', '0'])"]
    outputs(*(task(rank, command=[*RUN, "--no-mlflow", "--", *launcher]) for rank in (0, 1)))
    assert [ranks_of(record) for record in records()] == [["0", "1"]]
