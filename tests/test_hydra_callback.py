"""`+reprotrack=on` in other people's Hydra apps. They use `watch` in place of torch, which keeps them quick."""

import json
from pathlib import Path

import pytest

import reprotrack
from reprotrack.schema.run import read_run
from tests.support.commands import python, record, write

ON = ["+reprotrack=on", "reprotrack.mlflow=off"]

APP = """
    import dataclasses, os, sys
    import hydra, reprotrack
    from hydra.core.config_store import ConfigStore
    from hydra.core.hydra_config import HydraConfig

    @dataclasses.dataclass(frozen=bool(os.environ.get("FROZEN")))
    class Config:
        lr: float = 0.1
        ending: str = "return"

    ConfigStore.instance().store("typed", Config)

    def train(lr, ending):
        reprotrack.watch("lr", lr)
        print("job", lr, HydraConfig.get().job.override_dirname)
        endings = dict(exit=SystemExit(0), fail=SystemExit(5), interrupt=KeyboardInterrupt(), error=KeyError("k"))
        if ending in endings:
            raise endings[ending]

    @hydra.main(version_base="1.3", config_path="conf", config_name="plain")
    def main(cfg):
        train(**cfg)

    if __name__ == "__main__":
        main()
"""


@pytest.fixture(autouse=True)
def app(in_scratch_folder):
    write("app.py", APP)
    write("conf/plain.yaml", "lr: 0.1\nending: return\n")


def fact(run, fact_id):
    return reprotrack.load(run).facts.set_index("id").value[fact_id]


@pytest.mark.parametrize(
    ("args", "env"),
    [([], None), (["-cn", "typed"], None), (["-cn", "typed"], {"FROZEN": 1}), (["hydra.job.chdir=true"], None)],
)
def test_the_app_sees_its_own_config_and_nothing_else(args, env):
    assert python("app.py", *args, *ON, "reprotrack.out=run", env=env).stdout == "job 0.1 \n"
    assert (reprotrack.load("run").incomplete, fact("run", "config.lr")) == (None, "0.1")


@pytest.mark.parametrize("switch", ["+reprotrack=off", "+reprotrack=False"])
def test_off_records_nothing(switch):
    done = python("app.py", switch, "reprotrack.name=x")
    assert (done.stdout, done.stderr, Path(".reprotrack").exists()) == ("job 0.1 \n", "", False)


@pytest.mark.parametrize(
    ("ending", "status"), [("exit", "finished"), ("fail", "failed"), ("interrupt", "interrupted"), ("error", "failed")]
)
def test_every_ending_is_recorded_and_left_as_it_is(ending, status):
    plain = python("app.py", f"ending={ending}", code=None)
    python("app.py", f"ending={ending}", *ON, "reprotrack.out=run", code=plain.returncode)
    run = reprotrack.load("run")
    assert (run.status, list(run.sites().query("phase == 'watch'").site)) == (status, ["lr"])


@pytest.mark.parametrize("name", ["1234e5", "1.10", "run(1) é", "'a,b=${c}'"])
def test_a_name_stays_as_typed(name):
    python("app.py", *ON, f"reprotrack.name={name}")
    assert reprotrack.load(name.strip("'")).name == name.strip("'")


@pytest.mark.parametrize("launcher", [[], ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"]])
def test_each_job_of_a_multirun_has_its_own_record_and_command(launcher):
    python("app.py", "-m", "lr=1,2,3,4,5", *ON, "reprotrack.name=1e5", "reprotrack.out=runs", *launcher)
    runs = [reprotrack.load(f"runs/{number}") for number in range(5)]
    assert [(run.name, fact(run, "config.lr")) for run in runs] == [(f"1e5-{n}", str(n + 1)) for n in range(5)]
    assert len({run.hash for run in runs if not run.incomplete}) == 5

    record("again", *read_run(runs[3].folder).command[1:])
    assert reprotrack.compare(runs[3], "again").verdict == "identical"


def test_options_can_be_swept():
    python("app.py", "-m", *ON, "reprotrack.name=a,b")
    assert reprotrack.compare("a", "b").verdict == "identical"


def test_a_config_can_switch_it_on_for_every_run():
    callback = {"_target_": "reprotrack.hydra_callback.Reprotrack", "mlflow": False, "name": "always"}
    write("conf/on.yaml", json.dumps({"lr": 1, "ending": "return", "hydra": {"callbacks": {"reprotrack": callback}}}))
    python("app.py", "-cn", "on", "+reprotrack=off")
    assert not Path(".reprotrack").exists()
    python("app.py", "-cn", "on", "reprotrack.level=full")
    assert read_run(reprotrack.load("always").folder).level == "full"


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([*ON, "reprotrack.basline=x"], "Did you mean reprotrack.baseline?"),
        ([*ON, "reprotrack.level=all"], '"all" is not a level'),
        ([*ON, "reprotrack.out=conf"], "already holds something else"),
        (["+reprotrack=maybe"], "Write on or off"),
        (["reprotrack.name=x"], "Add +reprotrack=on"),
    ],
)
def test_a_bad_option_stops_the_app_with_one_line(args, message):
    done = python("app.py", *args, code=2)
    assert (done.stdout, len(done.stderr.splitlines())) == ("", 1)
    assert message in done.stderr


def test_an_unwritable_folder_is_told_and_the_job_runs():
    done = python("app.py", *ON, "reprotrack.out=app.py/run")
    assert (done.stdout, "NOT RECORDING" in done.stderr) == ("job 0.1 \n", True)


def test_the_compose_api_is_told_that_nothing_is_recorded():
    code = (
        "import hydra\nwith hydra.initialize(None, version_base=None): print(hydra.compose(None, ['+reprotrack=on']))"
    )
    done = python("-c", code)
    assert (done.stdout, "NOT RECORDING" in done.stderr) == ("{}\n", True)
