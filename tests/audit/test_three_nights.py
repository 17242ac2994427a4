"""Three nights against a real `mlflow server`, then the morning after in a real browser."""

import json
import shutil
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest

from reprotrack.store.links import Links
from reprotrack.store.tracking import connect
from tests.support.browser import browser, needs_browser
from tests.support.commands import reprotrack, reprotrack_json, write
from tests.support.servers import mlflow_server

# The batch is large enough for torch to split its sums among threads.
TRAIN = """
    import torch

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(12):
        batch = torch.randn(100_000, 4)
        optimizer.zero_grad()
        (model(batch) - batch.sum(1, keepdim=True)).square().mean().backward()
        optimizer.step()
"""
JOB = "net.__init__ <b>x</b>"  # Markdown and HTML would each make some of this bold


@pytest.fixture(scope="module")
def nights(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nights")
    write(folder / "train.py", TRAIN)
    write(folder / "nightly.yaml", f"jobs:\n  - name: {JOB}\n    command: python train.py\n")
    with mlflow_server(tmp_path_factory.mktemp("server")) as url:

        def night(*options, code, **changes):
            shutil.rmtree(folder / ".reprotrack", ignore_errors=True)  # as on a fresh CI runner
            env = {"MLFLOW_TRACKING_URI": url, "REPROTRACK_UPLOAD_WAIT": 300, "MKL_NUM_THREADS": None, **changes}
            return reprotrack_json("audit", "nightly.yaml", *options, cwd=folder, env=env, code=code, timeout=1800)

        yield SimpleNamespace(
            url=url,
            first=night("--bless", "-m", "first baseline", code=0),
            second=night(code=0),
            third=night(code=1, OMP_NUM_THREADS=2, CUBLAS_WORKSPACE_CONFIG=":4096:8"),
        )


def test_bless_then_pass_then_fail_with_the_cause_confirmed(nights):
    first, second, third = (night["jobs"][0] for night in (nights.first, nights.second, nights.third))
    assert [job["verdict"] for job in (first, second, third)] == ["blessed", "identical", "diverged"]
    assert third["baseline"]["run_id"] == second["baseline"]["run_id"] == first["run_id"]
    assert third["baseline"]["why"] == "first baseline"
    explanation = third["explanation"]
    assert explanation["outcome"] == "confirmed"
    assert [(cause["id"], cause["baseline"], cause["candidate"]) for cause in explanation["causes"]] == [
        ("env.OMP_NUM_THREADS", "1", "2")
    ]


def test_mlflow_holds_a_parent_and_a_child_for_each_night(nights):
    with connect(nights.url) as store:
        assert len(store.runs("", [store.experiment()])) == 6
        (child,) = store.runs("tags.reprotrack.cause = 'env.OMP_NUM_THREADS'")
        parent = store.run(child.data.tags["mlflow.parentRunId"])
        with open(store.client.download_artifacts(parent.info.run_id, "audit.json", ".")) as file:
            assert json.load(file) == nights.third
    assert (parent.info.run_id, parent.info.status) == (nights.third["run_id"], "FAILED")
    assert (child.data.tags["reprotrack.audit"], child.data.tags["reprotrack.verdict"]) == ("failed", "diverged")


def test_the_history_names_the_cause_at_the_boundary(nights):
    text = reprotrack("history", JOB, env={"MLFLOW_TRACKING_URI": nights.url}).stdout
    assert "3 runs in 2 spans" in text
    assert "confirmed cause: env.OMP_NUM_THREADS" in text


@pytest.fixture
def tab(nights, tmp_path):
    """A 1,400 px window that reaches the test's server alone."""
    with browser() as chromium:
        page = chromium.new_page(viewport={"width": 1400, "height": 1000})
        page.set_default_timeout(180_000)
        page.route(lambda url: urlsplit(url).netloc != urlsplit(nights.url).netloc, lambda route: route.abort())
        yield page
        page.screenshot(path=tmp_path / "last-view.png")


@needs_browser
def test_the_compare_view_shows_the_verdict_and_the_differing_fact(nights, tab):
    run_ids = [night["jobs"][0]["run_id"] for night in (nights.first, nights.third)]
    with connect(nights.url) as store:
        tab.goto(Links(nights.url).compare([store.experiment()], run_ids))
    tab.get_by_text("Show diff only").first.click()
    table = tab.locator("table", has=tab.get_by_text("_hash_of_environment")).last
    rows = [" ".join(text.split()) for text in table.locator("tr").all_inner_texts()]
    assert "env.OMP_NUM_THREADS 1 2" in rows
    assert rows[0].startswith("_cause") and rows[0].endswith("env.OMP_NUM_THREADS")
    assert rows[1].startswith("_hash ")
    assert any(row.startswith("_verdict") and "diverged at step" in row for row in rows[:4])
    assert len(rows) < 11


@needs_browser
def test_the_summary_leads_to_the_run_and_the_run_to_its_report(nights, tab):
    tab.goto(nights.third["link"])
    link = tab.get_by_role("link", name=JOB, exact=True)
    tab.goto(nights.url + "/" + link.get_attribute("href"))
    link = tab.get_by_role("link", name="Open the report")
    description = link.locator("..").inner_text()
    assert f"DIVERGED against {JOB}" in description
    assert "Cause, confirmed by reruns: env.OMP_NUM_THREADS: 1 → 2" in description

    tab.goto(nights.url + "/" + link.get_attribute("href"))
    report = tab.frame_locator("iframe")
    assert report.locator("h1").inner_text() == "DIVERGED"
    assert JOB in report.locator("header").inner_text()
    assert "env.OMP_NUM_THREADS 1 → 2" in report.locator("#answer").inner_text()
    assert report.locator("#origin").is_visible()
    assert report.locator("#trials tr").count() == 1 + nights.third["jobs"][0]["explanation"]["trials"]
    assert report.locator("html").evaluate("page => page.scrollWidth <= page.clientWidth")
