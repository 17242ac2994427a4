"""Which devices work, and if no GPU does, why."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path

from reprotrack.checks.doctor.framework_probes import CupyReport, TorchReport
from reprotrack.checks.doctor.native_probes import DriverReport, cuda_version
from reprotrack.errors import swallowing
from reprotrack.results.doctor import DoctorFinding, ProbedDevice, Severity

MAX_ERROR = 1e-4  # relative; a healthy float32 device shows under 1e-6, and one forced to TF32 about 3e-4

_SUCCESS, _STUB, _NO_DEVICE, _INVALID_DEVICE = 0, 34, 100, 101  # CUresult values
_PCI_NVIDIA, _PCI_DISPLAY_CLASS = "0x10de", "0x03"


def count_nvidia_cards() -> int:
    """Needs no driver. Always 0 but on Linux."""
    cards = 0
    for slot in Path("/sys/bus/pci/devices").glob("*"):
        with swallowing(OSError):
            is_nvidia = (slot / "vendor").read_text().startswith(_PCI_NVIDIA)
            if is_nvidia and (slot / "class").read_text().startswith(_PCI_DISPLAY_CLASS):
                cards += 1
    return cards


def torch_findings(torch: TorchReport) -> Iterator[DoctorFinding]:
    yield from map(_device_finding, torch.devices)
    if torch.problem:
        stage = "stopped while computing" if torch.version else "cannot be imported"
        advice = "Remove any shadowing module or broken library named below; otherwise reinstall torch."
        yield DoctorFinding("torch.broken", "failed", f"torch {stage}: {torch.problem}", advice)


def cupy_findings(cupy: CupyReport, *, gpu: bool) -> Iterator[DoctorFinding]:
    if cupy.problem:
        status: Severity = "failed" if gpu else "warning"
        advice = "Install the one CuPy build that fits the CUDA version, or uninstall CuPy."
        yield DoctorFinding("cupy.broken", status, f"CuPy does not work: {cupy.problem}", advice)
    elif cupy.error is not None:
        yield _computation_finding("cupy.device", f"CuPy {cupy.version}", cupy.error)


def _device_finding(device: ProbedDevice) -> DoctorFinding:
    finding_id = f"device.{device.device}"
    subject = device.device
    if device.name:
        subject += f" ({device.name}, {(device.memory or 0) / 2**30:.1f} GiB)"
    if device.error is None:
        advice = "Install a torch build for this device, or free the device if it is full or in exclusive use."
        return DoctorFinding(finding_id, "failed", f"{subject} cannot compute: {device.problem}", advice)
    return _computation_finding(finding_id, subject, device.error)


def _computation_finding(finding_id: str, subject: str, error: float) -> DoctorFinding:
    if error <= MAX_ERROR:  # false for NaN
        return DoctorFinding(finding_id, "ok", f"{subject} computes correctly (relative error {error:.1e})")
    summary = f"{subject} computes wrongly: relative error {error:.1e} against the CPU's float64"
    return DoctorFinding(finding_id, "failed", summary, "Unset any TF32 override variable, then run `reprotrack soak`.")


def why_no_gpu(torch: TorchReport, driver: DriverReport, environ: Mapping[str, str], cards: int) -> list[DoctorFinding]:
    """Every reason that applies. None of them matters on a machine that has no GPU."""
    reasons = [_build_reason(torch, driver), _driver_reason(torch, driver, environ, cards)]
    if any(reasons):
        return [reason for reason in reasons if reason]
    if not driver.has_gpu:
        return [DoctorFinding("gpu.none", "note", "the NVIDIA driver finds no GPU", "Use the CPU, or attach a GPU.")]
    summary = f"the driver has a GPU but torch cannot use it: {torch.warning or 'torch gives no reason'}"
    advice = "Check `nvidia-smi`, and the permissions of /dev/nvidia*."
    return [DoctorFinding("gpu.unusable", "failed", summary, advice)]


def _build_reason(torch: TorchReport, driver: DriverReport) -> DoctorFinding | None:
    if not torch.version or torch.cuda or torch.hip:
        return None
    summary = f"torch {torch.version} is a CPU build"
    if driver.has_gpu:
        return DoctorFinding("gpu.cpu-build", "warning", summary, "Install a CUDA build of torch to use the GPU.")
    return DoctorFinding("gpu.cpu-build", "note", summary, "A GPU would need a CUDA build.")


def _driver_reason(
    torch: TorchReport, driver: DriverReport, environ: Mapping[str, str], cards: int
) -> DoctorFinding | None:
    if driver.problem:
        summary = f"the NVIDIA driver {driver.problem}"
        return DoctorFinding("gpu.driver-broken", "failed", summary, "Reinstall the driver.")
    if driver.missing:
        return _missing_driver(cards)
    if driver.status == _STUB:
        summary = "the CUDA toolkit's stub is loaded as the driver"
        advice = "Take stubs/ off LD_LIBRARY_PATH."
        return DoctorFinding("gpu.driver-broken", _failed_if(driver.has_gpu or cards > 0), summary, advice)
    if torch.cuda and driver.cuda and driver.cuda // 1000 < int(torch.cuda.split(".")[0]):
        summary = f"the driver is too old: it supports CUDA {cuda_version(driver.cuda)} and torch needs {torch.cuda}"
        advice = f"Upgrade the driver, or install a torch built for CUDA {driver.cuda // 1000}."
        return DoctorFinding("gpu.driver-too-old", _failed_if(driver.has_gpu), summary, advice)
    sees_none = not driver.visible and driver.status in (_SUCCESS, _NO_DEVICE, _INVALID_DEVICE)
    if sees_none and "CUDA_VISIBLE_DEVICES" in environ:
        return _hidden_gpus(environ["CUDA_VISIBLE_DEVICES"], driver)
    if driver.status not in (_SUCCESS, _NO_DEVICE):
        summary = f"the driver cannot start: {driver.status_name}"
        advice = "Check `nvidia-smi`. After a driver upgrade, reboot."
        return DoctorFinding("gpu.driver-broken", _failed_if(driver.has_gpu or cards > 0), summary, advice)
    return None


def _missing_driver(cards: int) -> DoctorFinding:
    if cards:
        advice = "Install the NVIDIA driver; in a container, start it with GPU access."
        return DoctorFinding("gpu.no-driver", "warning", "there is an NVIDIA card, but no driver", advice)
    advice = "Everything runs on the CPU. If this machine has a GPU, install the driver."
    return DoctorFinding("gpu.no-driver", "note", "there is no NVIDIA driver, and no NVIDIA card was seen", advice)


def _hidden_gpus(chosen: str, driver: DriverReport) -> DoctorFinding:
    setting = f'CUDA_VISIBLE_DEVICES="{chosen}"'
    advice = "Unset it to use a GPU; `nvidia-smi -L` lists them."
    if chosen.strip() in ("", "-1"):  # on purpose
        return DoctorFinding("gpu.hidden", "note", f"{setting} hides every GPU", advice)
    return DoctorFinding("gpu.hidden", _failed_if(driver.has_gpu), f"{setting} names no usable GPU", advice)


def _failed_if(gpu_is_there: bool) -> Severity:
    return "failed" if gpu_is_there else "note"
