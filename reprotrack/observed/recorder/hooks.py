"""Where torch calls the recorder.

Module calls are seen by wrapping `Module._call_impl`, not through forward hooks: those switch off the transformer's
fast path, make `torch.compile` warn, and stay in pickles. A wrapper drops its own frame from tracebacks, and does
nothing while Dynamo traces it.
"""

from __future__ import annotations

import sys
from _thread import get_ident
from collections.abc import Callable
from functools import partial
from threading import main_thread
from types import FrameType
from typing import Any, Protocol

from reprotrack.observed.patching import Patches, drop_own_frame
from reprotrack.observed.recorder.cuda_graphs import CudaGraphs
from reprotrack.observed.recorder.mixed_devices import note_mixed_devices
from reprotrack.observed.recorder.module_capture import ModuleCall
from reprotrack.observed.recorder.module_names import key_of
from reprotrack.observed.recorder.recorder import Recorder
from reprotrack.observed.torch.compat import RecordingNames
from reprotrack.schema.run import Note

FORWARDS_CALLS = True  # see origins.py

_NO_BACKWARD_PASS = -1
# Stands for an outermost call that is captured into a CUDA graph, and so is not recorded now.
_CAPTURED_CALL: Any = (None, None, None)


class RecorderOwner(Protocol):
    """What the hooks need of the observer. There is no recorder before the first tensor, nor in a helper process."""

    recorder: Recorder | None

    def admit(self, *, trains: bool = False) -> Recorder | None: ...

    def stop_recording(self, error: BaseException) -> None: ...


def _is_prefetching(module: Any) -> bool:
    """Whether this is a transform in a thread that prepares batches. What it makes is seen as an input."""
    return get_ident() != main_thread().ident and next(module.parameters(), None) is None


class _TorchEvents:
    """Sorts torch's calls into those that are recorded, those that a CUDA graph captures, and those to pass over.

    Passed over are calls that a compiler makes on placeholders, calls inside a backward pass, the steps of an optimizer
    inside another, and other threads' calls. Any method may be called from any thread, and raises only an interrupt.
    """

    def __init__(self, names: RecordingNames, owner: RecorderOwner, graphs: CudaGraphs) -> None:
        self._names = names
        self._owner = owner
        self._graphs = graphs
        self._backward_pass_id = names.backward_pass_id
        self._jit_tracing_state = names.jit_tracing_state
        self._is_dynamo_compiling = names.is_dynamo_compiling
        # While set, module calls pass straight through: inside a call without detail, in backward, where checkpointed
        # modules run again, and in a data loader, whose transforms may as well run in workers.
        self.quiet = False
        self.in_backward = False
        self._step_frame: FrameType | None = None  # torch's frame around the optimizer step in progress

    def _is_tracing(self) -> bool:
        """Whether a compiler or exporter is running the module, on placeholders."""
        return self._names.is_compiling() or bool(self._names.tracing_context())

    def enter(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ModuleCall | None:
        """Returns what `leave` needs, or None if this call is not recorded."""
        recorder = self._owner.recorder
        try:
            if self._graphs.capturing is not None:
                self.quiet = True
                self._graphs.called(module, args)
                return _CAPTURED_CALL
            if recorder is not None and recorder.stopped:
                return None
            if (recorder is None or key_of(module) not in recorder.modules.known) and self._is_tracing():
                return None
            if recorder is not None and recorder.thread == get_ident():
                if recorder.modules.running:
                    return recorder.modules.enter_inner(module, args, kwargs)
            elif _is_prefetching(module):
                return None
            if self._backward_pass_id() != _NO_BACKWARD_PASS or self._jit_tracing_state():
                return None
            recorder = self._owner.admit()
            if recorder is None:
                return None
            call = recorder.enter_outer(module, args, kwargs)
            self.quiet = not recorder.modules.detailed
            return call
        except BaseException as error:
            self._owner.stop_recording(error)
            return None

    def leave(self, call: ModuleCall, output: Any) -> None:
        recorder = self._owner.recorder
        try:
            _, caller, _ = call
            if caller is None:
                self.quiet = False
            if self._graphs.capturing is not None:
                self._graphs.returned(output)
            elif recorder is not None and not recorder.stopped:
                recorder.modules.leave(call, output)
        except BaseException as error:
            self._owner.stop_recording(error)

    def raised(self, module: Any, call: ModuleCall | None, inputs: tuple[object, ...], error: BaseException) -> None:
        if call is not None:
            _, caller, _ = call
            if caller is None:
                self.quiet = False
        recorder = self._owner.recorder
        if recorder is None or recorder.stopped:
            return
        if call is not None:
            recorder.modules.abort(call)
        note_mixed_devices(recorder, module, inputs, error)

    def before_backward(self, tensors: Any) -> Recorder | None:
        """Returns the recorder if this pass is recorded."""
        try:
            if self._backward_pass_id() != _NO_BACKWARD_PASS:
                return None
            losses = tensors if isinstance(tensors, tuple | list) else (tensors,)
            if self._graphs.capturing is not None:
                self._graphs.backward(losses)
                return None
            recorder = self._owner.admit(trains=True)
            if recorder is None:
                return None
            if self._step_frame is not None and not self._in_step():
                self._step_frame = None
                recorder.optimizers.abort_step()
            recorder.optimizers.before_backward(losses)
            return recorder
        except BaseException as error:
            self._owner.stop_recording(error)
            return None

    def after_backward(self, recorder: Recorder) -> None:
        try:
            if not recorder.stopped:
                recorder.optimizers.after_backward()
        except BaseException as error:
            self._owner.stop_recording(error)

    def _in_step(self) -> bool:
        """False once an optimizer step has ended in an exception, which runs no hook."""
        frame: FrameType | None = sys._getframe()
        while frame is not None and frame is not self._step_frame:
            frame = frame.f_back
        return frame is not None

    def before_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._is_dynamo_compiling():
            return
        try:
            if self._step_frame is not None and self._in_step():
                return  # a wrapping optimizer is stepping the one inside it
            if self._graphs.capturing is not None:
                self._graphs.stepped(optimizer)
                return
            if self._backward_pass_id() != _NO_BACKWARD_PASS:
                self._note_step_in_backward()
                return
            recorder = self._owner.admit(trains=True)
            if recorder is not None:
                self._step_frame = sys._getframe(1)
                closure = args[1] if len(args) > 1 else kwargs.get("closure")
                recorder.optimizers.before_step(optimizer, closure=callable(closure))
        except BaseException as error:
            self._owner.stop_recording(error)

    def _note_step_in_backward(self) -> None:
        recorder = self._owner.recorder
        if recorder is not None:
            recorder.note(Note("step-in-backward", "optimizer steps inside backward are not counted as steps"))

    def after_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._is_dynamo_compiling() or sys._getframe(1) is not self._step_frame:
            return
        self._step_frame = None
        recorder = self._owner.recorder
        try:
            if recorder is not None and not recorder.stopped:
                recorder.optimizers.after_step()
        except BaseException as error:
            self._owner.stop_recording(error)

    def replayed(self, graph: Any) -> None:
        try:
            if self.quiet or self._graphs.capturing is not None or not self._graphs.has_work(graph):
                return
            recorder = self._owner.admit(trains=True)
            if recorder is not None and not recorder.in_module_call:
                self._graphs.record(graph, recorder)
        except BaseException as error:
            self._owner.stop_recording(error)


def _wrap_call(events: _TorchEvents, is_traced: Callable[[], bool], original: Any) -> Callable[..., Any]:
    enter = events.enter
    leave = events.leave

    def _call_impl(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_traced():
            return original(self, *args, **kwargs)
        call = None if events.quiet else enter(self, args, kwargs)
        try:
            output = original(self, *args, **kwargs)
        except BaseException as error:
            drop_own_frame(error)
            events.raised(self, call, (args, kwargs), error)
            raise
        if call is not None:
            leave(call, output)
        return output

    return _call_impl


def _wrap_backward(events: _TorchEvents, is_traced: Callable[[], bool], original: Any) -> Callable[..., Any]:
    def backward(tensors: Any = None, *args: Any, **kwargs: Any) -> Any:
        if is_traced():
            return original(tensors, *args, **kwargs)
        recorder = None if events.in_backward else events.before_backward(tensors)
        was_quiet = events.quiet
        if recorder is not None:
            events.quiet = events.in_backward = True
        try:
            result = original(tensors, *args, **kwargs)
        except BaseException as error:
            drop_own_frame(error)
            raise
        finally:
            if recorder is not None:
                events.quiet = was_quiet
                events.in_backward = False
        if recorder is not None:
            events.after_backward(recorder)
        return result

    return backward


def _wrap_fetch(events: _TorchEvents, original: Any) -> Callable[..., Any]:
    def fetch(self: Any, *args: Any) -> Any:
        # A loader in another thread must not silence the model's calls.
        silences = not events.quiet and get_ident() == main_thread().ident
        if silences:
            events.quiet = True
        try:
            return original(self, *args)
        except BaseException as error:
            drop_own_frame(error)
            raise
        finally:
            if silences:
                events.quiet = False

    return fetch


def _wrap_replay(events: _TorchEvents, original: Any) -> Callable[..., Any]:
    def replay(self: Any) -> None:
        try:
            original(self)
        except BaseException as error:
            drop_own_frame(error)
            raise
        events.replayed(self)

    return replay


def install_hooks(torch: Any, owner: RecorderOwner, patches: Patches) -> None:
    """Raises MissingName, before anything is patched, if this torch lacks a name that recording needs."""
    names = RecordingNames(torch)
    graphs = CudaGraphs()
    events = _TorchEvents(names, owner, graphs)
    is_traced = names.is_dynamo_compiling

    wrappers = [
        patches.wrap(*names.module_call, partial(_wrap_call, events, is_traced)),
        patches.wrap(*names.backward, partial(_wrap_backward, events, is_traced)),
        patches.wrap(*names.replay, partial(_wrap_replay, events)),
    ]
    for fetcher, name in names.fetches:
        wrappers.append(patches.wrap(fetcher, name, partial(_wrap_fetch, events)))
    graphs.watch_captures(names, patches)
    patches.on_undo(names.add_step_pre_hook(events.before_step).remove)
    patches.on_undo(names.add_step_post_hook(events.after_step).remove)

    # The function that runs the step hooks must stay in Python, or a compiled optimizer's steps would go uncounted.
    runs_step_hooks = names.add_hooks_to_step(lambda: None)
    names.hide_from_dynamo([*wrappers, runs_step_hooks, is_traced, drop_own_frame], with_callees=False)
    names.hide_from_dynamo(filter(callable, vars(_TorchEvents).values()), with_callees=True)
