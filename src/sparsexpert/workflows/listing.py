"""`domains list` and `remove`. They need no model, and answer without importing torch."""

from pathlib import Path

from sparsexpert.results import StoreResult
from sparsexpert.storage.atomic import locked
from sparsexpert.storage.store import Store


def list_domains(store: str | Path) -> StoreResult:
    """Check every file of a store, and say what it holds."""
    opened = Store.open(Path(store).expanduser())
    opened.verify()
    return opened.summary()


def remove(store: str | Path, name: str) -> StoreResult:
    """Delete a domain's statistics. Later builds are exactly as if it had never been added."""
    path = Store.open(Path(store).expanduser()).path
    with locked(path):
        opened = Store.open(path)
        opened.remove(name)
        return opened.summary()
