"""Says which module mixed devices. torch's own message names two devices, but neither the module nor the tensors."""

from __future__ import annotations

import sys
from typing import Any

from reprotrack.errors import swallowing
from reprotrack.observed.recorder.module_names import key_of
from reprotrack.observed.recorder.nesting import find_tensors
from reprotrack.observed.recorder.recorder import Recorder
from reprotrack.observed.torch.digester import Tapped
from reprotrack.observed.torch.taps import Tap
from reprotrack.schema.run import Note
from reprotrack.schema.sites import Site

_MOST_LISTED = 12


def note_mixed_devices(recorder: Recorder, module: Any, inputs: tuple[object, ...], error: BaseException) -> None:
    """For any error that a module call raised. `inputs` holds its positional and its named arguments."""
    if not isinstance(error, RuntimeError):
        return
    with swallowing(Exception):
        message = str(error)
        if "device" not in message and "weight type" not in message:
            return
        tensors = _named_tensors(module, inputs)
        if len({tensor.device for _, tensor in tensors}) > 1 or "same device" in message:
            known = recorder.modules.known.get(key_of(module))
            culprit = known.name if known else "a module"
            places = ", ".join(f"{name} is on {tensor.device}" for name, tensor in tensors[:_MOST_LISTED])
            recorder.note(Note("mixed-devices", f"mixed devices in {culprit} ({type(module).__name__}): {places}"))


def _named_tensors(module: Any, inputs: tuple[object, ...]) -> list[tuple[str, Any]]:
    tensor_type = sys.modules["torch"].Tensor
    found: Tapped = []
    for arguments in inputs:
        find_tensors(Tap(Site("input", "")), arguments, tensor_type, found)
    tensors = [(f"input{tap.site.path}", tensor) for tap, tensor in found]
    tensors += module.named_parameters(recurse=False)
    tensors += module.named_buffers(recurse=False)
    tensors += [(name, value) for name, value in vars(module).items() if isinstance(value, tensor_type)]
    return tensors
