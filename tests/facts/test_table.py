import pytest

from reprotrack.facts.table import describe, environment_hash, is_listed_variable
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
    assert describe(name).devices == {"cuda"}
    assert not describe(name, None, Fact(name, "environment", "1", detail={"read_by": "script"})).devices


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
