"""The table of evidence. A changed fact's score is its prior times the factor of every rule that applies to it.

A rule applies if the records show its symptom (see `evidence`) and the fact meets its condition (see `conditions`).
Say that `--momentum` and `--dropout` both changed, and the parameters differ first. Each has an argument's prior, 0.7.
The rule for UPDATE applies to the first alone, so they score 3.5 and 0.7.

The factors are judgements. A fact that fits where the runs part gets 5, and one that could fit gets 2 or 3. One of
which nothing is known gets 2, and one that is about something else stays at 1. A factor of 0 folds the fact away, so it
needs more than a guess at what the script does.

To add a rule, add its line here and a case to tests/diff/test_ranking.py. Its reason must say no more than its symptom
and condition show. It may name `{change}`, `{first}` and `{rate}`.
"""

from __future__ import annotations

from math import prod
from typing import NamedTuple

from reprotrack.diff.ranking import conditions as fact
from reprotrack.diff.ranking.changes import FactChange
from reprotrack.diff.ranking.conditions import Condition, about
from reprotrack.diff.ranking.evidence import Evidence, Symptom
from reprotrack.facts.table import Role


class Rule(NamedTuple):
    symptom: Symptom
    condition: Condition
    factor: float
    reason: str


_FIRST_WEIGHTS = Role.INIT | Role.MODEL | Role.SEED
_RANDOMNESS = Role.SEED | Role.DRAWS
_RATES = "the learning rate is {rate.baseline:.6g} → {rate.candidate:.6g} at this step"

RULES = (
    # What cannot matter
    Rule(Symptom.NO_CUDA, fact.for_device("cuda"), 0, "it concerns CUDA, and these runs did not use it"),
    Rule(Symptom.ANY, fact.is_harmless, 0, "{change.kind.about}"),
    Rule(Symptom.ANY, fact.differs_too_late, 0, "it differs only from step {change.since} on"),
    Rule(Symptom.ANY, fact.only_comments, 0, "only comments or layout changed"),
    Rule(Symptom.ANY, fact.same_keys_and_values, 0, "its keys and values are the same"),
    Rule(Symptom.ANY, fact.repeats_the_files_fact, 0, "the file's samples differ too"),
    Rule(Symptom.RESTART, fact.comes_with_a_restart, 0, "it comes with a restart from a checkpoint"),
    # Its values turn up in the traces
    Rule(Symptom.ANY, fact.changed_at_the_step, 20, "it changed at step {change.since}"),
    Rule(Symptom.RATE, fact.holds_the_rates, 10, "these are the learning rates in the trace"),
    Rule(Symptom.RATE, fact.scales_like_the_rates, 3, "the learning rate changed by the same factor"),
    Rule(Symptom.DTYPE, fact.names_the_dtypes, 6, "it matches the dtypes in the trace"),
    Rule(Symptom.SHAPE, fact.holds_the_sizes, 6, "it matches the shapes in the trace"),
    Rule(Symptom.SHAPE, fact.scales_like_the_sizes, 3, "a size in the trace changed by the same factor"),
    Rule(Symptom.LATE, fact.holds_the_step, 4, "{first.step} is the step at which the runs part"),
    Rule(Symptom.LATE, fact.holds_a_step_nearby, 2, "its value is next to step {first.step}, where the runs part"),
    # It fits what the difference is like
    Rule(Symptom.DTYPE, about(Role.DTYPE), 10, "the dtype differs"),
    Rule(Symptom.SUBNORMAL, fact.flushes_subnormals, 4, "the difference is as small as subnormal numbers"),
    Rule(Symptom.ROUNDING, about(Role.KERNEL | Role.DTYPE), 8, "the difference is the size of rounding"),
    Rule(Symptom.SMALL, about(Role.KERNEL | Role.DTYPE), 4, "the difference is the size of a lower precision"),
    Rule(Symptom.UNMEASURED, about(Role.KERNEL | Role.DTYPE), 3, "the difference was not kept, and may be rounding"),
    # It fits where the runs part
    Rule(Symptom.INIT, about(_FIRST_WEIGHTS), 5, "the initial weights differ"),
    Rule(Symptom.INIT, about(Role.DATA | Role.DRAWS, unless=_FIRST_WEIGHTS), 3, "the initial weights differ"),
    Rule(Symptom.INPUT, about(Role.DATA), 5, "the input differs"),
    Rule(Symptom.INPUT, about(_RANDOMNESS, unless=Role.DATA), 3, "the input differs"),
    Rule(Symptom.LATER_INPUT, about(Role.MODEL | Role.LOSS, unless=Role.DATA), 3, "a later input differs first"),
    Rule(Symptom.OUTPUT, about(Role.MODEL), 5, "a module's output differs first"),
    Rule(Symptom.LOSS, about(Role.LOSS), 5, "the loss differs first"),
    Rule(Symptom.LOSS, about(Role.DATA | Role.GRADIENT, unless=Role.LOSS), 3, "the loss differs first"),
    Rule(Symptom.GRADIENT, about(Role.GRADIENT), 5, "a gradient differs first"),
    Rule(Symptom.GRADIENT, about(Role.LOSS | Role.MODEL, unless=Role.GRADIENT), 2, "a gradient differs first"),
    Rule(Symptom.UNSEEN_GRADIENT, about(Role.GRADIENT), 5, "the gradients were not recorded, and may differ"),
    Rule(Symptom.UPDATE, about(Role.OPTIMIZER), 5, "the optimizer's step differs first"),
    Rule(Symptom.RATE, about(Role.SCHEDULE), 5, _RATES),
    Rule(Symptom.RATE, about(Role.LENGTH), 3, _RATES),
    Rule(Symptom.BUFFER, about(Role.MODEL | Role.VALIDATION), 5, "a buffer differs first"),
    Rule(Symptom.WATCHED, about(Role.DATA | Role.MODEL | Role.LOSS | _RANDOMNESS), 3, "a watched value differs first"),
    Rule(Symptom.ANY, fact.has_no_role, 2, "nothing rules it out"),
    # It fits what else differs
    Rule(Symptom.OTHER_SEED, about(Role.SEED), 3, "a random generator is in another state"),
    Rule(Symptom.OTHER_VALIDATION, about(Role.VALIDATION), 5, "one run alone ran modules without gradients by then"),
    Rule(Symptom.OTHER_DRAWS, about(Role.DRAWS | Role.VALIDATION), 2, "a random generator began equal and has parted"),
    Rule(Symptom.OTHER_SITES, about(Role.MODEL | Role.GRADIENT), 2, "one run has sites that the other lacks"),
    # What speaks against it
    Rule(Symptom.ANY, fact.is_unknown, 0.2, "one run could not tell its value, so it may be equal"),
    Rule(Symptom.ANY, fact.may_be_a_cache, 0.2, "it may be a cache of a changed file that the script only looked up"),
    Rule(Symptom.ANY, fact.only_hidden_text, 0.1, "only text that was hidden as a secret changed"),
    Rule(Symptom.ANY, fact.only_docstrings, 0.1, "only docstrings, comments or layout changed"),
    Rule(Symptom.ANY, fact.shows_no_effect, 0.2, "no {change.kind.acts_through}* fact changed with it"),
    Rule(Symptom.ANY, fact.misses_the_layers, 0.2, "no module is named like the layers that it acts on"),
    Rule(Symptom.ANY, about(Role.TRANSFER), 0.2, "its name suggests that it only moves data"),
    Rule(Symptom.TRAINING_ALONE, about(Role.VALIDATION), 0.2, "its name suggests validation, and training differs"),
    Rule(Symptom.LATE, fact.acts_at_once, 0.3, "the first steps were equal"),
    Rule(Symptom.SMALL_TENSORS, fact.sets_threads, 0.5, "these tensors may be too small to be split"),
    Rule(Symptom.ON_GPU, fact.for_device("cpu"), 0.1, "the modules did not run on the CPU"),
)


class Score(NamedTuple):
    value: float  # 0 folds the fact away
    reason: str


def score(change: FactChange, evidence: Evidence) -> Score:
    """A config file scores as its best changed key."""
    if change.keys:
        scores = {key.name: score(key, evidence) for key in change.keys}
        best = max(scores, key=lambda name: scores[name].value)
        return Score(scores[best].value, f"{best}: {scores[best].reason}")
    rules = rules_for(change, evidence)
    value = change.kind.prior * prod(rule.factor for rule in rules)
    return Score(value, _reason(change, evidence, rules))


def rules_for(change: FactChange, evidence: Evidence) -> list[Rule]:
    """Those that apply. The first that folds the fact is the only one."""
    rules = []
    for rule in RULES:
        if rule.symptom in evidence.symptoms and rule.condition(change, evidence):
            if rule.factor == 0:
                return [rule]
            rules.append(rule)
    return rules


def _reason(change: FactChange, evidence: Evidence, rules: list[Rule]) -> str:
    """One line: what the fact does, the first rule that speaks for it, and the first that speaks against it."""
    in_favour = [rule.reason for rule in rules if rule.factor > 1]
    against = [rule.reason for rule in rules if rule.factor < 1]
    template = ", but ".join(in_favour[:1] + against[:1]) or "nothing in the traces points to it"
    reason = template.format(change=change, first=evidence.first, rate=evidence.rate)
    if rules and rules[0].factor == 0:
        return reason
    if not change.named_by_user:
        return f"{change.kind.about}; {reason}"
    if change.edit and change.edit.summary:
        return f"{reason}; {change.edit.summary}"
    return reason
