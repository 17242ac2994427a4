"""What was imported, from where, and in which order."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from importlib.machinery import EXTENSION_SUFFIXES
from typing import Any

from reprotrack.observed.origins import is_installed, origin, shown_path
from reprotrack.schema.facts import Fact

_RECORDERS_OWN = {"xxhash", "reprotrack", "hydra_plugins", "sitecustomize", "usercustomize"}
_NUMERIC = {"torch", "numpy", "cupy", "jax", "tensorflow", "jittor", "cv2", "scipy", "sklearn", "numba", "torchvision"}


def attribute(module: object, name: str) -> Any:
    """Without waking a lazy module."""
    try:
        return object.__getattribute__(module, "__dict__").get(name)
    except AttributeError:
        return None


def module_files() -> dict[str, str]:
    """Name: file, in the order in which the imports ended."""
    files = {name: attribute(module, "__file__") for name, module in sys.modules.copy().items()}
    # torch.ops and its like claim a bare file name.
    return {
        name: path if is_installed(path) else os.path.abspath(path)
        for name, path in files.items()
        if isinstance(path, str) and (os.sep in path or name == "__main__")
    }


def import_order(files: Mapping[str, str], started: Mapping[str, bool]) -> Fact:
    """Of packages with native code, packages that the user's code imports, and the user's own modules."""
    suffixes = tuple(EXTENSION_SUFFIXES)
    native = {name.partition(".")[0] for name, path in files.items() if path.endswith(suffixes)}
    # A package's first submodule ends soon after the package starts, which orders what came before our hook.
    tops = [name for name in dict.fromkeys(name.partition(".")[0] for name in files) if name in files]
    place = {path: index for index, path in enumerate(started)}
    names = []
    for name in sorted(tops, key=lambda name: place.get(files[name], -1)):
        whose = origin(files[name])
        wanted = whose == "user" or (whose == "library" and (name in native | _NUMERIC or started.get(files[name])))
        if wanted and name not in _RECORDERS_OWN and not name.startswith("_"):
            names.append(name)
    return Fact("import.order", "environment", ", ".join(names))


def _hidden(name: str, path: str) -> str | None:
    """The file that `import name` would have found, were it not for `path`."""
    for entry in sys.path:
        for candidate in (os.path.join(entry, name, "__init__.py"), os.path.join(entry, name + ".py")):
            if os.path.isfile(candidate) and os.path.realpath(candidate) != os.path.realpath(path):
                return os.path.abspath(candidate)
    return None


class ModuleFacts:
    def __init__(self) -> None:
        self._facts: dict[str, Fact] = {}

    def collect(self, files: Mapping[str, str], sources: Mapping[str, Fact], cwd: str) -> list[Fact]:
        """For the user's top-level modules, which are the ones that can shadow another."""
        for name, path in files.items():
            if "." in name or name in self._facts or name.startswith("__") or path not in sources:
                continue
            detail = {key: value for key, value in sources[path].detail.items() if key in ("path", "kept", "redacted")}
            if hidden := _hidden(name, path):
                detail["shadows"] = hidden
            self._facts[name] = Fact(f"module.{name}", "code", shown_path(path, cwd), detail=detail)
        return list(self._facts.values())
