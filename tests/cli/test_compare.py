import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from reprotrack import ReprotrackError, compare
from reprotrack.observed.attendance import CLUSTER_JOB
from reprotrack.publish.push import push
from reprotrack.schema.facts import Fact
from tests.support.commands import python, reprotrack, reprotrack_json
from tests.support.made_up_runs import INNER, changed, nudged, training
from tests.support.records import write_record
from tests.support.stores import empty_store


@pytest.fixture
def runs():
    def facts(threads):
        return [Fact("env.OMP_NUM_THREADS", "environment", threads), Fact("host.name", "environment", f"node{threads}")]

    write_record("base", training(), facts("1"))
    write_record("same", training(), facts("1"))
    write_record("short", training(3), facts("1"))
    write_record("other", changed(training(), 3, INNER, lambda array: nudged(array, 2)), facts("2"))


def test_the_text_leads_with_the_answer_and_ends_with_the_next_command(runs):
    lines = reprotrack("compare", "base", "other", code=1).stdout.splitlines()
    assert lines[:2] == [
        "DIVERGED  base → other",
        "First at  step 3, forward, fc   (the model's inputs and the weights after step 2 were identical)",
    ]
    assert lines[2].startswith(
        "Size      6.5e-08 relative, about one float32 rounding; 1 of 6 values, max 2 ULP (absolute 2.4e-07"
    )
    assert lines[4].startswith("Suspects  1. env.OMP_NUM_THREADS  1 → 2")
    assert lines[-2:] == [
        "Next      reprotrack explain base other",
        "          reprotrack verify base other   (is it only rounding, or a bug?)",
    ]
    assert "host.name" not in "".join(lines)
    assert "host.name  node1 → node2" in reprotrack("compare", "base", "other", "--all", code=1).stdout


def test_json_and_the_page(runs):
    body = reprotrack_json("compare", "base", "other", "--html", "out/report.html", code=1)
    assert (body["format"], body["verdict"]) == (1, "diverged")
    assert {"step": 3, "phase": "forward", "site": "fc", "max_ulp": 2}.items() <= body["first_divergence"].items()
    expected = {"id": "env.OMP_NUM_THREADS", "category": "environment", "baseline": "1", "candidate": "2"}
    assert expected.items() <= body["suspects"][0].items() and body["suspects"][0]["reason"]
    assert "env.OMP_NUM_THREADS" in Path("out/report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("arguments", "verdict", "code"),
    [(["same"], "identical", 0), (["short"], "inconclusive", 3), (["other", "--ulp", 2], "within_tolerance", 0)],
)
def test_exit_codes(runs, arguments, verdict, code):
    assert reprotrack_json("compare", "base", *arguments, code=code)["verdict"] == verdict


def test_several_candidates_give_a_table(runs):
    lines = reprotrack("compare", "base", "same", "other", "short", code=1).stdout.splitlines()
    assert lines[0] == "DIVERGED  base → 3 candidates: 1 diverged, 1 inconclusive, 1 identical"
    assert lines[3].split()[2:] == ["diverged", "step", "3,", "forward,", "fc", "6.5e-08", "2", "env.OMP_NUM_THREADS"]
    assert lines[-1] == "Next      reprotrack compare base other"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["base"], "at least one candidate"),
        (["base", "nope"], "[unknown-run]"),
        (["base", "other", "--atol", "nan"], "finite"),
        (["base", "a.npz"], "[mixed-inputs]"),
        (["a.npz", "b.npz"], "[bad-arrays]"),
        (["base", "other", "--html", "base/run.json/x.html"], "[unwritable-report]"),
    ],
)
def test_bad_input(runs, arguments, words):
    done = reprotrack("compare", *arguments, code=2)
    assert words in done.stderr and "Traceback" not in done.stderr and not done.stdout


@pytest.mark.parametrize(
    ("candidate", "options", "slug"),
    [
        ("other", {"ulp": -1}, "bad-option"),
        ("other", {"rtol": float("inf")}, "bad-option"),
        ("other", {"atol": "1"}, "bad-option"),
        ("a.npz", {}, "mixed-inputs"),
        (7, {}, "not-a-run"),
    ],
)
def test_python_refuses_what_the_command_refuses(runs, candidate, options, slug):
    with pytest.raises(ReprotrackError) as caught:
        compare("base", candidate, **options)
    assert caught.value.slug == slug


def test_python_gives_the_commands_answer(runs):
    assert compare("base", "other", ulp=1).to_dict() == reprotrack_json("compare", "base", "other", "--ulp", 1, code=1)
    assert f"{compare('base', 'other')}\n" == reprotrack("compare", "base", "other", code=1).stdout


def test_help_loads_nothing_but_click():
    code = "import sys\nfrom reprotrack.cli import main\ntry: main()\nfinally: print(*sys.modules, file=sys.stderr)"
    assert not {"numpy", "msgspec", "torch", "mlflow", "pandas"} & set(python("-c", code, "--help").stderr.split())


def test_array_files_answer_in_the_same_json():
    np.savez("a.npz", sums=np.float32([1, np.nan]))
    np.savez("B.NPZ.npz", sums=nudged(np.float32([1, np.nan]), 3))
    first = reprotrack_json("compare", "a.npz", Path("B.NPZ.npz").rename("B.NPZ"), code=1)["first_divergence"]
    assert (first["site"], first["max_ulp"], first["values_differing"]) == ("sums", 3, 1)


def test_local_folders_need_no_heavy_library(runs):
    code = "import sys\nfrom reprotrack.cli import main\ntry: main()\nfinally: print(*sys.modules, file=sys.stderr)"
    loaded = python("-c", code, "compare", "base", "other", code=1).stderr.split()
    assert "numpy" in loaded and not {"torch", "mlflow", "pandas"} & set(loaded)


@pytest.mark.slow
def test_an_experiment_is_judged_without_downloading_equal_runs(runs, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", empty_store())
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "nightly")
    write_record("broken", training(2))
    ids = {name: push(name) for name in ("base", "same", "short", "other", "broken")}
    for name in ids:
        shutil.rmtree(name)
    for name in ("same", "broken"):
        (trace,) = tmp_path.rglob(f"{ids[name]}/**/trace-0.bin")
        trace.write_bytes(b"damaged, so a download would fail")

    body = reprotrack_json("compare", "--experiment", "nightly", code=1)
    found = {item["candidate"]["name"]: item["verdict"] for item in body["comparisons"]}
    assert found == {"same": "identical", "short": "inconclusive", "other": "diverged"}
    assert [item["candidate"]["name"] for item in body["unreadable"]] == ["broken"]
    done = reprotrack("compare", "base", "--filter", "attributes.run_name = 'same'", "--json")
    assert [item["verdict"] for item in json.loads(done.stdout)["comparisons"]] == ["identical"]


@pytest.mark.parametrize(
    ("baseline", "candidate", "commands", "advice"),
    [
        ({}, {}, {"explain", "verify"}, "Next"),
        ({"notes": (CLUSTER_JOB,)}, {}, {"explain"}, "Next"),
        ({}, {"notes": (CLUSTER_JOB,)}, set(), "submit it again with one suspect set back and --baseline a"),
        ({}, {"command": ()}, set(), "move the code into a script"),
    ],
)
def test_only_reruns_that_can_be_made_here_are_advised(baseline, candidate, commands, advice):
    write_record("a", training(), **baseline)
    write_record("b", changed(training(), 3, INNER, lambda array: nudged(array, 2)), **candidate)
    printed = reprotrack("compare", "a", "b", "--html", "page.html", code=1).stdout
    for text in (printed, Path("page.html").read_text()):
        assert {name for name in ("explain", "verify") if f"reprotrack {name} a b" in text} == commands
        assert advice in text
