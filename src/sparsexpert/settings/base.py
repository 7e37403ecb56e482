"""The types of options, and how options are read and checked."""

import difflib
import re
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    ValidationError,
    field_validator,
)

from sparsexpert.errors import SparsexpertError
from sparsexpert.registry import FORMATS, METHODS
from sparsexpert.schemes.patterns import Pattern, parse_fraction, parse_pattern
from sparsexpert.schemes.sizes import Size, parse_size


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | int | float) else value


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("a number is needed")
    return value


@dataclass(frozen=True)
class OneOf(AfterValidator):
    """Checks a name against a registry, which the command line lists in its help."""

    registry: Mapping[str, Any] = field(compare=False)


def _registered(registry: Mapping[str, Any], name: str) -> str:
    if name not in registry:
        raise ValueError(f"it must be one of {', '.join(registry)}")
    return name


Sparsity = Annotated[Pattern, PlainValidator(parse_pattern), PlainSerializer(str)]
FileSize = Annotated[Size, PlainValidator(parse_size), PlainSerializer(str)]
Fraction = Annotated[float, BeforeValidator(parse_fraction)]
Count = Annotated[int, BeforeValidator(_not_a_flag), Field(gt=0)]
Tokens = Annotated[int, BeforeValidator(_not_a_flag), Field(ge=0)]
Positive = Annotated[float, BeforeValidator(_not_a_flag), Field(gt=0, allow_inf_nan=False)]
MethodName = Annotated[str, OneOf(lambda name: _registered(METHODS, name), METHODS)]
FormatName = Annotated[str, OneOf(lambda name: _registered(FORMATS, name), FORMATS)]
RecipeName = Literal["refit", "efficientxpert", "lora-then-prune", "dense"]
T = TypeVar("T")
#: A repeatable option.
Many = Annotated[tuple[T, ...], BeforeValidator(_as_list)]
HALF = Pattern(0.5)
#: In a template: a doubled brace, a typed line break, or a column's name in braces.
PLACEHOLDER = re.compile(r"\{\{|\}\}|\\n|\{([^{}]+)\}")


template_columns = lru_cache(PLACEHOLDER.findall)
SIZE_HELP = "The most that the weight file may take: 55MB, 1.2GB, 20% of the 16-bit model, or 2.5bits a weight."
SYSTEM_HELP = "The system prompt of rows that have none; '' for none. Default: the one saved with the model."


def fill_template(template: str, cell: Callable[[str], str]) -> str:
    """Return `template` with each {column} replaced by `cell(column)`."""
    return PLACEHOLDER.sub(lambda m: cell(m[1]) if m[1] else "\n" if m[0] == r"\n" else m[0][0], template)


def is_unicode(text: str) -> bool:
    """Say whether text has no surrogates, as which Python keeps command-line bytes that are not UTF-8."""
    return not re.search(r"[\ud800-\udfff]", text)


def option(default: Any, description: str, **rules: Any) -> Any:
    """Return a pydantic field whose description is the option's help."""
    return Field(default, description=description, **rules)


class Settings(BaseModel):
    """The options of one command. Unknown names are errors."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    @field_validator("*", mode="before")
    @classmethod
    def _is_unicode(cls, value: Any) -> Any:
        if isinstance(value, str) and not is_unicode(value):
            raise ValueError("it is not UTF-8; set your terminal's encoding, or convert the text")
        return value


def narrowed[S: Settings](kind: type[S], settings: Settings, **changes: Any) -> S:
    """Return the options that `settings` has in common with `kind`."""
    return kind(**{name: value for name, value in settings if name in kind.model_fields} | changes)


def flag(name: str) -> str:
    """Return an option's spelling on the command line: `seq_len` gives `--seq-len`."""
    return "--" + name.replace("_", "-")


def read_config(path: str | Path | None) -> dict[str, Any]:
    """Return the options of a TOML file under their Python names."""
    if path is None:
        return {}
    try:
        table = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise SparsexpertError(f"The config file {path} cannot be read as TOML: {error}") from None
    return {name.replace("-", "_"): value for name, value in table.items()}


def validate[S: Settings](kind: type[S], options: dict[str, Any], config: str | Path | None = None) -> S:
    """Check options, which override those in the TOML file `config`, and turn the first fault into one line."""
    try:
        return kind(**read_config(config) | options)
    except ValidationError as error:
        fault = error.errors()[0]
    message = fault["msg"].removeprefix("Value error, ")
    if not fault["loc"]:
        raise SparsexpertError(f"{message}.")
    name = str(fault["loc"][0])
    if fault["type"] == "extra_forbidden":
        near = difflib.get_close_matches(name, kind.model_fields, 1)
        raise SparsexpertError(
            f"There is no option {flag(name)}; " + (f"try {flag(near[0])}." if near else "see --help.")
        )
    raise SparsexpertError(f"{flag(name)} {fault['input']}: {message}.")
