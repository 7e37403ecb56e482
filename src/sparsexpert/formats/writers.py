"""Writing a model as an ordinary transformers folder, or packed."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from sparsexpert.data.prompts import PLAIN_TEMPLATE, PromptFormat
from sparsexpert.errors import SparsexpertError
from sparsexpert.models.loading import ModelSource
from sparsexpert.models.saving import save_config_and_files, save_weights
from sparsexpert.models.structure import Network
from sparsexpert.registry import PACKED_METHOD
from sparsexpert.runtime.runtime_file import write_runtime_file
from sparsexpert.storage.packed_file import Parts, write_packed


@dataclass(frozen=True)
class SaveRequest:
    """What a format's writer is given."""

    #: Empty, and to be filled.
    folder: Path
    network: Network
    source: ModelSource
    #: The type to save in, if the user named one.
    dtype: torch.dtype | None = None
    prompt_format: PromptFormat | None = None
    #: The tokens that closed the answers just trained.
    stop_ids: Collection[int] = ()
    bits: int = 16
    #: The codes and scales, for a format that stores them.
    packed: Parts | None = None


def save_other_files(request: SaveRequest, quantization: dict[str, Any] | None = None) -> None:
    """Write the config, with `quantization` as its `quantization_config`, and the tokenizer."""
    added = request.prompt_format and request.prompt_format.chat and not request.source.tokenizer.chat_template
    model = request.network, request.source, request.dtype
    save_config_and_files(request.folder, *model, request.stop_ids, PLAIN_TEMPLATE if added else None, quantization)


def write_hf_folder(request: SaveRequest) -> list[str]:
    """Write a folder that `from_pretrained` loads."""
    save_weights(request.folder, request.network, request.source, request.dtype, {})
    save_other_files(request)
    return []


def check_packable(source: ModelSource) -> None:
    """Refuse a model that the packed runtime cannot run."""
    spec = source.meta_model().spec
    if obstacle := spec.obstacle or (not spec.plain_embedding and "its embedding does more than look rows up"):
        raise SparsexpertError(f"{source.name} cannot be packed, since {obstacle}; use `prune`, or --format hf.")


def write_packed_folder(request: SaveRequest) -> list[str]:
    """Write a folder that `sparsexpert.load` runs without unpacking it."""
    assert request.packed
    write_packed(request.folder, request.packed)
    save_other_files(request, {"quant_method": PACKED_METHOD})
    write_runtime_file(request.folder, request.network)
    return []
