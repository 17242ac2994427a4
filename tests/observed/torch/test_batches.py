"""Layouts that take different ways through the kernels, and lists of tensors whose launches are prepared once."""

from functools import partial

import pytest
import torch

from reprotrack.numerics.digest import LEAF
from reprotrack.observed.torch.cuda import interleaved, tables
from reprotrack.observed.torch.cuda.driver import GpuSize
from reprotrack.observed.torch.digester import Digester, part_sketches
from reprotrack.observed.torch.taps import DigestPlan, Tap
from reprotrack.observed.torch.tensor_lists import TensorList
from reprotrack.schema.sites import Form
from tests.observed.torch.test_digest import DEVICES, logical_bytes, reference
from tests.observed.torch.test_sketches import SITE, check, digested, in_one_launch, pretend_small_gpu

H200 = GpuSize(132, 227 << 10)


def channels_last(*shape):
    return lambda make: make(shape[0], *shape[2:], shape[1]).movedim(-1, 1)


LAYOUTS = {
    "activations": channels_last(3, 64, 56, 56),
    "odd planes and channels": channels_last(5, 21, 73, 71),
    "odd planes": channels_last(5, 48, 35, 35),
    "planes of two blocks": channels_last(9, 136, 16, 32),
    "planes that end in the next tile": channels_last(9, 40, 1, 505),
    "planes of a leaf and more": channels_last(2, 17, 150, 131),
    "some channels of one image": lambda make: make(1, 97, 99, 80).movedim(-1, 1)[:, 3:70],
    "transposed matrix": lambda make: make(1031, 600).T,
    "small planes": channels_last(8, 200, 7, 7),
    "weights": channels_last(70, 64, 3, 3),
    "images": channels_last(2, 3, 224, 224),
    "padded rows": lambda make: make(2, 9, 50304)[:, 1:, :50257],
    "the ends of rows": lambda make: make(70, 9001)[:, 3:],
    "rows of a stage and a value": lambda make: make(3, 7, 16390)[:, 2:, 1:16386],
    "many short rows": lambda make: make(3, 40_000, 3)[:, 5:, :2],
    "attention heads": lambda make: make(3, 100, 6, 64).transpose(1, 2),
    "shuffled pixels": lambda make: make(2, 3, 2, 2, 20, 30).permute(0, 1, 4, 2, 5, 3),
    "ten dimensions": lambda make: make(*[3] * 10).permute(*range(9, -1, -1)),
}
without_values = partial(torch.empty, device="meta")


def job(number, tensor):
    plan = DigestPlan(SITE, Form("float32", tuple(tensor.shape)), 4, 0)
    return tables.DigestJob(number, plan, None if tensor.is_contiguous() else tensor.stride(), 0, None, True)


@pytest.mark.parametrize(
    ("kernel", "layout"),
    [
        ("digest_interleaved", channels_last(128, 256, 56, 56)),
        ("digest_interleaved", channels_last(128, 1024, 14, 14)),
        ("digest_interleaved", channels_last(32, 128, 128, 128)),
        ("digest_interleaved", lambda make: make(8192, 8192).T),
        ("digest_strided", channels_last(1, 16, 300, 300)),  # too few planes to keep a GPU busy
        ("digest_strided", channels_last(512, 512, 3, 3)),
        ("digest_strided", channels_last(128, 3, 224, 224)),
        ("digest_strided", LAYOUTS["attention heads"]),
        ("digest_runs", LAYOUTS["padded rows"]),
    ],
)
def test_each_layout_goes_to_the_kernel_that_is_made_for_it(kernel, layout):
    (table,) = tables.tables([job(0, layout(without_values))], H200)
    assert table.kernel == kernel


@pytest.mark.parametrize("limit", [48 << 10, 64 << 10, 99 << 10, 163 << 10, H200.shared_limit])
def test_no_gpu_is_asked_for_more_shared_memory_than_it_has(limit):
    for side in (14, 56, 112, 224):
        (table,) = tables.tables([job(0, channels_last(64, 256, side, side)(without_values))], GpuSize(80, limit))
        assert table.shared_bytes + interleaved.DECLARED_SHARED <= limit


def test_every_tensor_of_a_model_is_in_one_of_a_few_launches_that_fit_an_argument():
    tensors = [torch.empty(size, device="meta") for size in [1, 768, 768 * 768, 30522 * 768] * 60]
    tensors += [LAYOUTS["weights"](torch.empty)] * 30
    found = list(tables.tables([job(number, tensor) for number, tensor in enumerate(tensors)], H200))
    assert [table.kernel for table in found] == ["digest_many"] * 3 + ["digest_strided"] * 2
    assert sorted(number for table in found for number in table.numbers) == list(range(len(tensors)))
    assert max(32 + 8 * len(table.numbers) + len(table.tail) for table in found) <= 4096


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float64", "int8"])
@pytest.mark.parametrize("by_planes", ["wherever it can", "as on a small GPU", "never"])
def test_every_layout_has_the_digest_and_sketch_of_its_row_major_values(monkeypatch, dtype, by_planes):
    monkeypatch.setattr(interleaved, "_LEAVES_A_TURN", LEAF if by_planes == "never" else 0)
    if by_planes == "as on a small GPU":
        pretend_small_gpu(monkeypatch)

    def make(*shape):
        return torch.randn(shape, device="cuda").mul(30).to(getattr(torch, dtype))

    tensors = [layout(make) for layout in LAYOUTS.values()]
    entries = in_one_launch(tensors)
    assert dict(zip(LAYOUTS, entries[1::4], strict=True)) == dict(zip(LAYOUTS, map(reference, tensors), strict=True))
    for sketch, tensor in zip(entries[3::4], tensors, strict=True):
        check(sketch, tensor)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("side", [7, 14, 56])
def test_all_the_thread_blocks_that_a_gpu_runs_at_once_pass_their_leaves_on(monkeypatch, dtype, side):
    monkeypatch.setattr(interleaved, "_LEAVES_A_TURN", 0)
    tensor = channels_last(600_000 // side**2, 200, side, side)(partial(torch.randn, dtype=dtype, device="cuda"))
    (expected,) = digested([tensor.contiguous()], room=1 << 20)
    for found in digested([tensor] * 3, room=1 << 20):
        assert (found.digest, found.kept) == (expected.digest, expected.kept)


def resized(tensor):
    tensor.data = tensor.data.flatten()[:-1]


CHANGES = {
    "values": lambda tensors: tensors[2].add_(1),
    "tensor": lambda tensors: tensors.__setitem__(0, tensors[0] + 1),
    "shape": lambda tensors: tensors.__setitem__(0, tensors[0].view(4, 6)),
    "size": lambda tensors: resized(tensors[0]),
    "dtype": lambda tensors: tensors.__setitem__(0, tensors[0].view(torch.int32)),
    "to strided": lambda tensors: tensors.__setitem__(0, tensors[0].as_strided((6, 4), (1, 6))),
    "other strides": lambda tensors: tensors.__setitem__(3, tensors[3].as_strided((5, 3), (1, 4))),
    "to contiguous": lambda tensors: tensors.__setitem__(3, tensors[3].contiguous()),
    "to the host": lambda tensors: tensors.__setitem__(0, tensors[0].cpu()),
    "gone": lambda tensors: tensors.__setitem__(0, None),
    "moved up": lambda tensors: tensors.insert(0, tensors.pop(1)),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_a_list_that_is_digested_again_shows_any_change(device, keep, change):
    tensors = [torch.randn(6, 4, device=device), None, torch.randn(LEAF, device=device), torch.randn(3, 5).to(device).T]
    taps, digester = TensorList([Tap(SITE) for _ in tensors]), Digester(whole_limit=1 << 20)
    digester.use_torch(torch)
    digester.want_sketches(True)
    for step in range(7):
        if step == 4:
            CHANGES[change](tensors)
        entries, digester.room = [], 1 << 20
        taps.digest(digester, tensors, keep, entries)
        digester.synchronize()
        assert digester.settle(entries)
        present = [tensor for tensor in tensors if tensor is not None]
        assert entries[1::4] == list(map(reference, present))
        assert entries[2::4] == [logical_bytes(tensor) if keep else None for tensor in present]
        assert digester.room == (1 << 20) - keep * sum(tensor.numel() * 4 for tensor in present)
        part_sketches(entries)
        check(entries[-5], tensors[2])


@pytest.mark.cuda
def test_a_list_is_not_read_once_its_storage_is_freed_or_its_values_are_lazily_negated():
    pairs = torch.randn(9, dtype=torch.complex64, device="cuda")
    tensors, notes = [torch.ones(LEAF, device="cuda")[4096:], pairs.imag], []
    taps, digester = TensorList([Tap(SITE), Tap(SITE)]), Digester(tell=notes.append)
    digester.use_torch(torch)

    def digests():
        for entries in ([], [], []):
            taps.digest(digester, tensors, False, entries)
            digester.synchronize()
            assert digester.settle(entries)
        return entries[1::4]

    assert digests() == [reference(tensor.clone()) for tensor in tensors]
    tensors[1] = pairs.conj().imag
    assert digests()[1] == reference(-pairs.imag)
    tensors[0].untyped_storage().resize_(0)
    assert digests() == [reference(-pairs.imag)]
    assert {note.slug for note in notes} == {"unreadable-tensor"}


def test_torchs_test_of_likeness_sees_every_change_that_would_need_another_batch():
    digester = Digester()
    digester.use_torch(torch)
    tensor = torch.randn(6, 4, dtype=torch.complex64).imag
    are_alike = digester.names.likeness_test([tensor, torch.ones(2)])
    assert are_alike(torch.randn(6, 4, dtype=torch.complex64).imag, torch.zeros(2))
    others = [tensor[:5], tensor.contiguous(), tensor.view(torch.int32), tensor._neg_view(), tensor.to_sparse(), None]
    others += [torch.empty_strided((6, 4), (8, 2), device="meta"), torch.nn.Parameter(tensor, requires_grad=False)]
    assert [are_alike(other, torch.zeros(2)) for other in others] == [False] * len(others)
