"""The doctor on stand-in native libraries, which a C compiler builds."""

import os
import shutil
import subprocess

import pytest

from reprotrack.report.doctor import doctor_text
from tests.support.commands import reprotrack, reprotrack_json, write

pytestmark = pytest.mark.skipif(bool(shutil.which("nvidia-smi")), reason="the stand-ins would meet a real driver")
needs_compiler = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")

DRIVER = """
int cuInit(int flags) { return 0; }
int cuDriverGetVersion(int *version) { *version = 12040; return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return 0; }
"""
CUDNN = """
unsigned long cudnnGetVersion(void) { return %d; }
int cudnnCreate(void **handle) { %s; }
int cudnnDestroy(void *handle) { return handle != (void *)0x123456789a; }
"""
WORKS = "*handle = (void *)0x123456789a; return 0"


def build(path, source):
    os.makedirs(os.path.dirname(path), exist_ok=True)
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", path], input=source, text=True, check=True)


def by_id(doctor):
    return {finding["id"]: finding for finding in doctor["findings"]}


def test_no_gpu_is_a_pass_with_its_reason():
    write("numpy.py", "raise SystemExit(9)")
    doctor = reprotrack_json("doctor", code=0)
    findings = by_id(doctor)
    assert findings["device.cpu"]["status"] == "ok"
    assert "gpu.no-driver" in findings
    assert findings["package.shadowed"]["matters"]
    assert all(finding["advice"] for finding in doctor["findings"])


def test_a_torch_that_cannot_be_imported_fails():
    write("site/torch.py", "raise ImportError('libtorch_cpu.so is missing')")
    text = reprotrack("doctor", env={"PYTHONPATH": "site"}, code=1).stdout
    assert "torch cannot be imported: ImportError: libtorch_cpu.so is missing" in text
    assert "site/torch.py hides" in text


@needs_compiler
def test_each_copy_is_tried_alone_and_the_loaded_one_is_marked(tmp_path):
    build("driver/libcuda.so.1", DRIVER)
    build("site/nvidia/cudnn/lib/libcudnn.so.9", CUDNN % (91002, WORKS))
    build("old/libcudnn.so.8", CUDNN % (8907, WORKS))
    build("crashing/libcudnn.so.8", CUDNN % (8100, "return *(volatile int *)0"))
    build("refusing/libcudnn.so.8", CUDNN % (8200, "return 4"))
    write("cut/libcudnn.so.8", "not a library")
    env = {
        "PYTHONPATH": tmp_path / "site",
        "LD_LIBRARY_PATH": ":".join(str(tmp_path / name) for name in ("driver", "old", "crashing", "refusing", "cut")),
        "LD_PRELOAD": tmp_path / "old/libcudnn.so.8",
    }
    doctor = reprotrack_json("doctor", env=env, code=0)
    ours = {
        os.path.relpath(copy["path"]).split("/")[0]: copy
        for copy in doctor["libraries"]
        if str(tmp_path) in copy["path"]
    }
    assert {name: (copy["version"], copy["works"], copy["loaded_by"]) for name, copy in ours.items()} == {
        "site": ("9.10.2", True, []),
        "old": ("8.9.7", True, ["torch"]),
        "crashing": ("8.1.0", False, []),
        "refusing": ("8.2.0", False, []),
        "cut": (None, False, []),
    }
    assert "Segmentation fault" in ours["crashing"]["problem"]
    assert "torch loads cuDNN 8.9.7" in by_id(doctor)["lib.cudnn.overridden"]["summary"]
    assert "BROKEN" in doctor_text(doctor)


@needs_compiler
def test_an_import_order_that_changes_the_output_is_measured(tmp_path):
    build("site/libother.so", "int other;")
    write(
        "site/early.py",
        """
        import ctypes, os, sys

        if "torch" not in sys.modules:
            ctypes.CDLL(os.path.join(os.path.dirname(__file__), "libother.so"))
            import torch

            linear = torch.nn.functional.linear
            torch.nn.functional.linear = lambda x, *rest: (
                linear(x, *rest).nextafter(torch.tensor(9.0)) if x.shape[1] == 4 else linear(x, *rest)
            )
        """,
    )
    doctor = reprotrack_json("doctor", "--modules", "early", env={"PYTHONPATH": tmp_path / "site"}, code=1)
    assert "10 of 10 values, by up to 1 ULP" in by_id(doctor)["import-order.differs"]["summary"]
    assert doctor["import_orders"][1]["libraries_missing"] == [str(tmp_path / "site/libother.so")]
    assert "libother.so" in doctor_text(doctor)


def test_a_module_that_was_asked_for_must_exist():
    assert '"cuppy" is not installed' in reprotrack("doctor", "--modules", "cuppy", code=2).stderr
