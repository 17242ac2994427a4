"""Each of torch's settings is read, can be set alone, and can be pinned. One that cannot be read says why."""

import pytest
import torch

from reprotrack.observed.patching import MissingName, Patches
from reprotrack.observed.torch.settings import SETTINGS, SettingsLog, apply_setting, pin_settings

FLAG = ("True", "False")
PRECISION = ("ieee", "bf16")
REDUCTION = ("True", "False", "False, no split-K")
VALUES = {
    "threads.torch": ("1", "2"),
    "backend.default_dtype": ("float32", "float64"),
    "backend.flush_denormal": FLAG,
    "backend.deterministic_algorithms": ("True", "warn only", "False"),
    "backend.deterministic_fill_memory": FLAG,
    "backend.tf32.matmul": FLAG,
    "backend.tf32.conv": FLAG,
    "backend.tf32.rnn": FLAG,
    "backend.cudnn.enabled": FLAG,
    "backend.cudnn.benchmark": FLAG,
    "backend.cudnn.deterministic": FLAG,
    "backend.cublas.fp16_reduced_precision_reduction": REDUCTION,
    "backend.cublas.bf16_reduced_precision_reduction": REDUCTION,
    "backend.cublas.fp16_accumulation": FLAG,
    "backend.cublas.library": ("Cublaslt", "Cublas"),
    "backend.linalg_library": ("Cusolver", "Default"),
    "backend.sdp.flash": FLAG,
    "backend.sdp.mem_efficient": FLAG,
    "backend.sdp.math": FLAG,
    "backend.sdp.cudnn": FLAG,
    "backend.sdp.math_reduced_precision": FLAG,
    "backend.mha_fastpath": FLAG,
    "backend.mkldnn.enabled": FLAG,
    "backend.mkldnn.deterministic": FLAG,
    "backend.mkldnn.matmul_precision": PRECISION,
    "backend.mkldnn.conv_precision": PRECISION,
    "backend.mkldnn.rnn_precision": PRECISION,
    "backend.nnpack": FLAG,
    "backend.opt_einsum": FLAG,
    "backend.opt_einsum_strategy": ("greedy", "auto"),
    "backend.quantized.engine": ("qnnpack", "fbgemm"),
    "backend.cpu_fp16_reduction": ("False",),  # only ARM allows the other
    "backend.autocast_cache": FLAG,
    "backend.cudnn.benchmark_limit": ("0", "10"),
    "backend.cudnn.depthwise_kernel": ("native", "auto"),
    "backend.cublas.sm_carveout": ("8", "None"),
    "backend.sdp.fa3": FLAG,
    "backend.sdp.overrideable": FLAG,
    "backend.sdp.priority": ("[0, 1, 2, 3, 4]", "[3, 1, 2, 0, 4]"),
    "backend.miopen.immediate": FLAG,
    "backend.jit.optimize": FLAG,
    "backend.jit.fuser": FLAG,
    "backend.jit.fuse_on_cpu": FLAG,
    "backend.jit.onednn_fusion": FLAG,
    "backend.overwrite_params": FLAG,
}
if not hasattr(torch._C, "_cuda_get_cudnn_benchmark_limit"):
    del VALUES["backend.cudnn.benchmark_limit"]
if not hasattr(torch._C, "_get_cudnn_depthwise_kernel"):
    del VALUES["backend.cudnn.depthwise_kernel"]
READ_ONLY = {"backend.autocast.cpu", "backend.autocast.cuda"}
# A build without CUDA refuses every other choice of these.
NEED_CUDA = ("backend.cublas.library", "backend.linalg_library")


def present():
    return SettingsLog(torch).first


@pytest.fixture(autouse=True)
def before():
    """The settings as the test found them. They are put back afterwards."""
    found = present()
    older_flags = torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32
    yield found
    for fact_id, value in present().items():
        if value != found[fact_id]:
            apply_setting(torch, fact_id, found[fact_id])
    assert present() == found
    # Reading these raises if they are out of step with the newer ones.
    assert (torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32) == older_flags


@pytest.fixture
def patches(before):
    made = Patches()
    yield made
    made.undo()


def test_every_setting_is_read():
    log = SettingsLog(torch)
    assert (set(log.first), log.unknown) == ({*VALUES, *READ_ONLY}, {})
    assert {fact_id for fact_id, setting in SETTINGS.items() if setting.setter is None} == READ_ONLY


@pytest.mark.parametrize(
    "fact_id", [pytest.param(name, marks=pytest.mark.cuda) if name in NEED_CUDA else name for name in VALUES]
)
def test_a_setter_changes_its_own_setting_and_no_other(fact_id, before):
    for value in VALUES[fact_id]:
        apply_setting(torch, fact_id, value)
        assert present() == {**before, fact_id: value}


@pytest.mark.parametrize("fact_id", NEED_CUDA)
def test_a_library_can_be_set_to_the_present_choice(fact_id, before):
    apply_setting(torch, fact_id, before[fact_id])
    assert present() == before


def test_autocast_is_read_but_cannot_be_set(before):
    with torch.autocast("cpu", torch.bfloat16):
        assert present() == {**before, "backend.autocast.cpu": "bfloat16"}
    with pytest.raises(KeyError):
        apply_setting(torch, "backend.autocast.cpu", "bfloat16")


def test_the_log_has_each_change_at_its_step(before):
    log = SettingsLog(torch)
    for step in range(8):
        torch.set_default_dtype(torch.float64 if step in (4, 5) else torch.float32)
        log.observe(step)
    with torch.autocast("cpu", torch.bfloat16):
        log.observe_inner()
    changed = {fact_id: changes for fact_id, changes in log.changes.items() if changes}
    assert changed == {"backend.default_dtype": [(4, "float64"), (6, "float32")]}
    assert (log.first, log.inner) == (before, {"backend.autocast.cpu": "bfloat16"})


def test_a_setting_without_a_getter_is_unknown_with_the_reason(before):
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(torch._C, "_get_nnpack_enabled")
        log = SettingsLog(torch)
    assert log.unknown == {"backend.nnpack": f"torch {torch.__version__} has no torch._C._get_nnpack_enabled"}
    assert set(log.first) == set(before) - {"backend.nnpack"}


def test_a_getter_that_fails_later_makes_only_its_own_setting_unknown(before):
    answers = [True] * 12
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch._C, "_get_nnpack_enabled", answers.pop)
        log = SettingsLog(torch)
    for step in range(30):
        torch.backends.mkldnn.enabled = step < 20
        log.observe(step)
    assert log.unknown == {"backend.nnpack": "IndexError: pop from empty list"}
    assert set(log.first) == set(before) - {"backend.nnpack"}
    assert log.changes["backend.mkldnn.enabled"] == [(20, "False")]


def test_pinned_settings_hold_against_the_script_until_they_are_undone(before, patches):
    pinned = {fact_id: before[fact_id] for fact_id in VALUES} | {"backend.cudnn.deterministic": "True"}
    pin_settings(torch, pinned, patches)
    for change in (
        lambda: torch.set_num_threads(int(before["threads.torch"]) + 1),
        lambda: torch.set_default_dtype(torch.float64),
        lambda: torch.set_flush_denormal(True),
        lambda: torch.set_float32_matmul_precision("high"),
        lambda: torch.backends.cuda.enable_flash_sdp(False),
        lambda: torch.backends.mha.set_fastpath_enabled(False),
        lambda: setattr(torch.backends.cudnn, "benchmark", True),
        lambda: setattr(torch.backends.cudnn, "deterministic", False),
        lambda: setattr(torch.backends.mkldnn, "enabled", False),
        lambda: setattr(torch.backends.quantized, "engine", "qnnpack"),
        lambda: torch.set_autocast_cache_enabled(False),
        lambda: torch.jit.enable_onednn_fusion(True),
    ):
        change()
        assert present() == {**before, **pinned}
    patches.undo()
    torch.backends.cudnn.benchmark = True
    assert present()["backend.cudnn.benchmark"] == "True"


@pytest.mark.parametrize(("owner", "name"), [(torch._C, "_set_nnpack_enabled"), (torch, "set_flush_denormal")])
def test_pinning_that_cannot_be_done_raises_and_patches_nothing(patches, owner, name):
    setter = torch._C._set_cudnn_benchmark
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(owner, name)
        with pytest.raises(MissingName, match=name):
            pin_settings(torch, {"backend.nnpack": "False"}, patches)
    assert torch._C._set_cudnn_benchmark is setter
