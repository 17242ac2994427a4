import numpy as np
import pytest
import torch

from reprotrack.numerics.digest import LEAF
from reprotrack.numerics.dtypes import DTYPES
from reprotrack.numerics.l2 import sketched_error
from reprotrack.numerics.sketch import Sketcher
from reprotrack.numerics.ulp import to_float64
from reprotrack.observed.recorder.loose_digests import LooseDigester
from reprotrack.observed.torch.cuda.driver import gpu_context
from reprotrack.observed.torch.digester import Digester, part_sketches
from reprotrack.observed.torch.taps import Tap
from reprotrack.observed.torch.tensors import digest_tensors
from reprotrack.schema.sites import Site
from tests.observed.torch.test_digest import DEVICES, logical_bytes, noise, views

SITE = Site("watch", "x")


def finite_tensor(dtype, *shape):
    """Of random bits, but for those that are no number or would drown all others."""
    size = DTYPES[dtype].size
    raw = noise(int(np.prod(shape)) * DTYPES[dtype].itemsize).view(f"u{size}")
    if DTYPES[dtype].kind == "float":
        tame = raw[np.abs(to_float64(raw, dtype)) < 1e5]
        raw = np.resize(tame[np.abs(to_float64(tame, dtype)) > (1e-5 if size > 1 else -1)], len(raw))
    tensor = torch.from_numpy(raw.view(np.uint8))
    return (tensor & 1 if dtype == "bool" else tensor).view(getattr(torch, dtype)).reshape(shape)


def digested(tensors, room=0):
    found, notes = [], []
    digester = LooseDigester(1000, notes.append)
    digester.submit([(SITE, tensor) for tensor in tensors], found.extend, room=room, sketch=True)
    digester.wait()
    assert not notes
    return found


def in_one_launch(tensors):
    """The second time, when their plans are known."""
    digester, tapped = Digester(), [(Tap(SITE), tensor) for tensor in tensors]
    digester.use_torch(torch)
    digester.want_sketches(True)
    for entries in ([], []):
        digester.digest(tapped, False, entries)
        digester.synchronize()
        assert digester.settle(entries)
    part_sketches(entries)
    return entries


def pretend_small_gpu(monkeypatch):
    """Then each thread block takes much of a tensor."""
    gpu = gpu_context(0)
    monkeypatch.setattr(gpu, "size", gpu.size._replace(multiprocessors=1))


def check(sketch, tensor):
    expected = Sketcher(np).sketch(logical_bytes(tensor), str(tensor.dtype)[6:])
    given = np.frombuffer(sketch)
    assert np.abs(given[:-1] - expected[:-1]).max() <= 1e-13 * np.sqrt(expected[-1])
    assert 0.4 * expected[-1] <= given[-1] <= 2.5 * expected[-1]  # a GPU squares the sums of each part


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_tensor_of_any_dtype_and_layout_has_the_sketch_of_its_row_major_values(device, dtype):
    base = finite_tensor(dtype, 3, 8, 67, 53)
    moved = list(views(base.view(torch.uint8).to(device).view(base.dtype)))
    found, keeping = digested(moved), digested(moved, room=1 << 20)
    assert [each.digest for each in found] == digest_tensors(list(views(base)))
    assert [each.sketch for each in found] == [each.sketch for each in keeping]
    assert [each.kept for each in keeping] == [each.kept for each in digested(views(base), room=1 << 20)]
    for each, view in zip(found, views(base), strict=True):
        if view.numel():
            check(each.sketch, view)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [name for name, dtype in DTYPES.items() if dtype.kind == "float" and dtype.size == 1])
def test_each_8_bit_pattern_has_its_value(device, dtype):
    patterns = torch.arange(256, dtype=torch.uint8)
    found = digested(patterns.to(device).view(getattr(torch, dtype)).split(1))
    values = Sketcher(np).only_value(np.array([np.frombuffer(each.sketch) for each in found]))
    np.testing.assert_array_equal(values, to_float64(patterns.numpy(), dtype))


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_thread_blocks_that_take_several_leaves_give_the_same_results(monkeypatch, dtype):
    pretend_small_gpu(monkeypatch)
    values = finite_tensor(dtype, 10 * LEAF)
    sizes = [1, 8032, 8033, LEAF, 3 * LEAF + 1, 5, 10 * LEAF, 7 * LEAF - 3, 16064]
    moved = values.to("cuda")
    entries = in_one_launch([*(moved[:size] for size in sizes), moved[::2]])
    expected = [*(values[:size] for size in sizes), values[::2]]
    assert entries[1::4] == digest_tensors(expected)
    for sketch, tensor in zip(entries[3::4], expected, strict=True):
        check(sketch, tensor)


@pytest.mark.cuda
def test_sketches_repeat_bit_for_bit_and_show_one_ulp_in_a_gigabyte():
    tensors = [torch.randn(size, device="cuda") for size in (1 << 28, 1000, 3_000_001)]
    tensors += [tensors[0].bfloat16(), torch.zeros(100_000, device="cuda")]
    first = in_one_launch(tensors)[3::4]
    for _ in range(5):
        assert in_one_launch(tensors)[3::4] == first
    check(first[0], tensors[0].cpu())
    place = int(tensors[0][-1000:].argmax()) - 1000
    before = float(tensors[0][place])
    tensors[0].view(torch.int32)[place] += 1
    error = sketched_error(np.frombuffer(first[0]), np.frombuffer(in_one_launch(tensors)[3]))
    assert error.error == pytest.approx(float(tensors[0][place]) - before, rel=0.01)
    assert error.norm == pytest.approx(2**14, rel=0.05)
