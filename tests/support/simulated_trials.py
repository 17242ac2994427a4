"""Explains runs of a made-up program. The records, knobs and decisions are real; only no process is started.

A program is a function of a Run and a step. It returns the step's value, a tuple of values or a dict of values by
phase, or raises Crash.
"""

import os
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from reprotrack.diff.compare import compare_records
from reprotrack.explainer.conclusion import Conclusion
from reprotrack.explainer.restarts import in_order_of_trial
from reprotrack.explainer.stages import Explainer
from reprotrack.observed.trial.orders import first_value
from reprotrack.results.comparison import Suspect
from reprotrack.results.trial import DEFAULT_BUDGET
from reprotrack.schema.facts import Fact
from reprotrack.schema.record import open_record
from reprotrack.schema.run import Note
from reprotrack.schema.sites import Site
from reprotrack.trials.knob_set import KnobSet
from reprotrack.trials.launcher import Rerun
from reprotrack.trials.runner import TrialRunner
from tests.support.records import write_record


class Crash(Exception):
    """Without a message, the program only ends too soon."""


@dataclass
class Run:
    facts: dict  # by id; a program may change them, and its record then says so
    draw: int  # another one in each recorded run
    remedies: tuple = ()
    is_trial: bool = False
    settings: dict = field(default_factory=dict)  # those that a trial pins
    sightings: list = field(default_factory=list)  # a program adds its own

    def __getitem__(self, variable):
        return float(self.facts.get(f"env.{variable}", 0))


def entries_of(values):
    if isinstance(values, dict):
        return [(Site(phase, "weight"), np.float64(value)) for phase, value in values.items()]
    return [(Site("watch", f"value{number}"), value) for number, value in enumerate(np.atleast_1d(np.float64(values)))]


def record_of(folder, program, run, stop_after=None):
    """Returns the record and the error. The steps run from the variable RESUME, or 0, to STEPS, or 10."""
    steps, error, info = [], "", {}
    try:
        for step in range(int(run["RESUME"]), int(run["STEPS"]) or 10):
            steps.append(entries_of(program(run, step)))
            if len(steps) - 1 == stop_after:
                info["notes"] = (Note("stopped-early", "it was stopped", gap=True),)
                break
    except Crash as crash:
        error = str(crash)
    facts = [Fact(name, "environment", value) for name, value in run.facts.items()]
    return open_record(write_record(folder, steps, facts, **info)), error


class SimulatedLauncher:
    def __init__(self, scratch, program, machine):
        self._scratch = scratch
        self._program = program
        self._machine = machine

    def launch(self, recipe, trial, until, seconds_left):
        variables = {f"env.{name}": value for name, value in recipe.variables.items() if value is not None}
        settings = {name: first_value(timetable) for name, timetable in recipe.settings.items()}
        run = Run({**self._machine, **variables}, recipe.draw, recipe.remedies, is_trial=True, settings=settings)
        folder = self._scratch / str(trial.number)
        record, error = record_of(folder, self._program, run, trial.stop_after)
        return Rerun(record, folder, error, sightings=tuple(run.sightings))

    def change_shield(self, error):
        return False


def explain_simulated(program, baseline, candidate, *, folded=(), here=None, budget=DEFAULT_BUDGET):
    """`baseline` and `candidate` are facts, ranked in the order given. `here` is what has changed on the machine."""
    scratch = Path(tempfile.mkdtemp(dir=os.getcwd()))
    old, _ = record_of(scratch / "a", program, Run(dict(baseline), draw=101))
    new, _ = record_of(scratch / "b", program, Run(dict(candidate), draw=102))
    differences = [
        Suspect(name, "environment", baseline.get(name), candidate.get(name), "it differs")
        for name in {**baseline, **candidate}
        if baseline.get(name) != candidate.get(name)
    ]
    comparison = replace(
        compare_records(old, new),
        suspects=tuple(fact for fact in differences if fact.id not in folded),
        folded=tuple(fact for fact in differences if fact.id in folded),
    )
    knob_set = KnobSet(old, new, in_order_of_trial(comparison), scratch, {})
    machine = {name: value for name, value in candidate.items() if not name.startswith("env.")} | (here or {})
    runner = TrialRunner(SimulatedLauncher(scratch, program, machine), budget)
    findings = Explainer(comparison, knob_set, runner, budget.steps).run(operators=False)
    return Conclusion(findings, comparison, knob_set).explanation()


def variables(names, value):
    return {f"env.{name}": str(value) for name in names.split()}


def trials(explanation):
    """Each as its purpose, the variables or remedies that it changed, and its last step."""
    return [
        (trial.purpose, " ".join(name.removeprefix("env.") for name in trial.changes), trial.stop_after)
        for trial in explanation.trial_log
    ]
