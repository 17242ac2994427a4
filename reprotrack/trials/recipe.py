"""Everything that decides how one trial runs."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Source(NamedTuple):
    """What a trial finds at a path, in place of what is there now."""

    path: str | None  # None: nothing
    link: bool = False  # too large to copy


@dataclass(frozen=True)
class Recipe:
    """Values are as the records spell them; secrets are filled in when the trial starts."""

    command: tuple[str, ...]
    cwd: str
    variables: dict[str, str | None] = field(default_factory=dict)  # None unsets
    files: dict[str, Source] = field(default_factory=dict)  # by absolute path
    settings: dict[str, tuple[tuple[int, str], ...]] = field(default_factory=dict)  # fact id: (from step, value)...
    imports: tuple[str, ...] = ()  # loaded in this order before the script
    listings: dict[str, tuple[str, ...]] = field(default_factory=dict)  # folder: the order of its entries
    draw: int = 1  # seeds whatever the script leaves to chance; see inside/entropy.py
    remedies: tuple[str, ...] = ()
    random_hash: bool = False  # neither run set PYTHONHASHSEED, so the draw does, unseen by the script
    trace: dict[str, Any] | None = None  # the arguments of the operator tracer
