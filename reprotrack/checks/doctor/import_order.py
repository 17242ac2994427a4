"""Runs the MLP in a fresh process under each order of some imports."""

from __future__ import annotations

import itertools
from array import array
from collections.abc import Iterator, Sequence
from functools import partial

from reprotrack.checks.doctor.framework_probes import MlpReport, probe_mlp
from reprotrack.launch.isolated_call import IsolatedCall, run_call
from reprotrack.results.checks import DifferenceFigures
from reprotrack.results.doctor import DoctorFinding, ImportOrderRun

MAX_MODULES = 4  # 24 processes


def run_every_order(modules: Sequence[str]) -> tuple[ImportOrderRun, ...]:
    reports = {order: _run_mlp(order) for order in itertools.permutations(modules)}
    first = next((report for report in reports.values() if not report.problem), MlpReport())
    return tuple(_measure(order, report, first) for order, report in reports.items())


def _run_mlp(order: Sequence[str]) -> MlpReport:
    outcome = run_call(IsolatedCall(partial(probe_mlp, imports=order), sends=(MlpReport,)))
    if outcome.problem:
        return MlpReport(problem=outcome.problem)
    return outcome.all(MlpReport)[0]


def _measure(order: tuple[str, ...], report: MlpReport, first: MlpReport) -> ImportOrderRun:
    if report.problem:
        return ImportOrderRun(order, problem=report.problem)
    from reprotrack.numerics.ulp import difference  # only now: the doctor must also work where numpy is broken

    apart = difference(bytes.fromhex(first.output), bytes.fromhex(report.output), "float32")
    return ImportOrderRun(
        order,
        report.device,
        tuple(array("f", bytes.fromhex(report.output))),
        DifferenceFigures.of(apart),
        libraries_added=tuple(sorted(set(report.loaded_files) - set(first.loaded_files))),
        libraries_missing=tuple(sorted(set(first.loaded_files) - set(report.loaded_files))),
    )


def import_order_findings(orders: Sequence[ImportOrderRun]) -> Iterator[DoctorFinding]:
    """Runs two of the orders again, if they differ."""
    working = [order for order in orders if not order.problem]
    advice = f"Import {working[0].label}, in every script." if working else "Reinstall the module that is named."
    for order in orders:
        if order.problem:
            summary = f"importing {order.label} fails: {order.problem}"
            yield DoctorFinding("import-order.broken", "failed", summary, advice)
    if len(working) > 1:
        yield _comparison_finding(working)


def _comparison_finding(orders: Sequence[ImportOrderRun]) -> DoctorFinding:
    first = orders[0]
    for order in orders:
        if order.difference and order.difference.differing:
            return _difference_finding(first, order, order.difference)
    summary = f"the MLP gives the same bits on {first.device} in {len(orders)} import orders"
    if any(order.loads_other_files for order in orders):
        advice = "Other models can be more sensitive to those files. Keep to one import order."
        return DoctorFinding("import-order.libraries", "note", f"{summary}, though other library files load", advice)
    return DoctorFinding("import-order.same", "ok", summary)


def _difference_finding(first: ImportOrderRun, other: ImportOrderRun, apart: DifferenceFigures) -> DoctorFinding:
    """The order is blamed only if each side repeats its own result."""
    for order in (first, other):
        if _run_mlp(order.modules).output != array("f", order.output).tobytes().hex():  # as bits, since NaN != NaN
            summary = f"the MLP's result changes between two runs that both import {order.label}"
            advice = "Run `reprotrack soak` to test the device."
            return DoctorFinding("import-order.unsteady", "failed", summary, advice)
    summary = (
        f"import order changes the MLP's output on {other.device}: {other.label} differs from {first.label} in "
        f"{apart.differing} of {apart.total} values, by up to {apart.max_ulp} ULP ({apart.max_abs:.1e})"
    )
    advice = "Keep to one order in every script, or remove the second copy of the library that differs."
    return DoctorFinding("import-order.differs", "failed", summary, advice)
