"""A candidate that restarted from the baseline's checkpoint, on simulated programs."""

from tests.support.scenes import causes, ids, story
from tests.support.simulated_trials import explain_simulated, trials

RESTARTED = {"env.RESUME": "6"}


def training(loss):
    """The weight after a step is that step's number plus one, so that a restart can be placed."""

    def program(run, step):
        first = {"init": step} if step == run["RESUME"] else {}
        return first | {"loss": loss(run, step), "parameter": step + 1}

    return program


def test_a_change_that_acts_after_a_faithful_restart_is_the_cause():
    program = training(lambda run, step: run["LATE"] if step >= 8 else 0)
    found = explain_simulated(program, {"env.LATE": "1"}, RESTARTED | {"env.LATE": "2"})
    assert [(cause.id, cause.step) for cause in found.causes] == [("env.LATE", 8)], story(found)
    assert (ids(found.cleared), found.fix) == ({"env.RESUME"}, ("export LATE=1",))
    assert found.summary.endswith("in steps 6 to 9.")
    assert trials(found)[0] == ("control", "", 2)


def test_a_package_that_acts_after_a_faithful_restart_is_not_cleared():
    program = training(lambda run, step: float(run.facts["package.numpy"]) if step >= 8 else 0)
    found = explain_simulated(program, {"package.numpy": "1"}, RESTARTED | {"package.numpy": "2"})
    assert (found.outcome, ids(found.remaining)) == ("unexplained", {"package.numpy"}), story(found)
    assert ids(found.cleared) == {"env.RESUME"}


def test_a_restart_that_lost_state_is_the_cause_but_giving_it_up_is_no_fix():
    program = training(lambda run, step: step - run["RESUME"] if step >= 8 else 0)
    found = explain_simulated(program, {}, RESTARTED)
    assert causes(found) == {"env.RESUME"}
    assert "in steps 0 to 9. The restart lost some state" in found.summary
    (fix,) = found.fix
    assert fix.startswith("to resume exactly, save and restore")
    assert fix.endswith("(not tried)")
