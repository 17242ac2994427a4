"""Whatever happens to a record, the answer is an error, "inconclusive", or still the true one."""

import json
import random
import shutil
import struct
import zlib
from pathlib import Path

import pytest
from xxhash import xxh3_64_intdigest

from reprotrack.api.inspecting import shown_run
from reprotrack.diff.compare import compare_records
from reprotrack.errors import ReprotrackError
from reprotrack.numerics.difference import Tolerance
from reprotrack.report.comparison import comparison_text
from reprotrack.report.plain import strict_json
from reprotrack.report.runs import run_text
from reprotrack.results.public_comparison import public_comparison
from reprotrack.schema.facts import Fact
from reprotrack.schema.record import open_record
from reprotrack.schema.sealed import write_sealed
from reprotrack.schema.trace_format import CHECKSUM, CHUNK, HEADER, ROW
from tests.support.made_up_runs import OUTPUT, changed, opened, training

FACTS = [Fact("arg.lr", "config", "0.1", changes=((2, "0.2"),), detail={"typed": "[]"})]
FILES = {"code.train.py": "import torch\nprint(torch.rand(1))\n", "file.c.yaml": "lr: 0.1\n"}
ODD_VALUES = [None, True, -1, 0, 1, 2**31, 2**64, 1e300, "", "x", "float64", "bool", "\x1b[2J", [], [[]], [0, 0], {}]


def verdict(baseline, folder, **options):
    try:
        candidate = open_record(folder)
        results = [compare_records(baseline, candidate, **options), compare_records(candidate, baseline, **options)]
        shown = shown_run(candidate)
        run_text(shown, everything=True)
        strict_json(shown)
    except ReprotrackError:
        return "error"
    for result in results:
        comparison_text(result, everything=True)
        strict_json(public_comparison(result))
    return results[0].verdict


@pytest.fixture
def pair():
    baseline, candidate = (opened({"0": training(3), "1": training(3)}, FACTS, FILES) for _ in range(2))
    assert verdict(baseline, candidate.folder) == "identical"
    return baseline, candidate.folder


def files(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def test_a_deleted_file(pair):
    baseline, folder = pair
    for path in files(folder):
        content = path.read_bytes()
        path.unlink()
        assert verdict(baseline, folder) in ("error", "inconclusive"), path
        path.write_bytes(content)


def test_a_truncated_file(pair):
    baseline, folder = pair
    for path in files(folder):
        content = path.read_bytes()
        for size in {*range(0, len(content), 13), *range(max(0, len(content) - 10), len(content))}:
            path.write_bytes(content[:size])
            assert verdict(baseline, folder) in ("error", "inconclusive"), (path, size)
        path.write_bytes(content)


def test_a_flipped_bit(pair):
    baseline, folder = pair
    chance = random.Random(1)
    for path in files(folder):
        content = path.read_bytes()
        for _ in range(80):
            damaged = bytearray(content)
            damaged[chance.randrange(len(content))] ^= 1 << chance.randrange(8)
            path.write_bytes(damaged)
            found = verdict(baseline, folder)
            # The last digit of a time can change without changing the number that it spells.
            harmless = found == "identical" and path.suffix == ".json" and json.loads(damaged) == json.loads(content)
            assert harmless or found in ("error", "inconclusive"), path
        path.write_bytes(content)


def mutated(value, chance):
    """One value somewhere inside is replaced or removed."""
    if not isinstance(value, dict | list) or not value or chance.random() < 0.1:
        return chance.choice(ODD_VALUES)
    copy = value.copy()
    key = chance.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
    if chance.random() < 0.1:
        del copy[key]
    else:
        copy[key] = mutated(copy[key], chance)
    return copy


def reseal(path, content, change):
    """Rewrites a one-chunk trace with a valid checksum."""
    sizes = CHUNK.unpack_from(content, HEADER.size)
    rows_at = HEADER.size + CHUNK.size + sizes[0]
    digests_at = rows_at + sizes[1] * ROW.size
    tables = json.loads(zlib.decompress(content[HEADER.size + CHUNK.size : rows_at]))
    parts = {"rows": bytearray(content[rows_at:digests_at]), "digests": bytearray(content[digests_at : -CHECKSUM.size])}
    parts["tables"] = tables
    change(parts)
    packed = zlib.compress(json.dumps(parts["tables"]).encode())
    chunk = CHUNK.pack(len(packed), *sizes[1:]) + packed + parts["rows"] + parts["digests"]
    header = content[: HEADER.size]
    path.write_bytes(header + chunk + CHECKSUM.pack(xxh3_64_intdigest(chunk, xxh3_64_intdigest(header))))


@pytest.mark.parametrize("forgeries", [100, pytest.param(400, marks=pytest.mark.slow)])
def test_forged_content_with_valid_checksums_never_hides_a_divergence_or_crashes(forgeries):
    baseline = opened(training(3), FACTS, FILES)
    run = changed(training(3), 1, OUTPUT, lambda array: -array)
    original = opened(run, [], {name: text + "x = 1\n" for name, text in FILES.items()}).folder
    chance, seen = random.Random(2), set()

    def forge(parts):
        if chance.random() < 0.7:
            parts["tables"] = mutated(parts["tables"], chance)
        else:
            parts["rows"][chance.randrange(len(parts["rows"]))] ^= 1 << chance.randrange(8)

    for _ in range(forgeries):
        shutil.rmtree("forged", ignore_errors=True)
        folder = Path(shutil.copytree(original, "forged"))
        path = folder / chance.choice(["trace-0.bin"] * 3 + ["run.json", "facts.json"])
        if path.suffix == ".bin":
            reseal(path, path.read_bytes(), forge)
        else:
            body = json.loads(path.read_text())
            del body["checksum"]
            body = mutated(body, chance)
            write_sealed(path, body if isinstance(body, dict) else {})
        seen.add(verdict(baseline, folder, tolerance=chance.choice([None, Tolerance(ulp=1)])))
    assert seen - {"inconclusive"} == {"error", "diverged"}


def test_a_step_hash_that_contradicts_its_digests_is_an_error(pair):
    baseline, folder = pair
    path = folder / "trace-0.bin"
    content = path.read_bytes()
    reseal(path, content, lambda parts: None)
    assert verdict(baseline, folder) == "identical"
    reseal(path, content, lambda parts: struct.pack_into("<Q", parts["rows"], ROW.size - 8, 7))
    assert verdict(baseline, folder) == "error"
    reseal(path, content, lambda parts: struct.pack_into("<Q", parts["digests"], 16, 7))
    assert verdict(baseline, folder) == "error"
