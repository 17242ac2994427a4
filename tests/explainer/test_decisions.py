"""Which trials are run, and what is concluded from them, on simulated programs."""

import pytest

from reprotrack.explainer.timeline import Timeline
from reprotrack.results.trial import Budget
from tests.support.scenes import causes, ids, story
from tests.support.simulated_trials import Crash, explain_simulated, trials, variables


def explain(program, names="A B C", *, baseline=None, candidate=None, **options):
    """The variables are 1 in the baseline and 2 in the candidate."""
    sides = variables(names, 1) | (baseline or {}), variables(names, 2) | (candidate or {})
    return explain_simulated(program, *sides, **options)


def from_step_4(run, step):
    return run["A"] if step >= 4 else 0


def reasons(explanation):
    return {fact.id: fact.reason for fact in explanation.remaining}


def test_a_cause_ranked_first_takes_a_control_a_match_and_the_other_direction():
    found = explain(from_step_4)
    assert trials(found) == [("control", "", 4), ("search", "A", 9), ("reverse", "A", 9)]
    assert [trial.result for trial in found.trial_log] == [
        "matches the candidate in steps 0 to 4",
        "matches the baseline in steps 0 to 9",
        "matches the candidate in steps 0 to 9",
    ]
    assert found.summary == "With env.A set back, the candidate matches the baseline bit for bit in steps 0 to 9."
    assert [(cause.id, cause.step, cause.effects) for cause in found.causes] == [("env.A", 4, ())]
    assert (ids(found.cleared), found.remaining, found.fix) == ({"env.B", "env.C"}, (), ("export A=1",))


def test_a_cause_ranked_low_is_found_by_halving_trials_that_stop_where_the_runs_part():
    found = explain(from_step_4, "B C D E F A G H")
    assert causes(found) == {"env.A"}
    assert trials(found)[1:-1] == [
        ("search", "B", 9),
        ("search", "B C D E", 4),
        ("search", "B C D E F A", 4),
        ("search", "B C D E F", 4),
        ("search", "A", 9),
    ]


def test_two_causes_are_told_with_the_steps_at_which_they_act():
    found = explain(lambda run, step: run["C"] if step < 7 else run["A"])
    assert [(cause.id, cause.step) for cause in found.causes] == [("env.A", 7), ("env.C", 0)]
    assert ids(found.cleared) == {"env.B"}


@pytest.mark.parametrize(("joined", "only_together"), [(min, True), (max, False)])
def test_causes_that_act_together_are_both_found(joined, only_together):
    found = explain(lambda run, step: joined(run["A"], run["C"]))
    assert causes(found) == {"env.A", "env.C"}
    assert found.summary.endswith("takes env.C as well: they act only together.") == only_together


def test_a_difference_that_looks_harmless_is_tested_last_and_must_hold_in_repeats():
    found = explain(from_step_4, folded=["env.A"])
    assert causes(found) == {"env.A"}
    assert trials(found)[1] == ("search", "B", 9)
    assert trials(found)[-2:] == [("control", "A", 4), ("control", "A", 4)]


def test_a_cause_is_not_confirmed_while_a_later_divergence_stays():
    def program(run, step):
        return run["A"] if step < 6 else float(run.facts["gpu.name"] == "old")

    found = explain(program, "A B", baseline={"gpu.name": "old"}, candidate={"gpu.name": "new"})
    assert (found.outcome, found.causes, ids(found.cleared)) == ("unexplained", (), {"env.B"})
    assert found.summary == "env.A explains the first divergence. Nothing that can be set here explains step 6."
    assert reasons(found) == {
        "env.A": "with it set back the runs match in steps 0 to 5",
        "gpu.name": "a rerun cannot set it",
    }
    assert [line.split(" (")[0].split(":")[0] for line in found.fix] == [
        "export A=1",
        "go to a machine like the baseline's",
        "then test it",
    ]


def test_knobs_that_change_the_bits_without_giving_the_baselines_are_not_cleared():
    def program(run, step):
        return run["A"] + 10 * (run.facts["gpu.name"] == "old")

    found = explain(program, "A B", baseline={"gpu.name": "old"}, candidate={"gpu.name": "new"})
    assert (found.outcome, found.cleared) == ("unexplained", ())
    assert reasons(found)["env.B"] == "setting it back with the others changes the bits, but not to the baseline's"


def test_a_match_confirms_nothing_unless_the_trials_record_shows_the_change():
    def program(run, step):
        value = run["A"]
        if run.is_trial and step == 9:
            run.facts["env.A"] = "2"
        return value

    found = explain(program, "A")
    assert (found.outcome, found.causes) == ("unexplained", ())
    assert found.summary == "A trial with env.A set back matched, but its record does not show that the change took."


def test_a_knob_that_crashes_the_script_is_set_aside_and_said_to():
    def program(run, step):
        if run.is_trial and run["A"] == 1:
            raise Crash("ValueError: no such mode")
        return run["A"]

    found = explain(program, "A B")
    assert (found.outcome, ids(found.cleared)) == ("unexplained", {"env.B"})
    assert reasons(found) == {"env.A": "the script crashes here with the baseline's value"}
    assert found.trial_log[1].result == "ended in step 0: ValueError: no such mode"


def test_a_trial_that_ends_early_confirms_nothing():
    def program(run, step):
        if run.is_trial and step == 5:
            raise Crash
        return run["A"]

    found = explain(program, "A")
    assert (found.outcome, found.causes, ids(found.remaining)) == ("unexplained", (), {"env.A"}), story(found)


@pytest.mark.parametrize("lengths", [("4", "9"), ("9", "4")])
def test_runs_of_different_lengths_are_explained_over_what_both_have(lengths):
    baseline, candidate = ({"env.STEPS": length} for length in lengths)
    found = explain(lambda run, step: run["A"], "A", baseline=baseline, candidate=candidate)
    assert causes(found) == {"env.A"}
    assert found.summary.endswith("in steps 0 to 3.")
    assert found.notes[0].startswith("The final results of these runs cannot be compared.")


# The control.


def test_a_candidate_that_crashes_here_is_not_reproduced():
    def program(run, step):
        if run.is_trial and step == 2:
            raise Crash("OSError: no data")
        return from_step_4(run, step)

    found = explain(program, "A")
    assert (found.outcome, found.trials, reasons(found)) == ("not_reproduced", 1, {"env.A": "not tried"})
    assert found.summary == "A rerun of the candidate ends in step 2: OSError: no data"


def test_a_package_that_has_changed_since_is_named():
    def program(run, step):
        return run["A"] + float(run.facts["package.numpy"])

    installed = {"package.numpy": "1.5"}
    found = explain(program, "A", baseline=installed, candidate=installed, here={"package.numpy": "2.25"})
    assert (found.outcome, found.trials, found.fix[0]) == ("not_reproduced", 2, "pip install numpy==1.5")
    assert found.notes == ("package.numpy was 1.5 for the candidate and is 2.25 here.",)


def test_a_seed_that_changes_by_the_day_is_noise_although_todays_reruns_agree():
    def program(run, step):
        return float(run.facts["seed.torch"])

    found = explain_simulated(program, {"seed.torch": "1"}, {"seed.torch": "2"}, here={"seed.torch": "3"})
    assert (found.outcome, found.noise.kind) == ("nondeterministic", "generator")
    assert found.fix == ("use a constant seed   (not tried)", "then record both runs again")


# Noise.


def test_noise_gets_the_one_remedy_that_ends_it():
    def program(run, step):
        return run.draw if step >= 3 and "seed-numpy" not in run.remedies else 0

    found = explain(program, "A")
    assert (found.outcome, found.noise.step, found.noise.remedies) == ("nondeterministic", 3, ("seed-numpy",))
    assert found.fix == ("call numpy.random.seed(0) first", "then record both runs again")
    assert reasons(found) == {"env.A": "it cannot be tested until the noise is gone"}


def test_noise_that_no_remedy_ends_is_said_to_be_unknown():
    found = explain(lambda run, step: run.draw)
    assert (found.outcome, found.noise.kind, found.noise.remedies) == ("nondeterministic", "unknown", ())
    assert found.summary.endswith("from step 0 on. No known remedy makes reruns agree.")


def test_late_noise_does_not_hide_an_earlier_cause():
    found = explain(lambda run, step: run["A"] if step < 6 else run.draw)
    assert (causes(found), found.noise.step) == ({"env.A"}, 6)
    assert found.summary.endswith("until noise starts in step 6; nothing later could be checked.")


def test_noise_later_in_the_same_step_does_not_hide_the_cause():
    found = explain(lambda run, step: (run["A"], run.draw))
    assert (causes(found), found.noise.step, found.noise.site) == ({"env.A"}, 0, "value1")


def test_noise_on_the_baselines_side_is_said_to_be_there():
    found = explain(lambda run, step: run.draw if run["A"] == 1 else 0)
    assert (found.outcome, found.noise.side) == ("nondeterministic", "baseline"), story(found)


@pytest.mark.parametrize("heads", [{101, 4}, {102, 4}, {101, 1, 2, 3}, {102, 1, 2, 3}])
def test_a_coin_flip_never_passes_for_a_cause(heads):
    """The runs had the draws 101 and 102. The search's draw agrees with one of them, and so do two repeats."""
    assert explain(lambda run, step: run.draw in heads).outcome == "nondeterministic"


# The budget.


def test_a_spent_budget_gives_what_is_known_and_confirms_nothing():
    found = explain(from_step_4, budget=Budget(trials=2))
    assert (found.outcome, found.causes, found.trials) == ("out_of_budget", (), 2)
    assert found.summary == (
        "No answer yet: the budget of 2 trials is spent. So far, with env.A set back the runs match in steps 0 to 9."
    )
    assert found.fix[0].endswith("--max-trials 40 --max-seconds 3600")
    assert explain(from_step_4, budget=Budget(seconds=0)).trials == 0


def test_a_budget_that_runs_out_among_the_remedies_keeps_the_outcome():
    found = explain(lambda run, step: run.draw, budget=Budget(trials=3))
    assert (found.outcome, found.noise.remedies) == ("nondeterministic", ())
    assert found.notes == ("The trials ended early, after the outcome was settled: the budget of 3 trials is spent.",)


def test_a_run_too_long_to_repeat_gets_its_cause_named_but_not_confirmed(monkeypatch):
    monkeypatch.setattr(Timeline, "seconds", lambda timeline, goal: 1000.0 * goal.step)
    found = explain(from_step_4)
    assert (found.outcome, found.causes) == ("out_of_budget", ())
    assert trials(found) == [("control", "", 4), ("search", "A", 4), ("reverse", "A", 4)]
    assert [line.split()[-2:] for line in found.fix] == [
        ["export", "A=1"],
        ["--steps", "5"],
        ["--max-seconds", "27600"],
    ]
