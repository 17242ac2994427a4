"""The program that a child process runs: `python child_main.py FOLDER`.

It may run under another environment's interpreter, so it loads reprotrack by its path and needs nothing else. The two
processes talk through files in FOLDER, which neither a library's printing nor its replacing the process can disturb.
"""

from __future__ import annotations

import importlib
import importlib.util
import json
import os
import signal
import sys
from typing import Any

REQUEST, MESSAGES, STOP = "request.json", "messages.jsonl", "stop"


class Channel:
    def __init__(self, folder: str) -> None:
        self._folder = folder

    def send(self, **message: Any) -> None:
        with open(os.path.join(self._folder, MESSAGES), "a", encoding="utf-8") as file:
            file.write(json.dumps(message) + "\n")

    def stopped(self) -> bool:
        return os.path.exists(os.path.join(self._folder, STOP))


def describe_error(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:1000]


def _load_package(folder: str) -> None:
    spec = importlib.util.spec_from_file_location("reprotrack", os.path.join(folder, "__init__.py"))
    assert spec and spec.loader
    sys.modules["reprotrack"] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)


def _main(folder: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C means
    here = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != here]
    _load_package(os.path.dirname(here))
    with open(os.path.join(folder, REQUEST), encoding="utf-8") as file:
        request = json.load(file)
    channel = Channel(folder)
    module, name = request["target"].split(":")
    try:
        getattr(importlib.import_module(module), name)(channel, **request["arguments"])
    except Exception as error:
        channel.send(error=describe_error(error))
    else:
        channel.send(finished=True)


if __name__ == "__main__":
    _main(sys.argv[1])
