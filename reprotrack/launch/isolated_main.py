"""The child's side of an isolated call: `python isolated_main.py FOLDER PACKAGE_FILE`.

It may run under another environment's interpreter, so it loads reprotrack by its path and needs only the standard
library. The two processes talk through files in FOLDER, which neither a library's printing nor its replacing the
process can disturb.
"""

from __future__ import annotations

import importlib.util
import json
import os
import pickle
import signal
import sys
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

FUNCTION_FILE = "function.pickle"
MESSAGES_FILE = "messages.jsonl"  # a line for each message: the name of its class, and its fields
STOP_FILE = "stop"


@dataclass(frozen=True)
class FunctionEnded:
    """The last message, unless the process dies first."""

    error: str | None  # None if the function returned


class Channel:
    """What the called function is given, to report to its caller."""

    def __init__(self, folder: str) -> None:
        self._folder = folder

    def send(self, message: DataclassInstance) -> None:
        with open(os.path.join(self._folder, MESSAGES_FILE), "a", encoding="utf-8") as file:
            file.write(json.dumps([type(message).__name__, asdict(message)]) + "\n")

    def asked_to_stop(self) -> bool:
        return os.path.exists(os.path.join(self._folder, STOP_FILE))


def describe_error(error: BaseException) -> str:
    """One line. It may hold secrets."""
    return " ".join(f"{type(error).__name__}: {error}".split())[:1000]


def _load_reprotrack(package_file: str) -> None:
    """Putting its folder on the path would also bring every other package of the caller's environment."""
    spec = importlib.util.spec_from_file_location("reprotrack", package_file)
    assert spec and spec.loader
    package = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = package
    spec.loader.exec_module(package)


def _main(folder: str, package_file: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the caller decides what Ctrl-C means
    own_folder = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != own_folder]
    _load_reprotrack(package_file)
    from reprotrack.errors import swallowed

    channel = Channel(folder)
    try:
        with open(os.path.join(folder, FUNCTION_FILE), "rb") as file:
            function = pickle.load(file)
        function(channel)
    except Exception as error:
        swallowed(error)
        channel.send(FunctionEnded(describe_error(error)))
    else:
        channel.send(FunctionEnded(None))


if __name__ == "__main__":
    _main(*sys.argv[1:])
