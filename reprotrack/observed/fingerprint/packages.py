"""Packages as pip lists them, as conda lists them, and as they were imported. The three can disagree."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Mapping

from reprotrack.observed.fingerprint.modules import attribute
from reprotrack.observed.origins import installed_name
from reprotrack.schema.facts import Fact

_DISTRIBUTIONS = {
    "PIL": "pillow",
    "sklearn": "scikit-learn",
    "skimage": "scikit-image",
    "yaml": "pyyaml",
    "cv2": "opencv-python",
    "hydra": "hydra-core",
    "dateutil": "python-dateutil",
    "dotenv": "python-dotenv",
}


def _normal(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def _entries(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder or "."))
    except (OSError, ValueError):
        return []


def installed_versions() -> dict[str, str]:
    """From the names of the metadata folders: reading the metadata takes a hundred times as long."""
    versions: dict[str, list[str]] = {}
    for folder in dict.fromkeys(sys.path):
        for entry in _entries(folder):
            if entry.endswith((".dist-info", ".egg-info")):
                name, *rest = entry.rpartition(".")[0].split("-")
                if rest and rest[0] not in versions.setdefault(_normal(name), []):
                    versions[_normal(name)].append(rest[0])
    return {name: " + ".join(found) for name, found in versions.items()}


def conda_versions() -> dict[str, str]:
    entries = (entry.removesuffix(".json").rsplit("-", 2) for entry in _entries(os.path.join(sys.prefix, "conda-meta")))
    return {parts[0]: f"{parts[1]} ({parts[2]})" for parts in entries if len(parts) == 3}


def listed_facts(installed: Mapping[str, str]) -> list[Fact]:
    return [
        Fact(f"{family}.{name}", "environment", version)
        for family, versions in (("installed", installed), ("conda", conda_versions()))
        for name, version in versions.items()
    ]


def imported_facts(files: Mapping[str, str], installed: Mapping[str, str]) -> list[Fact]:
    facts = {}
    for name, path in files.items():
        if "." in name or name.startswith("_") or not (installed_name(path) or name in ("torch", "numpy")):
            continue
        distribution = _DISTRIBUTIONS.get(name) or _normal(name)
        claimed = attribute(sys.modules.get(name), "__version__")
        version = str(claimed) if isinstance(claimed, str) else installed.get(distribution)
        if version:
            detail = {"path": os.path.dirname(path)}
            if installed.get(distribution, version) != version:
                detail["installed"] = installed[distribution]
            facts[distribution] = Fact(f"package.{distribution}", "environment", version, detail=detail)
    return list(facts.values())
