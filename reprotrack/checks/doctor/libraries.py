"""Tries each copy of a CUDA library in a process of its own, and says which copies the frameworks load."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from reprotrack.checks.doctor.library_search import FAMILIES, LibraryFile, SearchPaths, family_of, find_copies
from reprotrack.checks.doctor.native_probes import LibraryReport, probe_library
from reprotrack.launch.isolated_call import CallOutcome, IsolatedCall, run_calls
from reprotrack.results.doctor import DoctorFinding, LibraryCopy

LoadedFiles = Mapping[str, Sequence[str]]  # by framework, the native files in its process

_ONE_COPY_ADVICE = (
    "Results can differ from machine to machine. Take the other copy off LD_LIBRARY_PATH, LD_PRELOAD or PATH."
)


def try_copies(paths: SearchPaths, loaded_files: LoadedFiles, *, gpu: bool) -> tuple[LibraryCopy, ...]:
    files = find_copies(paths, [path for of_framework in loaded_files.values() for path in of_framework])
    outcomes = run_calls([_probe_call(file, files, paths, gpu) for file in files], at_once=2)
    return tuple(_tried_copy(file, outcome, loaded_files) for file, outcome in zip(files, outcomes, strict=True))


def _probe_call(file: LibraryFile, all_files: Sequence[LibraryFile], paths: SearchPaths, gpu: bool) -> IsolatedCall:
    # Its own folder comes first, or cuDNN would take its parts, and with them its version, from another copy.
    neighbours = [other for other in all_files if other.origin == file.origin]
    folders = list(dict.fromkeys(os.path.dirname(each.path) for each in (file, *neighbours)))
    env = {
        paths.loader_variable: os.pathsep.join(filter(None, [*folders, paths.environ.get(paths.loader_variable)])),
        "LD_PRELOAD": ":".join(path for path in paths.preloaded if not family_of(path, or_part=True)),
        "NCCL_SOCKET_IFNAME": "lo",  # even a communicator of one opens a socket
        "NCCL_IB_DISABLE": "1",
    }
    probe = partial(probe_library, family=file.family, path=file.path, folders=folders, gpu=gpu)
    return IsolatedCall(probe, sends=(LibraryReport,), env=env, timeout=120)


def _tried_copy(file: LibraryFile, outcome: CallOutcome, loaded_files: LoadedFiles) -> LibraryCopy:
    report = outcome.last(LibraryReport) or LibraryReport()
    loaded_by = [framework for framework, paths in loaded_files.items() if _real(file.path) in map(_real, paths)]
    return LibraryCopy(
        library=file.family,
        version=report.version,
        path=file.path,
        origin=file.origin,
        loaded_by=tuple(loaded_by),
        works=False if outcome.problem else report.handle_works,
        problem=outcome.problem or report.why_no_version,
    )


def library_findings(all_copies: Sequence[LibraryCopy], loaded_files: LoadedFiles) -> Iterator[DoctorFinding]:
    for family in FAMILIES:
        copies = [copy for copy in all_copies if copy.library == family]
        yield from (_broken(copy) for copy in copies if copy.works is False)
        bad_choices = list(_bad_choices(family, copies, loaded_files))
        yield from bad_choices
        if not bad_choices and len({copy.version for copy in copies if copy.version}) > 1:
            yield _several_versions(family, copies)


def _broken(copy: LibraryCopy) -> DoctorFinding:
    summary = f"{FAMILIES[copy.library]} at {copy.path} does not work: {copy.problem}"
    if copy.loaded_by:
        advice = f"It is loaded by {' and '.join(copy.loaded_by)}. Reinstall it, or take it off the search path."
        return DoctorFinding(f"lib.{copy.library}.broken", "failed", summary, advice)
    advice = "Nothing checked here loads it, but a change of search path could. Remove or reinstall it."
    return DoctorFinding(f"lib.{copy.library}.broken", "warning", summary, advice)


def _bad_choices(family: str, copies: Sequence[LibraryCopy], loaded_files: LoadedFiles) -> Iterator[DoctorFinding]:
    """For each framework, what is wrong with the files that it took."""
    title = FAMILIES[family]
    wheel_versions = [copy.version for copy in copies if copy.origin == "wheel"]
    for framework, paths in loaded_files.items():
        loaded = [copy for copy in copies if framework in copy.loaded_by]
        folders = sorted({_folder_of(path) for path in paths if family_of(path, or_part=True) == family})
        versions = {copy.version for copy in copies if _folder_of(copy.path) in folders}
        has_stray_parts = len(loaded) < len(folders)  # from a folder whose main file is not loaded
        if len(folders) > 1 and (len(versions) > 1 or has_stray_parts):
            summary = f"{framework} loads {title} files from {len(folders)} places at once: {', '.join(folders)}"
            yield DoctorFinding(f"lib.{family}.mixed", "warning", summary, _ONE_COPY_ADVICE)
        elif framework == "torch" and loaded and wheel_versions and loaded[0].version not in wheel_versions:
            used = loaded[0]
            summary = f"torch loads {title} {_label(used)} from {used.path}, not its wheel's {wheel_versions[0]}"
            yield DoctorFinding(f"lib.{family}.overridden", "warning", summary, _ONE_COPY_ADVICE)


def _several_versions(family: str, copies: Sequence[LibraryCopy]) -> DoctorFinding:
    uses = ", ".join(f"{framework} loads {_label(copy)}" for copy in copies for framework in copy.loaded_by)
    summary = f"{FAMILIES[family]} is here as {', '.join(map(_label, copies))}; {uses or 'none is loaded'}"
    if len({copy.version for copy in copies if copy.loaded_by}) > 1:
        advice = "In a process that uses both, the first import can decide. Keep one import order, or one copy."
        return DoctorFinding(f"lib.{family}.versions", "warning", summary, advice)
    advice = "Harmless while the library search path stays as it is."
    return DoctorFinding(f"lib.{family}.versions", "note", summary, advice)


def _label(copy: LibraryCopy) -> str:
    return f"{copy.version or 'unknown version'} ({copy.origin})"


def _real(path: str) -> str:
    return os.path.normcase(os.path.realpath(path))


def _folder_of(path: str) -> str:
    return os.path.dirname(_real(path))
