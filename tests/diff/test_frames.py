import numpy as np
import pytest

from reprotrack.diff import frames
from reprotrack.diff.compare import compare_records
from reprotrack.errors import ReprotrackError
from reprotrack.schema.facts import Fact
from tests.support.made_up_runs import LOSS, changed, nudged, opened, training


def test_a_record_as_frames():
    record = opened(training(3), [Fact("gpu.model", "environment", None, "no driver")])
    assert frames.steps_frame(record)["loss"].tolist() == [dict(step)[LOSS] for step in training(3)]
    sites = frames.sites_frame(record, -1)
    assert sites[["step", "phase", "site", "shape"]].values.tolist()[1] == [2, "forward", "fc", (6,)]
    assert frames.facts_frame(record)["unknown"].tolist() == ["no driver"]
    with pytest.raises(ReprotrackError, match="no step 3"):
        frames.sites_frame(record, 3)


def test_a_comparison_as_frames():
    def side(run, value):
        return opened(run, [Fact("arg.smoothing", "config", value), Fact("host.name", "environment", value)])

    a, b = side(training(3), "1"), side(changed(training(3), 1, LOSS, lambda array: nudged(array, 5)), "2")
    result = compare_records(a, b)
    assert frames.suspects_frame(result)["id"].tolist() == ["arg.smoothing"]
    assert frames.suspects_frame(result, folded=True)["folded"].tolist() == [False, True]
    assert frames.growth_frame(result)["loss_ulp"].tolist() == [0, 5, 0]
    assert frames.every_step_frame(a, b).equals(frames.growth_frame(result))
    assert "reason" in frames.suspects_frame(compare_records(a, a))


def test_a_large_distance_beside_a_missing_one_stays_exact():
    a, b = (opened([[(LOSS, np.float64(value))], [(LOSS, np.float64("nan"))]]) for value in (0.0, 1.0 + 2**-52))
    assert frames.every_step_frame(a, b)["loss_ulp"][0] == 0x3FF0000000000001
