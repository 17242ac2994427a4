import shutil

import pytest

from reprotrack.audit.history import history, history_json
from reprotrack.errors import ReprotrackError
from reprotrack.report.history import history_text
from reprotrack.store import keys, tracking
from tests.support.commands import reprotrack, reprotrack_json


def test_spans_of_identical_bits_and_what_changed_between_them(audit, monkeypatch):
    audit(bless=True, reason="first")
    for scale, code in (("1", "1"), ("1", "0"), ("2", "0"), ("2", "0"), ("1", "0")):
        monkeypatch.setenv("SCALE", scale)
        monkeypatch.setenv("CODE", code)
        audit()
    shutil.rmtree(".reprotrack")  # as on another machine

    (job,) = reprotrack_json("history", "job", code=0)["jobs"]
    assert [(len(span["runs"]), span["same_as"]) for span in job["spans"]] == [(2, None), (2, None), (1, 1)]
    assert [run["status"] for run in job["incomplete"]] == ["failed"]
    changes = [span["change"]["suspects"][0] for span in job["spans"][1:]]
    assert [(fact["id"], fact["baseline"], fact["candidate"]) for fact in changes] == [
        ("env.SCALE", "1", "2"),
        ("env.SCALE", "2", "1"),
    ]

    text = reprotrack("history").stdout
    for phrase in ("5 runs in 3 spans", "first at step 2", "env.SCALE  1 → 2", "back to the bits of span 1", ": first"):
        assert phrase in text
    short = history_text(history_json(history(boundaries=1)), 1)
    assert "1 earlier span" in short
    assert "1 → 2" not in short
    assert history(suite="suite.yaml", boundaries=0) == history(suite="suite", boundaries=0)
    with pytest.raises(ReprotrackError, match='Did you mean "job"'):
        history("jbo")


def test_more_runs_than_a_page_are_read_whole_without_opening_one(project):
    """The runs have no files, so opening one would show as a problem."""
    labels = {"reprotrack.suite": "s", "reprotrack.job": "j", "reprotrack.platform": "p", keys.UPLOADED: "yes"}
    with tracking.connect() as store:
        experiment = store.experiment()
        for number in range(1010):
            own = {keys.ID: f"{number:032x}", keys.HASH: "old" if number < 1005 else "new"}
            store.create_run(experiment, f"run{number}", 1e9 + number, {**labels, **own})
    (timeline,) = history()
    assert [len(span.runs) for span in timeline.spans] == [1005, 5]
    assert timeline.spans[0].problem is None
    assert '"run1004"' in timeline.spans[1].problem


def test_no_history_is_an_error_that_creates_no_store(tmp_path):
    with pytest.raises(ReprotrackError, match="holds no audited run"):
        history()
    assert list(tmp_path.iterdir()) == []
