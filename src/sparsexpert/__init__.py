"""Turn a Hugging Face language model and your own data into a sparse domain expert."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from wrapt import register_post_import_hook

from sparsexpert.errors import SparsexpertError

if TYPE_CHECKING:
    from sparsexpert.training.callback import EfficientXpertCallback
    from sparsexpert.workflows import domains
    from sparsexpert.workflows.adapt import adapt
    from sparsexpert.workflows.analyze import analyze
    from sparsexpert.workflows.chat import chat
    from sparsexpert.workflows.compare import compare
    from sparsexpert.workflows.compress import compress
    from sparsexpert.workflows.demo import demo
    from sparsexpert.workflows.eval import eval
    from sparsexpert.workflows.export import export
    from sparsexpert.workflows.generate import generate
    from sparsexpert.workflows.inspect import inspect
    from sparsexpert.workflows.load import load
    from sparsexpert.workflows.preview import preview
    from sparsexpert.workflows.prune import prune
    from sparsexpert.workflows.serve import serve
    from sparsexpert.workflows.speed import speed

__version__ = "0.2.0"
__all__ = [
    "EfficientXpertCallback",
    "SparsexpertError",
    "adapt",
    "analyze",
    "chat",
    "compare",
    "compress",
    "demo",
    "domains",
    "eval",
    "export",
    "generate",
    "inspect",
    "load",
    "preview",
    "prune",
    "serve",
    "speed",
]

# Importing transformers takes seconds, so the packed format registers with it only once something else has done that.
register_post_import_hook(lambda _: import_module("sparsexpert.runtime.quantizer"), "transformers.quantizers")


def __getattr__(name: str) -> Any:
    """Import each verb on first use, so that importing the package does not import torch."""
    if name not in __all__:
        raise AttributeError(f"module 'sparsexpert' has no attribute {name!r}")
    module = import_module("sparsexpert.training.callback" if name[0].isupper() else f"sparsexpert.workflows.{name}")
    return module if name == "domains" else getattr(module, name)
