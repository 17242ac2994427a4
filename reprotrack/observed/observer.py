"""What watches one process: it waits for the first tensor, then records if this process is part of the run.

Under `reprotrack run` this is imported before the user's script, so all that can wait is imported later.
"""

from __future__ import annotations

import atexit
import os
import sys

from reprotrack.observed.import_hooks import ImportWatch
from reprotrack.observed.messages import describe, not_recording, say

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from pathlib import Path
    from typing import Any

    from reprotrack.observed.fingerprint.fact_watcher import FactWatcher
    from reprotrack.observed.plan import Plan
    from reprotrack.observed.recorder.process_record import ProcessRecord
    from reprotrack.observed.recorder.recorder import Recorder

# What a launch tells the processes of its command.
FOLDER = "REPROTRACK_LAUNCH"
PLAN = "REPROTRACK_PLAN"
RERUN = "REPROTRACK_RERUN"  # the plan is needed before the script starts
XXHASH = "REPROTRACK_XXHASH"  # where the launcher's copy is, for an interpreter without its own
LINEAGE = "REPROTRACK_LINEAGE"  # the observed processes above this one, each as "pid/its RANK/its LOCAL_RANK"
SESSION = "REPROTRACK_SESSION"  # set by a Hydra job or `record()` block, for the ranks that it starts

current: Observer | None = None


def _own_entry() -> str:
    return "/".join((str(os.getpid()), os.environ.get("RANK", ""), os.environ.get("LOCAL_RANK", "")))


class Observer:
    def __init__(self, folder: str, plan: Plan | None = None) -> None:
        global current
        current = self
        self.launched = plan is None
        self.on_start: list[Callable[[], object]] = []
        self.on_step: list[Callable[[int], object]] = []
        self.on_close: list[Callable[[], object]] = []
        self.stop_after: int | None = None  # an `on_step` callback may set it
        self.recorder: Recorder | None = None
        self.witness: FactWatcher | None = None
        self.ancestors = os.environ.get(LINEAGE, "").split()
        self._folder, self._plan = folder, plan
        self._entry = _own_entry()
        self._recording: ProcessRecord | None = None
        self._undecided = False
        self._bystander = False
        self._undo: list[Callable[[], object]] = []
        self._imports = ImportWatch(lambda error: not_recording(describe(error)))
        self.on_import = self._imports.on_import

    @property
    def folder(self) -> Path:
        from pathlib import Path

        return Path(self._folder)

    @property
    def plan(self) -> Plan:
        if self._plan is None:
            import json

            from reprotrack.observed.plan import Plan

            self._plan = Plan(**json.loads(_plan_at_start))
        return self._plan

    @property
    def recording(self) -> bool:
        return self.recorder is not None

    @property
    def key(self) -> str | None:
        """This process's trace."""
        return self._recording.key if self._recording else None

    @property
    def step(self) -> int:
        return self.recorder.tape.block.step if self.recorder else 0

    def watch(self, *, from_start: bool) -> None:
        from reprotrack.observed.fingerprint.fact_watcher import FactWatcher

        self._undecided = True
        self.witness = FactWatcher(self.on_import, from_start=from_start)
        self._undo.append(self.witness.close)
        self.on_import("torch", self._hook_torch)
        self.on_import("mlflow", self._hook_mlflow)

    def _hook_mlflow(self, mlflow: Any) -> None:
        from reprotrack.observed.watch.mlflow_runs import watch_script_runs

        self._undo.append(watch_script_runs(self.on_import, self.folder))

    def _hook_torch(self, torch: Any) -> None:
        if not hasattr(torch, "nn"):
            return  # a local file of that name
        from reprotrack.observed.recorder import hooks

        self._undo.append(hooks.install(torch, self))
        if self.recorder:
            self.recorder.use_torch(torch)

    def start(self, *, trains: bool = False) -> Recorder | None:
        """Called at each tensor until there is a recorder. The first call decides whether there will be one."""
        if self._undecided:
            self._undecided = False
            try:
                from reprotrack.observed.recorder.process_record import ProcessRecord

                self._recording = ProcessRecord.claim(self)
                self._bystander = self._recording is None
            except Exception as error:
                not_recording(describe(error))
            if self._recording:
                self.recorder = self._recording.recorder
                for callback in self.on_start:
                    callback()
        if trains and self._bystander:
            from reprotrack.observed.claims import mark_unrecorded_training

            self._bystander = False
            mark_unrecorded_training(self.folder)
        return self.recorder

    def close(self) -> None:
        self._undecided = False
        witness, self.witness = self.witness, None
        if witness is None:
            return
        try:
            for callback in self.on_close:
                callback()
            if self._recording:
                self._recording.close()
            elif not self.ancestors:
                from reprotrack.observed.recorder.process_record import write_lone_facts

                write_lone_facts(self.folder, witness)
        except Exception as error:
            not_recording(describe(error))
        finally:
            self.recorder = self._recording = None
            while self._undo:
                self._undo.pop()()

    def exit(self, code: int = 0) -> None:
        """Ends a rerun without running the rest of the script, its `finally` blocks or its exit handlers."""
        try:
            self.close()
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            os._exit(code)

    def release(self) -> None:
        """Ends a session's observer, so that another can follow."""
        global current
        self.close()
        self._imports.close()
        current = None

    def forked(self) -> None:
        """The child inherits the hooks, but neither the trace nor its threads. It may yet turn out to be a rank."""
        if self._recording:
            self._recording.disown()
        self.recorder = self._recording = None
        self.ancestors = [*self.ancestors, self._entry]
        self._entry = _own_entry()
        self._undecided = self.witness is not None
        self.on_close.clear()


class _LaunchersXxhash:
    """The last finder, so that an interpreter without xxhash gets the launcher's, if that was built for it."""

    def __init__(self, folder: str) -> None:
        self._folder = folder

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if name != "xxhash":
            return None
        from importlib.machinery import PathFinder

        return PathFinder.find_spec(name, [self._folder])


def observe_launched_process() -> None:
    observer = Observer(os.environ[FOLDER])
    os.environ[LINEAGE] = " ".join([*observer.ancestors, _own_entry()])
    sys.meta_path.append(_LaunchersXxhash(os.environ.get(XXHASH, "")))
    atexit.register(observer.close)
    plan = observer.plan if os.environ.get(RERUN) else None
    if plan:
        observer.stop_after = plan.stop_after
    if plan and plan.extension:
        try:
            __import__(plan.extension)
            sys.modules[plan.extension].install(observer, plan.extension_argument)
        except Exception as error:  # a rerun without its shield could overwrite the user's files
            say(f"error: the rerun could not be prepared: {describe(error)}")
            os._exit(2)
    if not plan or plan.only_block is None:
        observer.watch(from_start=True)


def _after_fork() -> None:
    if current:
        current.forked()


_plan_at_start = os.environ.get(PLAN, "{}")  # a script may clear its environment
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
