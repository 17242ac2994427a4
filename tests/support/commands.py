"""Running reprotrack and Python in the test's scratch folder.

A user's script always gets a process of its own. Commands that judge or read runs are called in this process, through
the same entry point, which saves importing MLflow each time. `reprotrack_process` is for a test that needs a real one.
"""

import contextlib
import io
import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path
from unittest import mock

from reprotrack import cli
from reprotrack.facts import redact
from tests.support.shapes import breaks

ROOT = Path(__file__).resolve().parents[2]


def environment(changes=None):
    """One thread, this interpreter first on PATH, and `changes`, where None unsets."""
    path = os.path.dirname(sys.executable) + os.pathsep + os.environ.get("PATH", "")
    merged = {**os.environ, "PATH": path, "OMP_NUM_THREADS": "1", **(changes or {})}
    return {name: str(value) for name, value in merged.items() if value is not None}


def python(*args, env=None, cwd=None, code=0, input="", timeout=600):
    """Asserts the exit code, unless `code` is None."""
    done = subprocess.run(
        [sys.executable, *map(str, args)],
        env=environment(env),
        cwd=cwd,
        input=input,
        text=True,
        capture_output=True,
        timeout=timeout,
    )
    assert code is None or done.returncode == code, f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done


def reprotrack_process(*args, **options):
    return python("-m", "reprotrack", *args, **options)


def reprotrack(*args, env=None, cwd=None, code=0, input=""):
    """Asserts the exit code, unless `code` is None."""
    if args[:1] == ("run",):  # it hands its terminal and signals to the script
        return reprotrack_process(*args, env=env, cwd=cwd, code=code, input=input)
    stdout, stderr = io.StringIO(), io.StringIO()
    with (
        mock.patch.dict(os.environ, environment(env), clear=True),
        mock.patch.object(sys, "stdin", io.StringIO(input)),
        secrets_forgotten(),
        contextlib.chdir(cwd or "."),
        contextlib.redirect_stdout(stdout),
        contextlib.redirect_stderr(stderr),
    ):
        exit_code = cli.exit_code_of([str(arg) for arg in args])
    done = subprocess.CompletedProcess(args, exit_code, stdout.getvalue(), stderr.getvalue())
    assert code is None or exit_code == code, f"exit {exit_code}\n{done.stdout}\n{done.stderr}"
    return done


def secrets_forgotten():
    """A new process knows no secret that an earlier one met, so neither may a command or a test in this one."""
    return mock.patch.dict(redact._learned, clear=True)


def reprotrack_json(*args, code=None, **options):
    done = reprotrack(*args, "--json", code=code, **options)
    assert done.stdout, done.stderr
    body = json.loads(done.stdout)
    assert breaks(args[0], body) == []
    return body


def record(out, *python_args, options=(), **kwargs):
    """Records `python ARGS` into the folder `out`, without MLflow."""
    return reprotrack_process(
        "run", "--no-mlflow", "--out", out, *options, "--", sys.executable, *python_args, **kwargs
    )


def write(name, text):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text), encoding="utf-8")
    return path
