"""Installed packages that contradict each other, and local files that hide them. Nothing is imported to find out."""

from __future__ import annotations

import os
import pkgutil
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from importlib.machinery import PathFinder
from pathlib import Path

import msgspec
from packaging.utils import canonicalize_name, canonicalize_version

from reprotrack.errors import swallowing
from reprotrack.results.doctor import DoctorFinding

_METADATA_FOLDER = re.compile(r"site-packages/([\w.]+?)-(\d[^/-]*)(?:-py[\d.]+)?\.(?:dist|egg)-info(?:/|$)")
_CONDA_NAMES = {"pytorch": "torch", "numpy-base": "numpy", "cupy-core": "cupy"}
_CUPY_BUILD = re.compile(r"cupy(-cuda\d+x?|-rocm[-\d]+)?")
# Names that projects use for their own folders, and that careless wheels install too.
_EVERYONES_NAMES = {"test", "tests", "docs", "examples", "benchmarks", "scripts", "tools", "setup", "conftest", "src"}
_LOADED_AT_START = {"abc", "codecs", "encodings", "io", "os", "site", "stat"}


@dataclass(frozen=True)
class Installation:
    version: str
    folder: str


@dataclass(frozen=True)
class _CondaRecord:
    """A file of conda-meta."""

    name: str
    version: str
    files: tuple[str, ...] = ()


Installed = Mapping[str, Sequence[Installation]]  # by name; the one that Python finds comes first


def installed_packages(python_path: Sequence[str]) -> Installed:
    installed: dict[str, list[Installation]] = {}
    for folder in dict.fromkeys(map(os.path.realpath, python_path)):
        for package in metadata.distributions(path=[folder]):
            with swallowing(OSError, ValueError, TypeError, KeyError):  # half-removed packages
                about = package.metadata
                if about["Name"] and about["Version"]:
                    name = canonicalize_name(about["Name"])
                    installed.setdefault(name, []).append(Installation(about["Version"], folder))
    return installed


def _release(version: str) -> str:
    """Without a local part such as +cu117, which conda and modules leave out."""
    return canonicalize_version(version.split("+")[0])


def _is_build_of(version: str, release: str) -> bool:
    """2.9.0.post200 is a build of 2.9.0, and 2.9.1 is not."""
    return bool(re.match(rf"{re.escape(_release(release))}(?!\.?\d)", _release(version)))


def conda_findings(prefixes: Sequence[str], installed: Installed) -> Iterator[DoctorFinding]:
    for name, conda_version in dict.fromkeys(_conda_packages(prefixes)):
        if name not in installed:
            continue
        pips = installed[name][0]
        if _release(pips.version) != _release(conda_version):
            summary = f"conda lists {name} {conda_version}, but pip lists {pips.version} in {pips.folder}"
            advice = f"An export of this environment will not rebuild it. Remove {name} with both; install it with one."
            yield DoctorFinding("package.pip-conda", "warning", summary, advice)


def _conda_packages(prefixes: Sequence[str]) -> Iterator[tuple[str, str]]:
    """The Python packages that conda believes it installed, by pip's names and versions."""
    for prefix in prefixes:
        for path in sorted(Path(prefix, "conda-meta").glob("*.json")):
            with swallowing(OSError, ValueError, msgspec.DecodeError):
                yield from _python_packages_in(msgspec.json.decode(path.read_bytes(), type=_CondaRecord))


def _python_packages_in(record: _CondaRecord) -> list[tuple[str, str]]:
    files = [file.replace("\\", "/") for file in record.files]
    described = {(match[1], match[2]) for match in map(_METADATA_FOLDER.search, files) if match}
    if described:
        return [(canonicalize_name(name), version) for name, version in sorted(described)]
    if files and not any("site-packages/" in file for file in files):  # a C library, which may have a package's name
        return []
    return [(canonicalize_name(_CONDA_NAMES.get(record.name, record.name)), record.version)]


def duplicate_findings(installed: Installed, imported: Mapping[str, str | None]) -> Iterator[DoctorFinding]:
    """`imported` has the versions that modules gave of themselves."""
    for name, installations in installed.items():
        first = installations[0]
        versions = sorted({each.version for each in installations if each.folder == first.folder})
        own_version = imported.get(name)
        if len(versions) > 1:
            summary = f"{name} is installed as {' and '.join(versions)} in {first.folder}"
            advice = f"Their files may be mixed. Run `pip uninstall {name}` until none is left, then install it again."
            yield DoctorFinding("package.duplicate", "warning", summary, advice)
        elif own_version and not _is_build_of(first.version, own_version):
            summary = f"pip lists {name} {first.version}, but `import {name}` gives {own_version}"
            yield DoctorFinding("package.stale", "warning", summary, f"Version lists mislead here. Reinstall {name}.")


def cupy_build_findings(installed: Installed, torch_cuda: str | None) -> Iterator[DoctorFinding]:
    builds = sorted(name for name in installed if _CUPY_BUILD.fullmatch(name))
    if len(builds) > 1:
        advice = f"They overwrite each other's files. Run `pip uninstall {' '.join(builds)}`, then install one."
        yield DoctorFinding("package.two-cupy", "failed", f"CuPy is installed as {' and '.join(builds)}", advice)
    elif builds and torch_cuda:
        cupy_major = re.match(r"cupy-cuda(\d\d)", builds[0])
        torch_major = torch_cuda.split(".")[0]
        if cupy_major and cupy_major[1] != torch_major:
            summary = f"{builds[0]} is for CUDA {cupy_major[1]}, but torch is built for CUDA {torch_cuda}"
            advice = f"One process would hold two sets of CUDA libraries. Replace it with cupy-cuda{torch_major}x."
            yield DoctorFinding("package.cupy-cuda", "warning", summary, advice)


def shadow_findings(local_folders: Sequence[str], python_path: Sequence[str]) -> Iterator[DoctorFinding]:
    """`local_folders` are those that come before installed packages: the script's folder, then PYTHONPATH."""
    local = list(dict.fromkeys(map(os.path.realpath, local_folders)))
    installed_path = [entry for entry in python_path if os.path.realpath(entry) not in local]
    harmless_names = _EVERYONES_NAMES | _LOADED_AT_START | set(sys.builtin_module_names)
    for folder in local:
        # A folder of installed packages is put first on purpose, as environment modules on clusters do.
        if any(Path(folder).glob("*.dist-info")):
            continue
        names = {module.name for module in pkgutil.iter_modules([folder])}
        for name in sorted(names - harmless_names):
            own = _module_file(name, [folder])
            hidden = _module_file(name, installed_path)
            if own and hidden and not os.path.samefile(own, hidden):
                advice = f"`import {name}` gets the local file. Rename it, unless that is what you want."
                yield DoctorFinding("package.shadowed", "warning", f"{own} hides {hidden}", advice)


def _module_file(name: str, folders: list[str]) -> str | None:
    spec = PathFinder.find_spec(name, folders)
    return spec.origin if spec else None
