"""Reading a row's cells by name, as text, while keeping track of those that were not used."""

import datetime
import json
import math
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any

COLUMN_HINT = "name the text with --text-column, or a pair with --prompt-column and --completion-column"


class BadRow(Exception):
    """A fault in one row. Whoever knows the row's place turns it into an error for the user."""


class MissingColumn(BadRow):
    """The row lacks a column that it needs."""


def fold(name: Any) -> str:
    """Return a name as it is compared: stripped and in lower case."""
    return str(name).strip().casefold()


def is_blank(value: Any) -> bool:
    """Say whether a cell holds nothing: null, NaN, white space, or an empty list or object."""
    if isinstance(value, str):
        return not value or value.isspace()
    if isinstance(value, list | Mapping):
        return not value
    return value is None or (isinstance(value, float) and math.isnan(value))


def _is_empty(value: Any) -> bool:
    return is_blank(value) or (isinstance(value, str) and value in ("[]", "{}"))


def as_text(value: Any, column: str) -> str:
    """Return a cell's text. It may hold text, a number, a date, nothing, a text part, or a list of these as lines."""
    if isinstance(value, list):
        return "\n".join(as_text(part, column) for part in value)
    if isinstance(value, Mapping):
        kind = value.get("type")
        if kind in ("text", "input_text", "output_text"):
            return as_text(value.get("text") or value.get("value") or value.get("content"), column)
        if isinstance(kind, str) and value.get("text") is None:
            raise BadRow(f"{column!r} holds a part of type {kind!r}; only text is supported, so remove it")
        if "text" in value:
            return as_text(value["text"], column)
    elif isinstance(value, str | int | float | Decimal | datetime.date | None):
        text = "" if is_blank(value) and not isinstance(value, str) else str(value)
        try:
            text.encode()
        except UnicodeEncodeError:
            raise BadRow(f"{column!r} holds half of a surrogate pair; fix or remove the row") from None
        return text
    raise BadRow(f"{column!r} holds something other than text, such as an image; only text is supported")


def from_json(value: Any) -> Any:
    """Return the list or object that a cell keeps as JSON text, or else the cell as it is."""
    try:
        return json.loads(value) if isinstance(value, str) and value.lstrip()[:1] in ("[", "{") else value
    except ValueError, RecursionError:
        return value


class Cells:
    """A row's cells by name, in any letter case; a dot reaches into a nested one. Reading a cell marks it as used."""

    def __init__(self, row: Mapping[Any, Any]) -> None:
        self.row = row
        #: The cells under their folded names. Looking here marks nothing.
        self.found = {fold(name): value for name, value in row.items()}
        self.used: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        if (key := fold(name)) in self.found:
            self.used.add(key)
            return self.row.get(name, self.found[key])
        outer, _, inner = key.partition(".")
        if inner and isinstance(self.found.get(outer), Mapping):
            return Cells(self[outer])[inner]
        raise MissingColumn(f"there is no column {name!r}; {COLUMN_HINT}")

    def text(self, name: str) -> str:
        """Return the text of a cell that must exist."""
        return as_text(self[name], name)

    def first(self, *names: str) -> Any:
        """Return the first of these cells that is not blank, or None. Others that repeat it count as used too."""
        filled = [name for name in names if not is_blank(self.found.get(name))]
        self.used.update(name for name in filled if self.found[name] == self.found[filled[0]])
        return self[filled[0]] if filled else None

    def take[T](self, names: tuple[str, ...], read: Callable[[Any], T]) -> T | None:
        """Return what `read` makes of the first of these cells, not used yet, that gives a result; else None."""
        for name in names:
            if name in self.found and name not in self.used and (result := read(self.found[name])):
                self.used.add(name)
                return result
        return None

    def unused(self) -> list[str]:
        """Return the names of the cells that hold something and were not read."""
        return [str(name) for name, value in self.row.items() if fold(name) not in self.used and not _is_empty(value)]
