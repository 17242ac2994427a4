"""What users stored with a released version must open in every later one. Never regenerate these files."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest

import reprotrack
from reprotrack.numerics.digest import digest_bytes
from reprotrack.numerics.dtypes import DTYPES
from reprotrack.schema.record import open_record
from tests.support.commands import record

HERE = Path(__file__).parent
STORED = HERE / "format-1"


@pytest.mark.parametrize("vector", json.loads((HERE / "digest-vectors.json").read_text())["vectors"], ids=str)
def test_digest_vectors(vector):
    dtype, shape = vector["dtype"], vector["shape"]
    data = bytes(i * 7 % 251 for i in range(math.prod(shape) * DTYPES[dtype].itemsize))
    assert f"{digest_bytes(data, dtype, shape):016x}" == vector["digest"]


def test_the_format_1_record_opens_whole():
    stored = open_record(STORED)
    trace = stored.traces["0"]
    assert (stored.incomplete, stored.hash, list(trace.steps["loss"])) == (None, "42b4e5d63e2a7134", [4, 5.5, 6.5])
    assert b"torch.nn.Linear(2, 2)" in stored.kept_file(stored.facts["code.train.py"])
    kept = {(entry.site.phase, entry.site.name): trace.kept(entry) for entry in trace.entries(0)}
    assert np.frombuffer(kept["parameter", "0.weight"], "f4").tolist() == [0.875, 1, 0.875, 1]
    assert np.frombuffer(kept["watch", "table"], "i4").tolist() == list(range(0, 97 * 1024, 97))


def test_its_script_is_still_recorded_the_same():
    shutil.copy(HERE / "format_1_script.py", "train.py")
    record("today", "train.py")
    for comparison in (reprotrack.compare(STORED, "today"), reprotrack.compare("today", STORED)):
        assert (comparison.verdict, comparison.to_dict()["steps_compared"]) == ("identical", 3)
        assert "has format 1, so final weights" in repr(comparison)
    assert reprotrack.compare(STORED, "today", result="*").verdict == "inconclusive"


def test_the_format_2_record_opens_whole_and_its_script_is_still_recorded_the_same():
    stored = open_record(HERE / "format-2")
    assert (stored.incomplete, stored.steps, stored.as_format_1.steps) == (None, 2, 4)
    assert np.nan_to_num(stored.as_format_1.traces["0"].steps["loss"][:4]).tolist() == [4, 0, 5.5, 0]
    results = {(entry.site.phase, entry.site.name + entry.site.path): entry for entry in stored.traces["0"].entries(2)}
    assert np.frombuffer(stored.traces["0"].kept(results["saved", "torch.bias"]), "f4").tolist() == [0.75, 0.75]
    assert {("final", "Linear.biasnever called"), ("file", "scores.txt")} < results.keys()
    assert [entry.site.name for entry in stored.side.entries(0)] == ["Linear", "Linear"]

    shutil.copy(HERE / "format_2_script.py", "train.py")
    record("today", "train.py")
    assert reprotrack.compare(stored.folder, "today", result=["*.txt", "*.pt"]).verdict == "identical"
