"""Reading quantised checkpoints. Each quantised matrix becomes one weight, which is dequantised when it is read."""

import json
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sparsexpert.compat import mxfp4_values
from sparsexpert.errors import SparsexpertError, as_user_error
from sparsexpert.models.checkpoint import Stored
from sparsexpert.models.integer_groups import dequantising, is_integer_groups
from sparsexpert.registry import PACKED_METHOD

#: Takes a checkpoint's tensors, the type that dequantised ones count as, and the model's name for errors.
Reader = Callable[[Mapping[str, Stored], torch.dtype, str], dict[str, Stored]]
_FP8 = torch.float8_e4m3fn, torch.float8_e5m2
#: These scale activations or the KV cache, which are not quantised here.
_OTHER_SCALES = "activation_scale", ".input_scale", ".input_scale_ub", ".k_scale", ".v_scale"
_BNB_STATE = ".quant_state.bitsandbytes__"


def _parts_fit(name: str, model: str) -> Any:
    return as_user_error(f"The parts of {name} in {model} do not fit", "fetch or copy it again")


def _scaled(codes: Stored, scales: Stored, steps: tuple[int, int]) -> Tensor:
    values, factors = codes.read().float(), scales.read().float().view(*codes.shape[:-2], -1)
    factors = factors.unflatten(-1, (-(-codes.shape[-2] // steps[0]), -1)).repeat_interleave(steps[1], -1)
    for rows, own in zip(values.split(steps[0], -2), factors.split(1, -2), strict=True):
        rows *= own[..., : codes.shape[-1]]
    return values


def _fp8(block: Any, tensors: Mapping[str, Stored], dtype: torch.dtype, model: str) -> dict[str, Stored]:
    """A scale serves a whole matrix, a row, or a `block` of rows and columns."""
    found = {name: entry for name, entry in tensors.items() if not name.endswith(_OTHER_SCALES)}
    for name, codes in ((name, entry) for name, entry in tensors.items() if entry.dtype in _FP8):
        with _parts_fit(name, model):
            scales = found.pop(f"{name}_scale_inv", None) or found.pop(f"{name}_scale")
            *stack, rows, columns = codes.shape
            choices = [(rows, columns), *([tuple(block)] if block else []), (1, columns)]
            counts = {math.prod(stack) * -(-rows // high) * -(-columns // wide): (high, wide) for high, wide in choices}
            if not scales.dtype.is_floating_point:
                raise ValueError("its scales are exponents")
            read = partial(_scaled, codes, scales, counts[math.prod(scales.shape)])
        found[name] = Stored(codes.shape, dtype, read, (name,), "fp8")
    return found


def _mxfp4(tensors: Mapping[str, Stored], dtype: torch.dtype, model: str) -> dict[str, Stored]:
    found = dict(tensors)
    for name in (name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")):
        with _parts_fit(name, model):
            blocks, scales = found.pop(f"{name}_blocks"), found.pop(f"{name}_scales")
            experts, rows, groups = scales.shape
            if blocks.shape != (*scales.shape, 16):
                raise ValueError("their shapes differ")
        read = partial(lambda b, s: mxfp4_values(b.read(), s.read()), blocks, scales)
        found[name] = Stored((experts, 32 * groups, rows), dtype, read, (name,), "mxfp4")
    return found


def _looked_up(table: Stored, codes: Tensor, scales: Tensor, block: int) -> Tensor:
    return table.read().float()[codes.int()] * scales.repeat_interleave(block)[: len(codes)]


def _four_bits(parts: Mapping[str, Stored], state: Mapping[str, Any]) -> Tensor:
    pairs, scales = parts[""].read().view(torch.uint8).flatten(), parts[".absmax"].read()
    if "nested_offset" in state:  # the scales are quantised too
        outer = parts[".nested_absmax"].read(), state["nested_blocksize"]
        scales = _looked_up(parts[".nested_quant_map"], scales, *outer) + state["nested_offset"]
    codes = torch.stack([pairs >> 4, pairs & 15], 1).flatten()[: math.prod(state["shape"])]
    return _looked_up(parts[".quant_map"], codes, scales, state["blocksize"]).view(state["shape"])


def _bitsandbytes(tensors: Mapping[str, Stored], dtype: torch.dtype, model: str) -> dict[str, Stored]:
    found = dict(tensors)
    for key in (key for key in tensors if _BNB_STATE in key):
        name, _, kind = key.partition(_BNB_STATE)
        with _parts_fit(name, model):
            state = json.loads(found.pop(key).read().numpy().tobytes())
            nested = (".nested_absmax", ".nested_quant_map") * ("nested_offset" in state)
            parts = {part: found.pop(name + part) for part in ("", ".absmax", ".quant_map", *nested)}
            found[name] = Stored(tuple(state["shape"]), dtype, partial(_four_bits, parts, state), (name,), kind)
    return found


def reader_for(quantization: Any) -> Reader | None:
    """Return what reads a checkpoint with this `quantization_config`, or refuse it. Plain and packed ones need none."""
    given = quantization if isinstance(quantization, dict) else {}
    method = given.get("quant_method")
    if not quantization or method == PACKED_METHOD:
        return None
    if is_integer_groups(given):
        return dequantising
    if method in ("fp8", "fbgemm_fp8"):
        return partial(_fp8, given.get("weight_block_size"))
    if (method, given.get("format")) == ("compressed-tensors", "float-quantized") and not given.get("transform_config"):
        weights = (scheme.get("weights") or {} for scheme in (given.get("config_groups") or {}).values())
        return partial(_fp8, next(filter(None, (own.get("block_structure") for own in weights)), None))
    if method == "mxfp4":
        return _mxfp4
    if method == "bitsandbytes" and given.get("load_in_4bit"):
        return _bitsandbytes
    raise SparsexpertError(
        "This checkpoint is quantised in a way that cannot be read; give the model's 16- or 32-bit weights, "
        "or FP8, MXFP4 or 4-bit bitsandbytes ones, or our folder."
    )
