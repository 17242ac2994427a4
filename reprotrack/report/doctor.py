"""The doctor's result as terminal text."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from reprotrack.report.wording import aligned, count, labelled
from reprotrack.results.doctor import DoctorFinding, DoctorResult, ImportOrderRun, LibraryCopy, StackVersions

_LABELS = {"failed": "Broken", "warning": "Matters", "note": "Harmless", "ok": "OK"}  # in the order shown
_HANDLE = {True: "works", False: "BROKEN", None: "no GPU to try"}
_FILES_SHOWN = 6


def doctor_text(doctor: DoctorResult) -> str:
    lines = [
        _headline(doctor),
        *_findings(doctor.findings),
        *labelled("Versions", _versions(doctor.versions)),
        *labelled("Imports", _file_changes(doctor.import_orders)),
        *_libraries(doctor.libraries),
        *labelled("Next", [_next_step(doctor)]),
    ]
    return "\n".join(lines)


def _headline(doctor: DoctorResult) -> str:
    statuses = [finding.status for finding in doctor.findings]
    broken = statuses.count("failed")
    parts = [count(broken, "broken thing") if broken else "nothing is broken"]
    if "warning" in statuses:
        parts.append(count(statuses.count("warning"), "warning"))
    gpus = sum(device.device != "cpu" for device in doctor.devices)
    if gpus:
        parts.append(f"torch sees {count(gpus, 'GPU')}")
    elif doctor.devices:
        parts.append("torch sees no GPU")
    return f"{doctor.verdict.upper()}  {'; '.join(parts)}"


def _findings(findings: Sequence[DoctorFinding]) -> Iterator[str]:
    for finding in sorted(findings, key=lambda finding: list(_LABELS).index(finding.status)):
        lines = [finding.summary]
        if finding.status != "ok":
            lines.append(finding.advice)
        yield from labelled(_LABELS[finding.status], lines)


def _versions(versions: StackVersions) -> Iterator[str]:
    by_title = {
        "torch": versions.torch,
        "for CUDA": versions.torch_cuda,
        "CuPy": versions.cupy,
        "driver": versions.driver,
        "up to CUDA": versions.driver_cuda,
    }
    known = [f"{title} {version}" for title, version in by_title.items() if version]
    if known:
        yield ", ".join(known)


def _file_changes(orders: Sequence[ImportOrderRun]) -> Iterator[str]:
    working = [order for order in orders if not order.problem]
    for order in working:
        if order.loads_other_files:
            yield f"{order.label} loads other files than {working[0].label}:"
            yield from _files("+", order.libraries_added)
            yield from _files("-", order.libraries_missing)


def _files(sign: str, paths: Sequence[str]) -> Iterator[str]:
    for path in paths[:_FILES_SHOWN]:
        yield f"{sign} {path}"
    if len(paths) > _FILES_SHOWN:
        yield f"{sign} {len(paths) - _FILES_SHOWN} more (--json has them)"


def _libraries(copies: Sequence[LibraryCopy]) -> Iterator[str]:
    if not copies:
        return labelled("Libraries", ["no copy of cuDNN, cuBLAS, the CUDA runtime or NCCL was found"])
    rows = [("Library", "version", "from", "loaded by", "handle", "file")]
    for copy in copies:
        loaded_by = ", ".join(copy.loaded_by) or "-"
        rows.append((copy.library, copy.version or "unknown", copy.origin, loaded_by, _HANDLE[copy.works], copy.path))
    return aligned(rows)


def _next_step(doctor: DoctorResult) -> str:
    if doctor.verdict != "passed":
        return "mend what is broken, then: reprotrack doctor"
    if len(doctor.devices) > 1:
        return "reprotrack soak -t 5"
    return "reprotrack ops"
