"""What the current thread is in the middle of. This is loaded before the user's script."""

from __future__ import annotations

import _thread

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType


class _ThreadState(_thread._local):
    # While set, module calls pass straight through: inside a call without detail, in backward, where checkpointed
    # modules run again, and in a data loader.
    quiet = False
    in_module = False  # an outermost module call is in progress
    in_backward = False
    in_loader = False  # a data loader's work may as well run in workers, so only the batch counts
    in_function = 0  # how many calls are in progress whose return value will be recorded
    step_frame: FrameType | None = None  # torch's frame around the optimizer step in progress
    step_is_traced = False  # that step goes into this process's own trace


THREAD = _ThreadState()
