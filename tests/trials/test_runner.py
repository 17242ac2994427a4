from reprotrack.results.explanation import Budget, Trial
from reprotrack.trials.recipe import Recipe
from reprotrack.trials.runner import TrialRunner
from tests.support.commands import write
from tests.support.scenes import run, script, surroundings

WHOLE = Trial(0, "search", "candidate", (), None, "")


def bench(tmp_path, record, **limits):
    return TrialRunner(
        tmp_path / "scratch", (record.info, record.info), ["python"], Budget(**limits), surroundings(), None
    )


def test_a_whole_trial_is_stopped_once_it_is_seen_to_diverge(tmp_path):
    script("import time", steps=2000, each="args.rate == '2' and time.sleep(0.1)")
    record = run("a")
    rerun = bench(tmp_path, record).run(
        Recipe((*record.info.command, "--rate", "2"), str(tmp_path)), WHOLE, str, record
    )
    assert "stopped-early" in [note.slug for note in rerun.record.notes]
    assert rerun.record.steps < 2000


def test_a_trial_that_hangs_is_ended_and_says_so(tmp_path):
    script("import time\nos.path.exists('stall') and time.sleep(9999)")
    record = run("a")
    write("stall", "")
    rerun = bench(tmp_path, record, trial_seconds=1).run(Recipe(record.info.command, str(tmp_path)), WHOLE, str)
    assert rerun.error == "timed out after 1 s"
