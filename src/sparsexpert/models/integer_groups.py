"""Reading checkpoints of compressed-tensors with symmetric integer groups."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sparsexpert.errors import SparsexpertError
from sparsexpert.models.checkpoint import Stored
from sparsexpert.schemes.block_types import INTEGER_BITS, integer_groups
from sparsexpert.schemes.blocks import dequantize_groups

#: What follows a module's name, in place of "weight".
PARTS = ("weight_packed", "weight_scale", "weight_shape")


def is_integer_groups(quantization: Mapping[str, Any]) -> bool:
    """Say whether a config's `quantization_config` is of the kind that we write: nothing but its weights differs."""
    schemes = (quantization.get("config_groups") or {}).values()
    return (
        (quantization.get("quant_method"), quantization.get("format")) == ("compressed-tensors", "pack-quantized")
        and not any(map(quantization.get, ("kv_cache_scheme", "transform_config", "sparsity_config")))
        and not any(scheme.get("input_activations") or scheme.get("output_activations") for scheme in schemes)
        and all(
            (weights.get("type"), weights.get("symmetric"), weights.get("strategy")) == ("int", True, "group")
            and weights.get("num_bits") in INTEGER_BITS
            and weights.get("actorder") in (None, "weight", "static")
            for weights in (scheme.get("weights") or {} for scheme in schemes)
        )
    )


def _read(codes: Stored, scales: Stored, bits: int) -> Tensor:
    return dequantize_groups(codes.read().view(torch.uint8), scales.read(), bits)


def dequantising(tensors: Mapping[str, Stored], dtype: torch.dtype, model: str) -> dict[str, Stored]:
    """Return the tensors with each quantised matrix as one weight, which counts as `dtype`."""
    found = dict(tensors)
    for module in [name.removesuffix(PARTS[0]) for name in tensors if name.endswith(PARTS[0])]:
        try:
            codes, scales, shape = (found.pop(module + part) for part in PARTS)
            rows, columns = shape.read().tolist()
            bits, group = 32 * codes.shape[1] // columns, columns // scales.shape[1]
            if (
                bits not in INTEGER_BITS
                or codes.shape != (rows, columns * bits / 32)
                or scales.shape != (rows, columns / group)
            ):
                raise ValueError
        except LookupError, ValueError, TypeError, ZeroDivisionError:
            raise SparsexpertError(
                f"The parts of {module}weight in {model} do not fit; fetch or copy it again."
            ) from None
        read, name = partial(_read, codes, scales, bits), f"{module}weight"
        found[name] = Stored((rows, columns), dtype, read, (name,), integer_groups(bits, group))
    return found
