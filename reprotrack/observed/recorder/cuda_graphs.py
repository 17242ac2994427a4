"""CUDA graphs. Nothing of ours is captured; what a graph does is noted at capture, and recorded after each replay."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from reprotrack.observed.patching import Patches
from reprotrack.schema.run import Note

if TYPE_CHECKING:
    from reprotrack.observed.recorder.recorder import Recorder

FORWARDS_CALLS = True  # see origins.py

# (what happened, weak references to what it happened to). Weak, because a graph reuses the memory of every tensor
# that the script does not hold on to.
_Event = tuple[str, list[Any]]


def _references(values: Iterable[Any]) -> list[Any]:
    return [weakref.ref(value) for value in values if hasattr(type(value), "data_ptr")]


def _alive(references: list[Any]) -> tuple[Any, ...]:
    return tuple(value for value in (reference() for reference in references) if value is not None)


class Graphs:
    def __init__(self) -> None:
        self.capturing: list[_Event] | None = None
        self._events: weakref.WeakKeyDictionary[Any, list[_Event]] = weakref.WeakKeyDictionary()

    def install(self, torch: Any, patches: Patches) -> None:
        def begin(original: Any) -> Callable[..., None]:
            def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> None:
                original(graph, *args, **kwargs)
                self.capturing = self._events[graph] = []

            return capture_begin

        def end(original: Any) -> Callable[..., None]:
            def capture_end(graph: Any) -> None:
                self.capturing = None
                original(graph)

            return capture_end

        patches.wrap(torch.cuda.CUDAGraph, "capture_begin", begin)
        patches.wrap(torch.cuda.CUDAGraph, "capture_end", end)

    def called(self, module: Any, args: tuple[Any, ...]) -> Any:
        self._add("call", [weakref.ref(module), *_references(args)])
        return None, None, None

    def returned(self, output: Any) -> None:
        self._add("return", _references(output if isinstance(output, tuple | list) else (output,)))

    def backward(self, losses: Iterable[Any]) -> None:
        self._add("backward", _references(losses))

    def stepped(self, optimizer: Any) -> None:
        self._add("step", [weakref.ref(optimizer)])

    def has_work(self, graph: Any) -> bool:
        return bool(self._events.get(graph))

    def record(self, graph: Any, recorder: Recorder) -> None:
        call = None
        for kind, references in self._events[graph]:
            values = _alive(references)
            if kind == "call" and references[0]() is not None:
                call = recorder.enter_outer(values[0], values[1:], {})
            elif kind == "return" and call:
                recorder.calls.leave(call, values[0] if len(references) == 1 and values else values)
                call = None
                if not values:
                    recorder.note(
                        Note("cuda-graph", "not recorded: outputs inside a CUDA graph that the script let go")
                    )
            elif kind == "backward":
                recorder.learning.before_backward(values)
                recorder.learning.after_backward()
            elif kind == "step" and values:
                recorder.learning.before_step(values[0], closure=False)
                recorder.learning.after_step()
        recorder.note(Note("cuda-graph-detail", "not recorded: inner modules of a CUDA graph"))

    def _add(self, kind: str, references: list[Any]) -> None:
        if self.capturing is not None:
            self.capturing.append((kind, references))
