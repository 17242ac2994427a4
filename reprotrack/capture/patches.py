"""Replacing torch's functions, reversibly and out of Dynamo's sight."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any


class Patches:
    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []

    def wrap(self, owner: Any, name: str, make: Callable[[Any], Callable[..., Any]]) -> Callable[..., Any]:
        original = getattr(owner, name)
        wrapper = functools.update_wrapper(make(original), original)
        setattr(owner, name, wrapper)

        def restore() -> None:
            # If someone has wrapped ours since, it stays in their chain, where it has nothing left to do.
            if getattr(owner, name) is wrapper:
                setattr(owner, name, original)

        self.on_undo(restore)
        return wrapper

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undo.append(action)

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()


def hide_from_dynamo(torch: Any, functions: Iterable[Any], *, with_callees: bool) -> None:
    """Between its graphs, `torch.compile` compiles every Python function that runs. These it will leave alone.

    `torch.compiler.disable` would do too, but it imports Dynamo, and breaks the graph of any caller.
    """
    frames = torch._C._dynamo.eval_frame
    skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
    for function in functions:
        frames.set_code_exec_strategy(
            function.__code__, frames._FrameExecStrategy(skip, skip if with_callees else default)
        )
