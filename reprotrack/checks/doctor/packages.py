"""Installed packages that contradict each other, and local files that hide them. Nothing is imported to find out."""

from __future__ import annotations

import json
import os
import pkgutil
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from importlib import metadata
from importlib.machinery import PathFinder
from pathlib import Path

from packaging.utils import canonicalize_name, canonicalize_version

from reprotrack.checks.doctor.findings import Finding
from reprotrack.errors import swallowing

Installed = Mapping[str, Sequence[tuple[str, str]]]  # name: (version, folder), the one that Python finds first

_METADATA_FOLDER = re.compile(r"site-packages/([\w.]+?)-(\d[^/-]*)(?:-py[\d.]+)?\.(?:dist|egg)-info(?:/|$)")
_CONDA_NAMES = {"pytorch": "torch", "numpy-base": "numpy", "cupy-core": "cupy"}
_CUPY_BUILD = re.compile(r"cupy(-cuda\d+x?|-rocm[-\d]+)?")
# Names that projects use for their own folders, and that careless wheels install too.
_EVERYONES_NAMES = {"test", "tests", "docs", "examples", "benchmarks", "scripts", "tools", "setup", "conftest", "src"}
_LOADED_AT_START = {"abc", "codecs", "encodings", "io", "os", "site", "stat"}


def installed_packages(python_path: Sequence[str]) -> Installed:
    found: dict[str, list[tuple[str, str]]] = {}
    for folder in dict.fromkeys(os.path.realpath(entry) for entry in python_path):
        for package in metadata.distributions(path=[folder]):
            with swallowing(OSError, ValueError, TypeError, KeyError):  # half-removed packages
                about = package.metadata
                if about["Name"] and about["Version"]:
                    found.setdefault(canonicalize_name(about["Name"]), []).append((about["Version"], folder))
    return found


def _release(version: str) -> str:
    return canonicalize_version(version.split("+")[0])


def _conda_packages(prefix: str) -> Iterator[tuple[str, str]]:
    """The Python packages that conda believes it installed, by pip's names and versions."""
    for path in sorted(Path(prefix, "conda-meta").glob("*.json")):
        with swallowing(OSError, ValueError, KeyError, TypeError, AttributeError):
            record = json.loads(path.read_bytes())
            files = [file.replace("\\", "/") for file in record.get("files", ())]
            if named := {match.groups() for file in files if (match := _METADATA_FOLDER.search(file))}:
                yield from ((canonicalize_name(name), version) for name, version in sorted(named))
            elif not files or any("site-packages/" in file for file in files):  # not a C library of the same name
                yield canonicalize_name(_CONDA_NAMES.get(record["name"], record["name"])), str(record["version"])


def conda_findings(prefixes: Sequence[str], installed: Installed) -> Iterator[Finding]:
    for name, version in dict.fromkeys(pair for prefix in prefixes for pair in _conda_packages(prefix)):
        if name in installed and _release(found := installed[name][0][0]) != _release(version):
            summary = f"conda lists {name} {version}, but pip lists {found} in {installed[name][0][1]}"
            advice = f"An export of this environment will not rebuild it. Remove {name} with both; install it with one."
            yield Finding("package.pip-conda", "warning", summary, advice)


def duplicate_findings(installed: Installed, imported: Mapping[str, str | None]) -> Iterator[Finding]:
    """`imported` has the versions that modules gave of themselves."""
    for name, copies in installed.items():
        first_version, first_folder = copies[0]
        if len(versions := sorted({version for version, folder in copies if folder == first_folder})) > 1:
            summary = f"{name} is installed as {' and '.join(versions)} in {first_folder}"
            advice = f"Their files may be mixed. Run `pip uninstall {name}` until none is left, then install it again."
            yield Finding("package.duplicate", "warning", summary, advice)
        elif (own := imported.get(name)) and not _release(first_version).startswith(_release(own)):
            summary = f"pip lists {name} {first_version}, but `import {name}` gives {own}"
            yield Finding("package.stale", "warning", summary, f"Version lists mislead here. Reinstall {name}.")


def cupy_build_findings(installed: Installed, torch_cuda: str | None) -> Iterator[Finding]:
    builds = sorted(name for name in installed if _CUPY_BUILD.fullmatch(name))
    if len(builds) > 1:
        advice = f"They overwrite each other's files. Run `pip uninstall {' '.join(builds)}`, then install one."
        yield Finding("package.two-cupy", "failed", f"CuPy is installed as {' and '.join(builds)}", advice)
    elif builds and torch_cuda and (major := re.match(r"cupy-cuda(\d\d)", builds[0])):
        wanted = torch_cuda.split(".")[0]
        if major[1] != wanted:
            summary = f"{builds[0]} is for CUDA {major[1]}, but torch is built for CUDA {torch_cuda}"
            advice = f"One process would hold two sets of CUDA libraries. Replace it with cupy-cuda{wanted}x."
            yield Finding("package.cupy-cuda", "warning", summary, advice)


def shadow_findings(local_folders: Sequence[str], python_path: Sequence[str]) -> Iterator[Finding]:
    """`local_folders` are those that come before installed packages: the script's folder, then PYTHONPATH."""
    local = list(dict.fromkeys(os.path.realpath(folder) for folder in local_folders))
    installed_path = [entry for entry in python_path if os.path.realpath(entry) not in local]
    skipped = _EVERYONES_NAMES | _LOADED_AT_START | set(sys.builtin_module_names)
    for folder in local:
        # A folder of installed packages is put first on purpose, as environment modules on clusters do.
        if any(Path(folder).glob("*.dist-info")):
            continue
        for name in sorted({module.name for module in pkgutil.iter_modules([folder])} - skipped):
            own, hidden = PathFinder.find_spec(name, [folder]), PathFinder.find_spec(name, installed_path)
            if own and own.origin and hidden and hidden.origin and not os.path.samefile(own.origin, hidden.origin):
                advice = f"`import {name}` gets the local file. Rename it, unless that is what you want."
                yield Finding("package.shadowed", "warning", f"{own.origin} hides {hidden.origin}", advice)
