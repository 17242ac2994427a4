"""Records one piece of work in this process, with a value that may change."""

import torch

import reprotrack


def record_work(name, work, value, **options):
    with reprotrack.record(out=name, mlflow=False, **options):
        torch.manual_seed(0)
        held = work(value)
    return held


def compare_work(work, first=1, second=2, **options):
    record_work("first", work, first)
    record_work("second", work, second)
    return reprotrack.compare("first", "second", **options)


def first_difference(work):
    """Where `work(2)` parts from `work(1)`, as phase and label. A rerun of `work(1)` must be identical."""
    changed = compare_work(work)
    record_work("again", work, 1)
    same = reprotrack.compare("first", "again")
    assert same.verdict == "identical", same
    assert changed.verdict == "diverged", changed
    first = changed.first_divergence
    return first["phase"], first["site"] + first["path"]
