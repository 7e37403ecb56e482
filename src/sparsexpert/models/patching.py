"""Replacing a module's forward pass temporarily."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn


class StopForward(Exception):
    """Raised to end a forward pass early, once the wanted activations have been seen."""


def replace_forward(module: nn.Module, forward: Callable[..., Any]) -> None:
    """Give one module another forward pass for good. Hooks on the module still fire."""
    vars(module)["forward"] = forward


def restore_forward(module: nn.Module) -> None:
    """Give a module its own forward pass again."""
    del vars(module)["forward"]


@contextmanager
def patched_forwards(replacements: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Run each module's replacement in place of its forward pass. Hooks on the module still fire."""
    before = {module: vars(module).get("forward") for module in replacements}
    for module, replacement in replacements.items():
        replace_forward(module, replacement)
    try:
        yield
    finally:
        for module, earlier in before.items():
            if earlier is None:
                restore_forward(module)
            else:
                replace_forward(module, earlier)
