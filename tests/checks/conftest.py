import os
import shutil
import subprocess

import pytest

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


@pytest.fixture
def build_library():
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")

    def build(path, source):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", path], input=source, text=True, check=True)

    return build


@pytest.fixture
def five_cudnns(build_library, tmp_path):
    """The variables of a machine with a stand-in driver, on which an old cuDNN takes the place of torch's own."""
    build_library("driver/libcuda.so.1", DRIVER)
    build_library("site/nvidia/cudnn/lib/libcudnn.so.9", CUDNN % (91002, WORKS))
    build_library("old/libcudnn.so.8", CUDNN % (8907, WORKS))
    build_library("crashing/libcudnn.so.8", CUDNN % (8100, "return *(volatile int *)0"))
    build_library("refusing/libcudnn.so.8", CUDNN % (8200, "return 4"))
    (tmp_path / "cut").mkdir()
    (tmp_path / "cut/libcudnn.so.8").write_text("not a library")
    return {
        "PYTHONPATH": tmp_path / "site",
        "LD_LIBRARY_PATH": ":".join(str(tmp_path / name) for name in ("driver", "old", "crashing", "refusing", "cut")),
        "LD_PRELOAD": tmp_path / "old/libcudnn.so.8",
    }
