from reprotrack.facts.table import describe
from tests.support.facts import facts_of


def test_a_variables_value_is_stored_as_far_as_it_is_known_to_matter():
    script = """
        import os
        name = "".join(["MO", "DEL"])
        os.getenv(name), {**os.environ}, os.environ.copy(), list(os.environ.items())
        os.environ["MKL_CBWR"] = "AVX2"
    """
    env = {"MODEL": "ResNet/50", "MKL_CBWR": "AUTO", "SWITCH": "1", "OTHER": "some text", "PYTHONPATH": "extra"}
    run = facts_of(script, env=env)
    assert {name: run.value(f"env.{name}") for name in env} == {**env, "OTHER": None}
    assert run.value("observed.env.MKL_CBWR") == "AVX2"
    assert describe("observed.env.MKL_CBWR").echo
    assert not describe("env.MODEL", None, run["env.MODEL"]).harmless
    assert describe("env.SWITCH", None, run["env.SWITCH"]).harmless


def test_the_launcher_leaves_no_variable_of_its_own():
    run = facts_of("pass", env={"PYTHONPATH": None})
    assert not [name for name in run.family("env.") if name == "PYTHONPATH" or "REPROTRACK" in name]
