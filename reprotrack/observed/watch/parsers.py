"""What argparse and click made of the command line."""

from __future__ import annotations

import os
import sys

from reprotrack.observed.origins import caller, file_of, installed_name

FORWARDS_CALLS = True  # see origins.py

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from reprotrack.observed.watch.deferred import DeferredPatches

    Parameter = tuple[str, tuple[str, ...], "int | str"]  # name, option strings, argparse's nargs


def value_text(value: object, depth: int = 0) -> str:
    """The same text for the same value in every process: no addresses, no order of sets."""
    if isinstance(value, str | os.PathLike):
        return repr(os.fspath(value)) if depth else str(os.fspath(value))
    if depth < 8 and isinstance(value, list | tuple | set | frozenset):
        items = [value_text(item, depth + 1) for item in value]
        return f"[{', '.join(items if isinstance(value, list | tuple) else sorted(items))}]"
    if depth < 8 and isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {value_text(item, depth + 1)}" for key, item in value.items()) + "}"
    if hasattr(type(value), "read") and hasattr(value, "name"):
        return str(value.name)
    text = repr(value)
    return text.partition(" at 0x")[0] + ">" if " at 0x" in text else text


class ParserWatcher:
    def __init__(self, patches: DeferredPatches) -> None:
        self.argv = list(getattr(sys, "argv", [""]))
        self.parameters: list[Parameter] = []
        self.values: dict[str, str] = {}
        patches.when_imported(
            "argparse",
            lambda module: patches.observe(module.ArgumentParser, "parse_known_args", self._declare, self._on_parsed),
        )
        patches.when_imported(
            "click.core", lambda core: patches.observe(core.Command, "parse_args", after=self._on_click)
        )

    def _is_command_line(self, args: Any) -> bool:
        if installed_name(file_of(caller())).startswith("hydra/"):
            return False
        if args is None:
            return True
        if not isinstance(args, list | tuple):
            return False
        given, typed = set(args), set(self.argv[1:])
        # A subcommand is given a part of the command line; HfArgumentParser may add a file's words to it.
        return given <= typed or bool(typed and typed <= given)

    def _add(self, parameter: Parameter) -> None:
        if parameter not in self.parameters and len(self.parameters) < 10_000:
            self.parameters.append(parameter)

    def _declare(self, parser: Any, args: Any = None, namespace: Any = None) -> None:
        """Before parsing, so that a parser's positionals come before its subcommand's."""
        if self._is_command_line(args):
            for action in parser._actions:
                name = "command" if action.dest == "==SUPPRESS==" else action.dest
                self._add((name, tuple(action.option_strings), 1 if action.nargs is None else action.nargs))

    def _on_parsed(self, result: Any, parser: Any, args: Any = None, namespace: Any = None) -> None:
        if self._is_command_line(args):
            values = {name: value_text(value) for name, value in vars(result[0]).items() if name[:1] != "_"}
            # parse_args([]) only asks for the defaults.
            self.values = {**values, **self.values} if args == [] else {**self.values, **values}

    def _on_click(self, _rest: Any, command: Any, ctx: Any, args: Any) -> None:
        for parameter in command.params:
            is_option = parameter.param_type_name == "option"
            is_flag = is_option and (parameter.is_flag or parameter.count)
            options = (*parameter.opts, *parameter.secondary_opts) if is_option else ()
            self._add((parameter.name, options, 0 if is_flag else "*" if parameter.nargs < 0 else parameter.nargs))
        if hasattr(command, "commands"):
            self._add(("command", (), "A..."))
        self.values = {**self.values, **{name: value_text(value) for name, value in ctx.params.items()}}
