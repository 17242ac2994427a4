"""Tries each copy of a CUDA library in a process of its own, and says which copies the frameworks load."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from reprotrack.checks.child import Call, run_calls
from reprotrack.checks.doctor.findings import Finding
from reprotrack.checks.doctor.locations import (
    FAMILIES,
    Location,
    Machine,
    family_of,
    family_of_part,
    find_copies,
    preloaded,
)

Mapped = Mapping[str, Sequence[str]]  # by framework, the native files in its process


@dataclass(frozen=True)
class Copy:
    family: str
    path: str
    origin: str
    version: str | None
    works: bool | None  # None where it loads, but there is no GPU to make a handle on
    problem: str | None
    loaded_by: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.version or 'unknown version'} ({self.origin})"


def _real(path: str) -> str:
    return os.path.normcase(os.path.realpath(path))


def _probe(copy: Location, others: Sequence[Location], machine: Machine, gpu: bool) -> Call:
    # Its own folder comes first, or cuDNN would take its parts, and with them its version, from another copy.
    folders = list(dict.fromkeys(os.path.dirname(each.path) for each in (copy, *others) if each.origin == copy.origin))
    variable = "PATH" if machine.windows else "LD_LIBRARY_PATH"
    env = {
        variable: os.pathsep.join(filter(None, [*folders, machine.environ.get(variable)])),
        "LD_PRELOAD": ":".join(
            path for path in preloaded(machine.environ) if not (family_of(path) or family_of_part(path))
        ),
        "NCCL_SOCKET_IFNAME": "lo",  # even a communicator of one opens a socket
        "NCCL_IB_DISABLE": "1",
    }
    arguments = {"family": copy.family, "path": copy.path, "folders": folders, "gpu": gpu}
    return Call("reprotrack.checks.doctor.probe_native:library", arguments, env, timeout=120)


def try_copies(machine: Machine, mapped: Mapped, *, gpu: bool) -> tuple[Copy, ...]:
    found = find_copies(machine, [path for paths in mapped.values() for path in paths])
    answers = run_calls([_probe(copy, found, machine, gpu) for copy in found], at_once=2)
    loaded = {framework: {_real(path) for path in paths} for framework, paths in mapped.items()}
    return tuple(
        Copy(
            copy.family,
            copy.path,
            copy.origin,
            answer.get("version"),
            False if answer.problem else answer.get("handle"),
            answer.problem or answer.get("no_version"),
            tuple(framework for framework, paths in loaded.items() if _real(copy.path) in paths),
        )
        for copy, answer in zip(found, answers, strict=True)
    )


def library_findings(copies: Sequence[Copy], mapped: Mapped) -> Iterator[Finding]:
    for family, title in FAMILIES.items():
        of_family = [copy for copy in copies if copy.family == family]
        yield from (_broken(copy) for copy in of_family if copy.works is False)
        choices = [finding for name, paths in mapped.items() if (finding := _choice(family, of_family, name, paths))]
        yield from choices
        loaded = [copy for copy in of_family if copy.loaded_by]
        if not choices and len({copy.version for copy in of_family if copy.version}) > 1:
            summary = f"{title} is here as {', '.join(map(str, of_family))}; {_who_loads(loaded) or 'none is loaded'}"
            if len({copy.version for copy in loaded}) > 1:
                advice = "In a process that uses both, the first import can decide. Keep one import order, or one copy."
                yield Finding(f"lib.{family}.versions", "warning", summary, advice)
            else:
                advice = "Harmless while the library search path stays as it is."
                yield Finding(f"lib.{family}.versions", "note", summary, advice)


def _who_loads(loaded: Sequence[Copy]) -> str:
    return ", ".join(f"{framework} loads {copy}" for copy in loaded for framework in copy.loaded_by)


def _broken(copy: Copy) -> Finding:
    summary = f"{FAMILIES[copy.family]} at {copy.path} does not work: {copy.problem}"
    if copy.loaded_by:
        advice = f"It is loaded by {' and '.join(copy.loaded_by)}. Reinstall it, or take it off the search path."
        return Finding(f"lib.{copy.family}.broken", "failed", summary, advice)
    advice = "Nothing checked here loads it, but a change of search path could. Remove or reinstall it."
    return Finding(f"lib.{copy.family}.broken", "warning", summary, advice)


def _choice(family: str, copies: Sequence[Copy], framework: str, paths: Sequence[str]) -> Finding | None:
    """What is wrong with the files that one framework took, if anything."""
    title, loaded = FAMILIES[family], [copy for copy in copies if framework in copy.loaded_by]
    files = [path for path in paths if family in (family_of(path), family_of_part(path))]
    folders = sorted({os.path.dirname(_real(path)) for path in files})
    advice = "Results can differ from machine to machine. Take the other copy off LD_LIBRARY_PATH, LD_PRELOAD or PATH."
    versions = {copy.version for copy in copies if os.path.dirname(_real(copy.path)) in folders}
    if len(folders) > 1 and (len(versions) > 1 or len(loaded) < len(folders)):
        summary = f"{framework} loads {title} files from {len(folders)} places at once: {', '.join(folders)}"
        return Finding(f"lib.{family}.mixed", "warning", summary, advice)
    wheels = [copy for copy in copies if copy.origin == "wheel"]
    if framework == "torch" and loaded and wheels and loaded[0].version not in {copy.version for copy in wheels}:
        summary = f"torch loads {title} {loaded[0]} from {loaded[0].path}, not its wheel's {wheels[0].version}"
        return Finding(f"lib.{family}.overridden", "warning", summary, advice)
    return None
