"""Records a baseline and a candidate in the test's folder, and explains them. Scripts without torch keep it quick."""

import sys
import textwrap
from pathlib import Path

from reprotrack.explainer.explain import explain_records
from reprotrack.launch.recorded_command import Launch
from reprotrack.observed.plan import Plan
from reprotrack.schema.record import open_record
from tests.support.commands import environment, write

HEAD = """\
import argparse, json, os, sys
import reprotrack
parser = argparse.ArgumentParser()
for option in ("--rate", "--late", "--shown", "--data", "--run-name"):
    parser.add_argument(option, default="1")
args = parser.parse_args()
"""


def script(setup="", value="float(args.rate)", *, steps=10, after="", each="pass", name="train.py"):
    """A loop that adds `value` to a watched total at each step."""
    loop = f"""
        total = 0.0
        for step in range({steps}):
            total += {value}
            reprotrack.watch("total", total)
            {each}
            reprotrack.step()
    """
    return write(name, HEAD + "\n".join(map(textwrap.dedent, (setup, loop, after))) + "\n")


def surroundings(changes=None):
    return environment({"PYTHONHASHSEED": "0", "PYTHONDONTWRITEBYTECODE": None, **(changes or {})})


def run(name, *args, env=None, command=(sys.executable, "train.py"), cwd=None):
    launch = Launch(
        [*map(str, command), *args], Plan(out=str(Path(name).absolute()), name=name), env=surroundings(env), cwd=cwd
    )
    log = Path(f"{launch.folder}.log")
    with log.open("wb") as output:
        info = launch.run_contained(output, 600)
    assert info.status == "finished", log.read_text()
    return open_record(launch.folder)


def explain(baseline="a", candidate="b", *, env=None, operators=False, shown=None, **options):
    """Accepts the proposal, and adds it to the list `shown`."""

    def confirm(proposal):
        if shown is not None:
            shown.append(proposal)
        return True

    records = open_record(baseline), open_record(candidate)
    return explain_records(*records, confirm=confirm, operators=operators, environ=surroundings(env), **options)


def story(explanation):
    """For the message of an assertion."""
    return "\n".join([explanation.summary, *explanation.notes, *map(str, explanation.trial_log)])


def causes(explanation):
    assert explanation.outcome == "confirmed", story(explanation)
    return {cause.id for cause in explanation.causes}


def ids(changes):
    return {change.id for change in changes}
