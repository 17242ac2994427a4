import os
import uuid
from dataclasses import replace

import psutil
import pytest

from reprotrack.explainer.numbering import Numbering
from reprotrack.results.trial import Trial
from reprotrack.trials.launcher import TrialLauncher
from reprotrack.trials.recipe import Recipe
from tests.support.commands import write
from tests.support.scenes import run, script, surroundings

WHOLE = Trial(1, "search", "candidate", (), None, "")


@pytest.fixture
def launch(tmp_path):
    """Reruns a record with further arguments, and with changes to its recipe."""

    def launch(record, *arguments, patience=600, until=None, **changes):
        recipe = replace(Recipe((*record.info.command, *arguments), os.getcwd()), **changes)
        launcher = TrialLauncher(tmp_path / "scratch", record, ["python"], surroundings(), patience)
        return launcher.launch(recipe, WHOLE, until, seconds_left=600)

    return launch


def test_a_whole_trial_is_stopped_once_it_is_seen_to_diverge(launch):
    script("import time", steps=2000, each="args.rate == '2' and time.sleep(0.1)")
    record = run("a")
    rerun = launch(record, "--rate", "2", until=Numbering(record, record).parts_from(record))
    assert (rerun.stopped_early, rerun.error) == (True, "")
    assert rerun.record.steps < 2000


def test_a_trial_that_hangs_is_ended_and_says_so(launch):
    script("import time\nargs.late == 'stall' and time.sleep(9999)")
    assert launch(run("a"), "--late", "stall", patience=1).error == "timed out after 1 s"


def test_a_failed_trial_is_told_by_its_error_and_not_by_what_follows(launch):
    script("import atexit\natexit.register(print, 'goodbye', file=sys.stderr)", "1 / float(args.rate)")
    rerun = launch(run("a"), "--rate", "0")
    assert rerun.error.startswith("ZeroDivisionError: ")
    assert not rerun.refused


def test_a_worker_in_a_session_of_its_own_does_not_outlive_the_trial(launch):
    start_worker = """
        import subprocess
        if args.data != "1":
            code = "import time; print(flush=True); time.sleep(600)"
            command = [sys.executable, "-I", "-c", code, args.data]
            subprocess.Popen(command, start_new_session=True, stdout=subprocess.PIPE).stdout.readline()
    """
    script(start_worker)
    mark = uuid.uuid4().hex
    rerun = launch(run("a"), "--data", mark)
    assert (rerun.error, rerun.record.steps) == ("", 10)
    assert [process for process in psutil.process_iter(["cmdline"]) if mark in (process.info["cmdline"] or ())] == []


def test_a_worker_that_cannot_be_shielded_voids_the_trial_although_the_script_goes_on(launch):
    write("safetensors/__init__.py", '"""A version without the writer that the shield knows."""\n')
    script("import subprocess\nsubprocess.run([sys.executable, '-c', 'import safetensors'])")
    rerun = launch(run("a"))
    assert (rerun.record, rerun.refused) == (None, True)
    assert rerun.error == "the shield could not be raised: safetensors.serialize_file does not exist"


def test_a_file_of_the_users_with_a_librarys_name_stops_nothing(launch):
    for name in ("safetensors", "torch"):
        write(f"{name}.py", "GAIN = 2\n")
    script("import safetensors, torch", "safetensors.GAIN * torch.GAIN")
    record = run("a")
    rerun = launch(record)
    assert (rerun.error, rerun.record.hash) == ("", record.hash)


@pytest.mark.slow
def test_a_setting_that_cannot_be_pinned_stops_the_trial(launch):
    script("args.late == 'torch' and __import__('torch')")
    rerun = launch(run("a"), "--late", "torch", settings={"backend.default_dtype": ((0, "float33"),)})
    assert (rerun.record, rerun.refused) == (None, True)
    assert rerun.error.startswith("a knob could not be applied: ")
    assert "float33" in rerun.error
