"""`demo`: the main job on data that ships inside every CPython."""

from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from sparsexpert.results import ExpertResult
from sparsexpert.settings.base import validate
from sparsexpert.settings.commands import DemoSettings
from sparsexpert.workflows.compress import compress

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
#: Small enough for two cores without bfloat16 instructions to finish in minutes.
BUDGET: dict[str, Any] = {"size": "70MB", "seq_len": 256, "calib_tokens": 3072, "eval_tokens": 1024}


def reference_paragraphs() -> list[str]:
    """Return the language reference's topics. Topics quote each other whole, so each paragraph is kept only once."""
    seen: set[str] = set()
    documents = []
    for text in sorted(topics.values(), key=len):
        fresh = [part for part in text.split("\n\n") if part not in seen]
        seen.update(fresh)
        documents.append("\n\n".join(fresh))
    return [document for document in documents if document.strip()]


def demo(out: str | Path = "sparsexpert-demo", *, config: str | Path | None = None, **options: Any) -> ExpertResult:
    """Compress SmolLM2-135M-Instruct for the Python language reference, and generate samples from both models."""
    settings = validate(DemoSettings, options, config)
    return compress(MODEL, reference_paragraphs(), out, **(BUDGET | settings.model_dump()))
