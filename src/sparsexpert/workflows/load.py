"""`load`: a model for Python."""

from pathlib import Path
from typing import Any

from sparsexpert.formats.manifest import checked_source
from sparsexpert.runtime.loading import open_model
from sparsexpert.settings.base import validate
from sparsexpert.settings.groups import ModelOptions


def load(path: str | Path, *, device: str | None = None, dtype: str | None = None, revision: str | None = None) -> Any:
    """Return the transformers model of an expert or a packed folder, ready for `generate`."""
    settings = validate(ModelOptions, {"device": device, "dtype": dtype, "revision": revision})
    return open_model(checked_source(path, None, settings.revision), settings, only_to_run=False)
