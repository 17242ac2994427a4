import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from reprotrack.numerics.digest import LEAF, digest_bytes
from reprotrack.numerics.dtypes import DTYPES
from reprotrack.observed.torch.digester import Digester
from reprotrack.observed.torch.taps import SAMPLE, Tap
from reprotrack.observed.torch.tensors import DigestQueue, digest_tensors
from reprotrack.schema.sites import Site, sample_stride

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
SIZES = st.one_of(st.integers(1, 3000), st.integers(LEAF - 1100, LEAF + 1100), st.integers(LEAF, 4 * LEAF))


def noise(size, seed=0):
    return np.random.default_rng(seed).integers(0, 256, size, dtype=np.uint8)


def random_tensor(dtype, *shape):
    raw = torch.from_numpy(noise(int(np.prod(shape)) * DTYPES[dtype].itemsize))
    return (raw & 1 if dtype == "bool" else raw).view(getattr(torch, dtype)).reshape(shape)


def logical_bytes(tensor):
    """Through numpy's indexing, which shares nothing with the code under test."""
    size = tensor.element_size()
    storage = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage().cpu()).numpy()
    strides = [stride * size for stride in tensor.stride()]
    start = storage[tensor.storage_offset() * size :]
    return np.lib.stride_tricks.as_strided(start, (*tensor.shape, size), (*strides, 1)).tobytes()


def reference(tensor):
    return digest_bytes(logical_bytes(tensor), str(tensor.dtype)[6:], tensor.shape)


def bytes_digest(data):
    return digest_bytes(data.tobytes(), "uint8", data.shape)


@given(SIZES, st.data(), st.booleans())
def test_any_flipped_bit_alters_the_digest(size, data, zeros):
    before = np.zeros(size, np.uint8) if zeros else noise(size)
    after = before.copy()
    after[data.draw(st.integers(0, size - 1))] ^= 1 << data.draw(st.integers(0, 7))
    assert bytes_digest(after) != bytes_digest(before)


@given(SIZES, st.sampled_from([1, 2, 4, 8, 64, 1024, LEAF]), st.data())
def test_any_swap_alters_the_digest(count, width, data):
    before = noise(max(2, count // width) * width).reshape(-1, width)
    i, j = (data.draw(st.integers(0, len(before) - 1)) for _ in "ij")
    assume((before[i] != before[j]).any())
    after = before.copy()
    after[[i, j]] = before[[j, i]]
    assert bytes_digest(after) != bytes_digest(before)


def test_every_shape_and_dtype_of_the_same_bytes_has_its_own_digest():
    data = bytes(96)
    digests = [
        digest_bytes(data, name, shape)
        for name, dtype in DTYPES.items()
        for count in [96 // dtype.itemsize]
        for shape in [(count,), (1, count), (count, 1), (2, count // 2), (count // 2, 2, 1)]
    ]
    assert len(set(digests)) == len(digests)


def views(base):
    yield base
    yield base[1]
    yield base[0, 0, 0, 0]
    yield base[:0]
    yield base.flatten()[1:]
    yield base.flatten()[3:1030]
    yield base.permute(0, 2, 3, 1)
    yield base[:, 1::2, :, 2:]
    yield base[..., 5]
    yield base[:1].expand(4, -1, -1, -1)
    yield base.flatten()[:1].expand(300)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_tensor_has_the_digest_of_its_row_major_bytes(device, dtype):
    base = random_tensor(dtype, 3, 8, 67, 53)
    tensors = list(views(base.view(torch.uint8).to(device).view(base.dtype)))
    queue = DigestQueue()
    for _ in range(2):  # the second time takes the cached path
        assert queue.submit(tensors).result() == [reference(view) for view in views(base)]
    assert not queue.notes


@pytest.mark.parametrize("device", DEVICES)
def test_many_tensors_of_every_awkward_size(device):
    sizes = [*range(1, 40), *range(1000, 1050), *range(LEAF - 20, LEAF + 20), *range(1024, 3 * LEAF, 1024)]
    data = torch.from_numpy(noise(3 * LEAF + 16))
    moved = data.to(device)
    queue = DigestQueue()
    for offset in (0, 0, 4, 1):
        expected = [reference(data[offset : offset + size]) for size in sizes]
        assert queue.submit([moved[offset : offset + size] for size in sizes]).result() == expected


@pytest.mark.parametrize("device", DEVICES)
def test_memory_format_and_lazy_conjugation_do_not_matter(device):
    image, z = torch.randn(2, 5, 7, 3, device=device), torch.randn(9, dtype=torch.complex64, device=device)
    same = [image.contiguous(memory_format=torch.channels_last), z.conj(), z.conj().imag, torch.nn.Parameter(image)]
    assert digest_tensors(same) == digest_tensors([image, z.conj().resolve_conj(), -z.imag, image])
    assert digest_tensors([z]) != digest_tensors([z.conj()])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "convert",
    [
        torch.Tensor.to_sparse,
        torch.Tensor.to_sparse_csr,
        torch.Tensor.to_sparse_csc,
        lambda x: torch.nested.nested_tensor([x[0], x[1, :2]]),
        lambda x: torch.nested.nested_tensor([x[0], x[1, :2]], layout=torch.jagged),
    ],
)
def test_sparse_and_nested_tensors_show_a_changed_value(device, convert):
    a = torch.eye(3, device=device)
    b = a.clone()
    b[1, 1] = 2
    first, again, changed = digest_tensors([convert(a), convert(a.clone()), convert(b)])
    assert first == again != changed


def test_freed_storage_is_reported_and_not_read():
    queue, tensor = DigestQueue(), torch.ones(1 << 20)[4096:]
    queue.submit([tensor])
    tensor.untyped_storage().resize_(0)
    queue.submit([tensor])
    assert [note.slug for note in queue.notes] == ["unreadable-tensor"]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", ["uint8", "bfloat16", "float32", "float64", "complex128"])
def test_small_tensors_are_kept_whole_and_large_ones_sampled(device, dtype):
    base = random_tensor(dtype, 700, 512)
    digester, entries = Digester(whole_limit=100_000), []
    digester.use_torch(torch)
    digester.room = 1 << 20
    cuts = [lambda x: x[:9], lambda x: x[:9].T, lambda x: x, lambda x: x.T]
    digester.digest([(Tap(Site("watch", "x")), cut(base.to(device))) for cut in cuts], True, entries)
    digester.synchronize()
    assert digester.settle(entries)
    for cut, kept in zip(cuts, entries[2::4], strict=True):
        elements = np.frombuffer(logical_bytes(cut(base)), f"V{base.element_size()}")
        if elements.nbytes > 100_000:
            elements = elements[:: sample_stride(len(elements), SAMPLE)][:SAMPLE]
        assert kept == elements.tobytes()


@pytest.mark.cuda
def test_a_tensor_over_4_gib_has_the_same_digest_on_both_devices():
    big = torch.randint(256, ((4 << 30) + 70_001,), dtype=torch.uint8, device="cuda")
    (before,) = digest_tensors([big])
    assert [before] == digest_tensors([big.cpu()])
    assert digest_tensors([big[::2]]) == digest_tensors([big[::2].contiguous()])
    big[-1] ^= 1
    assert digest_tensors([big]) != [before]


@pytest.mark.cuda
def test_digests_follow_the_current_stream_and_survive_page_reuse():
    queue, stream, tickets = DigestQueue(), torch.cuda.Stream(), []
    with torch.cuda.stream(stream):
        x = torch.zeros(1 << 28, device="cuda")
        for round in range(400):
            tickets.append(queue.submit([x.fill_(round % 2)]))
            if round % 50 == 49:
                tickets = [t if isinstance(t, list) else t.result() for t in tickets]
    expected = [digest_tensors([torch.full((1 << 28,), float(value))]) for value in (0, 1)]
    assert tickets == expected * 200
