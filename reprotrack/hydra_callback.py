"""The Hydra callback behind `+reprotrack=on`: one record for each job."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Iterator
from difflib import get_close_matches
from typing import Any

from hydra.core import utils as hydra_jobs
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf, open_dict

from reprotrack.errors import ReprotrackError
from reprotrack.observed import observer
from reprotrack.observed.messages import describe, not_recording, say
from reprotrack.observed.plan import Plan, parse_size
from reprotrack.observed.script_api import Recording
from reprotrack.observed.session import own_command
from reprotrack.schema.run import DEFAULT_KEEP_BYTES

_OPTIONS = ("name", "baseline", "out", "level", "keep", "mlflow")
_SWITCH = ""  # the key of `+reprotrack=on` among the options
_TRUTH = {"on": True, "true": True, "yes": True, "1": True, "off": False, "false": False, "no": False, "0": False}
_OVERRIDE = re.compile(r"\+{0,2}reprotrack(?:\.([^=]*))?=(.*)", re.DOTALL)
_SWEEP_ONLY = re.compile(r"[+~]*hydra[./](launcher|sweeper|sweep|mode)\b")

_job: Recording | None = None


def _values(text: str, *, sweep: bool) -> list[str]:
    """The text as typed. Hydra would read the run id 1234e5 as a float, and refuse the name `run(1)`."""
    if text[:1] not in ("'", '"'):
        return text.split(",") if sweep else [text]
    try:
        override = OverridesParser.create().parse_overrides([f"key={text}"])[0]
    except HydraException:
        raise ReprotrackError(f"the quotes in {text} do not match. Close them.", "bad-option") from None
    return (
        [str(value) for value in override.sweep_iterator()] if override.is_sweep_override() else [str(override.value())]
    )


def _options(overrides: list[str], *, sweep: bool = False) -> dict[str, list[str]]:
    matches = filter(None, map(_OVERRIDE.fullmatch, overrides))
    options = {match[1] or _SWITCH: _values(match[2], sweep=sweep) for match in matches}
    for key in options.keys() - {_SWITCH, *_OPTIONS}:
        close = "".join(f" Did you mean reprotrack.{name}?" for name in get_close_matches(key.lower(), _OPTIONS, 1))
        raise ReprotrackError(
            f"reprotrack.{key} is not an option.{close} There are: {', '.join(_OPTIONS)}.", "bad-option"
        )
    return options


def _truth(key: str, text: object) -> bool:
    if str(text).lower() not in _TRUTH:
        raise ReprotrackError(f'{key} cannot be "{text}". Write on or off.', "bad-option")
    return _TRUTH[str(text).lower()]


@contextlib.contextmanager
def _ending_the_app() -> Iterator[None]:
    """Hydra would turn an error in a callback into a warning, and train for hours without a record."""
    try:
        yield
    except ReprotrackError as error:
        say(f"error: {error}")
        raise SystemExit(2) from None


def attach(config: DictConfig, overrides: list[str], *, from_shell: bool, sweep: bool) -> None:
    """Called by the plugin with the overrides that it kept from Hydra. It touches only the `hydra` node."""
    callbacks = config.hydra.callbacks
    with _ending_the_app():
        options = _options(overrides, sweep=sweep)
        if _SWITCH not in options and "reprotrack" not in callbacks:
            raise ReprotrackError(f"{overrides[0]} needs recording switched on. Add +reprotrack=on.", "bad-option")
        on = any([_truth("+reprotrack", text) for text in options.get(_SWITCH, ["on"])])  # noqa: C419 (check them all)
    if on and not from_shell:
        not_recording("Hydra's compose() runs no job. Put the training inside `with reprotrack.record():`")
    with open_dict(callbacks):
        if not on:
            callbacks.pop("reprotrack", None)
        elif "reprotrack" not in callbacks:
            callbacks["reprotrack"] = {"_target_": f"{__name__}.{Reprotrack.__name__}"}
    # Back among the task's overrides, they are swept and reach each job. Quotes keep them text on the way.
    for key, values in options.items():
        quoted = (text if key == _SWITCH else QuotedString(text, Quote.single).with_quotes() for text in values)
        config.hydra.overrides.task.append(f"{f'reprotrack.{key}' if key else '+reprotrack'}={','.join(quoted)}")


def _task_overrides(config: DictConfig) -> list[str]:
    return [str(item) for item in OmegaConf.to_container(config.hydra.overrides.task, resolve=False) or ()]


def _without_sweep(command: list[str]) -> list[str]:
    """A multirun's command without its task overrides, and without whatever makes it a sweep."""
    start = len(command) - len(sys.argv) + 1
    kept, is_value = command[:start], False
    for word in command[start:]:
        is_override = not is_value and not word.startswith("-")
        is_hydras = word.lstrip("+~").startswith(("hydra.", "hydra/")) and not _SWEEP_ONLY.match(word)
        if word not in ("-m", "--multirun") and (is_hydras or not is_override):
            kept.append(word)
        is_value = word in ("-cp", "--config-path", "-cn", "--config-name", "-cd", "--config-dir")
    return kept


def _end_job(error: BaseException | None) -> None:
    global _job
    job, _job = _job, None
    if job:
        job.__exit__(None, error, None)


class Reprotrack(Callback):
    """To record every run of an app, name this class under `hydra.callbacks.reprotrack`, with any default options.

    Launchers pickle it into their workers, so it holds nothing but text.
    """

    def __init__(self, **defaults: object) -> None:
        with _ending_the_app():
            given = _options([f"reprotrack.{key}=" for key in defaults])
        self._defaults = {key: str(defaults[key]) for key in given if defaults[key] is not None}
        self._command = own_command()
        self._swept: set[str] | None = None  # the options that differ between jobs; None outside a multirun

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        self._swept = {key for key, values in _options(_task_overrides(config), sweep=True).items() if len(values) > 1}
        self._command = self._command and _without_sweep(self._command)

    def on_job_start(self, config: DictConfig, **kwargs: Any) -> None:
        global _job
        try:
            with _ending_the_app():
                job = self._recording(config)
                _job = job and job.__enter__()
            if job and observer.current and observer.current.witness:
                observer.current.witness.set_hydra(config, config.hydra)
        except Exception as error:
            not_recording(describe(error))

    def on_job_end(self, config: DictConfig, job_return: Any, **kwargs: Any) -> None:
        failed = job_return.status == hydra_jobs.JobStatus.FAILED
        _end_job(job_return._return_value if failed else None)

    def _recording(self, config: DictConfig) -> Recording | None:
        overrides = _task_overrides(config)
        typed = {key: values[0] for key, values in _options(overrides).items()}
        options = {key: text for key, text in {**self._defaults, **typed}.items() if text not in ("", "null")}
        if not _truth("+reprotrack", options.get(_SWITCH, "on")):
            return None
        command = self._command
        if self._swept is not None:
            number = str(config.hydra.job.num)
            command = command and [*command, *overrides, "hydra.mode=RUN"]
            if "name" in options and "name" not in self._swept:
                options["name"] += f"-{number}"
            if "out" in options and "out" not in self._swept:
                options["out"] = os.path.join(options["out"], number)
        plan = Plan(
            out=options.get("out"),
            name=options.get("name"),
            baseline=options.get("baseline"),
            level=options.get("level", "default").lower(),
            keep_bytes=parse_size(options.get("keep", DEFAULT_KEEP_BYTES)),
        )
        mlflow = _truth("reprotrack.mlflow", options.get("mlflow", "on"))
        return Recording(plan, mlflow, "hydra", command, config.hydra.runtime.cwd)


def _watch_job_exits() -> None:
    """`on_job_end` does not fire on `sys.exit` or Ctrl-C. The `env_override` around each job does see them."""
    env_override = hydra_jobs.env_override

    class Watched:
        def __init__(self, env: dict[str, str]) -> None:
            self._inner = env_override(env)

        def __enter__(self) -> None:
            self._inner.__enter__()

        def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
            self._inner.__exit__(None, None, None)
            if error is not None:
                _end_job(error)

    hydra_jobs.env_override = Watched  # type: ignore[assignment]


_watch_job_exits()
