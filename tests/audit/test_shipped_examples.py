"""The examples' commands run as written, on a quick suite in the shipped one's place."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import yaml

from reprotrack.audit.history import history
from reprotrack.audit.run import run_audit
from reprotrack.audit.suite import read_suite
from tests.support.commands import ROOT, environment, write

EXAMPLES = ROOT / "examples" / "nightly"


def test_the_workflow_blesses_on_request_and_cron_speaks_only_of_trouble(project):
    write("conf/audit/nightly.yaml", "cwd: ../..\njobs: [{name: job, command: python job.py}]")
    steps = yaml.safe_load((EXAMPLES / "github-actions.yml").read_text())["jobs"]["audit"]["steps"]
    script = next(step["run"] for step in steps if step.get("name") == "Audit")
    reason = 'new "driver"; $HOME'
    env = environment({"REASON": reason, "GITHUB_STEP_SUMMARY": "summary.md"})
    subprocess.run(["bash", "-eo", "pipefail", "-c", script], env=env, check=True)
    assert Path("summary.md").read_text().startswith("**BLESSED**")
    assert history()[0].blessings[0].why == reason

    write(".venv/bin/reprotrack", f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m reprotrack "$@"\n').chmod(0o755)
    command = (EXAMPLES / "crontab").read_text().splitlines()[-1].split(None, 5)[5]

    def mail(**changes):
        env = environment({"PATH": "/usr/bin:/bin", "PROJECT": os.getcwd(), **changes})
        return subprocess.check_output(
            ["/bin/sh", "-c", command], env=env, cwd="/", text=True, stderr=subprocess.STDOUT
        )

    assert mail() == ""
    assert "FAILED  nightly" in mail(CODE=1)


def test_the_nightly_suite_blesses_both_models(project, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    shutil.copy(ROOT / "train.py", ".")
    shutil.copytree(ROOT / "conf", "conf")
    suite = read_suite("conf/audit/nightly.yaml")
    assert {job.overrides[0] for job in suite.jobs} == {"model=mlp", "model=revblock"}
    assert [job.verdict for job in run_audit(suite, bless=True).jobs] == ["blessed"] * len(suite.jobs)
