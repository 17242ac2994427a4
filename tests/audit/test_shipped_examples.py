"""The shipped suite, and the commands of the cron and GitHub examples, run as they are written."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import yaml

from reprotrack.audit.history import read_history
from tests.support.commands import ROOT, environment, reprotrack_json, write

EXAMPLES = ROOT / "examples" / "nightly"


@pytest.mark.slow
def test_the_workflow_blesses_on_request_and_cron_speaks_only_of_trouble(project):
    write("conf/audit/nightly.yaml", "cwd: ../..\njobs: [{name: job, command: python job.py}]")
    steps = yaml.safe_load((EXAMPLES / "github-actions.yml").read_text())["jobs"]["audit"]["steps"]
    script = next(step["run"] for step in steps if step.get("name") == "Audit")
    reason = 'new "driver"; $HOME'
    env = environment({"REASON": reason, "GITHUB_STEP_SUMMARY": "summary.md"})
    subprocess.run(["bash", "-eo", "pipefail", "-c", script], env=env, check=True)
    assert Path("summary.md").read_text().startswith("**BLESSED** nightly: 1 blessed")
    assert ElementTree.parse("junit.xml").getroot().get("tests") == "1"
    assert [blessing.why for blessing in read_history().jobs[0].blessings] == [reason]

    write(".venv/bin/reprotrack", f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m reprotrack "$@"\n').chmod(0o755)
    command = (EXAMPLES / "crontab").read_text().splitlines()[-1].split(None, 5)[5]

    def mail(**changes):
        env = environment({"PATH": "/usr/bin:/bin", "PROJECT": os.getcwd(), **changes})
        return subprocess.check_output(
            ["/bin/sh", "-c", command], env=env, cwd="/", text=True, stderr=subprocess.STDOUT
        )

    assert mail() == ""
    assert "FAILED  nightly: 1 failed\n\nfailed        job   exited with code 1\n" in mail(CODE=1)


def test_the_nightly_suite_covers_both_models():
    listing = reprotrack_json("audit", ROOT / "conf/audit/nightly.yaml", "--list", code=0)
    assert {job["name"]: job["command"] for job in listing["jobs"]} == {
        "mlp[optim=sgd]": "python train.py model=mlp steps=200 optim=sgd",
        "mlp[optim=adam]": "python train.py model=mlp steps=200 optim=adam",
        "revblock": "python train.py model=revblock numerics=strict steps=20",
        "revblock-autocast": "python train.py model=revblock numerics=mixed steps=20",
    }


@pytest.mark.slow
def test_each_job_of_the_nightly_suite_trains_to_its_end_with_bits_of_its_own(own_store):
    shutil.copy(ROOT / "train.py", ".")
    shutil.copytree(ROOT / "conf", "conf")
    jobs = reprotrack_json("audit", "conf/audit/nightly.yaml", "--bless", code=0)["jobs"]
    assert [(job["verdict"], len(job["runs"]), job["notes"]) for job in jobs] == [
        ("blessed", repeats, []) for repeats in (1, 1, 2, 1)
    ]
    assert len({job["baseline"]["hash"] for job in jobs}) == 4
    steps = [reprotrack_json("show", job["runs"][0], code=0)["steps"] for job in jobs]
    assert steps == [200, 200, 20, 20]
