"""The doctor's reasoning, on simulated layouts and answers."""

import json
import os
import struct

import pytest

from reprotrack.checks.doctor import devices, import_order, packages
from reprotrack.checks.doctor.framework_probes import CupyReport, MlpReport, TorchReport
from reprotrack.checks.doctor.libraries import library_findings
from reprotrack.checks.doctor.library_search import SearchPaths, find_copies
from reprotrack.checks.doctor.native_probes import DriverReport, cudnn_version
from reprotrack.report.doctor import doctor_text
from reprotrack.results.doctor import DoctorResult, ImportOrderRun, LibraryCopy, ProbedDevice, StackVersions
from tests.support.commands import write

CUDA_TORCH, CPU_TORCH = TorchReport("2.9.0", "13.0"), TorchReport("2.9.0+cpu")
ONE_GPU = {"cuda": 13000, "installed": 1, "visible": 1}
NONE_VISIBLE = {**ONE_GPU, "visible": 0, "status": 100}


def outline(findings):
    return [(finding.id, finding.status) for finding in findings]


@pytest.mark.parametrize(
    ("torch", "driver", "visible", "cards", "expected"),
    [
        (CPU_TORCH, {"missing": True}, None, 0, [("gpu.cpu-build", "note"), ("gpu.no-driver", "note")]),
        (CPU_TORCH, ONE_GPU, None, 1, [("gpu.cpu-build", "warning")]),
        (CUDA_TORCH, {"missing": True}, None, 1, [("gpu.no-driver", "warning")]),
        (CUDA_TORCH, {**ONE_GPU, "cuda": 12040}, None, 1, [("gpu.driver-too-old", "failed")]),
        (CUDA_TORCH, NONE_VISIBLE, "", 1, [("gpu.hidden", "note")]),
        (CUDA_TORCH, NONE_VISIBLE, "7", 1, [("gpu.hidden", "failed")]),
        (CUDA_TORCH, {"cuda": 13000, "status": 803}, "0", 1, [("gpu.driver-broken", "failed")]),
        (CUDA_TORCH, {"cuda": 13000, "status": 100}, None, 0, [("gpu.none", "note")]),
        (CUDA_TORCH, {"cuda": 13000, "status": 34}, None, 0, [("gpu.driver-broken", "note")]),
        (CUDA_TORCH, {"problem": "crashed"}, None, 0, [("gpu.driver-broken", "failed")]),
        (CUDA_TORCH, ONE_GPU, None, 1, [("gpu.unusable", "failed")]),
    ],
)
def test_why_there_is_no_gpu(torch, driver, visible, cards, expected):
    environ = {} if visible is None else {"CUDA_VISIBLE_DEVICES": visible}
    assert outline(devices.why_no_gpu(torch, DriverReport(**driver), environ, cards)) == expected


@pytest.mark.parametrize(
    ("error", "status"), [(3e-7, "ok"), (0.01, "failed"), (float("nan"), "failed"), (None, "failed")]
)
def test_a_device_must_compute_what_the_cpu_does(error, status):
    found = devices.torch_findings(TorchReport(devices=(ProbedDevice("cuda:0", error=error),)))
    assert outline(found) == [("device.cuda:0", status)]


def test_cupy_must_work_where_there_is_a_gpu():
    assert outline(devices.cupy_findings(CupyReport("13", error=1e-7), gpu=True)) == [("cupy.device", "ok")]
    assert outline(devices.cupy_findings(CupyReport(problem="crashed"), gpu=True)) == [("cupy.broken", "failed")]
    assert outline(devices.cupy_findings(CupyReport(problem="crashed"), gpu=False)) == [("cupy.broken", "warning")]
    assert outline(devices.cupy_findings(CupyReport("13"), gpu=False)) == []


def test_the_text_of_a_machine_with_a_gpu():
    probed = (ProbedDevice("cpu", error=2e-7), ProbedDevice("cuda:0", "H200", 2**37, "9.0", 3e-7))
    findings = tuple(devices.torch_findings(TorchReport(devices=probed)))
    other_files = {"libraries_added": ("/a/libcublas.so",), "libraries_missing": ("/b/libcublas.so",)}
    orders = (ImportOrderRun(("cupy", "torch")), ImportOrderRun(("torch", "cupy"), **other_files))
    versions = StackVersions("2.11.0", "13.0", "14.0", "580.1", "13.0")
    assert doctor_text(DoctorResult("passed", versions, findings, probed, (), orders)).splitlines() == [
        "PASSED  nothing is broken; torch sees 1 GPU",
        "OK        cpu computes correctly (relative error 2.0e-07)",
        "OK        cuda:0 (H200, 128.0 GiB) computes correctly (relative error 3.0e-07)",
        "Versions  torch 2.11.0, for CUDA 13.0, CuPy 14.0, driver 580.1, up to CUDA 13.0",
        "Imports   torch then cupy loads other files than cupy then torch:",
        "          + /a/libcublas.so",
        "          - /b/libcublas.so",
        "Libraries no copy of cuDNN, cuBLAS, the CUDA runtime or NCCL was found",
        "Next      reprotrack soak -t 5",
    ]


def test_both_encodings_of_cudnn_versions():
    assert [cudnn_version(number) for number in (7605, 8907, 90100, 91002)] == ["7.6.5", "8.9.7", "9.1.0", "9.10.2"]


def found_in(paths, root):
    return {os.path.relpath(copy.path, root): copy.origin for copy in find_copies(paths)}


def test_linux_search_paths(tmp_path):
    expected = {
        "site/nvidia/cudnn/lib/libcudnn.so.9": "wheel",
        "site/nvidia/cu13/lib/libcublas.so.13": "wheel",
        "site/torch/lib/libcudart-d0da41ae.so.11.0": "wheel",
        "conda/lib/libnccl.so.2": "conda",
        "usr/lib/x86_64-linux-gnu/libcudnn.so.8.9.7": "system",
        "usr/local/cuda-12.4/lib64/libcublas.so.12": "system",
        "cached/libnccl.so.2": "system",
        "toolkit/lib64/libcudart.so.12": "CUDA_HOME",
        "mine/libcudnn.so": "LD_LIBRARY_PATH",
    }
    others = ["conda/conda-meta/history", "mine/libcudnn_ops.so.9", "mine/libcublasLt.so.12", "stubs/libcublas.so"]
    for path in (*expected, *others):
        write(path, "")
    os.symlink("libcudnn.so.8.9.7", "usr/lib/x86_64-linux-gnu/libcudnn.so.8")
    environ = {"CONDA_PREFIX": "conda", "CUDA_HOME": "toolkit", "LD_LIBRARY_PATH": "mine::absent:stubs"}
    assert found_in(SearchPaths(False, environ, ["site"], [], ["cached/libnccl.so.2"], tmp_path), tmp_path) == expected


def test_windows_search_paths(tmp_path):
    expected = {
        "site/torch/lib/cudnn64_9.dll": "wheel",
        "site/nvidia/cublas/bin/cublas64_12.dll": "wheel",
        "conda/Library/bin/cudart64_110.dll": "conda",
        "Program Files/NVIDIA GPU Computing Toolkit/CUDA/v12.1/bin/cudnn64_8.dll": "system",
        "Program Files/NVIDIA/CUDNN/v9.10/bin/12.9/cudnn64_9.dll": "system",
        "toolkit/bin/x64/cublas64_13.dll": "CUDA_PATH_V13_0",
        "my tools/CUDNN64_7.DLL": "PATH",
    }
    for path in (*expected, "conda/conda-meta/history", "site/torch/lib/cudnn_ops64_9.dll"):
        write(path, "")
    environ = {"PROGRAMFILES": "Program Files", "CUDA_PATH_V13_0": "toolkit", "PATH": 'absent;"my tools";'}
    assert found_in(SearchPaths(True, environ, ["site"], ["conda"]), tmp_path) == expected


def test_which_library_choices_matter():
    def judge(**loaded):
        copies = [
            LibraryCopy(
                "cudnn", version, path, origin, tuple(name for name in loaded if path in loaded[name]), True, None
            )
            for path, origin, version in ((wheel, "wheel", "9.19.0"), (system, "system", "9.14.0"))
        ]
        return outline(library_findings(copies, loaded))

    wheel, system = "/wheel/libcudnn.so.9", "/system/libcudnn.so.9"
    assert judge(torch=[wheel, "/wheel/libcudnn_ops.so.9"]) == [("lib.cudnn.versions", "note")]
    assert judge(torch=[system]) == [("lib.cudnn.overridden", "warning")]
    assert judge(torch=[wheel, "/system/libcudnn_ops.so.9"]) == [("lib.cudnn.mixed", "warning")]
    assert judge(torch=[wheel], CuPy=[system]) == [("lib.cudnn.versions", "warning")]


def installed(*releases):
    for name, version in (release.split("==") for release in releases):
        write(f"site/{name.replace('-', '_')}-{version}.dist-info/METADATA", f"Name: {name}\nVersion: {version}\n")
    write("site/half_removed-1.0.dist-info/RECORD", "")
    return packages.installed_packages(["site"])


def test_pip_against_conda():
    site = "lib/python3.11/site-packages"
    for name, version, files in (
        ("pytorch", "1.12.1", [f"{site}/torch-1.12.1-py3.11.egg-info/PKG-INFO"]),
        ("numpy-base", "1.26.0", [f"{site}/numpy-1.26.0.dist-info/METADATA"]),
        ("xxhash", "0.8.2", ["lib/libxxhash.so"]),
    ):
        write(f"conda/conda-meta/{name}.json", json.dumps({"name": name, "version": version, "files": files}))
    write("conda/conda-meta/cut.json", "{")
    (finding,) = packages.conda_findings(["conda"], installed("torch==1.13.0+cu117", "numpy==1.26", "xxhash==3.4"))
    assert finding.summary.startswith("conda lists torch 1.12.1, but pip lists 1.13.0+cu117")


def test_cupy_builds_and_double_installs():
    assert outline(packages.cupy_build_findings(installed("cupy-cuda12x==13.0"), "12.4")) == []
    assert outline(packages.cupy_build_findings(installed(), "13.0")) == [("package.cupy-cuda", "warning")]
    assert outline(packages.cupy_build_findings(installed("cupy==12.0"), None)) == [("package.two-cupy", "failed")]
    twice = installed("six==1.0", "six==2.0", "torch==2.1.0")
    assert outline(packages.duplicate_findings(twice, {"torch": "2.1.0+cpu"})) == [("package.duplicate", "warning")]
    assert ("package.stale", "warning") in outline(packages.duplicate_findings(twice, {"torch": "2.0.1"}))


@pytest.mark.parametrize(
    ("listed", "imported", "stale"),
    [("2.9.1", "2.9.0+cpu", True), ("2.10.0", "2.1.0", True), ("2.9.0.post200", "2.9.0", False)],
)
def test_a_version_that_only_begins_like_pips_is_stale(listed, imported, stale):
    assert bool(list(packages.duplicate_findings(installed(f"torch=={listed}"), {"torch": imported}))) == stale


def test_an_import_order_that_always_gives_nan_is_blamed_and_not_the_device(monkeypatch):
    outputs = {("a", "torch"): struct.pack("f", 1), ("torch", "a"): struct.pack("f", float("nan"))}
    monkeypatch.setattr(import_order, "_run_mlp", lambda order: MlpReport("cpu", outputs[order].hex()))
    found = import_order.import_order_findings(import_order.run_every_order(["a", "torch"]))
    assert outline(found) == [("import-order.differs", "failed")]


def test_only_real_shadowing_is_reported():
    for path in ("site/yaml/__init__.py", "site/wandb/__init__.py", "site/tests/__init__.py"):
        write(path, "")
    for path in ("work/yaml.py", "work/wandb/run.log", "work/tests/__init__.py", "work/model.py"):
        write(path, "")
    (finding,) = packages.shadow_findings(["work"], [os.path.abspath("work"), os.path.abspath("site")])
    assert "work/yaml.py hides" in finding.summary
