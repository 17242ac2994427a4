"""The whole examination: runs the probes, and gathers what follows from their reports."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from reprotrack.checks.doctor import devices, libraries, packages
from reprotrack.checks.doctor.framework_probes import CupyReport, TorchReport, probe_cupy, probe_torch
from reprotrack.checks.doctor.import_order import MAX_MODULES, import_order_findings, run_every_order
from reprotrack.checks.doctor.library_search import SearchPaths
from reprotrack.checks.doctor.native_probes import DriverReport, cuda_version, probe_driver
from reprotrack.errors import ReprotrackError
from reprotrack.launch.isolated_call import IsolatedCall, run_call, run_calls
from reprotrack.results.doctor import DoctorFinding, DoctorResult, ImportOrderRun, StackVersions


def examine(modules: Sequence[str], progress: Callable[[str], None]) -> DoctorResult:
    """`modules` are imported in every order with torch. If there are none, CuPy is."""
    _check_modules(modules)
    paths = SearchPaths.here()

    progress("devices")
    driver, torch = _probe_driver_and_torch()
    gpu = driver.visible > 0
    findings = list(devices.torch_findings(torch))
    if torch.gpus == 0:
        findings += devices.why_no_gpu(torch, driver, paths.environ, devices.count_nvidia_cards())
    cupy = _probe_cupy(gpu)
    findings += devices.cupy_findings(cupy, gpu=gpu)

    progress("libraries")
    loaded_files = {"torch": torch.loaded_files, "CuPy": cupy.loaded_files}
    copies = libraries.try_copies(paths, loaded_files, gpu=gpu)
    findings += libraries.library_findings(copies, loaded_files)
    findings += _package_findings(paths, torch)

    orders: tuple[ImportOrderRun, ...] = ()
    obstacle = _why_no_import_order(modules, torch, cupy)
    if obstacle:
        advice = "To test other modules against torch, pass --modules."
        summary = f"import order was not tested: {obstacle}"
        findings.append(DoctorFinding("import-order.skipped", "note", summary, advice))
    else:
        progress("import order")
        orders = run_every_order(_with_torch(modules or ["cupy"]))
        findings += import_order_findings(orders)

    driver_cuda = cuda_version(driver.cuda) if driver.cuda else None
    versions = StackVersions(torch.version, torch.cuda, cupy.version, driver.version, driver_cuda)
    broken = any(finding.status == "failed" for finding in findings)
    return DoctorResult("failed" if broken else "passed", versions, tuple(findings), torch.devices, copies, orders)


def _is_installed(module: str) -> bool:
    if not all(part.isidentifier() for part in module.split(".")):
        return False
    top = module.partition(".")[0]  # asking for a submodule would import its package
    return importlib.util.find_spec(top) is not None


def _with_torch(modules: Sequence[str]) -> list[str]:
    return list(dict.fromkeys([*modules, "torch"]))


def _check_modules(modules: Sequence[str]) -> None:
    for module in modules:
        if not _is_installed(module):
            message = f'--modules: "{module}" is not installed. Give names as `import` takes them.'
            raise ReprotrackError(message, "bad-option")
    besides_torch = len(_with_torch(modules)) - 1
    if modules and not 1 <= besides_torch < MAX_MODULES:
        message = f"--modules takes 1 to {MAX_MODULES - 1} modules besides torch, not {besides_torch}."
        raise ReprotrackError(message, "bad-option")


def _probe_driver_and_torch() -> tuple[DriverReport, TorchReport]:
    calls = [
        IsolatedCall(probe_driver, sends=(DriverReport,), timeout=120),
        IsolatedCall(probe_torch, sends=(TorchReport,), timeout=600),
    ]
    driver, torch = run_calls(calls, at_once=2)
    return (
        replace(driver.last(DriverReport) or DriverReport(), problem=driver.problem),
        replace(torch.last(TorchReport) or TorchReport(), problem=torch.problem),
    )


def _probe_cupy(gpu: bool) -> CupyReport:
    if not _is_installed("cupy"):
        return CupyReport()
    outcome = run_call(IsolatedCall(partial(probe_cupy, gpu=gpu), sends=(CupyReport,)))
    return replace(outcome.last(CupyReport) or CupyReport(), problem=outcome.problem)


def _package_findings(paths: SearchPaths, torch: TorchReport) -> list[DoctorFinding]:
    installed = packages.installed_packages(paths.python_path)
    on_pythonpath = filter(None, paths.environ.get("PYTHONPATH", "").split(os.pathsep))
    findings = [
        *packages.conda_findings(paths.conda_prefixes, installed),
        *packages.duplicate_findings(installed, {"torch": torch.version}),
        *packages.cupy_build_findings(installed, torch.cuda),
        *packages.shadow_findings([os.getcwd(), *on_pythonpath], paths.python_path),
    ]
    if findings:
        return findings
    return [DoctorFinding("package.consistent", "ok", f"no conflict or shadowing among {len(installed)} packages")]


def _why_no_import_order(modules: Sequence[str], torch: TorchReport, cupy: CupyReport) -> str | None:
    if torch.problem:
        return "torch does not work"
    if modules or cupy.version:
        return None
    if cupy.problem:
        return "CuPy cannot be imported"
    return "CuPy is not installed"
