"""The commands that would test what no trial here can."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Sequence

from reprotrack.results.comparison import Suspect
from reprotrack.results.explanation import Change
from reprotrack.schema.record import Record

_MOST_PINS = 8


def pins(changes: Iterable[Change | Suspect]) -> list[str]:
    """The command that installs the first side's packages, if any differ."""
    wanted = [
        f"{change.id.removeprefix('package.')}=={change.baseline}"
        for change in changes
        if change.id.startswith("package.") and change.baseline and change.candidate
    ]
    return [shlex.join(["pip", "install", *wanted[:_MOST_PINS]])] if wanted else []


def how_to_test(baseline: Record, candidate: Record, suspects: Sequence[Suspect]) -> list[str]:
    steps = pins(suspects)
    for suspect in suspects:
        fact = baseline.facts.get(suspect.id)
        family, _, name = suspect.id.partition(".")
        if fact and family in ("file", "code"):
            steps.append(f"restore the baseline's {name} from a backup")
        elif fact and family == "lib" and not steps and (path := fact.detail.get("path")):
            steps.append(f"export LD_PRELOAD={shlex.quote(path)}   (the baseline's {name})")
        elif fact and suspect.id == "python.version":
            steps.append(f"make an environment with Python {fact.value}")
    if hardware := [suspect for suspect in suspects if suspect.id.startswith(("gpu.", "cpu."))]:
        steps.append(f"go to a machine like the baseline's ({baseline.info.host}: {hardware[0].baseline})")
    # With nothing left to suspect, the question is whether the baseline itself can be had again.
    command = candidate.info.command if suspects else baseline.info.command
    run = shlex.join(["reprotrack", "run", "--baseline", str(baseline.folder), "--", *command])
    return [*steps[:_MOST_PINS], f"{'then test it' if steps else 'see whether the baseline repeats'}: {run}"]
