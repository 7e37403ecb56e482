"""Tying a domain store to its base model."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from sparsexpert.errors import SparsexpertError
from sparsexpert.models.loading import ModelSource
from sparsexpert.registry import METHODS
from sparsexpert.storage.store import Index, Store


def new_index(source: ModelSource, method: str, sum_only: bool = False) -> Index:
    """Return the index of an empty store for a model and a method."""
    if not METHODS[method].needs:
        raise SparsexpertError(f"--method {method} uses no statistics, so there is nothing to store; use `prune`.")
    identity = {"location": source.location, "revision": source.revision, "fingerprint": source.fingerprint()}
    fields = {"model": source.name, "method": method, "sum_only": sum_only, "architecture": source.architecture()}
    return Index.model_validate(fields | identity)


def store_model(store: Store, model: Any, tokenizer: Any, revision: str | None = None) -> ModelSource:
    """Return the store's base model, from where the caller says or from where it last was."""
    index = store.index
    if model is None and (index.location is None or not (index.revision or Path(index.location).is_dir())):
        raise SparsexpertError(f"The base model of {store.path} ({index.model}) is not at hand; give it with --model.")
    model, revision = (index.location, revision or index.revision) if model is None else (model, revision)
    source = ModelSource(model, tokenizer, revision)
    if source.fingerprint() != index.fingerprint:
        raise SparsexpertError(
            f"{store.path} is for other weights than {source.name} has; use {index.model} as it was, or a new store."
        )
    architecture, earlier = source.architecture(), index.architecture
    if earlier is None and index.location not in (None, source.location):  # format version 1
        with suppress(SparsexpertError):
            earlier = ModelSource(index.location, tokenizer, index.revision).architecture()
    if changed := [name for name, value in (earlier or {}).items() if architecture.get(name, value) != value]:
        raise SparsexpertError(
            f"{store.path} is for a model with another {changed[0]} in its config than {source.name} has; "
            f"use {index.model} as it was, or a new store."
        )
    return source
