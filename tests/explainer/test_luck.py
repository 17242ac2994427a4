"""Noise with few outcomes, and remedies that only seem to work, on simulated programs."""

import itertools
import math
import random
from functools import partial

import pytest

from reprotrack.explainer.chance import REPEATS_OF_A_CAUSE
from reprotrack.observed.trial.sightings import Sighting
from tests.support.scenes import causes, ids, story
from tests.support.simulated_trials import Crash, explain_simulated, trials, variables

THREADS = Sighting("threads", "/project/train.py:8")


def explain(program, names="A"):
    short = {"env.STEPS": "3"}
    return explain_simulated(program, variables(names, 1) | short, variables(names, 2) | short)


def racing(toss):
    """No variable acts. The baseline came out as 1 and the candidate as 2; `toss(run)` decides each trial."""

    def program(run, step):
        if step == 0:
            run.sightings.append(THREADS)
            return toss(run) if run.is_trial else run["A"]
        return 0

    return program


def test_a_real_cause_beside_threads_is_confirmed_by_repeats_of_both_sides():
    found = explain(racing(lambda run: run["A"]))
    assert causes(found) == {"env.A"}
    assert trials(found)[2:-1] == 5 * [("control", "", 0), ("control", "A", 0)]


@pytest.mark.parametrize("unlucky", range(2, 12))
def test_luck_confirms_only_if_ten_tosses_after_the_search_all_fall_its_way(unlucky):
    """Five must give the baseline and five the candidate, which no coin does more often than 1 time in 1,024."""
    numbers = itertools.count()
    found = explain(racing(lambda run: 3 - run["A"] if next(numbers) == unlucky else run["A"]))
    assert (found.outcome, found.causes, found.cleared) == ("nondeterministic", (), ()), story(found)
    assert 4**-REPEATS_OF_A_CAUSE < 1 / 1000


@pytest.mark.slow
@pytest.mark.parametrize("heads", [0.5, 0.3])
def test_a_race_is_not_confirmed_in_many_seeded_tries(heads):
    """Without the repeats, one of these three variables would be confirmed in about every fourth try."""
    coin = random.Random(0)
    program = racing(lambda run: 1 if coin.random() < heads else 2)
    outcomes = [explain(program, "A B C").outcome for _ in range(40)]
    assert "confirmed" not in outcomes
    assert outcomes.count("nondeterministic") >= 36


def test_a_repeat_that_crashes_does_not_count():
    def toss(run):
        if run.draw == 2:
            raise Crash("OSError: busy")
        return run["A"]

    found = explain(racing(toss))
    assert (causes(found), found.trials) == ({"env.A"}, 3 + 10 + 2)


def test_a_lucky_second_cause_is_dropped_and_the_first_stays():
    def program(run, step):
        run.sightings.append(THREADS)
        if step < 2:
            return run["A"]
        return run["B"] if run.draw != 4 else 7

    found = explain(program, "A B")
    assert (causes(found), found.noise.step) == ({"env.A"}, 2)
    assert ids(found.cleared) == {"env.B"}
    assert found.notes == ("What is cleared was tested up to step 1. It may still act later.",)


def test_noise_seen_later_in_the_step_puts_the_cause_in_doubt():
    """Nothing is sighted, as with a GPU's atomic additions. The first value follows A by luck in three draws."""
    found = explain(lambda run, step: (run["A"] if run.draw in (101, 102, 1, 2, 3) else 0, run.draw))
    assert found.outcome == "nondeterministic", story(found)


def test_a_control_that_strays_after_the_runs_part_needs_one_repeat_to_show_the_noise():
    found = explain_simulated(lambda run, step: (run.draw == 101, run.draw), {}, {})
    assert found.outcome == "nondeterministic"
    assert [trial for trial in trials(found) if trial[0] == "control"] == 2 * [("control", "", 0)]


# Remedies.


def test_a_remedy_that_a_race_let_agree_once_is_none():
    found = explain(racing(lambda run: 5 if "seed-torch" in run.remedies and run.draw < 5 else 10 + run.draw))
    assert (found.outcome, found.noise.remedies) == ("nondeterministic", ()), story(found)
    assert found.notes == ("Two reruns agreed with seed-torch, but a further one did not.",)
    assert found.fix[0].endswith("the script uses threads (/project/train.py:8)")


def test_a_remedy_that_makes_the_loss_nan_is_none():
    found = explain(lambda run, step: {"loss": math.nan if "fixed-clock" in run.remedies else run.draw})
    assert found.noise.remedies == (), story(found)
    assert found.notes == ("Reruns agree with fixed-clock, but only on a loss that is no longer finite.",)


def test_reruns_that_agree_only_on_filled_memory_read_uninitialised_memory():
    def program(run, step):
        filled = run.settings.keys() & {"backend.deterministic_algorithms", "backend.deterministic_fill_memory"}
        return {"loss": math.nan if filled == {"backend.deterministic_algorithms"} else run.draw}

    found = explain(program)
    assert (found.noise.kind, found.noise.remedies) == ("memory", ()), story(found)
    assert "deterministic" not in found.fix[0]


def kernel(cured_by, run, step, *, refuses_strict=False):
    mode = run.settings.get("backend.deterministic_algorithms")
    if mode == "True" and refuses_strict:
        raise Crash("RuntimeError: no deterministic implementation")
    return {"loss": 0 if mode in cured_by else run.draw}


@pytest.mark.parametrize(
    ("program", "call"),
    [
        (partial(kernel, ["True"]), "(True)"),
        (partial(kernel, ["warn only"], refuses_strict=True), "(True, warn_only=True)"),
    ],
)
def test_the_call_that_is_advised_is_the_one_that_was_tried(program, call):
    found = explain(program)
    assert found.fix[0] == f"call torch.use_deterministic_algorithms{call}", story(found)


def test_an_unexplained_answer_names_the_blind_spots():
    unseen = {"unseen.network": "example.org"}
    found = explain_simulated(lambda run, step: run.draw == 101, unseen, unseen)
    assert found.outcome == "unexplained"
    assert found.notes == ("The records do not show what came over the network from example.org.",)
