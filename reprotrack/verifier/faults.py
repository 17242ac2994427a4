"""Describes a fault: where it is in the user's code, and whether one factor accounts for it."""

from __future__ import annotations

import math

from reprotrack.observed.origins import shown_path
from reprotrack.observed.trial.probe.log import ModuleInfo, Probed
from reprotrack.results.comparison import Side
from reprotrack.results.verification import FirstFault, Origin
from reprotrack.verifier.findings import Excess
from reprotrack.verifier.mathematics import factor_of
from reprotrack.verifier.pairing import Pair
from reprotrack.verifier.rounds import enclosing_names
from reprotrack.verifier.values import common_factor, fitted_factor
from reprotrack.verifier.verifier import RerunChecks

_MOST_BETWEEN = 6


def describe_fault(excess: Excess, evidence: RerunChecks, folders: dict[Side, str]) -> FirstFault:
    """`folders` are the runs' working folders."""
    paired = evidence.rounds[excess.position.round]
    pair = excess.pair_in(evidence.rounds)
    factor, factor_of_what = _factor(excess, evidence) if excess.side is None else (None, None)
    named = pair.of(excess.side or "candidate")
    return FirstFault(
        step=paired.step,
        phase=pair.phase,
        site=named.label,
        relative_error=excess.error,
        rounding_explains=excess.allowed,
        side=excess.side,
        factor=factor,
        factor_of=factor_of_what,
        inside=named.first.inside if pair.phase == "argument" else None,
        between=_modules_passed(excess, evidence) if pair.phase == "gradient" else (),
        baseline=_origin(pair, "baseline", evidence, folders["baseline"]),
        candidate=_origin(pair, "candidate", evidence, folders["candidate"]),
    )


def _origin(pair: Pair, side: Side, evidence: RerunChecks, cwd: str) -> Origin:
    """A module's own code for its output or its weights, and else the line that called it, `backward` or `step`."""
    value = pair.of(side)
    log = next(log for log in evidence.logs[side].exact if any(other is value.first for other in log.values))
    module = _module_of(value.first, log.modules)
    line = module.line if module and module.line and pair.phase != "parameter" else value.first.line
    path, _, number = line.rpartition(":")
    source = f"{shown_path(path, cwd)}:{number}" if line else None
    return Origin(value.label, module.text if module else None, source, log.code.get(line))


def _module_of(value: Probed, modules: dict[str, ModuleInfo]) -> ModuleInfo | None:
    if value.phase == "forward":
        return modules.get(value.name)
    if value.phase in ("init", "gradient", "parameter", "buffer"):
        return modules.get(next(enclosing_names(value.name), ""))
    return None


def _factor(excess: Excess, evidence: RerunChecks) -> tuple[float | None, str | None]:
    """A factor that holds for the whole phase, or else one that holds for this tensor."""
    pairs = evidence.rounds[excess.position.round].pairs
    pair = excess.pair_in(evidence.rounds)
    updates = evidence.mathematics.updates

    def factor_for(one: Pair) -> float | None:
        return fitted_factor(*updates[one]) if one in updates else factor_of(one)

    phase = "gradient" if pair.phase == "loss" else pair.phase
    if phase in ("gradient", "parameter"):
        of_phase = [one for one in pairs if one.phase == phase and one.baseline.norm and one.how != "pool"]
        common = common_factor([factor_for(one) for one in of_phase])
        of_loss = factor_of(pair) if pair.phase == "loss" else None
        if common and of_loss and not math.isclose(common, of_loss, rel_tol=1e-6):  # the gradients were clipped
            return of_loss, "losses"
        if common:
            return common, "gradients" if phase == "gradient" else "updates"
    factor = factor_for(pair)
    if factor is None or pair.baseline.count == 1 or not math.isfinite(factor):  # some factor fits any two numbers
        return None, None
    return factor, "this weight's updates" if pair in updates else "these values"


def _modules_passed(excess: Excess, evidence: RerunChecks) -> tuple[str, ...]:
    """Those that ran after this weight's module, up to the next one with weights. Their backward came just before."""
    values = evidence.rounds[excess.position.round].rounds["candidate"].values
    owners = {next(enclosing_names(value.name), "") for value in values if value.phase == "gradient"}
    owner = next(enclosing_names(excess.pair_in(evidence.rounds).first.name), "")
    outputs = [value.name for value in values if value.phase == "forward" and not (value.no_grad or value.call)]
    passed: list[str] = []
    for name in outputs[outputs.index(owner) + 1 :] if owner in outputs else ():
        if name in owners:
            return tuple(passed[:_MOST_BETWEEN])
        passed.append(name)
    return ()  # it is the last layer, so the loss came before
