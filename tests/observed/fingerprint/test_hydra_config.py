import random

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

from reprotrack.facts.table import describe
from reprotrack.observed.fingerprint.hydra_config import HydraJob
from reprotrack.schema.unseal import read_facts
from reprotrack.trials.respell import with_argument
from tests.support.commands import python, write
from tests.support.facts import facts_of

APP = """
    import hydra, random
    from omegaconf import OmegaConf
    OmegaConf.register_new_resolver("draw", random.random)
    random.seed(0)
    @hydra.main(config_path="conf", config_name="main", version_base=None)
    def main(cfg):
        print(cfg.noise)
    main()
"""


@pytest.fixture
def conf():
    write(
        "conf/main.yaml",
        """
        defaults: [shared, {model: small}, _self_]
        lr: 0.1
        warm: ${lr}
        noise: ${draw:}
        later: ???
        depth: ${oc.env:DEPTH,2}
        db: {password: "${oc.env:LOGIN}", url: "db://${.password}"}
        """,
    )
    write("conf/shared.yaml", "steps: 3")
    write("conf/model/small.yaml", "width: 4")
    write("conf/model/big.yaml", "width: 8")


def job(tree):
    node = {"overrides": {"task": []}, "runtime": {"choices": {}, "config_sources": []}, "job": {"config_name": None}}
    return {fact.id: fact for fact in HydraJob(OmegaConf.create(tree), OmegaConf.create(node)).facts()}


def test_keys_are_resolved_without_calling_a_resolver_and_typed_ones_are_the_roots(conf):
    env = {"LOGIN": "planted-value", "DEPTH": "50000"}
    a, b = facts_of(APP, env=env), facts_of(APP, "model=big", "lr=2e-1", env=env)
    assert b.done.stdout == f"{random.Random(0).random()}\n"
    assert b.family("config.") == {
        "steps": "3",
        "model": "big",
        "model.width": "8",
        "lr": "0.2",
        "warm": "0.2",
        "noise": "${draw:}",
        "later": "???",
        "depth": "50000",
        "db.password": "__secret_env_LOGIN__",
        "db.url": "db://__secret_env_LOGIN__",
    }
    assert "planted" not in b.everything_stored()
    assert b.value("env.DEPTH") == "50000"
    kinds = {key: describe(key, a.get(key), b.get(key)) for key in a.differing_from(b)}
    assert {key for key, kind in kinds.items() if not kind.echo and not kind.harmless} == {"config.model", "config.lr"}
    command = ["python", "train.py", "model=big", "lr=2e-1"]
    assert with_argument(command, b["config.lr"], a["config.lr"]) == command[:3]
    assert with_argument(command, b["config.warm"], a["config.warm"]) == [*command, "++warm=0.1"]


def test_the_callback_finds_the_files_that_were_read_before_it(conf, tmp_path):
    write("train.py", APP)
    python("train.py", "+reprotrack=on", "reprotrack.out=out", "reprotrack.mlflow=off", "hydra.job.chdir=true")
    facts = read_facts(tmp_path / "out/facts.json")
    files = {key for key in facts if key.startswith(("file.", "code."))}
    assert files == {"code.train.py", "file.conf/main.yaml", "file.conf/shared.yaml", "file.conf/model/small.yaml"}
    assert [key for key in sorted(files) if "chosen" in facts[key].detail] == ["file.conf/model/small.yaml"]
    assert not [key for key in facts if "reprotrack" in key and key.startswith(("config.", "arg."))]


@pytest.mark.parametrize("value", ["1e5", "null", "é (1)", "a=b", "it's", "C:\\a,b\\", "", 1e-8, None, True, [1, "2"]])
def test_a_value_survives_as_an_override(value):
    override = job({"key": value})["config.key"].detail["override"]
    parsed = OverridesParser.create().parse_override(override).value()
    assert (parsed, type(parsed)) == (value, type(value))


def test_two_thousand_keys_odd_keys_and_cycles():
    facts = job({**{f"k{n}": n for n in range(2000)}, "a b[0]": 1, 7: 2, "x": "${y}", "y": "${x}${x}"})
    assert len(facts) == 2004
    assert (facts["config.k1999"].value, facts["config.7"].value) == ("1999", "2")
    assert "${" in facts["config.x"].value
