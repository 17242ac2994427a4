import pytest

from reprotrack.facts.table import describe, environment_hash, is_listed_variable, key_facts
from reprotrack.observed.torch.settings import SETTINGS
from reprotrack.schema.facts import Fact


@pytest.mark.parametrize(
    "fact_id", ["arg.outdir", "arg.run_name", "config.paths.log_dir", "env.CI_JOB_ID", "host.name"]
)
def test_labels_are_harmless(fact_id):
    assert describe(fact_id).harmless


@pytest.mark.parametrize(
    "fact_id", ["config.model.name", "config.experiment", "arg.label_smoothing", "arg.data_dir", "arg.output_dim"]
)
def test_names_that_choose_something_are_not(fact_id):
    assert not describe(fact_id).harmless


def test_a_gpu_variable_cannot_affect_a_cpu_run_unless_the_script_reads_it():
    name = "env.CUDA_VISIBLE_DEVICES"
    assert describe(name).device == "cuda"
    assert describe(name, None, Fact(name, "environment", "1", detail={"read_by": "script"})).device is None


def test_a_setting_is_a_knob_exactly_where_it_has_a_setter():
    assert {name: describe(name).knob == "setting" for name in SETTINGS} == {
        name: setting.setter is not None for name, setting in SETTINGS.items()
    }


def test_the_allow_list_takes_names_and_prefixes():
    assert all(map(is_listed_variable, ["OMP_NUM_THREADS", "ONEDNN_MAX_CPU_ISA", "NUMEXPR_MAX_THREADS"]))
    assert not any(map(is_listed_variable, ["PATH", "TF_VAR_login", "COMP_WORDS"]))


def test_the_environment_hash_ignores_the_host_and_the_config():
    def hashed(host, threads, lr):
        values = [
            ("host.name", "environment", host),
            ("threads.torch", "environment", threads),
            ("arg.lr", "config", lr),
        ]
        return environment_hash(Fact(*value) for value in values)

    assert hashed("a", "1", "0.1") == hashed("b", "1", "0.2") != hashed("a", "2", "0.1")


def variable(name, reader):
    return Fact(f"env.{name}", "environment", "1", detail={"read_by": reader})


def test_the_environment_hash_is_the_one_that_is_stored_in_mlflow():
    hashed = [
        Fact("env.OMP_NUM_THREADS", "environment", "2"),
        Fact("backend.tf32.matmul", "environment", "False", changes=((3, "True"),)),
        Fact("package.torch", "environment", "2.11.0"),
        variable("FOLD", "script"),
        variable("LOG_EVERY", "script"),
        variable("HF_HUB_OFFLINE", "library"),
    ]
    unhashed = ["env.NCCL_DEBUG", "threads.interop", "lib.nvidia-nvvm", "installed.torch", "package.xxhash", "unread.x"]
    left_out = [
        *(Fact(name, "environment", "1") for name in unhashed),
        *(variable(name, "script") for name in ("RUN_NAME", "OUT_DIR", "WANDB_MODE")),
        variable("SHELL_LEVEL", "nobody"),
    ]
    assert environment_hash(hashed) == environment_hash(hashed + left_out) == "98709b5c9cb6df07"


def test_key_facts_leave_out_what_the_script_did_not_choose():
    facts = [
        variable("FOLD", "script"),
        variable("HF_HUB_OFFLINE", "library"),
        Fact("arg.lr", "config", "0.1"),
        Fact("host.name", "environment", "node"),
        Fact("file.images/1.png", "data", "hash", detail={"one_of_many": "yes"}),
    ]
    assert [fact.id for fact in key_facts(facts)] == ["arg.lr", "env.FOLD"]
