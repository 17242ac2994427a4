"""Every name of Hydra that reprotrack relies on and that is no part of Hydra's public interface.

Recording a Hydra job needs three, which `HydraNames` finds together before anything is patched. Facts need the layout
of the `hydra` config node, which `HydraNode` reads. Both raise MissingName.

Hydra is reached through `sys.modules`. The plugin loads this in every Hydra app, and `reprotrack run` before every
script, so it imports nothing that is not loaded already.
"""

from __future__ import annotations

import sys

from reprotrack.errors import ReprotrackError
from reprotrack.observed.patching import MissingName, Patches, drop_own_frame, look_up

FORWARDS_CALLS = True  # see origins.py

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

JOB_CONFIG_MODULE = "hydra.core.hydra_config"

# Never undone. Launchers run the plugin again and unpickle the callback again, so each remembers that it is made.
_patches = Patches()
_patched: set[str] = set()


def _missing(what: str) -> MissingName:
    version = getattr(sys.modules.get("hydra"), "__version__", "of unknown version")
    return MissingName(f"Hydra {version} has no {what}")


def _find(module: str, path: str) -> Any:
    try:
        return look_up(sys.modules.get(module), path)
    except MissingName:
        raise _missing(f"{module}.{path}") from None


def refusal(missing: MissingName) -> ReprotrackError:
    return ReprotrackError(
        f"{missing}, which recording a job needs. Install hydra-core 1.3, or leave reprotrack out of the overrides and "
        "callbacks and start the app with `reprotrack run -- python ...`.",
        "unsupported-hydra",
    )


class HydraNames:
    """For `+reprotrack=on`. Building it changes nothing."""

    def __init__(self) -> None:
        from inspect import signature

        self._loader = _find("hydra._internal.config_loader_impl", "ConfigLoaderImpl")
        load = _find("hydra._internal.config_loader_impl", "ConfigLoaderImpl.load_configuration")
        try:
            signature(load).bind_partial(overrides=None, run_mode=None, from_shell=None)
        except TypeError:
            raise _missing("ConfigLoaderImpl.load_configuration(overrides, run_mode, from_shell)") from None
        self._env_override = _find("hydra.core.utils", "env_override")
        _find("hydra.core.utils", "JobReturn._return_value")

    def divert_overrides(self, is_ours: Callable[[str], object], attach: Callable[..., None]) -> None:
        """Composes every config without our overrides, then calls `attach(config, ours, from_shell=, sweep=)`.

        Hydra itself passes every argument by keyword.
        """

        def load_configuration(original: Any, /, *args: object, **kwargs: Any) -> object:
            ours = [override for override in kwargs.get("overrides", ()) if is_ours(override)]
            if ours:
                kwargs["overrides"] = [override for override in kwargs["overrides"] if override not in ours]
            try:
                config = original(*args, **kwargs)
            except BaseException as error:
                drop_own_frame(error)
                raise
            if ours:
                sweep = kwargs["run_mode"].name == "MULTIRUN"
                attach(config, ours, from_shell=kwargs.get("from_shell", True), sweep=sweep)
            return config

        if "overrides" not in _patched:
            _patches.intercept(self._loader, "load_configuration", load_configuration)
            _patched.add("overrides")

    def watch_job_exits(self, on_exit: Callable[[BaseException], None]) -> None:
        """`on_job_end` does not fire on `sys.exit` or Ctrl-C. The `env_override` around each job does see them."""
        env_override = self._env_override

        class WatchedOverride:
            def __init__(self, *args: object, **kwargs: object) -> None:
                self._override = env_override(*args, **kwargs)

            def __enter__(self) -> None:
                self._override.__enter__()

            def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
                self._override.__exit__(None, None, None)
                if error is not None:
                    on_exit(error)

        if "exits" not in _patched:
            _patches.replace(sys.modules["hydra.core.utils"], "env_override", WatchedOverride)
            _patched.add("exits")


def error_of(job_return: Any) -> BaseException | None:
    """What a job raised. The public `return_value` would print a line and raise it again."""
    return job_return._return_value if job_return.status.name == "FAILED" else None


def observe_job_configs(patches: Patches, listener: Callable[[Any], None]) -> None:
    """Calls `listener` with each job's whole config, also in an app without our callback. Needs JOB_CONFIG_MODULE."""

    def on_set(_holder: object, cfg: Any) -> None:
        listener(cfg)

    patches.observe(_find(JOB_CONFIG_MODULE, "HydraConfig"), "set_config", on_set)


def quoted(text: str) -> str:
    """As the value of an override that Hydra reads as this very string."""
    types = "hydra.core.override_parser.types"
    return _find(types, "QuotedString")(text, _find(types, "Quote.single")).with_quotes()


def plain_copy(config: Any) -> Any:
    """Dicts and lists, with interpolations as written. Resolving one may draw a random number, or raise."""
    return _find("omegaconf", "OmegaConf.to_container")(config, resolve=False, enum_to_str=True)


class HydraNode:
    """What a job's `hydra` config node says of how the config was composed."""

    def __init__(self, node: Any) -> None:
        self._tree = plain_copy(node)
        self.overrides: list[str] = self._at("overrides.task")
        self.choices: dict[str, str | list[str] | None] = self._at("runtime.choices")  # by config group
        self.config_name: str | None = self._at("job.config_name")
        sources = self._at("runtime.config_sources")
        self.folders: list[str] = [source["path"] for source in sources if source["schema"] == "file"]
        launcher = self._tree.get("launcher") or {}
        self.launcher: str | None = launcher.get("_target_")  # a class's full name
        self.parallel_jobs: int | None = launcher.get("n_jobs")

    def _at(self, path: str) -> Any:
        section, key = path.split(".")
        if key not in self._tree.get(section, {}):
            raise _missing(f"config key hydra.{path}")
        return self._tree[section][key]
