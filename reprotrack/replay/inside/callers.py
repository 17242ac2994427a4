"""Tells the user's code from libraries and from reprotrack's own."""

from __future__ import annotations

import os
import sys
from functools import cache
from types import FrameType

_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
_NOT_USERS = (
    "<",
    os.path.dirname(os.__file__) + os.sep,
    *(os.path.join(_PACKAGE, part, "") for part in ("capture", "facts", "numerics", "replay", "schema")),
)


@cache
def is_users(filename: str) -> bool:
    return not (filename.startswith(_NOT_USERS) or "site-packages" in filename or "dist-packages" in filename)


def users_frame() -> FrameType | None:
    frame: FrameType | None = sys._getframe()
    while frame and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def users_line() -> tuple[str, int] | None:
    frame = users_frame()
    return (frame.f_code.co_filename, frame.f_lineno) if frame else None
