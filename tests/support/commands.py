"""Running reprotrack and Python as a user would: in a subprocess, in the test's scratch folder."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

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


def reprotrack(*args, **options):
    return python("-m", "reprotrack", *args, **options)


def reprotrack_json(*args, code=None, **options):
    done = reprotrack(*args, "--json", code=code, **options)
    assert done.stdout, done.stderr
    body = json.loads(done.stdout)
    assert breaks(args[0], body) == []
    return body


def record(out, *python_args, options=(), **kwargs):
    """Records `python ARGS` into the folder `out`, without MLflow."""
    return reprotrack("run", "--no-mlflow", "--out", out, *options, "--", sys.executable, *python_args, **kwargs)


def write(name, text):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text), encoding="utf-8")
    return path
