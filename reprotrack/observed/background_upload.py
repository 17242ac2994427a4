"""Starts the uploader beside a run, and waits for it within bounds.

The observed process imports this, so it needs only the standard library. MLflow is loaded in the uploader alone.
"""

from __future__ import annotations

import json
import os
import shlex
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from reprotrack.errors import swallowing

_SILENCE_SECONDS = 120  # the uploader reports every second, however slow the store is

# Python would put the working folder first on the path, where the user's `random.py` or `mlflow/` could shadow ours.
_BOOTSTRAP = """
import sys
sys.path[:] = [path for path in sys.path if path]
import json
root, first, last = json.loads(sys.argv.pop())
sys.path.insert(0, root)
import reprotrack
sys.path[:] = first + sys.path[1:] + last
from reprotrack.publish.uploader import main
main(*sys.argv[1:])
"""
_OWN_VARIABLES = ("REPROTRACK_HOME", "REPROTRACK_UPLOAD_WAIT")


def push_command(folder: Path) -> str:
    return f"reprotrack push {shlex.quote(str(folder))}"


def _warn(line: str) -> None:
    from reprotrack.text import printable

    with swallowing(Exception):
        print(f"reprotrack: {printable(line)}", file=sys.stderr, flush=True)


class BackgroundUpload:
    """Call `start` once run.json is there, and `finish` once it holds the final status. Neither raises.

    With `mlflow=False` nothing is uploaded, and the run is only compared with its baseline. `warn` is called from a
    thread with what should not wait for the end, such as a baseline that does not exist.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        environ: Mapping[str, str] | None = None,
        mlflow: bool = True,
        warn: Callable[[str], None] = _warn,
    ) -> None:
        self.folder = Path(folder).absolute()
        self._environ = environ
        self._mlflow = mlflow
        self._warn = warn
        self._process: subprocess.Popen[bytes] | None = None
        self._control: tuple[int, int] | None = None
        self._lines: list[str] = []
        self._released = threading.Event()
        self._heard = time.monotonic()

    def start(self) -> None:
        if self._process or self._released.is_set():
            return
        environ = dict(os.environ if self._environ is None else self._environ)
        paths = json.dumps(_search_paths(environ.pop("PYTHONPATH", "")))
        environ = {k: v for k, v in environ.items() if not k.startswith("REPROTRACK_") or k in _OWN_VARIABLES}
        environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
        environ.pop("PYTHONINSPECT", None)
        try:
            # The reading end stays open here too, so that writing to a dead uploader cannot raise SIGPIPE.
            self._control = os.pipe()
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOTSTRAP, str(self.folder), "upload" if self._mlflow else "compare", paths],
                env=environ,
                stdin=self._control[0],
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                bufsize=0,  # a buffered reader's lock would hang a fork or the interpreter's exit
                start_new_session=True,
            )
            threading.Thread(target=self._listen, name="reprotrack-upload", daemon=True).start()
        except (OSError, ValueError, RuntimeError) as error:
            self._fail(f"could not start ({error})")

    def finish(self) -> list[str]:
        """Waits until the run is in a healthy store, or a few seconds for any other. Returns lines for the user."""
        self.start()
        if self._process and self._control and not self._released.is_set():
            with swallowing(OSError):
                os.write(self._control[1], b"finish\n")
            with swallowing(OSError, AttributeError):  # somebody waits now; only a privileged user may do this
                os.setpriority(os.PRIO_PROCESS, self._process.pid, os.getpriority(os.PRIO_PROCESS, 0))
            self._heard = time.monotonic()
            try:
                while not self._released.wait(0.5):
                    if time.monotonic() - self._heard > _SILENCE_SECONDS:
                        self._process.kill()
                        self._fail("hung")
            except KeyboardInterrupt:
                self._released.set()
                if self._mlflow:
                    self._lines.append(f"The upload goes on in the background; `{push_command(self.folder)}` waits.")
        for end in self._control or ():
            os.close(end)
        self._control = None
        lines, self._lines = self._lines, []
        return lines

    def _listen(self) -> None:
        assert self._process and self._process.stdout
        rest = b""
        with self._process.stdout as pipe, swallowing(OSError):
            while data := pipe.read(1 << 16):
                self._heard = time.monotonic()
                *messages, rest = (rest + data).split(b"\n")
                for message in messages:
                    with swallowing(ValueError, TypeError):  # a sitecustomize may print
                        self._receive(*json.loads(message))
        self._fail(f"died (exit code {self._process.wait()})")

    def _receive(self, kind: str, text: str) -> None:
        if kind == "warn":
            self._warn(text)
        elif kind == "line" and not self._released.is_set():
            self._lines.append(text)
        elif kind == "release":
            self._released.set()

    def _fail(self, what: str) -> None:
        if not self._released.is_set():
            retry = f"Upload it with: {push_command(self.folder)}" if self._mlflow else "Use `reprotrack compare`."
            self._lines.append(f"warning: the uploader {what}. The record is safe. {retry} [uploader-failed]")
            self._released.set()


def _search_paths(pythonpath: str) -> tuple[str, list[str], list[str]]:
    """Where this package is, the folders of PYTHONPATH that hold installed packages, and the user's own."""
    folders = [os.path.abspath(folder) for folder in pythonpath.split(os.pathsep) if folder]
    installed = [folder for folder in folders if any(Path(folder).glob("*.dist-info"))]
    return str(Path(__file__).parents[2]), installed, [folder for folder in folders if folder not in installed]
