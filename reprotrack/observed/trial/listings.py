"""Gives a folder's entries in the order that a recorded run got them. File systems promise no order."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

FORWARDS_CALLS = True  # see origins.py


class Listing:
    """Stands in for what `os.scandir` returns."""

    def __init__(self, entries: Iterable[Any]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return next(self._entries)

    def __enter__(self) -> Listing:
        return self

    def close(self, *_: object) -> None:
        self._entries = iter(())

    __exit__ = close


def _name(entry: Any) -> str:
    return os.fsdecode(entry if isinstance(entry, str | bytes) else entry.name)


def order_listings(orders: dict[str, list[str]]) -> None:
    ranks = {folder: {name: rank for rank, name in enumerate(names)} for folder, names in orders.items()}

    def ordered(original: Callable[[Any], Any], kind: Callable[[list[Any]], Any], path: Any = None) -> Any:
        known = None if isinstance(path, int) else ranks.get(os.path.abspath(os.fsdecode(path or ".")))
        if known is None:
            return original(path)
        return kind(sorted(original(path), key=lambda entry: known.get(_name(entry), len(known))))

    for name, kind in (("listdir", list), ("scandir", Listing)):
        setattr(os, name, partial(ordered, getattr(os, name), kind))
