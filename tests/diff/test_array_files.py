import io
import json
import random
import zipfile
from pathlib import Path

import numpy as np
import pytest

from reprotrack.diff.array_files import compare_array_files
from reprotrack.diff.arrays import read_arrays
from reprotrack.errors import ReprotrackError
from reprotrack.numerics.difference import Tolerance
from tests.support.made_up_runs import nudged

GRID = np.arange(1, 13, dtype=np.float32).reshape(3, 4)


def save_safetensors(path, header, data):
    text = json.dumps(header).encode()
    Path(path).write_bytes(len(text).to_bytes(8, "little") + text + data)


def npy_bytes(array):
    stream = io.BytesIO()
    np.save(stream, array)
    return stream.getvalue()


def test_byte_order_layout_and_container_do_not_matter():
    from safetensors.numpy import save_file

    np.savez("a.npz", x=GRID)
    np.savez_compressed("b.npz", x=np.asfortranarray(GRID.astype(">f4")))
    np.save("c.npy", np.asfortranarray(GRID))
    save_file({"x": GRID}, "d.safetensors", metadata={"by": "test"})
    for other in ("b.npz", "c.npy", "d.safetensors"):
        assert compare_array_files("a.npz", other).verdict == "identical"
        assert np.array_equal(next(iter(read_arrays(other).values())).to_numpy(), GRID)


@pytest.mark.parametrize(
    "array",
    [np.float16(2), np.zeros((0, 3)), np.array([True]), np.array([1 + 2j], ">c8"), np.array([2**63], np.uint64)],
)
def test_unusual_arrays_are_read_as_saved(array):
    np.save("a.npy", array)
    read = read_arrays("a.npy")["array"]
    assert (read.dtype, read.shape, read.to_numpy().tolist()) == (array.dtype.name, array.shape, array.tolist())


def test_each_differing_array_is_a_site():
    np.savez("a.npz", same=GRID, text=np.array(["a"]), sums=GRID, turned=GRID)
    np.savez("b.npz", turned=GRID.reshape(4, 3), sums=nudged(GRID, 3), text=np.array(["a"]), same=GRID)
    result = compare_array_files("a.npz", "b.npz")
    assert (result.verdict, result.first_divergence.site, result.first_divergence.max_ulp) == ("diverged", "sums", 3)
    assert [site.site for site in result.differing_sites] == ["sums", "turned"]
    assert "shapes differ" in compare_array_files("a.npz", "b.npz", tolerance=Tolerance(ulp=3)).reason


def test_bfloat16_is_measured_in_its_own_ulp():
    header = {"w": {"dtype": "BF16", "shape": [2], "data_offsets": [0, 4]}}
    save_safetensors("a.safetensors", header, np.uint16([0x3F80, 0x4000]).tobytes())
    save_safetensors("b.safetensors", header, np.uint16([0x3F82, 0x4000]).tobytes())
    assert read_arrays("a.safetensors")["w"].to_numpy().tolist() == [1, 2]
    verdicts = [
        compare_array_files("a.safetensors", "b.safetensors", tolerance=Tolerance(ulp=n)).verdict for n in (1, 2)
    ]
    assert verdicts == ["diverged", "within_tolerance"]


def test_other_names_or_no_values_are_inconclusive():
    np.savez("a.npz", x=GRID, y=GRID)
    np.savez("b.npz", x=GRID)
    np.savez("empty.npz")
    assert "only the baseline has y" in compare_array_files("a.npz", "b.npz").reason
    assert compare_array_files("empty.npz", "empty.npz").verdict == "inconclusive"


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def test_objects_are_refused_without_being_unpickled():
    np.savez("a.npz", x=np.array([Trap()]))
    with pytest.raises(ReprotrackError, match="unpickled"):
        read_arrays("a.npz")
    assert not Path("unpickled").exists()


def test_forged_shapes_are_refused():
    Path("a.npy").write_bytes(npy_bytes(GRID).replace(b"(3, 4), }" + b" " * 12, b"(3000000000000, 4), }"))
    save_safetensors("a.safetensors", {"w": {"dtype": "F32", "shape": [1 << 40], "data_offsets": [0, 4]}}, b"1234")
    for name in ("a.npy", "a.safetensors"):
        with pytest.raises(ReprotrackError, match="needs more bytes than the file has"):
            read_arrays(name)


def test_a_zip_bomb_is_refused_before_it_is_unpacked(monkeypatch):
    np.savez_compressed("a.npz", x=np.zeros(1 << 20))
    assert read_arrays("a.npz")["x"].shape == (1 << 20,)
    monkeypatch.setattr("reprotrack.diff.arrays.FREE_BYTES", 1 << 20)
    monkeypatch.setattr(zipfile.ZipFile, "open", None)
    with pytest.raises(ReprotrackError, match="claim to unpack"):
        read_arrays("a.npz")


@pytest.mark.parametrize("name", ["a.npz", "packed.npz", "a.npy", "a.safetensors"])
@pytest.mark.parametrize("flips", [200, pytest.param(800, marks=pytest.mark.slow)])
def test_damage_gives_an_error_and_never_a_crash(name, flips):
    np.savez("a.npz", x=GRID)
    np.savez_compressed("packed.npz", x=GRID)
    np.save("a.npy", GRID)
    save_safetensors("a.safetensors", {"x": {"dtype": "F32", "shape": [3, 4], "data_offsets": [0, 48]}}, GRID.tobytes())
    content, chance = Path(name).read_bytes(), random.Random(3)
    for size in range(len(content)):
        Path("cut").write_bytes(content[:size])
        with pytest.raises(ReprotrackError):
            read_arrays("cut")
    refused = 0
    for _ in range(flips):
        damaged = bytearray(content)
        damaged[chance.randrange(len(content))] ^= 1 << chance.randrange(8)
        Path("flipped").write_bytes(damaged)
        try:
            result = compare_array_files(name, "flipped")
        except ReprotrackError:
            refused += 1
        else:
            assert result.verdict != "diverged" or not name.endswith(".npz")  # only a zip has a checksum
    assert refused > flips // 8
