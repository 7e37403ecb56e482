"""Command-line options, drawn from the settings classes."""

import argparse
from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NoReturn, get_args, get_origin

from sparsexpert.cli.commands import Command
from sparsexpert.errors import SparsexpertError

if TYPE_CHECKING:
    from sparsexpert.settings.base import Settings


def _choices(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [*getattr(annotation, "registry", ()), *(name for part in get_args(annotation) for name in _choices(part))]


class Parser(argparse.ArgumentParser):
    """Collects only the options that were given, as text; the settings classes check and convert them."""

    def __init__(self, command: str, description: str) -> None:
        super().__init__(
            prog=f"sparsexpert {command}".strip(),
            description=description,
            argument_default=argparse.SUPPRESS,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )

    def error(self, message: str) -> NoReturn:
        """Raise a usage error as a `SparsexpertError`."""
        raise SparsexpertError(f"{message}; see {self.prog} --help.")

    def choose(self, commands: Mapping[str, Command], arguments: Sequence[str]) -> tuple[str, Sequence[str]]:
        """Return the command that the first argument names, and the arguments after it."""
        self.epilog = "commands:\n" + "\n".join(f"  {name:9} {command.summary}" for name, command in commands.items())
        self.add_argument("command", choices=list(commands), metavar="COMMAND", help="one of the commands below")
        return self.parse_args(arguments[:1] or ["--help"]).command, arguments[1:]

    def _add_settings(self, kind: type[Settings]) -> None:
        from sparsexpert.settings.base import flag

        for name, field in kind.model_fields.items():
            details: dict[str, Any] = {"dest": name, "help": (field.description or "").replace("%", "%%")}
            if field.annotation is bool:
                details["action"] = argparse.BooleanOptionalAction if field.default else "store_true"
            else:
                choices = [name for part in (field.annotation, *field.metadata) for name in _choices(part)]
                details["metavar"] = "|".join(choices) or name.split("_")[-1].upper()
                if isinstance(field.default, tuple):
                    details["action"] = "append"
                elif field.default is not None:
                    details["help"] += f" Default: {field.default}."
            self.add_argument(flag(name), **details)
        self.add_argument("--config", metavar="FILE", help="A TOML file of these options; the command line wins.")

    def read(self, command: Command, arguments: Sequence[str]) -> tuple[dict[str, Any], bool]:
        """Return the keyword arguments for the Python API, and whether JSON was asked for.

        Settings are checked here too, so that a mistake is reported before torch is imported.
        """
        for name, details in command.arguments.items():
            self.add_argument(name, **{key: value for key, value in details.items() if key != "required"})
        kind = getattr(import_module("sparsexpert.settings.commands"), command.settings) if command.settings else None
        if kind:
            self._add_settings(kind)
        self.add_argument("--json", action="store_true", help="Print the result as one JSON object.")
        given = vars(self.parse_intermixed_args(arguments))
        if kind:
            from sparsexpert.settings.base import read_config, validate

            known = {action.dest for action in self._actions}
            given = read_config(given.pop("config", None)) | given
            validate(
                kind, {name: value for name, value in given.items() if name in kind.model_fields or name not in known}
            )
        for name in (name[2:] for name, details in command.arguments.items() if details.get("required")):
            if name not in given and not (name == "data" and "suite" in given):
                self.error(f"--{name} is needed")
        for name in {"data", "eval_data"} & given.keys():  # here a source is always a path, never a text
            sources = given[name] if isinstance(given[name], list) else [given[name]]
            given[name] = [Path(str(source)) for source in sources]
        return given, bool(given.pop("json", False))
