"""Runs the MLP in a fresh process under each order of some imports."""

from __future__ import annotations

import itertools
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

from reprotrack.checks.child import Answer, Call, run_calls
from reprotrack.checks.doctor.findings import Finding
from reprotrack.numerics.difference import Difference

MAX_MODULES = 4  # 24 processes


@dataclass(frozen=True)
class Order:
    """Measured against the first order that ran."""

    modules: tuple[str, ...]
    device: str | None = None
    output: tuple[float, ...] = ()
    difference: Difference | None = None
    libraries_added: tuple[str, ...] = ()
    libraries_missing: tuple[str, ...] = ()
    problem: str | None = None

    def __str__(self) -> str:
        return " then ".join(self.modules)


def _run(orders: Sequence[Sequence[str]]) -> list[Answer]:
    return run_calls(
        [Call("reprotrack.checks.doctor.probe_frameworks:mlp_output", {"order": order}) for order in orders]
    )


def _measure(modules: tuple[str, ...], answer: Answer, first: Answer) -> Order:
    if answer.problem:
        return Order(modules, problem=answer.problem)
    from reprotrack.numerics.ulp import difference  # only now: the doctor must also work where numpy is broken

    output, expected = (bytes.fromhex(each.get("output")) for each in (answer, first))
    own, theirs = set(answer.get("mapped")), set(first.get("mapped"))
    values = tuple(array("f", output))
    apart = difference(expected, output, "float32")
    return Order(modules, answer.get("device"), values, apart, (*sorted(own - theirs),), (*sorted(theirs - own),))


def try_orders(modules: Sequence[str]) -> tuple[tuple[Order, ...], list[Finding]]:
    permutations = list(itertools.permutations(modules))
    answers = _run(permutations)
    first = next((answer for answer in answers if not answer.problem), answers[0])
    orders = tuple(_measure(order, answer, first) for order, answer in zip(permutations, answers, strict=True))
    ran = [order for order in orders if not order.problem]
    advice = f"Import {ran[0]}, in every script." if ran else "Reinstall the module that is named."
    findings = [
        Finding("import-order.broken", "failed", f"importing {order} fails: {order.problem}", advice)
        for order in orders
        if order.problem
    ]
    if len(ran) > 1:
        findings.append(_judge(ran))
    return orders, findings


def _judge(orders: Sequence[Order]) -> Finding:
    first = orders[0]
    changed = [(order, order.difference) for order in orders if order.difference and order.difference.differing]
    if not changed:
        summary = f"the MLP gives the same bits on {first.device} in {len(orders)} import orders"
        if any(order.libraries_added or order.libraries_missing for order in orders):
            advice = "Other models can be more sensitive to those files. Keep to one import order."
            return Finding("import-order.libraries", "note", f"{summary}, though other library files load", advice)
        return Finding("import-order.same", "ok", summary)
    other, apart = changed[0]
    # The order is blamed only if each side repeats its own result.
    for order, again in zip((first, other), _run([first.modules, other.modules]), strict=True):
        if again.problem or tuple(array("f", bytes.fromhex(again.get("output")))) != order.output:
            summary = f"the MLP's result changes between two runs that both import {order}"
            return Finding("import-order.unsteady", "failed", summary, "Run `reprotrack soak` to test the device.")
    summary = (
        f"import order changes the MLP's output on {other.device}: {other} differs from {first} in "
        f"{apart.differing} of {apart.total} values, by up to {apart.max_ulp} ULP ({apart.max_abs:.1e})"
    )
    advice = "Keep to one order in every script, or remove the second copy of the library that differs."
    return Finding("import-order.differs", "failed", summary, advice)
