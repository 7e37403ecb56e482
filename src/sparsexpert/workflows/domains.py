"""`sparsexpert.domains`: continual pruning."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sparsexpert.workflows.listing import list_domains as list
from sparsexpert.workflows.listing import remove

if TYPE_CHECKING:
    from sparsexpert.workflows.stores import add, build
    from sparsexpert.workflows.study import study

__all__ = ["add", "build", "list", "remove", "study"]
_HOMES = {"add": "stores", "build": "stores", "study": "study"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'sparsexpert.domains' has no attribute {name!r}")
    return getattr(import_module(f"sparsexpert.workflows.{_HOMES[name]}"), name)
