"""Lists what trials may run. It is read off the very recipes that they are built from."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TypeVar

from reprotrack.facts.redact import restore_text
from reprotrack.results.explanation import Budget, Proposal
from reprotrack.trials.knob import Depth
from reprotrack.trials.knob_set import KnobSet

_T = TypeVar("_T")


def propose(panel: KnobSet, environ: Mapping[str, str], unshielded: str, budget: Budget) -> Proposal:
    """Every trial's recipe is a mixture of the candidate's and of those with one knob turned."""
    roots = [name for name, knob in panel.knobs.items() if knob.depth == Depth.ROOT]
    recipes = [panel.recipe(()), *(panel.recipe([name]) for name in panel.knobs)]
    commands = _unique(recipe.command for recipe in (recipes[0], panel.recipe(roots), panel.recipe(panel.knobs)))
    words = {word for command in commands for word in command}
    commands += _unique(recipe.command for recipe in recipes if not words.issuperset(recipe.command))
    pairs = _unique(pair for recipe in recipes for pair in recipe.variables.items() if _differs(*pair, environ))
    hidden = _unique(path for recipe in recipes for path, source in recipe.files.items() if source.path is None)

    settings = [f"import {', '.join(names)}" for names in _unique(r.imports for r in recipes if r.imports)]
    settings += _unique(f"{name} = {table[0][1]}" for recipe in recipes for name, table in recipe.settings.items())
    if unset := [name for name, value in pairs if value is None]:
        settings.append(f"unset {' '.join(sorted(unset))}")
    if hidden:
        settings.append(f"files that trials do not see: {len(hidden):,}, such as {hidden[0]}")
    if missing := panel.missing_secrets:
        settings.append(f"secrets left as placeholders; export to supply them: {' '.join(missing)}")
    variables = tuple((name, value) for name, value in pairs if value is not None)
    return Proposal(panel.base.cwd, commands, variables, tuple(panel.files.shown), tuple(settings), unshielded, budget)


def _differs(name: str, value: str | None, environ: Mapping[str, str]) -> bool:
    return environ.get(name) != (value and restore_text(value, environ))


def _unique(items: Iterable[_T]) -> tuple[_T, ...]:
    return tuple(dict.fromkeys(items))
