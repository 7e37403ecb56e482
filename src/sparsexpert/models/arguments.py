"""The arguments that a model gives to its blocks."""

import copy
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any

from torch import Tensor

#: What follows the hidden state.
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def split_arguments(args: tuple[Any, ...], named: dict[str, Any]) -> tuple[Tensor, tuple[Any, ...], dict[str, Any]]:
    """Return a call's hidden state, and its other arguments."""
    if args:
        return args[0], args[1:], named
    return named["hidden_states"], (), {name: value for name, value in named.items() if name != "hidden_states"}


def _mappings(arguments: Arguments) -> list[MutableMapping[Any, Any]]:
    return [value for value in (*arguments[0], *arguments[1].values()) if isinstance(value, MutableMapping)]


def map_shared(arguments: Arguments, change: Callable[[Any, Tensor], Tensor]) -> None:
    """Replace each tensor that blocks have left in a dictionary among the arguments. `change` gets a key for it too."""

    def mapped(key: Any, value: Any) -> Any:
        if type(value) is tuple:
            return tuple(mapped((key, index), part) for index, part in enumerate(value))
        return change(key, value) if isinstance(value, Tensor) else value

    for mapping in _mappings(arguments):
        for name, value in [*mapping.items()]:
            mapping[name] = mapped((id(mapping), name), value)


def shared_tensors(arguments: Arguments) -> dict[Any, Tensor]:
    """Return those tensors, by the keys of `map_shared`."""
    found: dict[Any, Tensor] = {}
    map_shared(arguments, found.setdefault)
    return found


def forked(calls: Sequence[Arguments]) -> list[Arguments]:
    """Return the arguments of a second pass through the blocks, with dictionaries of its own."""
    own = {id(mapping): copy.copy(mapping) for arguments in calls for mapping in _mappings(arguments)}
    return [
        (tuple(own.get(id(value), value) for value in args), {key: own.get(id(v), v) for key, v in named.items()})
        for args, named in calls
    ]
