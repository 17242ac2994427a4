"""What each example prints on a machine without a GPU.

Last digits depend on the CPU's vector instructions. So a value is held to a published one within a few roundings, or
to what this process computes on the same CPU.
"""

import importlib.util
import re
import shutil
from itertools import pairwise

import numpy as np
import pytest
import torch

from reprotrack.numerics.ulp import difference
from tests.support.commands import ROOT, python
from tests.support.published import MLP_OUTPUT

pytestmark = pytest.mark.skipif(bool(shutil.which("nvidia-smi")), reason="is about machines without a GPU")


def printed_by(example, *arguments, **options):
    return python(ROOT / "examples" / example, *arguments, **options).stdout.splitlines()


@pytest.mark.slow
@pytest.mark.skipif(bool(importlib.util.find_spec("cupy")), reason="numpy stands in only where CuPy is missing")
def test_import_order_shows_the_published_output_twice():
    titles, *rows, finding, limit = printed_by("import_order.py")
    assert titles.split() == ["numpy", "first", "torch", "first"]
    numpy_first, torch_first = np.array([row.split() for row in rows], np.float32).T
    assert numpy_first.tolist() == torch_first.tolist() == pytest.approx(MLP_OUTPUT, abs=3e-7)
    assert finding == "the MLP gives the same bits on cpu in 2 import orders. Nothing to do."
    assert limit == "Not shown: CuPy against torch on a GPU, which needs both CuPy and a GPU."


def test_two_frameworks_counts_what_the_frameworks_themselves_give():
    x = np.random.default_rng(0).standard_normal((64, 256, 64), np.float32)
    sums = difference(x.sum(1), torch.from_numpy(x).sum(1).numpy(), "float32")
    exps = difference(np.exp(x), torch.from_numpy(x).exp().numpy(), "float32")
    assert sums.differing > 1000
    assert exps.max_ulp <= 4

    def pair_line(apart):
        counts = f"{apart.differing:,} of {apart.total:,} values differ"
        return f"  numpy vs torch-cpu: {counts}, by up to {apart.max_ulp} ULP ({apart.max_abs:.1e})"

    of_sum, sum_pair, of_exp, exp_pair, verdict = printed_by("two_frameworks.py", "--backend", "numpy,torch-cpu")
    assert of_sum == "sum: rounding; nearest the float64 reference: torch-cpu"  # numpy adds in a plain loop here
    assert re.fullmatch("exp: rounding; nearest the float64 reference: (numpy|torch-cpu|numpy, torch-cpu)", of_exp)
    assert (sum_pair, exp_pair) == (pair_line(sums), pair_line(exps))
    assert verdict == "passed: every result is within ordinary rounding of the reference"


@pytest.mark.slow
def test_two_frameworks_says_which_backends_it_lacks():
    lines = printed_by("two_frameworks.py")
    assert "passed: every result is within ordinary rounding of the reference" in lines
    assert "Not shown: torch-cuda (torch sees no GPU)." in lines


@pytest.mark.slow
def test_gpu_stability_catches_one_bit_and_then_passes():
    *lines, limit = printed_by("gpu_stability.py")
    command = "$ reprotrack soak -i -1 -bs 2 --blocks 4 --channels 16 --size 32"
    second = lines.index(f"{command} -t 0.05")
    assert lines[:4] == [
        f"{command} --self-test",
        "PASSED  self-test: one bit flipped in block 1 (inverse) was caught, and its block named",
        "Planted   cpu: the same work gave other bits",
        "          first at round 0, trip 2, block 1 (inverse)",
    ]
    verdict, work, device, error = lines[second + 1 : second + 5]
    assert verdict == "PASSED  every repeat gave the same bits"
    assert work == "Work      4 blocks on (2, 16, 32, 32), seed 0"
    assert int(re.search(r"([\d,]+) trips", device)[1].replace(",", "")) >= 2
    assert 1e-8 < float(error.removeprefix("          largest round-trip error ")) < 1e-5
    assert limit.startswith("Not shown: a GPU at the full sizes")


def test_which_cudnn_names_the_copy_in_use_and_tries_each(five_cudnns, tmp_path):
    count, *lines = printed_by("which_cudnn.py", env=five_cudnns)
    below = dict(pairwise(lines))
    wheel = f"9.10.2  {tmp_path}/site/nvidia/cudnn/lib/libcudnn.so.9 (wheel)"
    old = f"{tmp_path}/old/libcudnn.so.8"
    crashing = f"8.1.0  {tmp_path}/crashing/libcudnn.so.8 (LD_LIBRARY_PATH)"
    copies = sum(line.startswith("  loaded by: ") for line in lines)
    assert count == f"Copies of cuDNN: {copies}"
    assert copies >= 5  # more if torch brings its own
    assert below[wheel] == "  loaded by: nothing; handle: created and destroyed"
    assert below[f"8.9.7  {old} (LD_LIBRARY_PATH)"] == "  loaded by: torch; handle: created and destroyed"
    assert below[crashing] == "  loaded by: nothing; handle: failed: crashed (Segmentation fault)"
    assert lines[-1].startswith(f"torch loads cuDNN 8.9.7 (LD_LIBRARY_PATH) from {old}, not its wheel's 9.10.2. ")


@pytest.mark.slow
def test_which_cudnn_says_that_a_handle_needs_a_gpu():
    count, *_, limit = printed_by("which_cudnn.py")
    assert re.fullmatch(r"Copies of cuDNN: \d+", count)
    assert limit == "Not shown: a working handle, which needs cuDNN and a GPU."


@pytest.mark.slow
def test_gpu_setup_shows_where_things_live_and_the_error_from_mixing_devices():
    count, places, error, limit, verdict, *doctor = printed_by("gpu_setup.py")
    assert (count, places) == ("GPUs: 0", "The model is on cpu, and its output on cpu.")
    assert re.fullmatch("An input on meta gives: .*device.*", error)
    assert limit == "Not shown: a GPU. The doctor says why there is none."
    assert re.fullmatch("PASSED  nothing is broken.*; torch sees no GPU", verdict)
    assert any("no NVIDIA" in line or "no driver" in line for line in doctor)
