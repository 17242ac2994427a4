"""The suite's keys for results, and baselines that were blessed in format 1."""

import shutil
from pathlib import Path

import pytest

from reprotrack.audit.bless import bless_run
from reprotrack.publish.push import push
from tests.support.commands import ROOT, reprotrack, reprotrack_json, write

WRITER = """
    import os, numpy, reprotrack
    reprotrack.watch("x", 1)
    numpy.savez("out.npz", timings=[float(os.environ["TOOK"])])
    open("picks.json", "w").write(os.environ["PICKS"])
"""


def test_results_and_ignore_in_a_suite(audit):
    write("job.py", WRITER)

    def night(keys="", took=1, picks="a", **options):
        suite = f"jobs: [{{name: job, command: python job.py, env: {{TOOK: {took}, PICKS: {picks}}}, {keys}}}]"
        return audit(suite, **options).jobs[0]

    assert night(bless=True).verdict == "blessed"
    shutil.rmtree(".reprotrack/runs")  # the baseline comes back from the store, with its side trace
    assert night(took=2).verdict == "diverged"
    passed = night("ignore: timings", took=2, picks="b")
    assert passed.verdict == "identical" and "picks.json" in " ".join(passed.notes)
    assert night("results: ['*.json']", picks="b").summary == "diverged: first at written file, picks.json"


@pytest.mark.slow
def test_a_baseline_of_format_1_still_passes_and_shares_its_span(audit):
    stored = ROOT / "tests/schema"
    shutil.copytree(stored / "format-1", "old")
    write("train.py", (stored / "format_1_script.py").read_text())
    write("suite.yaml", "jobs: [{name: job, command: python train.py}]")
    bless_run(push(Path("old").resolve()), suite="suite.yaml", job="job", platform="here", reason="old")

    (job,) = audit(platform="here").jobs
    assert job.verdict == "identical" and "has format 1" in job.notes[0]
    (span,) = reprotrack_json("history", code=0)["jobs"][0]["spans"]
    assert (len(span["runs"]), span["has_two_formats"]) == (2, True)
    assert "the baseline's bits" in reprotrack("history").stdout

    with open("train.py", "a") as script:
        script.write("torch.save(torch.rand(2, generator=torch.Generator().manual_seed(torch.seed())), 'noise.pt')\n")
    (job,) = audit("jobs: [{name: job, command: python train.py, repeats: 2}]", platform="here").jobs
    assert job.verdict == "identical" and "repeat 2 disagrees with the first" in job.notes[-1]
    assert audit(platform="here", bless=True).jobs[0].verdict == "repeats_differ"
