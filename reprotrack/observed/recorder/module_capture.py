"""Records module calls: inputs, outputs, and a model's initial values. This is the hot path."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any

from reprotrack.observed.recorder.coverage import OPENING_CALLS, OPENING_STEPS
from reprotrack.observed.recorder.module_names import Model, Part, Parts, key_of
from reprotrack.observed.recorder.nesting import DEPTH, TooDeep, find_tensors
from reprotrack.observed.recorder.step_buffer import StepBuffer
from reprotrack.observed.recorder.training_state import Pairs, held
from reprotrack.observed.torch.digester import Entries
from reprotrack.observed.torch.taps import Tap
from reprotrack.schema.run import Note
from reprotrack.schema.trace_format import ARGUMENTS, DETAILED

if TYPE_CHECKING:
    from reprotrack.observed.fingerprint.fact_watcher import FactWatcher

# One module call in progress: its part, the part that called it, and its arguments' entries.
Call = tuple[Part, Part | None, Entries | None]


class ModuleCapture:
    def __init__(self, torch: Any, tape: StepBuffer, witness: FactWatcher) -> None:
        self.parts = Parts(torch)
        self.known = self.parts.known
        self.running: Part | None = None
        self.detailed = False  # for the outermost call in progress
        self.models: dict[Model, None] = {}  # those called in this step, in order
        self.count = 0  # of outermost calls in this step
        self._torch, self._tensor = torch, torch.Tensor
        self._tape, self._digest, self._witness = tape, tape.digester.digest, witness
        self._no_grad = self._with_arguments = False
        self._inner_sizes: list[int] | None = None  # in an opening step
        self._last: weakref.ref[Any] | None = None  # the tensor recorded last, and its version then
        self._last_version = 0

    def enter_outer(self, part: Part, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        tape, count = self._tape, self.count
        block = tape.block
        if count:
            tape.choose_keeping()
        else:
            self._witness.observe(block.step)
        flags = block.flags if count < OPENING_CALLS else tape.detail.flags(block.step, count)
        self._inner_sizes = [] if block.step < OPENING_STEPS and count < OPENING_CALLS else None
        self.count = count + 1
        self.detailed, self._with_arguments = flags & DETAILED != 0, flags & ARGUMENTS != 0
        self._no_grad = no_grad = not self._torch.is_grad_enabled()
        if part.model and part.model not in self.models:
            self._meet(part.model)
        self._record_inputs(part.inputs[no_grad], args, kwargs, block.entries)
        self.running = part
        return part, None, None

    def enter_inner(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
        running = self.running
        part = self.known.get(key_of(module)) or self.parts.discover(module, running)
        if part is running or part.passes_on:
            return None
        if part.model and part.model not in self.models:
            self._meet(part.model)
        if self._inner_sizes is not None:
            self._witness.observe_inner(self._tape.block.step)
        entries: Entries | None = None
        if self._with_arguments:
            last = self._last and self._last()
            if last is None or kwargs or len(args) != 1 or args[0] is not last or last._version != self._last_version:
                entries = []
                self._record_inputs(part.arguments[self._no_grad], args, kwargs, entries)
        self.running = part
        return part, running, entries

    def leave(self, call: Call, output: Any) -> None:
        part, caller, arguments = call
        self.running = caller
        tape, sizes = self._tape, self._inner_sizes
        if caller:
            entries = arguments or []
            self._record(part.inner[self._no_grad], output, tape.keep_all, entries)
            tape.block.entries += entries
            if sizes is not None:
                sizes += [recipe.size for recipe in entries[::3]]
            return
        self._with_arguments = False
        self._record(part.outer[self._no_grad], output, tape.keep_outputs, tape.block.entries, objects=True)
        if sizes is not None:
            tape.detail.measure(sizes)
        if part.model and part.model.unborn:
            self._record_initial(part.model)

    def abort(self, call: Call) -> None:
        self.running = call[1]
        self._tape.block.entries += call[2] or ()

    def _record_inputs(self, tap: Tap, args: tuple[Any, ...], kwargs: dict[str, Any], out: Entries) -> None:
        if len(args) == 1 and not kwargs:
            self._record(tap, args[0], self._tape.keep_all, out)
        else:
            self._record(tap, args, self._tape.keep_all, out, kwargs)

    def _record(self, tap: Tap, value: Any, keep: bool, out: Entries, named: Any = None, objects: bool = False) -> None:
        self._last = None
        if type(value) is self._tensor:  # no parameter: a weak reference would stop `swap_tensors` from working on it
            self._digest(((tap, value),), keep, out)
            if self._with_arguments and not value.is_inference():
                self._last, self._last_version = weakref.ref(value), value._version
            return
        pairs: Pairs = []
        try:
            find_tensors(tap, value, self._tensor, pairs, objects=objects)
            if named:
                find_tensors(tap, dict(sorted(named.items())), self._tensor, pairs)
        except TooDeep:
            self._tape.note(Note("too-deep", f"not recorded: tensors nested over {DEPTH} deep at {tap.site.name}"))
        self._digest(pairs, keep, out)

    def _meet(self, model: Model) -> None:
        self.models[model] = None
        if model.unborn is None:
            model.unborn = model.parameters + model.buffers
            self._record_initial(model)
        for other in model.borrowed:
            if other not in self.models:
                self._meet(other)

    def _record_initial(self, model: Model) -> None:
        """A lazy module's parameters have no values before its first call, so they wait until after it."""
        is_lazy, waiting = self._torch.nn.parameter.is_lazy, model.unborn or []
        model.unborn = [(name, table, key) for name, table, key in waiting if key in table and is_lazy(table[key])]
        self._tape.add(held(self.parts, "init", waiting))
