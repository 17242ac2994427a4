"""Where torch calls the recorder.

Module calls are seen by wrapping `Module._call_impl`, not through forward hooks: those switch off the transformer's
fast path, make `torch.compile` warn, and stay in pickles. A wrapper drops its own frame from tracebacks, and does
nothing while Dynamo traces it.
"""

from __future__ import annotations

import functools
import sys
from _thread import get_ident
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from reprotrack.observed.patching import Patches, drop_own_frame
from reprotrack.observed.recorder.cuda_graphs import Graphs
from reprotrack.observed.recorder.failures import name_mixed_devices, stop_recording
from reprotrack.observed.recorder.module_names import key_of
from reprotrack.observed.recorder.threads import admit
from reprotrack.observed.torch.compat import RecordingNames
from reprotrack.schema.run import Note

if TYPE_CHECKING:
    from reprotrack.observed.observer import Observer
    from reprotrack.observed.recorder.module_capture import Call
    from reprotrack.observed.recorder.recorder import Recorder

FORWARDS_CALLS = True  # see origins.py


class _Hooks:
    def __init__(self, torch: Any, observer: Observer) -> None:
        self._torch, self._observer = torch, observer
        self._graph_task, self._jit_trace = torch._C._current_graph_task_id, torch._C._get_tracing_state
        self.graphs = Graphs()
        # While set, module calls pass straight through: inside a call without detail, in backward, where checkpointed
        # modules run again, and in a data loader, whose transforms may as well run in workers.
        self.quiet = False
        self.in_backward = False
        self._step_frame: Any = None

    def _recorder(self, module: Any = None, *, trains: bool = False) -> Recorder | None:
        recorder = self._observer.recorder
        if recorder is None or recorder.thread != get_ident():
            recorder = admit(self._observer, module, trains=trains)
        return None if recorder is None or recorder.stopped else recorder

    def _is_tracing(self) -> bool:
        """Whether a compiler or exporter is running the module, on placeholders."""
        guards = sys.modules.get("torch._guards")
        return self._torch.compiler.is_compiling() or bool(guards and guards.TracingContext.try_get())

    def enter(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
        recorder = self._observer.recorder
        try:
            if self.graphs.capturing is not None:
                self.quiet = True
                return self.graphs.called(module, args)
            if (recorder is None or key_of(module) not in recorder.calls.known) and self._is_tracing():
                return None
            if recorder is not None and recorder.calls.running and recorder.thread == get_ident():
                return None if recorder.stopped else recorder.calls.enter_inner(module, args, kwargs)
            if self._graph_task() != -1 or self._jit_trace() or (recorder := self._recorder(module)) is None:
                return None
            call = recorder.enter_outer(module, args, kwargs)
            self.quiet = not recorder.calls.detailed
            return call
        except BaseException as error:
            stop_recording(recorder, error)
            return None

    def leave(self, call: Call, output: Any) -> None:
        recorder = self._observer.recorder
        try:
            if call[1] is None:
                self.quiet = False
            if self.graphs.capturing is not None:
                self.graphs.returned(output)
            elif recorder is not None and not recorder.stopped:
                recorder.calls.leave(call, output)
        except BaseException as error:
            stop_recording(recorder, error)

    def raised(self, module: Any, call: Call | None, inputs: object, error: BaseException) -> None:
        recorder = self._observer.recorder
        if call is not None and call[1] is None:
            self.quiet = False
        if recorder is not None and not recorder.stopped:
            if call is not None:
                recorder.calls.abort(call)
            name_mixed_devices(recorder, module, inputs, error)

    def before_backward(self, tensors: Any) -> Recorder | None:
        recorder = None
        try:
            if self._graph_task() != -1:
                return None
            losses = tensors if isinstance(tensors, tuple | list) else (tensors,)
            if self.graphs.capturing is not None:
                self.graphs.backward(losses)
            elif (recorder := self._recorder(trains=True)) is not None:
                if self._step_frame is not None and not self._in_step():
                    self._step_frame = None
                    recorder.learning.abort_step()
                recorder.learning.before_backward(losses)
            return recorder
        except BaseException as error:
            stop_recording(recorder, error)
            return None

    def after_backward(self, recorder: Recorder) -> None:
        try:
            if not recorder.stopped:
                recorder.learning.after_backward()
        except BaseException as error:
            stop_recording(recorder, error)

    def _in_step(self) -> bool:
        """False once an optimizer step has ended in an exception, which runs no hook."""
        frame: Any = sys._getframe()
        while frame is not None and frame is not self._step_frame:
            frame = frame.f_back
        return frame is not None

    def before_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._torch.compiler.is_dynamo_compiling():
            return
        recorder = None
        try:
            if self._step_frame is not None and self._in_step():
                return  # a wrapping optimizer is stepping the one inside it
            if self.graphs.capturing is not None:
                self.graphs.stepped(optimizer)
            elif self._graph_task() != -1:
                if (recorder := self._observer.recorder) is not None:
                    recorder.note(Note("step-in-backward", "optimizer steps inside backward are not counted as steps"))
            elif (recorder := self._recorder(trains=True)) is not None:
                self._step_frame = sys._getframe(1)
                closure = args[1] if len(args) > 1 else kwargs.get("closure")
                recorder.learning.before_step(optimizer, closure=callable(closure))
        except BaseException as error:
            stop_recording(recorder, error)

    def after_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._torch.compiler.is_dynamo_compiling() or sys._getframe(1) is not self._step_frame:
            return
        self._step_frame = None
        recorder = self._observer.recorder
        try:
            if recorder is not None and not recorder.stopped:
                recorder.learning.after_step()
        except BaseException as error:
            stop_recording(recorder, error)

    def replayed(self, graph: Any) -> None:
        recorder = None
        try:
            if self.quiet or self.graphs.capturing is not None or not self.graphs.has_work(graph):
                return
            if (recorder := self._recorder(trains=True)) is not None and not recorder.running:
                self.graphs.record(graph, recorder)
        except BaseException as error:
            stop_recording(recorder, error)


def _wrap_call(original: Any, hooks: _Hooks, is_traced: Callable[[], bool]) -> Callable[..., Any]:
    enter, leave = hooks.enter, hooks.leave

    def _call_impl(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_traced():
            return original(self, *args, **kwargs)
        call = None if hooks.quiet else enter(self, args, kwargs)
        try:
            output = original(self, *args, **kwargs)
        except BaseException as error:
            drop_own_frame(error)
            hooks.raised(self, call, (args, kwargs), error)
            raise
        if call is not None:
            leave(call, output)
        return output

    return _call_impl


def _wrap_backward(original: Any, hooks: _Hooks, is_traced: Callable[[], bool]) -> Callable[..., Any]:
    def backward(tensors: Any = None, *args: Any, **kwargs: Any) -> Any:
        if is_traced():
            return original(tensors, *args, **kwargs)
        recorder = None if hooks.in_backward else hooks.before_backward(tensors)
        before = hooks.quiet, hooks.in_backward
        if recorder is not None:
            hooks.quiet = hooks.in_backward = True
        try:
            result = original(tensors, *args, **kwargs)
        except BaseException as error:
            drop_own_frame(error)
            raise
        finally:
            if recorder is not None:
                hooks.quiet, hooks.in_backward = before
        if recorder is not None:
            hooks.after_backward(recorder)
        return result

    return backward


def _wrap_fetch(original: Any, hooks: _Hooks) -> Callable[..., Any]:
    from threading import main_thread

    def fetch(self: Any, *args: Any) -> Any:
        mute = not hooks.quiet and get_ident() == main_thread().ident
        hooks.quiet |= mute
        try:
            return original(self, *args)
        except BaseException as error:
            drop_own_frame(error)
            raise
        finally:
            if mute:
                hooks.quiet = False

    return fetch


def _wrap_replay(original: Any, hooks: _Hooks) -> Callable[..., Any]:
    def replay(self: Any) -> None:
        original(self)
        hooks.replayed(self)

    return replay


def install(torch: Any, observer: Observer) -> Callable[[], None]:
    """Returns the function that takes the hooks out again."""
    names = RecordingNames(torch)
    hooks, patches = _Hooks(torch, observer), Patches()
    is_traced = torch.compiler.is_dynamo_compiling
    optimizers, fetchers = sys.modules["torch.optim.optimizer"], torch.utils.data._utils.fetch
    wrappers = [
        patches.wrap(torch.nn.Module, "_call_impl", functools.partial(_wrap_call, hooks=hooks, is_traced=is_traced)),
        patches.wrap(torch.autograd, "backward", functools.partial(_wrap_backward, hooks=hooks, is_traced=is_traced)),
        patches.wrap(fetchers._MapDatasetFetcher, "fetch", functools.partial(_wrap_fetch, hooks=hooks)),
        patches.wrap(fetchers._IterableDatasetFetcher, "fetch", functools.partial(_wrap_fetch, hooks=hooks)),
        patches.wrap(torch.cuda.CUDAGraph, "replay", functools.partial(_wrap_replay, hooks=hooks)),
    ]
    hooks.graphs.install(torch, patches)
    patches.on_undo(optimizers.register_optimizer_step_pre_hook(hooks.before_step).remove)
    patches.on_undo(optimizers.register_optimizer_step_post_hook(hooks.after_step).remove)

    # The function that runs the step hooks must stay in Python, or a compiled optimizer's steps would go uncounted.
    runs_step_hooks = torch.optim.Optimizer.profile_hook_step(lambda: None)
    names.hide_from_dynamo([*wrappers, runs_step_hooks, is_traced, drop_own_frame], with_callees=False)
    names.hide_from_dynamo(filter(callable, vars(_Hooks).values()), with_callees=True)
    return patches.undo
