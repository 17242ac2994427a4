"""What is special about a candidate that restarted from one of the baseline's checkpoints."""

from __future__ import annotations

import os
import re

from reprotrack.explainer.advice import not_tried
from reprotrack.results.comparison import Comparison, Suspect

_RESUMES = re.compile(r"(?<![a-z])(resume|restart|restore|continue)(?![a-z])", re.IGNORECASE)


def restart_facts(comparison: Comparison) -> list[str]:
    """The differences that probably make it restart: files that it alone read, and what names those or says "resume".

    This is a guess, and only saves trials: one that begins afresh has all the steps before the checkpoint to run.
    """
    if comparison.resume is None:
        return []
    differences = (*comparison.suspects, *comparison.folded)
    files = [fact.id for fact in differences if fact.id.startswith("file.") and fact.baseline is None]
    names = {os.path.basename(name.removeprefix("file.")) for name in files}

    def resumes(fact: Suspect) -> bool:
        if not fact.id.startswith(("arg.", "config.", "env.")):
            return False
        return bool(_RESUMES.search(fact.id)) or os.path.basename(fact.candidate or "") in names

    return [fact.id for fact in differences if resumes(fact)] + files


def in_order_of_trial(comparison: Comparison) -> list[str]:
    """Every difference, as ranked. A restart comes first if the records show that it lost something, and else last."""
    restart = restart_facts(comparison)
    others = [fact.id for fact in (*comparison.suspects, *comparison.folded) if fact.id not in restart]
    if comparison.resume and comparison.resume.not_restored:
        return restart + others
    return others + restart


def lost_state_text(comparison: Comparison) -> str:
    assert comparison.resume
    if lost := comparison.resume.not_restored:
        states = "; ".join(f"{item.state} ({item.reason})" for item in lost)
        return f"By the records, the restart lost: {states}."
    return "The restart lost some state, and the records do not show which."


def restart_fix(comparison: Comparison) -> str:
    assert comparison.resume
    states = ", ".join(dict.fromkeys(item.state for item in comparison.resume.not_restored))
    unseen = "what else the loop carries from step to step, such as counters, averages, a scaler or its own generators"
    return not_tried(f"to resume exactly, save and restore: {states or unseen}")
