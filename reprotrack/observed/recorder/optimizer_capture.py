"""Records backward passes and optimizer steps: the loss, gradients, and what the update left behind."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from reprotrack.observed.recorder.module_capture import ModuleCapture
from reprotrack.observed.recorder.step_buffer import StepBuffer
from reprotrack.observed.recorder.training_state import Stepper, Steppers, Update, held, leaves
from reprotrack.observed.torch.digester import Entries
from reprotrack.observed.torch.taps import Tap
from reprotrack.schema.sites import Site

if TYPE_CHECKING:
    from reprotrack.observed.fingerprint.fact_watcher import FactWatcher

_CACHED_UPDATES = 16
_LARGEST_SCALAR = 16


class OptimizerCapture:
    def __init__(self, torch: Any, tape: StepBuffer, calls: ModuleCapture, witness: FactWatcher) -> None:
        self.trained = False  # whether an optimizer has stepped
        # Until one has, the script may be updating by hand the tensors that got gradients last.
        self.unstepped: list[tuple[str, Any]] = []
        self._tensor, self._tape, self._calls, self._witness = torch.Tensor, tape, calls, witness
        self._steppers = Steppers(witness.note)
        self._loss = Tap(Site("loss", "loss"))
        # Set only during an optimizer's step, so that none is kept alive.
        self._stepping: tuple[Any, Stepper] | None = None
        self._update: Update | None = None

    def before_backward(self, losses: Iterable[Any]) -> None:
        tape = self._tape
        block, digester = tape.block, tape.digester
        if not self.trained:
            self._find_unstepped([loss for loss in losses if isinstance(loss, self._tensor)])
        for loss in losses:
            if not isinstance(loss, self._tensor):
                continue
            if loss.numel() != 1:
                digester.digest(((self._loss, loss),), tape.keep_outputs, block.entries)
                continue
            # Its value goes into the step's row, whatever is left of the budget.
            entries: Entries = []
            room, digester.room = digester.room, _LARGEST_SCALAR
            digester.digest(((self._loss, loss),), True, entries)
            digester.room = room - (_LARGEST_SCALAR - digester.room) * block.keeps
            if entries and not block.loss:
                block.loss = entries[0]
            block.entries += entries

    def after_backward(self) -> None:
        if self._stepping:  # in a closure
            self._record_gradients(*self._stepping)
        elif self.unstepped and self._tape.level != "light":
            self._add("gradient", [(name, tensor.grad) for name, tensor in reversed(self.unstepped)], "backward")

    def record_unstepped(self) -> None:
        found, self.unstepped = self.unstepped, []
        self._add("parameter", found, "backward")

    def before_step(self, optimizer: Any, *, closure: bool) -> None:
        self.trained, self._calls.running, self.unstepped = True, None, []
        stepper = self._steppers.of(optimizer)
        self._stepping, self._update = (optimizer, stepper), None
        if not closure:
            if not self._calls.count:
                self._witness.observe(self._tape.block.step)
            self._record_gradients(optimizer, stepper)

    def after_step(self) -> None:
        assert self._stepping
        tape, (optimizer, stepper) = self._tape, self._stepping
        update = self._update or self._record_gradients(optimizer, stepper)
        stepper.hyperparameters(optimizer, tape.block.entries)
        pairs = update.values()
        if tape.level == "full":
            pairs += update.optimizer_state(optimizer, self._tensor)
        tape.add(pairs)
        self._stepping = self._update = None
        self._end_step()

    def abort_step(self) -> None:
        self._stepping = self._update = None

    def manual_step(self) -> None:
        self.record_unstepped()
        parts = self._calls.parts
        for model in self._calls.models:
            self._tape.add(held(parts, "parameter", model.parameters) + held(parts, "buffer", model.buffers))
        self._end_step()

    def _end_step(self) -> None:
        self._calls.models, self._calls.count = {}, 0
        self._tape.end_step()

    def _add(self, phase: str, named: list[tuple[str, Any]], path: str = "") -> None:
        tap = self._calls.parts.tap
        self._tape.add([(tap(Site(phase, name, path, detail=bool(path))), tensor) for name, tensor in named])

    def _find_unstepped(self, losses: list[Any]) -> None:
        self.record_unstepped()
        block = self._tape.block
        holders = (holder for model in self._calls.models for holder in model.parameters)
        found = [(name, table[key]) for name, table, key in holders if key in table]
        self.unstepped = [(name, tensor) for name, tensor in found if tensor is not None and tensor.is_leaf]
        if not self.unstepped:
            self.unstepped = [(f"leaf{number}", tensor) for number, tensor in enumerate(leaves(losses))]
            if not block.loss and not block.step:
                self._add("init", self.unstepped)
        if not self._calls.count:
            self._witness.observe(block.step)
        self._tape.choose_keeping()

    def _record_gradients(self, optimizer: Any, stepper: Stepper) -> Update:
        models, in_full = self._calls.models, self._tape.level != "light"
        key = (*models, *[len(group["params"]) for group in optimizer.param_groups])
        update = stepper.updates.get(key)
        if update is None:
            if len(stepper.updates) > _CACHED_UPDATES:
                stepper.updates.clear()
            update = stepper.updates[key] = Update(self._calls.parts, optimizer, stepper.name, models, buffers=in_full)
            self._add("init", [(name, tensor) for name, tensor in update.loose if name not in stepper.initialised])
            stepper.initialised.update(name for name, _ in update.loose)
        if in_full:
            self._tape.add(update.gradients())
        self._update = update
        return update
