import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from reprotrack.observed.background_upload import UPLOADER_MODULE, BackgroundUpload
from reprotrack.publish import uploader
from reprotrack.publish.push import push
from reprotrack.store import keys
from tests.support.commands import environment, write
from tests.support.live import LiveRun
from tests.support.servers import dead_server, wait_for
from tests.support.tracked import files_holding, history, run_folder, stored_run, stored_runs


@pytest.fixture
def trainer():
    """A process that stands for the training, to be killed."""
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as process:
        yield process
        process.kill()


def open_files(pid):
    return {os.readlink(path) for path in Path(f"/proc/{pid}/fd").iterdir() if path.is_symlink()}


def test_the_module_that_is_started_by_name_is_the_uploader():
    assert uploader.main.__module__ == UPLOADER_MODULE


def test_curves_appear_while_it_trains_and_all_is_there_when_finish_returns():
    for module in ("json", "random", "mlflow", "numpy", "sitecustomize"):
        write(f"{module}.py", "import os; os._exit(9)")
    run_folder("base", 10)
    descriptors = psutil.Process().num_fds()
    run = LiveRun("new", baseline="base", off=[2], env={"PYTHONPATH": f".:{os.getcwd()}"}).train(4)
    run_id = run.run_id()
    wait_for(lambda: history(run_id, keys.DIFFERING_STEPS) == [(0, 0), (1, 0), (2, 1), (3, 1)], what="live deltas")

    live = stored_run(run_id)
    assert live.info.status == "RUNNING" and live.data.params == {"config.optim.lr": "0.1"}
    assert {"loss", keys.STEP_HASH, keys.ULP, keys.MAX_ULP_SO_FAR} <= set(live.data.metrics)
    (process,) = run.uploaders()
    assert os.getsid(process.pid) == process.pid and process.nice() > psutil.Process().nice()
    if sys.platform == "linux":
        our_streams = {os.readlink(f"/proc/self/fd/{number}") for number in (1, 2)} - {os.devnull}
        assert our_streams.isdisjoint(open_files(process.pid))  # or a pipe's reader would wait for the uploader

    told = run.train(6).finish()
    done = stored_run(run_id)
    assert told.startswith("DIVERGED  base → new") and f"{run_id}/artifacts/report.html" in told
    assert (done.info.status, done.data.tags[keys.VERDICT]) == ("FINISHED", "diverged")
    assert [step for step, _ in history(run_id, "loss")] == list(range(10))
    assert run.warnings == [] and run.upload.finish() == []
    wait_for(lambda: not psutil.pid_exists(process.pid), what="the uploader's end")
    assert not (run.folder / ".mlflow-pipe").exists()
    assert psutil.Process().num_fds() <= descriptors + 2  # this process's own connections to the store


@pytest.mark.slow
def test_a_missing_baseline_is_told_at_once_and_again_at_the_end():
    run_folder("base")
    run = LiveRun("new", baseline="bsae")
    wait_for(lambda: run.warnings, what="a warning")
    assert 'Did you mean "base"?' in run.warnings[0]
    assert "NOT COMPARED" in run.train(2).finish()
    assert stored_run(run.run_id()).info.status == "FINISHED"


def test_without_mlflow_it_only_compares():
    run_folder("base", 3)
    run = LiveRun("base", baseline="base", mlflow=False).train(3)
    assert run.finish().startswith("IDENTICAL")
    assert not Path("mlflow.db").exists() and not (run.folder / "mlflow.json").exists()


def test_a_killed_run_does_not_stay_running(trainer):
    run = LiveRun("doomed", pid=trainer.pid).train(3)
    run_id = run.run_id()
    trainer.kill()
    wait_for(lambda: stored_run(run_id).info.status == "KILLED", what="the end of the run")
    assert stored_run(run_id).data.tags[keys.INCOMPLETE] == "it was killed" and len(history(run_id, "loss")) == 3
    wait_for(lambda: not run.uploaders(), what="the uploader's end")


@pytest.mark.slow
def test_a_run_killed_with_its_uploader_is_ended_by_the_next_upload(trainer):
    run = LiveRun("doomed", pid=trainer.pid).train(3)
    run_id = run.run_id()
    run.uploaders()[0].kill()
    assert "the uploader died" in "".join(run.upload.finish())
    trainer.kill()
    trainer.wait()
    assert stored_run(run_id).info.status == "RUNNING"
    LiveRun("next").train(1).finish()
    assert stored_run(run_id).info.status == "KILLED"
    assert push(run.folder) == run_id and len(history(run_id, "loss")) == 3


def test_debugging_a_healthy_upload_shows_nothing(capfd):
    run_folder("base", 3)
    run = LiveRun("new", baseline="base", env={"REPROTRACK_DEBUG": "1"}).train(2)
    run.run_id()
    assert run.train(1).finish().startswith("IDENTICAL")
    wait_for(lambda: not run.uploaders(), what="the uploader's end")
    assert "reprotrack: debug" not in capfd.readouterr().err


def test_debugging_output_goes_to_no_file_when_stderr_is_closed(tmp_path):
    """Descriptor 2 is then whichever file was opened next."""
    folder = run_folder("new", baseline="nothing")
    code = f"""
        import os, sys
        from reprotrack.observed.background_upload import BackgroundUpload
        assert os.open("opened-next", os.O_WRONLY | os.O_CREAT) == 2
        os.set_inheritable(2, True)
        print(*BackgroundUpload({str(folder)!r}, mlflow=False, warn=len).finish())
        """
    done = subprocess.run(
        [sys.executable, write("launch.py", code)],
        env=environment({"REPROTRACK_DEBUG": "1"}),
        stdout=subprocess.PIPE,
        preexec_fn=lambda: os.close(2),
        text=True,
    )
    assert "NOT COMPARED" in done.stdout and files_holding("Traceback", tmp_path) == []


def test_with_the_server_down_the_verdict_still_comes_and_no_process_stays(capfd):
    run_folder("base", 3)
    with dead_server() as url:
        run = LiveRun("new", baseline="base", env={"MLFLOW_TRACKING_URI": url}).train(3)
        wait_for(lambda: any("Recording goes on" in line for line in run.warnings), what="a warning")
        told = run.finish()
    assert told.startswith("IDENTICAL") and "NOT UPLOADED" in told and told.endswith(f"reprotrack push {run.folder}")
    wait_for(lambda: not run.uploaders(), what="the uploader's end")
    assert capfd.readouterr().err == ""


@pytest.mark.slow
def test_eight_runs_at_once_on_a_fresh_store_all_arrive(tmp_path):
    environ = environment({"XDG_CACHE_HOME": tmp_path / "empty cache"})
    uploads = [BackgroundUpload(run_folder(f"run{number}", 20), environ=environ) for number in range(8)]
    for upload in uploads:
        upload.start()
    told = [line for upload in uploads for line in upload.finish()]
    assert not [line for line in told if "warning" in line]
    runs = stored_runs()
    assert sorted(run.info.run_name for run in runs) == sorted(f"run{number}" for number in range(8))
    assert {(run.info.status, run.info.experiment_id, len(history(run.info.run_id, "loss"))) for run in runs} == {
        ("FINISHED", "1", 20)
    }
