"""Which shield this machine allows, and how a trial is started behind it."""

from __future__ import annotations

import getpass
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from reprotrack.errors import ReprotrackError, swallowing
from reprotrack.observed.trial.overlay import Overlay
from reprotrack.trials.recipe import Recipe
from reprotrack.trials.shield import enter

Shield = Literal["mounts", "landlock", "python"]

VARIABLE = "REPROTRACK_SHIELD"
_STRONGEST_FIRST: tuple[Shield, ...] = ("mounts", "landlock", "python")
# Compilers write here natively and load the results, so Python's redirection cannot stand between.
_CACHES = ("~/.cache", "~/.triton", "~/.nv", "~/.cupy")
_OUTSIDE = "whatever the script sends over the network or to another process (MLflow and W&B are diverted)"
_UNSHIELDED: dict[Shield, str] = {
    "mounts": _OUTSIDE,
    "landlock": f"caches under {', '.join(_CACHES)}; {_OUTSIDE}",
    "python": "files written by other programs, by a shell wrapper, or by native code other than torch.save, "
    f"safetensors and sqlite3; caches under {', '.join(_CACHES)}; {_OUTSIDE}",
}


def usable_shields(cwd: str, scratch: Path, environ: Mapping[str, str]) -> list[Shield]:
    """The first is used; the second, if any, where the script does not run behind the first."""
    wanted = environ.get(VARIABLE)
    if wanted and wanted not in _STRONGEST_FIRST:
        raise ReprotrackError(
            f'{VARIABLE} is "{wanted}". Set it to {", ".join(_STRONGEST_FIRST)}, or unset it.', "bad-shield"
        )
    kinds = [kind for kind in _STRONGEST_FIRST if (kind == wanted if wanted else kind != "python")]
    usable = [kind for kind in kinds if kind == "python" or _can_raise(kind, cwd, scratch / f"probe-{kind}")]
    if wanted and not usable:
        raise ReprotrackError(
            f'{VARIABLE} is "{wanted}", which this system does not allow in {cwd}. Unset it.', "bad-shield"
        )
    return usable or ["python"]


def unshielded(shields: Sequence[Shield]) -> str:
    return _UNSHIELDED[shields[-1]]


def shared_folder(folder: Path) -> Path:
    """The one place where a trial's writes are real."""
    return folder / "shared"


def prepare(shield: Shield, folder: Path, recipe: Recipe) -> tuple[list[str], dict[str, Any] | None]:
    """Returns the words to put before the command, and the arguments of the Overlay to use inside Python, if any."""
    layers, shared = folder / "layers", shared_folder(folder)
    layers.mkdir(parents=True)
    shared.mkdir()
    files = [(target, *source) for target, source in recipe.files.items()]
    spec: dict[str, Any] = {"kind": shield, "layers": str(layers), "shared": str(shared), "files": files}
    inside = None
    if shield != "mounts":
        spec["open"] = [str(shared), "/dev", "/proc", *_caches([recipe.cwd, *recipe.files])]
        inside = {"layer": str(layers), "open_folders": spec["open"]}
        overlay = Overlay(str(layers), spec["open"])
        for target, source, link in files:
            overlay.place(target, source, link)
    if shield == "python":
        return [], inside
    (folder / "shield.json").write_text(json.dumps(spec), encoding="utf-8")
    return [sys.executable, "-I", "-S", enter.__file__, str(folder / "shield.json")], inside


def remove_tree(folder: Path) -> None:
    """The kernel leaves folders without any permission in an overlay's layers, and scripts can too."""
    import shutil

    for parent, children, _ in os.walk(folder):
        for path in (os.path.join(parent, child) for child in children):
            if not os.path.islink(path):
                with swallowing(OSError):
                    os.chmod(path, 0o700)
    shutil.rmtree(folder, ignore_errors=True)


def _caches(protected: list[str]) -> list[str]:
    folders = [os.path.expanduser(folder) for folder in _CACHES]
    with swallowing(KeyError, OSError):  # a user without a name
        folders.append(os.path.join(tempfile.gettempdir(), f"torchinductor_{getpass.getuser()}"))
    real = [os.path.realpath(folder) for folder in folders if os.path.isdir(folder)]
    return [folder for folder in real if not any(Path(path).is_relative_to(folder) for path in protected)]


def _can_raise(shield: Shield, cwd: str, folder: Path) -> bool:
    if sys.platform != "linux":
        return False
    words, _ = prepare(shield, folder, Recipe((), cwd))
    try:
        return subprocess.run(words, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, timeout=60).returncode == 0
    except subprocess.TimeoutExpired:  # a network folder that does not answer
        return False
    finally:
        remove_tree(folder)
