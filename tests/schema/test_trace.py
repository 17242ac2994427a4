import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reprotrack.errors import ReprotrackError
from reprotrack.schema import limits, trace_writer
from reprotrack.schema.record import open_record
from reprotrack.schema.run import new_run_id
from reprotrack.schema.sites import Form, Site
from reprotrack.schema.trace import Trace
from reprotrack.schema.trace_format import ENDS_STEP
from reprotrack.schema.trace_writer import Slot, TraceWriter
from tests.support.records import write_record

SLOTS = [Slot(Site(phase, "é\udcff"), Form("float32", (2,))) for phase in ("input", "forward", "generator")]


@given(st.lists(st.tuples(st.sampled_from(SLOTS), st.integers(0, 2**64 - 1)), min_size=1), st.data())
def test_where_a_step_is_cut_changes_nothing(tmp_path_factory, entries, data):
    folder, run_id = tmp_path_factory.mktemp("cut"), new_run_id()
    slots, digests = zip(*entries, strict=True)
    for key, cut in (("0", None), ("1", data.draw(st.integers(0, len(slots))))):
        writer = TraceWriter(folder, key, run_id)
        if cut is not None:
            writer.append(0, slots[:cut], digests[:cut], flags=0)
            writer.flush()
        writer.append(0, slots[cut:], digests[cut:], flags=ENDS_STEP)
        writer.close()
    whole, pieces = Trace(folder, "0", run_id), Trace(folder, "1", run_id)
    assert (whole.hash, list(whole.entries(0))) == (pieces.hash, list(pieces.entries(0)))
    assert tuple(entry.digest for entry in whole.entries(0)) == digests


def test_ever_new_shapes_and_huge_steps_read_back(tmp_path, monkeypatch):
    monkeypatch.setattr(trace_writer, "_CACHED_SLOTS", 20)
    run_id, count = new_run_id(), 2 * limits.BLOCK_SITES + 1
    writer = TraceWriter(tmp_path, "0", run_id)
    for step in range(100):
        writer.append(step, (SLOTS[0], Slot(SLOTS[1].site, Form("int8", (step,)))), (1, step))
    writer.append(100, (SLOTS[0],) * count, range(count), loss=0.5)
    writer.close()
    trace = Trace(tmp_path, "0", run_id)
    assert [list(trace.entries(step))[1].form.shape for step in range(100)] == [(step,) for step in range(100)]
    assert [(entry.call, entry.digest) for entry in trace.entries(100)] == [(n, n) for n in range(count)]
    assert trace.steps["loss"][100] == 0.5


def test_a_live_trace_can_be_followed(tmp_path):
    run_id = new_run_id()
    writer = TraceWriter(tmp_path, "0", run_id)
    trace = Trace(tmp_path, "0", run_id)
    for step in range(3):
        writer.append(step, (SLOTS[0],), (step,))
        writer.flush()
        trace.refresh()
        assert (len(trace.steps), trace.ended) == (step + 1, False)
    writer.close()
    trace.refresh()
    assert trace.ended


def slug_of(folder):
    with pytest.raises(ReprotrackError) as caught:
        open_record(folder)
    return caught.value.slug


def test_a_newer_format_is_named_as_such():
    path = write_record("run", [[(Site("input", "x"), 1.0)]]) / "run.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), "format": 3}))
    assert slug_of("run") == "newer-format"


@pytest.mark.parametrize("name", ["run.json", "facts.json", "trace-0.bin", "tensors/0-00000.safetensors"])
@pytest.mark.parametrize("replace", [os.mkfifo, lambda path: path.symlink_to(os.path.abspath("moved"))])
def test_links_and_pipes_are_refused(name, replace):
    path = write_record("run", [[(Site("input", "x"), 1.0)]]) / name
    path.rename("moved")
    replace(path)
    assert slug_of("run") == "damaged-record"


def test_another_runs_trace_is_refused():
    a, b = (write_record(name, [[(Site("input", "x"), 1.0)]], keep=False) for name in "ab")
    (a / "trace-0.bin").replace(b / "trace-0.bin")
    assert slug_of(b) == "damaged-record"


@pytest.mark.parametrize("depth", [limits.JSON_NESTING + 1, 1_000_000])
def test_deep_nesting_is_refused(depth):
    path = write_record("run", [[(Site("input", "x"), 1.0)]]) / "facts.json"
    path.write_text('{"format": 1, "facts": ' + "[" * depth + "]" * depth + "}")
    with pytest.raises(ReprotrackError, match="nests deeper"):
        open_record("run")
