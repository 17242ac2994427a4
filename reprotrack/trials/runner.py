"""Runs trials, each in a fresh shielded process, and keeps count of the budget."""

from __future__ import annotations

import json
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from reprotrack.diff.divergence import first_divergence
from reprotrack.errors import ReprotrackError, swallowing
from reprotrack.facts.redact import redact_text, restore_command, restore_text
from reprotrack.launch.recorded_command import Launch
from reprotrack.observed.plan import Plan
from reprotrack.observed.trial import extension
from reprotrack.results.explanation import Budget, Trial
from reprotrack.schema.record import Record, open_record
from reprotrack.schema.run import RunInfo, write_run
from reprotrack.trials.recipe import Recipe
from reprotrack.trials.shield.choice import Shield, prepare, remove_tree, shared_folder

_LEAST_PATIENCE = 300.0
_LOG_TAIL = 16_384


class OutOfBudget(Exception):
    """Its message says which limit was reached."""


@dataclass(frozen=True)
class Rerun:
    record: Record | None  # None if it left none that opens
    folder: Path  # what the code inside it wrote
    error: str  # why it did not finish; empty if it did


class TrialRunner:
    def __init__(
        self,
        scratch: Path,
        runs: tuple[RunInfo, RunInfo],
        shields: list[Shield],
        budget: Budget,
        environ: Mapping[str, str],
        progress: Callable[[Trial], None] | None,
    ) -> None:
        """`runs` are the baseline and the candidate. `progress` gets each trial as it starts and as it ends."""
        self._scratch, self._candidate, self._shields = scratch, runs[1], list(shields)
        self._budget, self._environ, self._progress = budget, environ, progress or (lambda trial: None)
        longest = max((run.ended or run.started) - run.started for run in runs)
        self._patience = budget.trial_seconds or max(_LEAST_PATIENCE, 10 * longest)
        self._deadline = time.monotonic() + budget.seconds
        self.trials: list[Trial] = []

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    @property
    def trials_left(self) -> int:
        return self._budget.trials - len(self.trials)

    def change_shield(self) -> bool:
        """Moves on to the next shield that the user was shown, if there is one."""
        if len(self._shields) > 1:
            del self._shields[0]
            return True
        return False

    def run(self, recipe: Recipe, trial: Trial, judge: Callable[[Rerun], str], follow: Record | None = None) -> Rerun:
        """`judge` puts the result in words. The trial stops early once it is seen to differ from `follow`."""
        if self.trials_left <= 0:
            raise OutOfBudget(f"the budget of {self._budget.trials} trial{'s' * (self._budget.trials > 1)} is spent")
        if self.seconds_left <= 0:
            raise OutOfBudget(f"the budget of {self._budget.seconds:,.0f} s is spent")
        self.trials.append(replace(trial, number=len(self.trials) + 1))
        self._progress(self.trials[-1])
        started, result = time.monotonic(), "stopped before it ended"
        try:
            rerun = self._launch(recipe, trial.stop_after, self._scratch / str(len(self.trials)), follow)
            if rerun.error and self.seconds_left <= 0:
                raise OutOfBudget(f"the budget of {self._budget.seconds:,.0f} s is spent")
            result = judge(rerun)
            return rerun
        finally:
            self.trials[-1] = replace(self.trials[-1], result=result, seconds=round(time.monotonic() - started, 2))
            self._progress(self.trials[-1])

    def _launch(self, recipe: Recipe, stop_after: int | None, folder: Path, follow: Record | None) -> Rerun:
        shared, run = shared_folder(folder), self._candidate
        try:
            prefix, overlay = prepare(self._shields[0], folder, recipe)
        except OSError as error:
            return Rerun(None, shared, f"the shield could not be raised: {error}")
        inside = {name: getattr(recipe, name) for name in extension.RECIPE_FIELDS}
        (shared / extension.ORDERS).write_text(json.dumps({**inside, "overlay": overlay}), encoding="utf-8")
        plan = Plan(
            out=str(shared / "run"),
            name=f"trial-{folder.name}",
            level=run.level,
            keep_bytes=0,
            stop_after=stop_after,
            only_block=None if run.entry == "run" else run.ordinal,
            extension=extension.__name__,
            extension_argument=str(shared),
        )
        command = [*prefix, *restore_command(recipe.command, self._environ)]
        timeout = min(self._patience, self.seconds_left)
        try:
            launch = Launch(command, plan, env=self._variables(recipe, shared if overlay else None), cwd=recipe.cwd)
            # The trial's facts must describe the user's command, not the shield's words before it.
            launch.info = replace(launch.info, command=recipe.command)
            write_run(launch.folder, launch.info)
            with (folder / "log").open("wb") as log, _stopping_early(shared, follow):
                info = launch.run_contained(log, timeout)
        except (ReprotrackError, OSError, ValueError) as error:
            return Rerun(None, shared, redact_text(str(error)))
        finally:
            remove_tree(folder / "layers")
        return Rerun(_opened(shared / "run"), shared, _failure(info, folder / "log"))

    def _variables(self, recipe: Recipe, temporary: Path | None) -> dict[str, str]:
        variables = dict(self._environ)
        if temporary:  # native code must be able to use the temporary folders that Python makes
            (temporary / "tmp").mkdir()
            variables["TMPDIR"] = str(temporary / "tmp")
        for name, value in recipe.variables.items():
            variables.pop(name, None)
            if value is not None:
                variables[name] = restore_text(value, self._environ)
        if recipe.random_hash:
            variables["PYTHONHASHSEED"] = "0" if "PYTHONHASHSEED" in recipe.remedies else str(recipe.draw)
        return {**variables, "PWD": recipe.cwd}


def _opened(folder: Path) -> Record | None:
    try:
        return open_record(folder)
    except ReprotrackError:
        return None


def _failure(info: RunInfo, log: Path) -> str:
    if info.status == "finished":
        return ""
    with log.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _LOG_TAIL))
        lines = [line.strip() for line in file.read().decode(errors="replace").splitlines() if line.strip()]
    telling = [line for line in lines if "error" in line.partition(" ")[0].lower()] or lines
    return redact_text(info.error or (telling[-1] if telling else f"exit code {info.exit_code}"))[:400]


@contextmanager
def _stopping_early(shared: Path, follow: Record | None) -> Iterator[None]:
    """Ranks would not all stop at the same step, so only a single process is stopped."""
    if follow is None or len(follow.traces) > 1:
        yield
        return
    done, started = threading.Event(), time.monotonic()

    def watch() -> None:
        while not done.wait(max(0.5, (time.monotonic() - started) / 10)):
            with swallowing(ReprotrackError, OSError):
                if first_divergence(follow, open_record(shared / "run")):
                    (shared / extension.STOP).touch()
                    return

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
