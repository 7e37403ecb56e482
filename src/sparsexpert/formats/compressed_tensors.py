"""Folders for vLLM: compressed-tensors' `pack-quantized` format, with symmetric integer groups."""

from collections import defaultdict
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sparsexpert.data.prompts import PromptFormat
from sparsexpert.errors import SparsexpertError
from sparsexpert.formats.writers import SaveRequest, save_other_files
from sparsexpert.models.integer_groups import PARTS
from sparsexpert.models.loading import ModelSource
from sparsexpert.models.saving import save_weights
from sparsexpert.models.structure import Network, refuse_mixture
from sparsexpert.schemes.block_types import BLOCK_TYPES, INTEGER_BITS, INTEGER_GROUPS, integer_groups
from sparsexpert.schemes.blocks import BlockLayout
from sparsexpert.storage.packed_file import Parts

_NAME = "compressed-tensors"
#: A tensor's entry in the header of a safetensors file takes at most this many bytes beside its name.
_ENTRY = 112


def integer_layout(source: ModelSource, dtype: torch.dtype, bits: int | None, _: PromptFormat | None) -> BlockLayout:
    """Return the largest groups that divide every width. The embedding and the head stay as they are."""
    refuse_mixture(meta := source.meta_model(), _NAME)
    fitting = [size for size in INTEGER_GROUPS if not any(matrix.weight.shape[1] % size for matrix in meta.matrices)]
    if not fitting or meta.matrices[0].is_transposed:
        raise SparsexpertError(f"{_NAME} needs Linear layers whose widths 32 divides; use --format packed.")
    plain = meta.model.num_parameters() - sum(matrix.weight.numel() for matrix in meta.matrices)
    names = [*dict(meta.model.named_parameters()), *(f"{m.name}.{part}" for m in meta.matrices for part in PARTS[1:])]
    fixed = plain * dtype.itemsize + sum(len(name) + _ENTRY for name in names)
    types = tuple(integer_groups(width, fitting[0]) for width in INTEGER_BITS if bits in (None, width))
    return BlockLayout(_NAME, types, fixed, vocabulary=False, fused=True, itemsize=dtype.itemsize)


def _tensors(packed: Parts, name: str) -> dict[str, Tensor]:
    matrix = packed.matrix(name)
    codes, scales = matrix.as_groups()
    return dict(zip(PARTS, (codes.view(torch.int32), scales, torch.tensor([matrix.rows, matrix.columns])), strict=True))


def _quantization_config(network: Network, packed: Parts) -> dict[str, Any]:
    names, groups = defaultdict(list), {}
    for name, description in packed.described.items():
        names[description["kind"]].append(name)
    for number, kind in enumerate(sorted(names)):
        bits, size = BLOCK_TYPES[kind].bits, BLOCK_TYPES[kind].group
        weights = {"num_bits": bits, "type": "int", "symmetric": True, "strategy": "group", "group_size": size}
        groups[f"group_{number}"] = {"targets": names[kind] if len(names) > 1 else ["Linear"], "weights": weights}
    linear = (name for name, module in network.model.named_modules() if isinstance(module, torch.nn.Linear))
    return {
        "quant_method": _NAME,
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": [name for name in linear if name not in packed.described],
    }


def write_compressed_tensors(request: SaveRequest) -> list[str]:
    """Write a folder that vLLM loads, and transformers too if the compressed-tensors package is there."""
    packed = request.packed
    assert packed
    quantised = {f"{name}.weight": partial(_tensors, packed, name) for name in packed.described}
    # The other parameters were counted in this type.
    dtype = request.source.plain_dtype(request.network.dtype, named=request.dtype is not None)
    save_weights(request.folder, request.network, request.source, dtype, quantised)
    save_other_files(replace(request, dtype=dtype), _quantization_config(request.network, packed))
    unused = sum(len(entry.names) for entry in request.source.extra_tensors().values())
    return [f"The checkpoint's {unused} tensors that the model does not use were left out."] * bool(unused)
