import os
import subprocess
import sys
from pathlib import Path

import pytest

from reprotrack.audit.job_command import job_command
from reprotrack.audit.suite import Job
from tests.support.commands import write

CRON = {"PATH": "/usr/bin:/bin", "HOME": "/home/someone"}


def prepared(command, folder=None, **settings):
    return job_command(Job("job", command, **settings), folder or Path.cwd(), CRON)


def run(command, **settings):
    job = prepared(command, **settings)
    return subprocess.run(job.argv, env=job.env, cwd=job.cwd, capture_output=True, text=True)


@pytest.mark.parametrize("command", ["python where.py", ("python", "where.py"), "true && python where.py | cat"])
def test_python_is_the_audits_own_on_a_cron_path(command):
    write("where.py", "import sys; print(sys.prefix)")
    assert run(command).stdout.strip() == sys.prefix


def test_a_plain_line_needs_no_shell():
    job = prepared("""A=1 B='x y' python "my loop.py" --name 'a|b'""", overrides=("seed=1",))
    assert job.argv == ("python", "my loop.py", "--name", "a|b", "seed=1")
    assert (job.env["A"], job.env["B"]) == ("1", "x y")


def test_a_command_is_not_recorded_twice():
    assert prepared("reprotrack run --name x -- python loop.py -- 5").argv == ("python", "loop.py", "--", "5")


def test_overrides_stay_text_in_a_shell_line():
    assert run("echo $HOME", overrides=("a=$(echo b); c",)).stdout == "/home/someone a=$(echo b); c\n"


@pytest.mark.parametrize("command", ["false | cat", "false\ntrue", "false; true"])
def test_a_failure_inside_a_shell_line_is_the_jobs(command):
    assert run(command).returncode == 1


def test_variables_are_set_expanded_and_unset():
    env = prepared("x", env={"LIBS": "/opt:${HOME}/lib:$UNSET", "PRICE": "$$5", "HOME": None}).env
    assert (env["LIBS"], env["PRICE"], "HOME" in env) == ("/opt:/home/someone/lib:", "$5", False)


def test_jobs_run_beside_the_suite_unless_their_script_is_only_here():
    here = Path(os.path.realpath("."))
    beside = write("suites/both.py", "").parent.absolute()
    write("both.py", "")
    write("here.py", "")
    assert prepared("python both.py", beside).cwd == here / "suites"
    assert prepared("python both.py", beside, cwd="..").cwd == here
    assert prepared("python here.py", beside, cwd=".").cwd == here / "suites"
    fallback = prepared("python here.py", beside)
    assert fallback.cwd == here
    assert "here.py is not beside the suite" in fallback.notes[0]


@pytest.mark.parametrize(
    ("command", "check"),
    [
        ("reprotrack doctor", True),
        ("/opt/env/bin/reprotrack soak -t 5 > soak.txt", True),
        (("python", "-m", "reprotrack", "ops"), True),
        ("reprotrack doctor && python train.py", False),
        ("python doctor.py", False),
        ("python train.py --note 'reprotrack doctor'", False),
    ],
)
def test_the_checks_are_recognised(command, check):
    assert prepared(command).is_check is check
