"""Makes `+reprotrack=on` and `reprotrack.OPTION=VALUE` work in any Hydra app.

Hydra runs this file at the start of every app in the environment, so it stays tiny, and loads reprotrack only for a
command line that names it.

A config group would add a `reprotrack` key to the app's config, which dataclass configs refuse and `f(**cfg)` trips
over. So these overrides are taken out before composition, and the callback is added after it.
"""

import re
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl

_OURS = re.compile(r"\+{0,2}reprotrack(\.[^=]*)?=")
# Launchers make Hydra run this file again, in the same namespace.
_original = getattr(ConfigLoaderImpl.load_configuration, "without_reprotrack", ConfigLoaderImpl.load_configuration)


def _load_configuration(self: Any, config_name: Any, overrides: list[str], *args: Any, **kwargs: Any) -> Any:
    ours = [override for override in overrides if _OURS.match(override)]
    rest = [override for override in overrides if override not in ours]
    config = _original(self, config_name, rest if ours else overrides, *args, **kwargs)
    if ours:
        from reprotrack.hydra_callback import attach

        attach(config, ours, from_shell=kwargs.get("from_shell", True), sweep=_is_sweep(*args, **kwargs))
    return config


def _is_sweep(run_mode: Any, *args: Any, **kwargs: Any) -> bool:
    return run_mode.name == "MULTIRUN"


_load_configuration.without_reprotrack = _original  # type: ignore[attr-defined]
ConfigLoaderImpl.load_configuration = _load_configuration  # type: ignore[method-assign]
