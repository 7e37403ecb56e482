"""Reading peft LoRA adapters, whoever trained them."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from sparsexpert.errors import SparsexpertError, as_user_error
from sparsexpert.models.checkpoint import in_number_order
from sparsexpert.models.merging import CONFIG, SavedLora

#: Where an expert of the dense recipe keeps its adapter.
SUBFOLDER = "adapter"
_FACTOR = re.compile(r"base_model\.model\.(.+)\.lora_A(?:\.\w+)?\.weight")


@dataclass(frozen=True)
class SavedAdapter:
    """A LoRA adapter's factors, and the base model that it names."""

    base: str | None
    revision: str | None
    #: By module name: B (out, r) and A (r, in). Updates that are zero are left out.
    factors: dict[str, tuple[Tensor, Tensor]]


def read_adapter(folder: Path, name: str) -> SavedAdapter:
    """Read the adapter in `folder`. `name` is what errors call it."""
    saved = SavedLora(folder, name)
    with as_user_error(f"The adapter {name} cannot be read", "fetch or copy it again"):
        tensors = {key: entry.read() for key, entry in saved.tensors.items()}
        keys = sorted(tensors, key=in_number_order)
        pairs = {
            match[1]: (tensors[key.replace(".lora_A.", ".lora_B.")], tensors[key])
            for key in keys
            if (match := _FACTOR.fullmatch(key))
        }
        if not all((b[:1].float() @ a.float()).isfinite().all() and b.isfinite().all() for b, a in pairs.values()):
            raise ValueError("its weights are not finite")
    factors = {module: (b, a) for module, (b, a) in pairs.items() if a.any() and b.any()}
    if not factors:
        raise SparsexpertError(f"{name} holds no trained LoRA matrices; give a LoRA adapter that has been trained.")
    return SavedAdapter(saved.base, saved.config.get("revision"), factors)


def name_base(folder: Path, base: str | None, revision: str | None) -> None:
    """Set the base model and its revision in a saved adapter's config."""
    config = json.loads((folder / CONFIG).read_bytes()) | {"base_model_name_or_path": base, "revision": revision}
    (folder / CONFIG).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
