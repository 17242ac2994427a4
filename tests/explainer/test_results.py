"""Runs that differ only in what they ship, in real trials."""

import pytest

from reprotrack.explainer.explain import explain_records
from reprotrack.results.trial import Budget
from reprotrack.schema.selection import Selection
from tests.support.commands import write
from tests.support.scenes import causes, explain, ids, run, script, story, surroundings

SAVES = "import numpy\nnumpy.save(args.run_name + '.npy', numpy.float64([{}]))"


def test_a_cause_that_acts_only_on_what_is_saved_takes_whole_trials():
    script(steps=3, after=SAVES.format("args.late"))
    run("a")
    run("b", "--late", "2", "--run-name", "other")
    found = explain()
    assert (causes(found), found.causes[0].step) == ({"arg.late"}, None)
    assert found.summary.endswith("in steps 0 to 2 and the results.")
    assert {trial.stop_after for trial in found.trial_log} == {None}


def test_a_second_cause_in_the_results_is_not_cleared():
    script(steps=3, after=SAVES.format("args.late"))
    run("a")
    run("b", "--rate", "2", "--late", "2")
    assert causes(explain()) == {"arg.rate", "arg.late"}
    found = explain(budget=Budget(steps=3))
    assert (causes(found), found.notes) == (
        {"arg.rate"},
        (
            "Written files differ: 1.npy. What is cleared may change them: --result tests that.",
            "What is cleared was tested up to step 2. It may still act later.",
        ),
    )


def test_a_trial_that_fails_before_its_results_confirms_nothing():
    fails = "assert os.system('test -e offline')\n"
    script(steps=3, after=fails + SAVES.format("total"))
    run("a")
    run("b", "--rate", "2")
    write("offline", "")
    found = explain()
    assert (found.outcome, found.causes) == ("unexplained", ()), story(found)
    assert "match in steps 0 to 2, but then the trial ends: AssertionError" in found.summary
    assert found.fix[-1].endswith("--steps 3")


def test_a_written_file_that_is_named_as_a_result_is_explained():
    script(steps=2, after="open(args.run_name + '.json', 'w').write(args.late)")
    selection = Selection(results=("*.json",))
    records = run("a").judged_by(selection), run("b", "--late", "2", "--run-name", "b").judged_by(selection)
    found = explain_records(*records, confirm=lambda proposal: True, environ=surroundings())
    assert (causes(found), "arg.run_name" in ids(found.cleared)) == ({"arg.late"}, True)


@pytest.mark.slow
def test_noise_in_the_results_gets_its_remedy():
    script(steps=2, after=SAVES.format("numpy.random.rand()"))
    run("a")
    run("b")
    found = explain()
    assert found.summary == "The candidate disagrees with its own rerun, in the results."
    assert found.noise.remedies == ("seed-numpy",), story(found)


@pytest.mark.slow
@pytest.mark.parametrize("steps", [0, 2])
def test_a_cause_in_the_work_of_other_threads_is_found(steps):
    pool = """
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda n: numpy.save(f"{n}.npy", numpy.float64([n * float(args.late)])), range(3)))
    """
    script("import numpy", steps=steps, after=pool)
    run("a")
    run("b", "--shown", "2", "--late", "2")
    found = explain()
    assert causes(found) == {"arg.late"}
    assert {trial.stop_after for trial in found.trial_log} == {None}
