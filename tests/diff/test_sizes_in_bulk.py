"""Many steps measured at once give what each tensor gives when it is measured alone."""

import math
from dataclasses import astuple

import numpy as np
import pytest
import torch

from reprotrack.diff.align import trace_pairs
from reprotrack.diff.compare import compare_records
from reprotrack.diff.growth import Growth
from reprotrack.diff.measure import measure
from reprotrack.diff.sizes import BatchSizes
from reprotrack.errors import DamagedRecord
from reprotrack.numerics.digest import digest_bytes
from reprotrack.numerics.dtypes import DTYPES
from reprotrack.numerics.l2 import l2_error
from reprotrack.observed.recorder.row_sketches import RowSketcher, UnwrittenRow
from reprotrack.observed.torch.taps import DigestPlan
from reprotrack.report.charts import site_map
from reprotrack.schema.record import open_record
from reprotrack.schema.sites import Form, Site, sample_stride
from reprotrack.schema.trace_format import ENDS_STEP, trace_path
from reprotrack.schema.trace_writer import TraceWriter
from tests.support.records import SKETCHER, write_record

STEPS = 40
ROW = 20  # entries; so a step has two rows, and the weights are in both
SITES = [
    (Site("forward", "inner", detail=True), "float32"),
    *((Site("forward", "net", f"[{n}]"), kind) for n, kind in enumerate(["bfloat16", "int64", *["float32"] * 3])),
    *[(Site("loss", "loss"), "float32")] * 2,
    *((Site("gradient", kind), kind) for kind in ("float64", "complex64", "float16")),
    *((Site("parameter", f"w{n}"), "float32") for n in range(18)),
]


def tensors_of(step, side):
    """Both runs draw the same, and then the candidate strays."""
    shared, own = np.random.default_rng(step), np.random.default_rng([step, side])
    for site, dtype in SITES:
        values = shared.normal(size=1 if site.phase == "loss" else 12 + 4 * (step % 2)) * 100
        if shared.random() < 0.03:
            values[-1] = shared.choice([math.nan, math.inf])
        if side and step > 2 and own.random() < 0.9:
            values[own.integers(len(values))] *= own.choice([1.1, -1, math.inf], p=[0.8, 0.19, 0.01])
        if side and site.name == "float16" and step % 7 == 3:
            dtype = "float32"
        if side and site.name == "w0" and step % 9 == 4:
            values = values[1:]
        yield site, torch.from_numpy(values).to(getattr(torch, dtype))
    calls = [torch.ones(3)]
    if side and step in (20, 26, 28):  # one more call, which only the digests can place
        calls.insert(step == 26, torch.zeros(3))
    yield from ((Site("watch", "probe"), call) for call in calls)


def write(folder, side, keeps, budget):
    """`keeps` gives how many elements of each tensor are kept in a step."""
    folder = write_record(folder, [])
    run_id = open_record(folder).info.id
    trace_path(folder, "0").unlink()
    writer, sketcher, known = TraceWriter(folder, "0", run_id), RowSketcher(budget), {}
    for step in range(STEPS):
        entries = []
        for site, tensor in tensors_of(step, side):
            form = Form(str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape))
            plan = known.setdefault((site, form), DigestPlan(site, form, DTYPES[form.dtype].itemsize, 0))
            elements = tensor.view(torch.uint8).numpy().reshape(form.numel, -1)
            count = min(keeps(step), form.numel)
            kept = elements[:: sample_stride(form.numel, count)][:count].tobytes() or None
            sketch = bytearray(SKETCHER.sketch(elements.tobytes(), form.dtype))
            entries.append((plan, digest_bytes(elements.tobytes(), form.dtype, form.shape), kept, sketch))
        for row, flags in (entries[:ROW], 0), (entries[ROW:], ENDS_STEP):
            plans, digests, kept, sources = zip(*row, strict=True)
            ((block, own),) = sketcher.sketch(SKETCHER, [UnwrittenRow(step, plans, kept, sources)])
            block = b"" if side and flags and step % 10 == 9 else block
            writer.append(step, plans, digests, kept, flags=flags, seconds=0, loss=1.0, block=block, sketches=own)
    writer.close()
    return open_record(folder)


KEEPING = {
    "whole": [(lambda step: 16, 1 << 20)] * 2,
    "sums alone": [(lambda step: 0, 0)] * 2,
    "samples without sketches": [(lambda step: 4, 0), (lambda step: 3 + step % 3, 0)],
    "some of each": [(lambda step: (16, 4, 0)[step % 3], 1 << 21), (lambda step: (16, 0, 5, 0, 4)[step % 5], 1 << 20)],
}


@pytest.fixture(scope="module", params=KEEPING)
def traces(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    records = [write(folder / str(side), side, *keeping) for side, keeping in enumerate(KEEPING[request.param])]
    return trace_pairs(*records)[0]


def about(expected):
    if isinstance(expected, list | tuple):
        return type(expected)(map(about, expected))
    return pytest.approx(expected, rel=1e-12, abs=0, nan_ok=True) if isinstance(expected, float) else expected


def test_each_tensor_has_the_size_that_it_has_alone(traces):
    seen = []
    for batch in traces.batches(np.arange(STEPS)):
        sizes = BatchSizes(batch)
        sizes.measure(l2=batch.unequal, ulp=batch.unequal)
        for line, number in enumerate(batch.baseline.numbers.tolist()):
            step = traces.step(number)
            assert [places.tolist() for places in batch.pairing] == [places.tolist() for places in step.pairing]
            for pair in step.differing.tolist():
                alone = measure(step, pair)
                (error,) = sizes.l2.take((line, [pair])).listed()
                assert (error and astuple(error)) == about(alone.l2 and astuple(alone.l2))
                assert (sizes.max_ulp[line, pair] if sizes.has_ulp[line, pair] else None) == alone.max_ulp
                assert sizes.has_values[line, pair] == (alone.difference is not None)
                seen.append(number)
    assert set(seen) == set(range(3, STEPS))


def test_steps_whose_tensors_differ_only_in_shape_are_one_batch(traces):
    """Inputs that are padded to their longest item would otherwise be measured step by step."""
    (batch,) = traces.batches(np.array([4, 5, 6]))
    assert [outline.at(0)[1].shape for outline in batch.baseline.outlines] == [(12,), (16,), (12,)]
    assert (~batch.comparable).sum(1).tolist() == [1, 0, 0]


def test_steps_with_a_site_of_their_own_are_one_batch_and_keep_their_rows(tmp_path):
    """A model that builds its loss module inside `forward` would otherwise be measured step by step."""

    def run(value, names):
        steps = [[(Site("forward", name), np.float32([value]))] for name in names]
        return open_record(write_record(tmp_path / str(value), steps))

    records = run(1, "abcdef"), run(2, "abcxef")
    batches = trace_pairs(*records)[0].batches(np.arange(1, 5))
    assert [batch.baseline.numbers.tolist() for batch in batches] == [[1, 2, 4], [3]]
    found = compare_records(*records).site_map
    seen = {
        name: [(step, cell.state) for step, cell in enumerate(row) if cell.state != "absent"]
        for (_, name), row in zip(found.sites, found.cells, strict=True)
    }
    differing = {name: [(step, "differs")] for step, name in enumerate("abcdef")}
    assert seen == differing | {name: [(3, "one-sided")] for name in "dx"}


def test_a_false_hash_is_found_in_any_step_of_a_batch(tmp_path):
    site = Site("forward", "net")
    baseline, candidate = (
        open_record(write_record(tmp_path / str(value), [[(site, np.float32([value]))]] * 6)) for value in (1, 2)
    )
    candidate.traces["0"].steps["hash"][3] = baseline.traces["0"].steps["hash"][3]
    with pytest.raises(DamagedRecord, match="the hash of step 3 "):
        trace_pairs(baseline, candidate)[0].batches(np.arange(6))


def plain_joint_error(step, phase):
    pairs = [pair for pair in step.in_phase(phase) if not step.entries(pair)[0].site.detail and step.unequal[pair]]
    errors = [measure(step, pair).l2 for pair in pairs]
    if len(errors) > 16 or not all(error and error.source in ("values", "sketch") for error in errors):
        errors = set(step.alone.summed_errors.take((0, pairs)).listed())  # a group's error counts once
    if any(error and math.isnan(error.error) for error in errors):
        return math.nan
    if None in errors:
        return None
    return math.hypot(*(each.error for each in errors)) / (math.hypot(*(each.norm for each in errors)) or 1)


def test_a_steps_figures_are_those_of_its_tensors(traces):
    points = list(Growth(traces).points(np.arange(STEPS)))
    assert [point.step for point in points] == list(range(STEPS))
    for point in points:
        step = traces.step(point.step)
        errors = [plain_joint_error(step, phase) for phase in ("forward", "gradient", "parameter")]
        assert [point.output_error, point.gradient_error, point.weight_error] == about(errors)
        ulps = [measure(step, pair).max_ulp for pair in step.in_phase("forward")[1:] if step.unequal[pair]]
        assert point.max_ulp == (max((ulp for ulp in ulps if ulp is not None), default=None) if ulps else 0)
        assert point.differing_sites == len(step.differing)
        losses = [tensor.item() for site, tensor in tensors_of(point.step, 1) if site.phase == "loss"]
        assert (point.candidate_loss, point.candidate_losses) == about((sum(losses), 2))


def test_no_bit_of_a_figure_depends_on_the_steps_measured_with_it(traces):
    """Otherwise a curve that is logged again would get second points."""
    growth = Growth(traces)
    one_by_one = [next(growth.points(np.array([step]))) for step in range(STEPS)]
    assert repr(list(growth.points(np.arange(STEPS)))) == repr(one_by_one)


@pytest.mark.parametrize("scale", [1e-300, 1.0, 1e300])
def test_a_tensor_of_several_tiles_has_its_error_at_any_scale(scale):
    baseline, candidate = np.random.default_rng(0).normal(size=(2, 70_000))
    expected = np.linalg.norm(baseline[1:] - candidate[1:]) * scale, np.linalg.norm(baseline[1:]) * scale
    baseline[0] = candidate[0] = math.inf
    found = l2_error(baseline * scale, candidate * scale, "float64", "float64")
    assert (found.error, found.norm) == about(expected)


def test_steps_that_are_all_nan_share_a_patch_of_the_map(tmp_path):
    site = Site("forward", "net")
    records = [
        open_record(write_record(tmp_path / str(value), [[(site, np.float32([value]))]] * 5)) for value in (1, math.nan)
    ]
    (row,) = site_map(compare_records(*records)).rows
    assert [(patch.shade, patch.width) for patch in row.patches] == [("nonfinite", 5)]
