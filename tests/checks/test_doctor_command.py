"""The doctor's real probes, on this machine's torch and on stand-in native libraries."""

import json
import os
import shutil
import sys

import pytest
import torch

from reprotrack.checks.doctor.import_order import import_order_findings, run_every_order
from reprotrack.checks.doctor.libraries import try_copies
from reprotrack.checks.doctor.library_search import SearchPaths
from reprotrack.report.doctor import doctor_text
from reprotrack.results.doctor import DoctorResult, StackVersions
from tests.support.commands import environment, reprotrack, reprotrack_json, reprotrack_process, write
from tests.support.shapes import breaks

pytestmark = pytest.mark.skipif(bool(shutil.which("nvidia-smi")), reason="the stand-ins would meet a real driver")

NO_VERSIONS = StackVersions(None, None, None, None, None)


def by_id(doctor):
    return {finding["id"]: finding for finding in doctor["findings"]}


def test_no_gpu_is_a_pass_with_its_reason_although_a_local_file_hides_numpy():
    write("numpy.py", "raise SystemExit(9)")
    doctor = json.loads(reprotrack_process("doctor", "--json").stdout)
    assert breaks("doctor", doctor) == []
    assert (doctor["verdict"], doctor["versions"]["torch"]) == ("passed", torch.__version__)
    (cpu,) = doctor["devices"]
    assert 0 < cpu["error"] < 1e-5
    findings = by_id(doctor)
    assert (findings["device.cpu"]["status"], findings["device.cpu"]["matters"]) == ("ok", False)
    assert "gpu.no-driver" in findings
    assert findings["package.shadowed"]["matters"]
    assert findings["package.shadowed"]["summary"].startswith(f"{os.path.realpath('numpy.py')} hides ")
    assert all(finding["advice"] for finding in doctor["findings"])


def test_a_torch_that_cannot_be_imported_fails():
    write("site/torch.py", "raise ImportError('libtorch_cpu.so is missing')")
    lines = reprotrack("doctor", env={"PYTHONPATH": "site"}, code=1).stdout.splitlines()
    assert lines[0].startswith("FAILED  1 broken thing; ")
    assert lines[1] == "Broken    torch cannot be imported: ImportError: libtorch_cpu.so is missing"
    assert any("site/torch.py hides" in line for line in lines)
    assert "Harmless  import order was not tested: torch does not work" in lines
    assert lines[-1] == "Next      mend what is broken, then: reprotrack doctor"


def test_each_copy_is_tried_alone_and_the_loaded_one_is_marked(five_cudnns, tmp_path):
    paths = SearchPaths(False, environment(five_cudnns), [str(tmp_path / "site")], [], root=tmp_path)
    copies = try_copies(paths, {"torch": [str(five_cudnns["LD_PRELOAD"])]}, gpu=True)
    by_folder = {os.path.relpath(copy.path).split("/")[0]: copy for copy in copies if str(tmp_path) in copy.path}
    assert {name: (copy.version, copy.works, copy.loaded_by) for name, copy in by_folder.items()} == {
        "site": ("9.10.2", True, ()),
        "old": ("8.9.7", True, ("torch",)),
        "crashing": ("8.1.0", False, ()),
        "refusing": ("8.2.0", False, ()),
        "cut": (None, False, ()),
    }
    assert by_folder["crashing"].problem == "crashed (Segmentation fault)"
    assert by_folder["refusing"].problem == "RuntimeError: cudnnCreate returned status 4"
    rows = [line.split() for line in doctor_text(DoctorResult("passed", NO_VERSIONS, (), (), copies, ())).splitlines()]
    assert ["cudnn", "8.9.7", "LD_LIBRARY_PATH", "torch", "works", by_folder["old"].path] in rows
    assert ["cudnn", "unknown", "LD_LIBRARY_PATH", "-", "BROKEN", by_folder["cut"].path] in rows


@pytest.mark.slow
def test_an_import_order_that_changes_the_output_is_measured(build_library, tmp_path, monkeypatch):
    build_library("site/libother.so", "int other;")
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
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path / "site")])
    doctor = reprotrack_json("doctor", "--modules", "early", env={"PYTHONPATH": tmp_path / "site"}, code=1)
    assert by_id(doctor)["import-order.differs"]["summary"].startswith(
        "import order changes the MLP's output on cpu: "
        "torch then early differs from early then torch in 10 of 10 values, by up to 1 ULP"
    )
    assert doctor["import_orders"][1]["libraries_missing"] == [str(tmp_path / "site/libother.so")]


def test_an_order_that_cannot_be_imported_is_broken(tmp_path, monkeypatch):
    write("site/first.py", "raise ImportError('no luck')")
    write("site/second.py", "import os; os.abort()")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    findings = import_order_findings(run_every_order(["first", "second"]))
    assert [(finding.id, finding.summary) for finding in findings] == [
        ("import-order.broken", "importing first then second fails: ImportError: no luck"),
        ("import-order.broken", "importing second then first fails: crashed (Aborted)"),
    ]


@pytest.mark.parametrize(
    ("modules", "cause"),
    [("cuppy", '"cuppy" is not installed'), ("torch", "besides torch, not 0"), ("re,os,json,sys", "not 4")],
)
def test_bad_modules_get_one_line(modules, cause):
    (line,) = reprotrack("doctor", "--modules", modules, code=2).stderr.splitlines()
    assert cause in line
