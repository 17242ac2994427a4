"""Which devices work, and if no GPU does, why."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from reprotrack.checks.child import Answer
from reprotrack.checks.doctor.findings import Finding, Status
from reprotrack.checks.doctor.probe_native import cuda_version
from reprotrack.errors import swallowing

MAX_ERROR = 1e-4  # relative; a healthy float32 device shows under 1e-6, and one forced to TF32 about 3e-4

_STUB, _NO_DEVICE, _INVALID_DEVICE = 34, 100, 101  # CUresult values


@dataclass(frozen=True)
class Device:
    device: str
    name: str | None = None
    memory: int | None = None
    capability: str | None = None
    error: float | None = None  # of the test computation
    problem: str | None = None


def nvidia_cards(pci: Path = Path("/sys/bus/pci/devices")) -> int:
    """Counted without the driver, on Linux."""
    cards = 0
    for slot in pci.glob("*"):
        with swallowing(OSError):
            cards += (slot / "vendor").read_text().startswith("0x10de") and (slot / "class").read_text()[:4] == "0x03"
    return cards


def devices_of(torch: Answer) -> tuple[Device, ...]:
    return tuple(Device(**device) for device in torch.all("device"))


def _computation(finding_id: str, subject: str, error: float) -> Finding:
    if error <= MAX_ERROR:
        return Finding(finding_id, "ok", f"{subject} computes correctly (relative error {error:.1e})")
    summary = f"{subject} computes wrongly: relative error {error:.1e} against the CPU's float64"
    return Finding(finding_id, "failed", summary, "Unset any TF32 override variable, then run `reprotrack soak`.")


def device_findings(torch: Answer) -> Iterator[Finding]:
    for device in devices_of(torch):
        finding_id = f"device.{device.device}"
        about = f" ({device.name}, {(device.memory or 0) / 2**30:.1f} GiB)" if device.name else ""
        if device.error is None:
            advice = "Install a torch build for this device, or free the device if it is full or in exclusive use."
            yield Finding(finding_id, "failed", f"{device.device}{about} cannot compute: {device.problem}", advice)
        else:
            yield _computation(finding_id, f"{device.device}{about}", device.error)
    if torch.problem:
        stage = "stopped while computing" if torch.get("version") else "cannot be imported"
        advice = "Remove any shadowing module or broken library named below; otherwise reinstall torch."
        yield Finding("torch.broken", "failed", f"torch {stage}: {torch.problem}", advice)


def cupy_findings(cupy: Answer, *, gpu: bool) -> Iterator[Finding]:
    if cupy.problem:
        advice = "Install the one CuPy build that fits the CUDA version, or uninstall CuPy."
        yield Finding("cupy.broken", "failed" if gpu else "warning", f"CuPy does not work: {cupy.problem}", advice)
    elif gpu:
        yield _computation("cupy.device", f"CuPy {cupy.get('version')}", cupy.get("relative_error"))


def why_no_gpu(torch: Answer, driver: Answer, environ: Mapping[str, str], cards: int) -> list[Finding]:
    """Every reason that applies. None of them matters on a machine that has no GPU."""
    reasons = list(_reasons(torch, driver, environ, cards))
    if reasons:
        return reasons
    if not driver.get("visible") and not driver.get("installed"):
        return [Finding("gpu.none", "note", "the NVIDIA driver finds no GPU", "Use the CPU, or attach a GPU.")]
    summary = f"the driver has a GPU but torch cannot use it: {torch.get('said') or 'torch gives no reason'}"
    return [Finding("gpu.unusable", "failed", summary, "Check `nvidia-smi`, and the permissions of /dev/nvidia*.")]


def _reasons(torch: Answer, driver: Answer, environ: Mapping[str, str], cards: int) -> Iterator[Finding]:
    present = bool(driver.get("visible") or driver.get("installed"))
    if_present: Status = "failed" if present else "note"
    built_for, supported, status = torch.get("cuda"), driver.get("cuda"), driver.get("status")
    chosen = environ.get("CUDA_VISIBLE_DEVICES")
    if torch.get("version") and not built_for and not torch.get("hip"):
        advice = "Install a CUDA build of torch to use the GPU." if present else "A GPU would need a CUDA build."
        yield Finding(
            "gpu.cpu-build", "warning" if present else "note", f"torch {torch.get('version')} is a CPU build", advice
        )
    if driver.problem:
        yield Finding("gpu.driver-broken", "failed", f"the NVIDIA driver {driver.problem}", "Reinstall the driver.")
    elif driver.get("missing") and cards:
        advice = "Install the NVIDIA driver; in a container, start it with GPU access."
        yield Finding("gpu.no-driver", "warning", "there is an NVIDIA card, but no driver", advice)
    elif driver.get("missing"):
        advice = "Everything runs on the CPU. If this machine has a GPU, install the driver."
        yield Finding("gpu.no-driver", "note", "there is no NVIDIA driver, and no NVIDIA card was seen", advice)
    elif status == _STUB:
        summary, advice = "the CUDA toolkit's stub is loaded as the driver", "Take stubs/ off LD_LIBRARY_PATH."
        yield Finding("gpu.driver-broken", "failed" if present or cards else "note", summary, advice)
    elif built_for and supported and supported // 1000 < int(built_for.split(".")[0]):
        summary = f"the driver is too old: it supports CUDA {cuda_version(supported)} and torch needs {built_for}"
        advice = f"Upgrade the driver, or install a torch built for CUDA {supported // 1000}."
        yield Finding("gpu.driver-too-old", if_present, summary, advice)
    elif chosen is not None and not driver.get("visible") and status in (None, _NO_DEVICE, _INVALID_DEVICE):
        meant = chosen.strip() in ("", "-1")
        summary = f'CUDA_VISIBLE_DEVICES="{chosen}" ' + ("hides every GPU" if meant else "names no usable GPU")
        advice = "Unset it to use a GPU; `nvidia-smi -L` lists them."
        yield Finding("gpu.hidden", "note" if meant else if_present, summary, advice)
    elif status and status != _NO_DEVICE:
        advice = "Check `nvidia-smi`. After a driver upgrade, reboot."
        summary = f"the driver cannot start: {driver.get('status_name')}"
        yield Finding("gpu.driver-broken", "failed" if present or cards else "note", summary, advice)
