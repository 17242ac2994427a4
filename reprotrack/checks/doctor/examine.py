"""The whole examination, and its JSON."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from reprotrack.checks.child import Answer, Call, run_calls
from reprotrack.checks.doctor import devices, libraries, packages
from reprotrack.checks.doctor.findings import Finding
from reprotrack.checks.doctor.import_order import MAX_MODULES, Order, try_orders
from reprotrack.checks.doctor.locations import Machine, conda_prefixes
from reprotrack.checks.doctor.probe_native import cuda_version
from reprotrack.checks.outcome import Verdict, difference_json
from reprotrack.errors import ReprotrackError

_FRAMEWORKS = "reprotrack.checks.doctor.probe_frameworks"


@dataclass(frozen=True)
class Examination:
    findings: tuple[Finding, ...]
    versions: dict[str, str | None]
    devices: tuple[devices.Device, ...]
    libraries: tuple[libraries.Copy, ...]
    orders: tuple[Order, ...]

    @property
    def verdict(self) -> Verdict:
        return "failed" if any(finding.status == "failed" for finding in self.findings) else "passed"


def _is_installed(module: str) -> bool:
    top = module.partition(".")[0]  # asking for a submodule would import its package
    return all(part.isidentifier() for part in module.split(".")) and importlib.util.find_spec(top) is not None


def _modules_to_order(asked: Sequence[str]) -> list[str]:
    modules = list(dict.fromkeys([*asked, "torch"]))
    if missing := [name for name in asked if not _is_installed(name)]:
        raise ReprotrackError(
            f'--modules: "{missing[0]}" is not installed. Give names as `import` takes them.', "bad-option"
        )
    if asked and not 2 <= len(modules) <= MAX_MODULES:
        raise ReprotrackError(
            f"--modules takes 1 to {MAX_MODULES - 1} modules besides torch, not {len(modules) - 1}.", "bad-option"
        )
    return modules


def _package_findings(machine: Machine, torch: Answer) -> list[Finding]:
    installed = packages.installed_packages(machine.python_path)
    local = [os.getcwd(), *filter(None, machine.environ.get("PYTHONPATH", "").split(os.pathsep))]
    findings = [
        *packages.conda_findings(conda_prefixes(machine), installed),
        *packages.duplicate_findings(installed, {"torch": torch.get("version")}),
        *packages.cupy_build_findings(installed, torch.get("cuda")),
        *packages.shadow_findings(local, machine.python_path),
    ]
    return findings or [
        Finding("package.consistent", "ok", f"no conflict or shadowing among {len(installed)} packages")
    ]


def examine(modules: Sequence[str] = (), progress: Callable[[str], None] = lambda stage: None) -> Examination:
    """`modules` are imported in every order with torch; by default, CuPy is."""
    ordered, machine = _modules_to_order(modules), Machine.here()
    progress("devices")
    driver, torch = run_calls(
        [
            Call("reprotrack.checks.doctor.probe_native:driver", timeout=120),
            Call(f"{_FRAMEWORKS}:torch_devices", timeout=600),
        ],
        at_once=2,
    )
    gpu = bool(driver.get("visible"))
    findings = list(devices.device_findings(torch))
    if torch.get("count") == 0:
        findings += devices.why_no_gpu(torch, driver, machine.environ, devices.nvidia_cards())
    mapped, cupy = {"torch": torch.get("mapped", [])}, Answer((), None)
    if _is_installed("cupy"):
        (cupy,) = run_calls([Call(f"{_FRAMEWORKS}:cupy_device", {"gpu": gpu})])
        findings += devices.cupy_findings(cupy, gpu=gpu)
        mapped["CuPy"] = cupy.get("mapped", [])

    progress("libraries")
    copies = libraries.try_copies(machine, mapped, gpu=gpu)
    findings += [*libraries.library_findings(copies, mapped), *_package_findings(machine, torch)]

    orders: tuple[Order, ...] = ()
    if torch.problem or not (modules or cupy.get("version")):
        why = (
            "torch does not work"
            if torch.problem
            else "CuPy cannot be imported"
            if cupy.problem
            else "CuPy is not installed"
        )
        advice = "To test other modules against torch, pass --modules."
        findings.append(Finding("import-order.skipped", "note", f"import order was not tested: {why}", advice))
    else:
        progress("import order")
        orders, of_orders = try_orders(ordered if modules else ["cupy", "torch"])
        findings += of_orders

    versions = {
        "torch": torch.get("version"),
        "torch_cuda": torch.get("cuda"),
        "cupy": cupy.get("version"),
        "driver": driver.get("version"),
        "driver_cuda": cuda_version(driver.get("cuda")) if driver.get("cuda") else None,
    }
    return Examination(tuple(findings), versions, devices.devices_of(torch), copies, orders)


def doctor_json(result: Examination) -> dict[str, Any]:
    return {
        "verdict": result.verdict,
        "versions": result.versions,
        "findings": [
            {"id": f.id, "status": f.status, "matters": f.matters, "summary": f.summary, "advice": f.advice}
            for f in result.findings
        ],
        "devices": [
            {
                "device": d.device,
                "name": d.name,
                "memory": d.memory,
                "capability": d.capability,
                "error": d.error,
                "problem": d.problem,
            }
            for d in result.devices
        ],
        "libraries": [
            {
                "library": copy.family,
                "version": copy.version,
                "path": copy.path,
                "origin": copy.origin,
                "loaded_by": list(copy.loaded_by),
                "works": copy.works,
                "problem": copy.problem,
            }
            for copy in result.libraries
        ],
        "import_orders": [
            {
                "modules": list(order.modules),
                "device": order.device,
                "output": list(order.output),
                "difference": order.difference and difference_json(order.difference),
                "libraries_added": list(order.libraries_added),
                "libraries_missing": list(order.libraries_missing),
                "problem": order.problem,
            }
            for order in result.orders
        ],
    }
