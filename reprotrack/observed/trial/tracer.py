"""Digests every ATen call of one step, backward included.

It writes two files. operators.json has a row for each call, and outputs.bin has their results while they fit. Given
the files of the other run's replay, it also measures the first call that had equal inputs there and another output.
"""

from __future__ import annotations

import contextlib
import json
import linecache
import os
import sys
from collections import deque
from functools import cache
from typing import Any

from xxhash import xxh3_64_intdigest

from reprotrack.errors import swallowing
from reprotrack.facts.redact import redact_text
from reprotrack.observed.origins import reprotrack_is_at_work, users_frame
from reprotrack.observed.torch.tensors import digest_tensors, dtype_name, tensor_bytes, tensor_difference
from reprotrack.observed.trial.operator_calls import Call, is_defined, name_of

FORWARDS_CALLS = True  # see origins.py

LOG, OUTPUTS = "operators.json", "outputs.bin"
MOST_CALLS = 50_000
_KEPT_BYTES = 512 << 20
_RANGE = "reprotrack#"


@cache
def _code(path: str, number: int) -> str:
    """Read here, where the trial's own version of the file is in place."""
    return redact_text(linecache.getline(path, number).strip(), code=True)[:200]


class Tracer:
    def __init__(self, observer: Any, folder: str, *, step: int, trace: str, early: bool, peer: str | None) -> None:
        """With `early`, tracing begins when torch is imported, so that it sees weights and data being made."""
        self._observer, self._folder, self._step, self._trace, self._peer = observer, folder, step, trace, peer
        self._pid: int | None = None  # set while tracing; forked workers inherit the mode
        self._rows: list[dict[str, Any]] = []
        self._expected: dict[int, deque[dict[str, Any]]] = {}
        self._lines: dict[int, tuple[str, int] | None] = {}  # by the number of the autograd node that a call made
        self._outputs = bytearray()
        self._mismatch: tuple[int, dict[str, Any], int, Call, Any] | None = None
        self._profiler: Any = None
        self._begun = False
        if early:
            observer.on_import("torch", lambda _: self._begin())
        if step == 0:
            observer.on_start.append(self._begin_if_ours)
        observer.on_step.append(self._step_ended)
        observer.on_close.append(self._finish)

    def _step_ended(self, step: int) -> None:
        if step == self._step - 1:
            self._begin_if_ours()
        elif step == self._step:
            self._finish()

    def _begin_if_ours(self) -> None:
        if self._observer.key == self._trace and "torch" in sys.modules:
            self._begin()
            self._profile()

    def _begin(self) -> None:
        if self._begun:
            return
        from torch.utils._python_dispatch import TorchDispatchMode

        dispatch = self._dispatch

        class Mode(TorchDispatchMode):
            supports_higher_order_operators = True

            @classmethod
            def _should_skip_dynamo(cls) -> bool:
                return False  # skipping it would import it, which takes seconds and changes the import order

            def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
                return dispatch(func, args, kwargs or {})

        if self._peer:
            with open(os.path.join(self._peer, LOG), encoding="utf-8") as file:
                for row in json.load(file)["calls"]:
                    self._expected.setdefault(row["key"], deque()).append(row)
        # Never left: the process ends with this step, and the script may have entered modes of its own meanwhile.
        Mode().__enter__()
        self._begun, self._pid = True, os.getpid()

    def _profile(self) -> None:
        torch = sys.modules["torch"]
        if torch.cuda.is_initialized() and not torch.autograd._profiler_enabled():
            activities = [torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.CUDA]
            profiler = torch.profiler.profile(activities=activities)
            with swallowing(RuntimeError):  # no CUPTI: the answer then lacks kernel names
                profiler.start()
                self._profiler = profiler

    def _dispatch(self, operator: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        torch = sys.modules["torch"]
        tracing = self._pid == os.getpid() and not reprotrack_is_at_work() and len(self._rows) < MOST_CALLS
        if not (tracing and hasattr(operator, "_schema") and is_defined(name_of(operator))):
            return operator(*args, **options)
        call = Call(operator, args, options)
        row = self._describe(call)
        waiting = self._expected.get(row["key"]) if self._mismatch is None and not operator.is_view else None
        before = call.copy() if waiting and call.writes else call
        label = f"{_RANGE}{len(self._rows)}"
        with torch.profiler.record_function(label) if self._profiler else contextlib.nullcontext():
            result = operator(*args, **options)
        outputs = call.outputs(result)
        row["outputs"] = digest_tensors(outputs)
        if self._peer is None and not operator.is_view:
            row["kept"] = [self._keep(output, _KEPT_BYTES) for output in outputs]
        if waiting:
            self._check(row, waiting.popleft(), before, outputs)
        self._rows.append(row)
        return result

    def _describe(self, call: Call) -> dict[str, Any]:
        torch = sys.modules["torch"]
        node = torch._C._current_autograd_node()
        frame = users_frame()
        line = (frame.f_code.co_filename, frame.f_lineno) if frame else None
        if node is None:
            self._lines.setdefault(torch._C._autograd._get_sequence_nr() - 1, line)
        else:
            line = self._lines.get(node._sequence_nr(), line)
        digests, forms, scalars = digest_tensors(call.inputs), call.forms, call.scalars
        return {
            "name": call.name,
            "key": xxh3_64_intdigest(ascii((str(call.operator), digests, forms, scalars)).encode()),
            "inputs": digests,
            "forms": forms,
            "scalars": scalars,
            "line": line,
            "backward": node is not None,
            "random": call.random,
            "view": call.operator.is_view,
        }

    def _keep(self, tensor: Any, limit: float) -> tuple[int, int, str] | None:
        torch = sys.modules["torch"]
        plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not (tensor.is_nested or tensor.is_quantized)
        if not plain or tensor.layout != torch.strided or len(self._outputs) + tensor.nbytes > limit:
            return None
        start = len(self._outputs)
        self._outputs += tensor_bytes(tensor)
        return start, len(self._outputs) - start, dtype_name(tensor)

    def _check(self, row: dict[str, Any], other: dict[str, Any], call: Call, outputs: list[Any]) -> None:
        pairs = zip(row["outputs"], other["outputs"], strict=False)
        index = next((index for index, (ours, theirs) in enumerate(pairs) if ours != theirs), None)
        if index is not None:
            row["kept"] = [None] * index + [self._keep(outputs[index], float("inf"))]
            self._mismatch = len(self._rows), other, index, call.copy(), outputs[index].detach().clone()

    def _finish(self) -> None:
        if self._pid != os.getpid() or not self._observer.recording:
            return
        self._pid = None
        if self._profiler:
            self._name_kernels()
        with open(os.path.join(self._folder, OUTPUTS), "wb") as outputs:
            outputs.write(self._outputs)
        for number, row in enumerate(self._rows):
            row["number"] = number
            row["line"] = row["line"] and (*row["line"], _code(*row["line"]))
        log = {"calls": self._rows, "mismatch": self._mismatch and self._measure(*self._mismatch)}
        with open(os.path.join(self._folder, LOG), "w", encoding="utf-8") as file:
            json.dump(log, file)

    def _name_kernels(self) -> None:
        def kernels(event: Any) -> list[str]:
            own = [kernel.name for kernel in event.kernels if not kernel.name.startswith((_RANGE, "Memset", "Memcpy"))]
            return own + [name for child in event.cpu_children for name in kernels(child)]

        sys.modules["torch"].cuda.synchronize()
        self._profiler.stop()
        for event in self._profiler.events():
            number = event.name.removeprefix(_RANGE)
            if number.isdigit() and int(number) < len(self._rows) and (names := kernels(event)):
                self._rows[int(number)]["kernels"] = list(dict.fromkeys(names))

    def _measure(self, number: int, other: dict[str, Any], index: int, call: Call, ours: Any) -> dict[str, Any]:
        """After the step, because it changes a setting and may draw from a generator."""
        torch = sys.modules["torch"]
        found: dict[str, Any] = {"call": number, "peer_call": other["number"], "peer_kept": True}
        kept = [*other.get("kept", ()), *[None] * (index + 1)][index]
        if kept is None or self._peer is None:
            return {**found, "peer_kept": self._rows[number]["kept"][index] is None}
        start, size, dtype = kept
        if dtype != dtype_name(ours) or size != ours.nbytes:
            return found
        with open(os.path.join(self._peer, OUTPUTS), "rb") as file:
            file.seek(start)
            theirs = torch.frombuffer(bytearray(file.read(size)), dtype=ours.dtype).reshape(ours.shape).to(ours.device)
        torch.set_flush_denormal(False)
        gap = tensor_difference(theirs, ours)
        found["size"] = {name: getattr(gap, name) for name in ("total", "differing", "max_ulp", "max_abs", "max_rel")}
        if ours.is_floating_point() and ours.element_size() < 8 and not call.random:
            with swallowing(RuntimeError, IndexError), torch.no_grad():  # no float64 kernel, or no memory
                exact = call.in_float64()[index]
                finite = exact.isfinite() & ours.isfinite() & theirs.isfinite()
                found["errors"] = [
                    float((side.double() - exact)[finite].square().mean().sqrt()) for side in (theirs, ours)
                ]
        return found
