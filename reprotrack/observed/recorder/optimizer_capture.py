"""Records backward passes and optimizer steps: the loss, gradients, and what the update left behind."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from reprotrack.observed.fingerprint.fact_watcher import FactWatcher
from reprotrack.observed.recorder.module_capture import ModuleCapture
from reprotrack.observed.recorder.module_names import key_of
from reprotrack.observed.recorder.step_buffer import StepBuffer
from reprotrack.observed.recorder.training_state import (
    NamedOptimizer,
    NamedTensor,
    OptimizerNames,
    UpdatedTensors,
    parameters_of,
)
from reprotrack.observed.torch.digester import Entries
from reprotrack.observed.torch.taps import Tap
from reprotrack.schema.run import SWAPPED, Note
from reprotrack.schema.sites import Site

_CACHED_UPDATES = 16
_LARGEST_SCALAR = 16  # bytes
_AROUND_BACKWARD = "backward"  # the path of the sites that are recorded only until an optimizer has stepped


def _leaves(losses: Iterable[Any]) -> list[Any]:
    """The tensors that a backward pass gives gradients to: the parameters of a script that uses no modules."""
    found = []
    seen = set()
    nodes = [loss.grad_fn for loss in losses]
    while nodes:
        node = nodes.pop()
        if node is not None and node not in seen:
            seen.add(node)
            if hasattr(node, "variable") and type(node).__name__ == "AccumulateGrad":
                found.append(node.variable)
            nodes += [following for following, _ in reversed(node.next_functions)]
    return found


class OptimizerCapture:
    """An optimizer's step ends the recorded step.

    - Gradients are recorded as the optimizer gets them: just before its step, or after each backward pass of a closure.
    - Parameters, buffers and options are recorded just after its step.
    - An optimizer that is shown only some of its groups may be stepped again with the others, as DeepSpeed's ZeRO
      does. The step then stays open until all its groups have had their turn, or until anything else happens.
    - Until an optimizer has stepped, the script may be one that updates its tensors by hand. So the tensors that get
      gradients have these recorded after each backward pass, and their values before they are next used.
    """

    def __init__(self, torch: Any, steps: StepBuffer, modules: ModuleCapture, fact_watcher: FactWatcher) -> None:
        self.trained = False  # whether an optimizer has stepped
        self.updated_by_hand: list[NamedTensor] = []  # possibly, since the last backward pass
        self.partly_stepped: NamedOptimizer | None = None  # call `end_partial_step` before recording anything else
        self._stepped_groups: set[int] = set()  # its groups that have had their turn, by `key_of`
        self._tensor_type = torch.Tensor
        self._steps = steps
        self._modules = modules
        self._fact_watcher = fact_watcher
        self._optimizers = OptimizerNames(fact_watcher.note)
        self._has_dead_models = False
        modules.names.on_model_gone = self._release_dead_models
        self._loss = Tap(Site("loss", "loss"))
        self._stepping: weakref.ref[Any] | None = None  # the optimizer; a step that raises leaves it set

    def before_backward(self, losses: Sequence[Any]) -> None:
        steps = self._steps
        self.end_partial_step()
        if not self.trained:
            self._expect_update_by_hand([loss for loss in losses if isinstance(loss, self._tensor_type)])
        for loss in losses:
            if not isinstance(loss, self._tensor_type):
                continue
            if loss.numel() == 1:
                self._record_scalar_loss(loss)
            else:
                steps.digester.digest(((self._loss, loss),), steps.keep_outputs, steps.current.entries)

    def _record_scalar_loss(self, loss: Any) -> None:
        """Its value goes into the step's row, whatever is left of the budget. It is charged only if it is also kept."""
        step = self._steps.current
        digester = self._steps.digester
        entries: Entries = []
        room = digester.room
        digester.room = _LARGEST_SCALAR
        digester.digest(((self._loss, loss),), True, entries)
        if step.keeps:
            room -= _LARGEST_SCALAR - digester.room
        digester.room = room
        if entries and not step.loss:
            step.loss = entries[0]
        step.entries += entries

    def after_backward(self) -> None:
        optimizer = self._stepping and self._stepping()
        if optimizer is not None:  # in a closure
            self._record_gradients(optimizer, self._optimizers.of(optimizer))
        elif self.updated_by_hand and self._steps.level != "light":
            gradients = [NamedTensor(name, tensor.grad) for name, tensor in reversed(self.updated_by_hand)]
            self._add("gradient", gradients, _AROUND_BACKWARD)

    def record_update_by_hand(self) -> None:
        tensors, self.updated_by_hand = self.updated_by_hand, []
        self._add("parameter", tensors, _AROUND_BACKWARD)

    def before_step(self, optimizer: Any, *, closure: bool) -> None:
        self.trained = True
        self.updated_by_hand = []
        self._modules.running = None  # a step inside a module's call ends that call's detail
        named = self._optimizers.of(optimizer)
        if self.partly_stepped is named and self._stepped_groups.isdisjoint(map(key_of, optimizer.param_groups)):
            self.partly_stepped = None
            self._steps.end_update()
        self.end_partial_step()
        self._stepping = weakref.ref(optimizer)
        named.in_progress = None
        if closure:
            return
        if not self._modules.outer_calls:
            self._fact_watcher.observe(self._steps.current.number)
        self._record_gradients(optimizer, named)

    def after_step(self, optimizer: Any) -> None:
        named = self._optimizers.of(optimizer)
        steps = self._steps
        update = named.in_progress or self._record_gradients(optimizer, named)
        named.add_hyperparameters(optimizer, steps.current.entries)
        steps.add_list(update.value_taps, update.values())
        if steps.level == "full":
            steps.add(update.optimizer_state(optimizer, self._tensor_type))
        self._stepping = named.in_progress = None
        self._stepped_groups.update(map(key_of, optimizer.param_groups))
        if len(self._stepped_groups) < named.groups_a_step:
            self.partly_stepped = named
            self._forget_calls()
        else:
            self._end_step()

    def end_partial_step(self) -> None:
        if self.partly_stepped:
            self.partly_stepped = None
            self._end_step()

    def abort_step(self) -> None:
        """For a step that raised."""
        self._stepping = None

    def end_marked_step(self) -> None:
        """For `reprotrack.step()`."""
        self.end_partial_step()
        self.record_update_by_hand()
        names = self._modules.names
        for model in self._modules.models:
            self._steps.add(names.tapped("parameter", model.parameters) + names.tapped("buffer", model.buffers))
        self._end_step()

    def _end_step(self) -> None:
        self._stepped_groups.clear()
        self._forget_calls()
        self._steps.end_step()

    def _forget_calls(self) -> None:
        self._modules.models = {}
        self._modules.outer_calls = 0
        self._modules.names.met_further_loss = False
        if self._has_dead_models:
            self._release_dead_models()

    def _release_dead_models(self) -> None:
        """An update holds the weights of the models that ran. One that ran in this step is needed until its end.

        For any thread, at any moment.
        """
        self._has_dead_models = any(model.top() is None for model in list(self._modules.models))
        if not self._has_dead_models:
            self._optimizers.drop_updates_of_dead_models()

    def _add(self, phase: str, tensors: list[NamedTensor], path: str = "") -> None:
        tap = self._modules.names.tap
        self._steps.add([(tap(Site(phase, name, path, detail=bool(path))), tensor) for name, tensor in tensors])

    def _expect_update_by_hand(self, losses: list[Any]) -> None:
        self.record_update_by_hand()
        step = self._steps.current
        self.updated_by_hand = self._leaf_parameters()
        if not self.updated_by_hand:
            self.updated_by_hand = [NamedTensor(f"leaf{number}", leaf) for number, leaf in enumerate(_leaves(losses))]
            if step.number == 0 and not step.loss:
                self._add("init", self.updated_by_hand)
        if not self._modules.outer_calls:
            self._fact_watcher.observe(step.number)
        self._steps.choose_what_to_keep()

    def _leaf_parameters(self) -> list[NamedTensor]:
        """Of the models called in this step."""
        parameters = []
        for model in self._modules.models:
            for name, table, key in model.parameters:
                if key in table and table[key] is not None and table[key].is_leaf:
                    parameters.append(NamedTensor(name, table[key]))
        return parameters

    def _record_gradients(self, optimizer: Any, named: NamedOptimizer) -> UpdatedTensors:
        key: tuple[object, ...] = (*self._modules.models, *[len(group["params"]) for group in optimizer.param_groups])
        if self._modules.names.met_further_loss:  # stored baselines list the models' tensors anew in such a step
            key += tuple(model.outline() for model in self._modules.models)
        own = parameters_of(optimizer)
        update = self._cached_update(named.updates, key, own, named)
        if not update.is_for(own):
            self._steps.note(Note(SWAPPED, f"{named.name} was given other parameters between its steps"))
            update = self._cached_update(named.swapped_updates, (*key, *map(key_of, own)), own, named)
        if self._steps.level != "light":
            self._steps.add_list(update.gradient_taps, update.gradients())
        named.in_progress = update
        return update

    def _cached_update(
        self, cache: dict[Any, UpdatedTensors], key: object, own: list[Any], named: NamedOptimizer
    ) -> UpdatedTensors:
        if update := cache.get(key):
            return update
        if len(cache) > _CACHED_UPDATES:
            cache.clear()
        buffers = self._steps.level != "light"
        added = cache is named.swapped_updates
        update = UpdatedTensors(
            self._modules.names, own, named.name, self._modules.models, buffers=buffers, added=added
        )
        self._add("init", [loose for loose in update.loose if loose.name not in named.initialised])
        named.initialised.update(loose.name for loose in update.loose)
        cache[key] = update
        return update
