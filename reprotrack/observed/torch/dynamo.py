"""Keeps our functions out of Dynamo's sight."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any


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
