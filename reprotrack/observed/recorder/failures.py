"""What happens when the recorder, or the user's module, raises."""

from __future__ import annotations

import os
import signal
import sys
import traceback
from typing import TYPE_CHECKING, Any

from reprotrack.errors import swallowing
from reprotrack.observed.messages import describe, not_recording
from reprotrack.observed.recorder.module_names import key_of
from reprotrack.observed.recorder.nesting import find_tensors
from reprotrack.observed.torch.taps import Tap
from reprotrack.schema.run import Note
from reprotrack.schema.sites import Site

if TYPE_CHECKING:
    from reprotrack.observed.recorder.recorder import Recorder


def _from_signal_handler(error: BaseException) -> bool:
    handlers = (signal.getsignal(number) for number in signal.valid_signals())
    codes = {getattr(getattr(handler, "func", handler), "__code__", None) for handler in handlers}
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))


def stop_recording(recorder: Recorder | None, error: BaseException) -> None:
    """Our own failure ends the recording and spares the script. An interrupt is the script's, and is raised again."""
    interrupt = not isinstance(error, Exception) or _from_signal_handler(error)
    if recorder is not None and not recorder.stopped:
        recorder.stopped = True
        problem = f"recording stopped in step {recorder.tape.block.step} on {describe(error)}"
        recorder.note(Note("recorder-failed", problem, gap=True))
        if not interrupt:
            not_recording(problem)
    if interrupt or os.environ.get("REPROTRACK_DEBUG"):
        raise error


def name_mixed_devices(recorder: Recorder, module: Any, inputs: Any, error: BaseException) -> None:
    """torch's message names two devices, but neither the module nor the tensors."""
    with swallowing(Exception):
        if not isinstance(error, RuntimeError) or not any(word in str(error) for word in ("device", "weight type")):
            return
        tensor_type = sys.modules["torch"].Tensor
        pairs: list[tuple[Tap, Any]] = []
        for group in inputs:
            find_tensors(Tap(Site("input", "")), group, tensor_type, pairs)
        tensors = [(f"input{tap.site.path}", tensor) for tap, tensor in pairs]
        attributes = ((name, value) for name, value in vars(module).items() if isinstance(value, tensor_type))
        tensors += [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False), *attributes]
        if len({tensor.device for _, tensor in tensors}) > 1 or "same device" in str(error):
            part = recorder.calls.known.get(key_of(module))
            where = ", ".join(f"{name} is on {tensor.device}" for name, tensor in tensors[:12])
            text = f"mixed devices in {part.name if part else 'a module'} ({type(module).__name__}): {where}"
            recorder.note(Note("mixed-devices", text))
