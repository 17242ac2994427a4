import shutil

import pytest

from tests.support.commands import ROOT, python

SHOWS = {
    "import_order.py": "the MLP gives the same bits",
    "two_frameworks.py": "passed: every result is within ordinary rounding",
    "gpu_stability.py": "PASSED  every repeat gave the same bits",
    "which_cudnn.py": "Copies of cuDNN: ",
    "gpu_setup.py": "An input on meta gives: ",
}


@pytest.mark.skipif(bool(shutil.which("nvidia-smi")), reason="is about machines without a GPU")
@pytest.mark.parametrize("example", SHOWS)
def test_an_example_runs_on_a_cpu_and_says_what_it_cannot_show(example):
    printed = python(ROOT / "examples" / example).stdout
    assert SHOWS[example] in printed
    assert "Not shown: " in printed
