"""The only way in which the observed process speaks."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pathlib import Path

    from reprotrack.schema.run import RunInfo


def say(text: str) -> None:
    """Writes past the script's `sys.stderr`, which may be a log or closed, except in a notebook."""
    line = "".join(
        char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in f"reprotrack: {text}\n"
    )
    try:
        if "ipykernel" in sys.modules:
            sys.stderr.write(line)
        else:
            os.write(2, line.encode(errors="backslashreplace"))
    except (OSError, ValueError):
        pass


def describe(error: BaseException) -> str:
    """One line, without secrets."""
    if isinstance(error, ImportError) and (error.name or "").startswith("xxhash"):
        return f"xxhash is missing; run `{sys.executable} -m pip install xxhash`"
    from reprotrack.facts.redact import redact_text

    try:
        lines = str(error).strip().splitlines()
    except Exception:
        lines = []
    return redact_text(": ".join([type(error).__name__, *lines[:1]]))[:300]


def not_recording(problem: str) -> None:
    say(f"WARNING: NOT RECORDING: {problem}. Your script goes on unchanged. [not-recording]")


def say_recorded(info: RunInfo, folder: Path, upload_lines: list[str]) -> None:
    if info.traces:
        ending = "" if info.status == "finished" else f" ({info.status})"
        shown = folder.relative_to(info.cwd) if folder.is_relative_to(info.cwd) else folder
        say(f'recorded "{info.name}"{ending} in {shown}')
    elif info.status == "finished":
        say(
            "WARNING: no tensor was recorded. It takes a torch module call, a backward pass or `reprotrack.watch`, in "
            "a Python started without -I, -E or -S. Spawned processes need `reprotrack run`. [nothing-recorded]"
        )
    for line in [f"WARNING: {note.text} [{note.slug}]" for note in info.notes if info.traces] + upload_lines:
        say(line)
