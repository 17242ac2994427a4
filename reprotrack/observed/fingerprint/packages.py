"""Packages as pip lists them, as conda lists them, and as they were imported. The three can disagree."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Mapping

from reprotrack.observed.fingerprint.modules import module_attribute
from reprotrack.observed.origins import installed_name
from reprotrack.schema.facts import Fact

# Module: distribution, where their names differ.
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
_EVEN_FROM_A_CHECKOUT = ("torch", "numpy")


def installed_versions() -> dict[str, str]:
    """From the names of the metadata folders: reading the metadata takes a hundred times as long."""
    versions: dict[str, dict[str, None]] = {}  # several, if the package is installed in several places
    for folder in dict.fromkeys(sys.path):
        for entry in _entries(folder or "."):
            stem, _, suffix = entry.rpartition(".")
            if suffix in ("dist-info", "egg-info") and "-" in stem:
                name, version, *_tags = stem.split("-")
                versions.setdefault(_normalised(name), {})[version] = None
    return {name: " + ".join(found) for name, found in versions.items()}


def listed_facts(installed: Mapping[str, str]) -> list[Fact]:
    facts = [Fact(f"installed.{name}", "environment", version) for name, version in installed.items()]
    return facts + [Fact(f"conda.{name}", "environment", version) for name, version in _conda_versions().items()]


def imported_facts(modules: Mapping[str, str], installed: Mapping[str, str]) -> list[Fact]:
    facts = {}
    for name, path in modules.items():
        if "." in name or name.startswith("_") or not (installed_name(path) or name in _EVEN_FROM_A_CHECKOUT):
            continue
        distribution = _DISTRIBUTIONS.get(name) or _normalised(name)
        listed = installed.get(distribution)
        claimed = module_attribute(sys.modules.get(name), "__version__")
        version = str(claimed) if isinstance(claimed, str) else listed  # torch's is a subclass of str
        if not version:
            continue
        detail = {"path": os.path.dirname(path)}
        if listed is not None and listed != version:
            detail["installed"] = listed
        facts[distribution] = Fact(f"package.{distribution}", "environment", version, detail=detail)
    return list(facts.values())


def _conda_versions() -> dict[str, str]:
    versions = {}
    for entry in _entries(os.path.join(sys.prefix, "conda-meta")):
        if entry.count("-") >= 2:
            name, version, build = entry.removesuffix(".json").rsplit("-", 2)
            versions[name] = f"{version} ({build})"
    return versions


def _normalised(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def _entries(folder: str) -> list[str]:
    """`sys.path` also names archives, and folders that do not exist."""
    if not os.path.isdir(folder) or not os.access(folder, os.R_OK):
        return []
    return sorted(os.listdir(folder))
