import numpy as np
import pytest

import reprotrack
from reprotrack.diff import frames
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
    result = reprotrack.compare(a.folder, b.folder)
    assert result.suspects[["id", "baseline", "candidate"]].values.tolist() == [["arg.smoothing", "1", "2"]]
    assert result.growth["loss_ulp"].tolist() == [0, 5, 0]
    assert result.growth.to_dict("records") == result.to_dict()["growth"]
    assert "reason" in reprotrack.compare(a.folder, a.folder).suspects


def test_a_large_distance_beside_a_missing_one_stays_exact():
    a, b = (opened([[(LOSS, np.float64(value))], [(LOSS, np.float64("nan"))]]) for value in (0.0, 1.0 + 2**-52))
    assert reprotrack.compare(a.folder, b.folder).growth["loss_ulp"][0] == 0x3FF0000000000001
