"""Turns what the hooks see into a step's entries. Everything here runs on the training thread, and is the hot path."""

from __future__ import annotations

import sys
import time
import weakref
from _thread import get_ident
from collections import deque
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from reprotrack.capture.block import Block
from reprotrack.capture.coverage import OPENING_CALLS, OPENING_STEPS, Detail, Keeping
from reprotrack.capture.generators import Generators
from reprotrack.capture.nesting import DEPTH, TooDeep, find_tensors
from reprotrack.capture.parts import Model, Part, Parts, key_of
from reprotrack.capture.state import Pairs, Steppers, Update, held, leaves, with_borrowed
from reprotrack.capture.warn import say
from reprotrack.numerics.digester import Digester, Entry
from reprotrack.numerics.recipe import Tap
from reprotrack.schema.run import Note
from reprotrack.schema.sites import Site
from reprotrack.schema.trace_format import ARGUMENTS, DETAILED

if TYPE_CHECKING:
    from reprotrack.capture.arrays import Piece
    from reprotrack.facts.witness import Witness

# Where an optimizer steps, what these leave out still shows in the parameters. Elsewhere they are gaps.
_BLIND_SPOTS = ("unreadable-tensor", "other-thread", "compiled-function", "too-deep", "cuda-graph")
_SAID_ALOUD = ("no-kernels", "mixed-devices")

# One module call in progress: its part, the part that called it, and its arguments' entries.
Call = tuple[Part, Part | None, list[Entry] | None]


class Recorder:
    def __init__(self, level: str, keep_bytes: int, witness: Witness, on_step: Callable[[int], None]) -> None:
        self._detail, self._keeping = Detail(level), Keeping(keep_bytes)
        self.block = Block(0, self._detail.flags(0))
        self.ended: deque[Block] = deque()
        self.notes: deque[Note] = deque()
        self.thread = get_ident()
        self.running: Part | None = None
        self.detailed = False  # for the outermost call in progress
        self.trained = False
        self.stopped = False
        self.digester = Digester(self._keeping.whole_limit, self.note)
        self.digester.room = keep_bytes
        self._digest = self.digester.digest
        self._level, self._witness, self._on_step = level, witness, on_step
        self._noted: dict[str, Note] = {}
        self._steppers, self._generators = Steppers(witness.note), Generators()
        self._watched: dict[str, Tap] = {}
        self._loss = Tap(Site("loss", "loss"))

        self._models: dict[Model, None] = {}  # those called in this step, in order
        self._calls = 0
        self._no_grad = self._with_arguments = False
        self._keep_all, self._keep_outputs = self._keeping.choose(0, keep_bytes)
        self.block.keeps = self._keep_outputs
        self._inner_sizes: list[int] | None = None
        self._last: weakref.ref[Any] | None = None  # the tensor recorded last, and its version then
        self._last_version = 0
        self._optimizer: Any = None  # the one in its step
        self._update: Update | None = None
        self._has_gradients = False
        self._unstepped: list[tuple[str, Any]] = []  # given gradients, and not seen since, while no optimizer steps

        self.parts: Parts | None = None
        self.known: dict[int, Part] = {}
        if hasattr(sys.modules.get("torch"), "nn"):
            self.use_torch(sys.modules["torch"])
        self._generators.read([], self.block.entries, "start")

    def use_torch(self, torch: Any) -> None:
        self._torch, self.tensor_type = torch, torch.Tensor
        self._parts = self.parts = Parts(torch)
        self.known = self._parts.known
        self.digester.use_torch(torch)

    def note(self, note: Note) -> None:
        if note.slug not in self._noted:
            self._noted[note.slug] = note
            self.notes.append(note)
            if note.slug in _SAID_ALOUD:
                say(f"{note.text} [{note.slug}]")

    def observed(self) -> dict[str, str]:
        seen = self.digester.seen.copy()
        names = {
            "observed.device": {device for device, _ in seen},
            "observed.dtype": {dtype for _, dtype in seen},
            "observed.modules": self.parts.classes.copy() if self.parts else set(),
        }
        return {fact_id: ", ".join(sorted(values)) for fact_id, values in names.items() if values}

    # Modules

    def enter_outer(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        part = self.known.get(key_of(module)) or self._parts.discover(module, None)
        block = self.block
        if not self._calls:
            self._witness.observe(block.step)
        elif self._calls >= OPENING_CALLS or self._keep_all:
            self._choose_keeping()
        flags = block.flags if self._calls < OPENING_CALLS else self._detail.flags(block.step, self._calls)
        if block.step < OPENING_STEPS and self._calls < OPENING_CALLS:
            self._inner_sizes = []
        self._calls += 1
        self.detailed, self._with_arguments = bool(flags & DETAILED), bool(flags & ARGUMENTS)
        self._no_grad = no_grad = not self._torch.is_grad_enabled()
        if self._unstepped and part.model:
            self._record_unstepped()
        if part.model and part.model not in self._models:
            self._meet(part.model)
        self._record_inputs(part.inputs[no_grad], args, kwargs, block.entries)
        self.running = part
        return part, None, None

    def enter_inner(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
        running = self.running
        part = self.known.get(key_of(module)) or self._parts.discover(module, running)
        if part is running or part.passes_on:
            return None
        if part.model and part.model not in self._models:
            self._meet(part.model)
        if self._inner_sizes is not None:
            self._witness.observe_inner(self.block.step)
        entries: list[Entry] | None = None
        if self._with_arguments and (kwargs or len(args) != 1 or not self._was_recorded_last(args[0])):
            entries = []
            self._record_inputs(part.arguments[self._no_grad], args, kwargs, entries)
        self.running = part
        return part, running, entries

    def leave(self, call: Call, output: Any) -> None:
        part, caller, arguments = call
        self.running = caller
        entries = arguments or []
        if caller:
            self._record(part.inner[self._no_grad], output, self._keep_all, entries)
        else:
            self._record(part.outer[self._no_grad], output, self._keep_outputs, entries, objects=True)
        self.block.entries += entries
        if self._inner_sizes is not None:
            if caller:
                self._inner_sizes += [recipe.size for recipe, _, _ in entries]
            else:
                self._detail.measure(self._inner_sizes)
                self._inner_sizes = None
        if not caller and part.model and part.model.unborn:
            self._record_initial(part.model)

    def abort(self, call: Call) -> None:
        self.running = call[1]
        self.block.entries += call[2] or ()

    def _was_recorded_last(self, value: Any) -> bool:
        return self._last is not None and self._last() is value is not None and value._version == self._last_version

    def _record_inputs(self, tap: Tap, args: tuple[Any, ...], kwargs: dict[str, Any], out: list[Entry]) -> None:
        if len(args) == 1 and not kwargs:
            self._record(tap, args[0], self._keep_all, out)
        else:
            self._record(tap, args, self._keep_all, out, named=kwargs)

    def _record(
        self, tap: Tap, value: Any, keep: bool, out: list[Entry], *, named: Any = None, objects: bool = False
    ) -> None:
        self._last = None
        if isinstance(value, self.tensor_type):
            self._digest(((tap, value),), keep, out)
            # Only activations: a weak reference would stop `swap_tensors` from working on a parameter.
            if self._with_arguments and type(value) is self.tensor_type and not value.is_inference():
                self._last, self._last_version = weakref.ref(value), value._version
            return
        pairs: Pairs = []
        try:
            find_tensors(tap, value, self.tensor_type, pairs, objects=objects)
            if named:
                find_tensors(tap, dict(sorted(named.items())), self.tensor_type, pairs)
        except TooDeep:
            self.note(Note("too-deep", f"not recorded: tensors nested over {DEPTH} deep at {tap.site.name}"))
        self._digest(pairs, keep, out)

    def _meet(self, model: Model) -> None:
        for one in with_borrowed([model]) if model.borrowed else (model,):
            self._models[one] = None
            if one.unborn is None:
                one.unborn = one.parameters + one.buffers
                self._record_initial(one)

    def _record_initial(self, model: Model) -> None:
        """A lazy module's parameters have no values before its first call, so they wait until after it."""
        is_lazy, waiting = self._torch.nn.parameter.is_lazy, model.unborn or []
        model.unborn = [(name, table, key) for name, table, key in waiting if key in table and is_lazy(table[key])]
        self._digest(held(self._parts, "init", waiting), self._keep_all, self.block.entries)

    # Backward passes

    def before_backward(self, losses: Iterable[Any]) -> None:
        block, digester = self.block, self.digester
        if self._unstepped:
            self._record_unstepped()
        losses = [loss for loss in losses if isinstance(loss, self.tensor_type)]
        if not self.trained and self._optimizer is None:
            self._find_unstepped(losses)
        for loss in losses:
            entries: list[Entry] = []
            if loss.numel() == 1:  # its value goes into the step's row, whatever is left of the budget
                room, digester.room = digester.room, 16
                self._digest(((self._loss, loss),), True, entries)
                digester.room = room - 8 if block.keeps else room
                if entries and not block.loss:
                    block.loss = entries[0][0]
            else:
                self._digest(((self._loss, loss),), self._keep_outputs, entries)
            block.entries += entries

    def after_backward(self) -> None:
        if self._optimizer is not None:  # in a closure
            self._record_gradients()
        elif self._unstepped and self._level != "light":
            pairs = [(self._backward_tap("gradient", name), t.grad) for name, t in reversed(self._unstepped)]
            self._digest(pairs, self._keep_all, self.block.entries)

    def _backward_tap(self, phase: str, name: str) -> Tap:
        return self._parts.tap(Site(phase, name, "backward", detail=True))

    def _find_unstepped(self, losses: list[Any]) -> None:
        """Until an optimizer shows itself, the script may be updating its parameters by hand."""
        holders = (holder for model in self._models for holder in model.parameters)
        found = [(name, table[key]) for name, table, key in holders if key in table]
        self._unstepped = [(name, tensor) for name, tensor in found if tensor is not None and tensor.is_leaf]
        if not self._unstepped:
            self._unstepped = [(f"leaf{number}", tensor) for number, tensor in enumerate(leaves(losses))]
            if not self.block.loss and not self.block.step:
                pairs = [(self._parts.tap(Site("init", name)), tensor) for name, tensor in self._unstepped]
                self._digest(pairs, self._keep_all, self.block.entries)
        if not self._calls:
            self._witness.observe(self.block.step)
        if self._keep_all:
            self._choose_keeping()

    def _record_unstepped(self) -> None:
        pairs = [(self._backward_tap("parameter", name), tensor) for name, tensor in self._unstepped]
        self._unstepped = []
        self._digest(pairs, self._keep_all, self.block.entries)

    # Steps

    def before_step(self, optimizer: Any, *, closure: bool) -> None:
        self.trained, self.running = True, None
        self._optimizer, self._update, self._has_gradients, self._unstepped = optimizer, None, False, []
        self._stepper = self._steppers.of(optimizer)
        if not closure:
            if not self._calls:
                self._witness.observe(self.block.step)
            self._record_gradients()

    def after_step(self) -> None:
        optimizer, entries = self._optimizer, self.block.entries
        if not self._has_gradients:
            self._record_gradients()
        assert self._update
        self._stepper.hyperparameters(optimizer, entries)
        pairs = self._update.values()
        if self._level == "full":
            pairs += self._update.optimizer_state(optimizer, self.tensor_type)
        self._digest(pairs, self._keep_all, entries)
        self._optimizer = self._update = None
        self._end_step()

    def abort_step(self) -> None:
        self._optimizer = self._update = None

    def manual_step(self) -> None:
        if self._unstepped:
            self._record_unstepped()
        for model in self._models:
            pairs = held(self._parts, "parameter", model.parameters) + held(self._parts, "buffer", model.buffers)
            self._digest(pairs, self._keep_all, self.block.entries)
        self._end_step()

    def _record_gradients(self) -> None:
        stepper, optimizer = self._stepper, self._optimizer
        key = (*self._models, *[len(group["params"]) for group in optimizer.param_groups])
        update = stepper.updates.get(key)
        if update is None:
            if len(stepper.updates) > 16:
                stepper.updates.clear()
            update = Update(self._parts, optimizer, stepper.name, list(self._models), buffers=self._level != "light")
            stepper.updates[key] = update
            new = [(name, tensor) for name, tensor in update.loose if name not in stepper.initialised]
            stepper.initialised.update(name for name, _ in new)
            pairs = [(self._parts.tap(Site("init", name)), tensor) for name, tensor in new]
            self._digest(pairs, self._keep_all, self.block.entries)
        self._update, self._has_gradients = update, True
        if self._level != "light":
            self._digest(update.gradients(), self._keep_all, self.block.entries)

    def _choose_keeping(self) -> None:
        self._keep_all, self._keep_outputs = self._keeping.choose(self.block.step, self.digester.room)

    def _end_step(self) -> None:
        block = self.block
        self._generators.read(self.digester.gpus, block.entries)
        block.ended = time.monotonic()
        self.ended.append(block)
        self.block = Block(block.step + 1, self._detail.flags(block.step + 1))
        self._models, self._calls = {}, 0
        self._choose_keeping()
        self.block.keeps = self._keep_outputs
        self._on_step(block.step)

    # Everything else

    def watch(self, name: str, pieces: Iterable[Piece]) -> None:
        if name not in self._watched:
            self._watched[name] = Tap(Site("watch", name))
        self._choose_keeping()
        for path, piece in pieces:
            tap = self._watched[name].part(path)
            if isinstance(piece, tuple):
                form, data = piece
                self.digester.digest_buffer(tap, form, data, self._keep_outputs, self.block.entries)
            else:
                self._digest(((tap, piece),), self._keep_outputs, self.block.entries)

    def finish(self) -> None:
        if self._unstepped and not self.stopped:
            try:
                self._record_unstepped()
            except Exception:
                self.note(Note("recorder-failed", "its final parameters could not be read", gap=True))
        self.stopped = True
        counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
        if counters.get("stats", {}).get("unique_graphs"):
            slug = "compiled" if self.parts and "OptimizedModule" in self.parts.wrappers else "compiled-function"
            self.note(Note(slug, "not recorded: modules inside code that torch.compile compiled"))
        if not self.trained:
            self.notes += [Note(n.slug, n.text, gap=True) for n in self._noted.values() if n.slug in _BLIND_SPOTS]
