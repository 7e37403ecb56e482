"""Between a model's parameters and the tensors of a GGUF file."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor

from sparsexpert.errors import as_user_error
from sparsexpert.models.checkpoint import Stored
from sparsexpert.models.gguf_architectures import architecture_of
from sparsexpert.models.gguf_metadata import head_size, require
from sparsexpert.models.structure import Matrix, Network, by_parameter


@dataclass(frozen=True)
class Placement:
    """Where a parameter lies in the file. Rows and groups of columns are only moved, so quantised ones can be too."""

    #: The file's tensors, among which the rows are divided equally.
    keys: Sequence[str]
    #: The parameter's own shape, and the file's, with matrices as (out, in).
    shape: torch.Size
    file_shape: Sequence[int]
    transposed: bool = False
    #: The order of the rows, and of equal groups of columns. A bias or another vector has its rows last.
    rows: Tensor | None = None
    columns: Tensor | None = None
    axis: int = -2
    #: What the file holds in place of a value, and the way back.
    encode: Callable[[Tensor], Tensor] = lambda values: values
    decode: Callable[[Tensor], Tensor] = lambda values: values

    def arranged(self, tensor: Tensor) -> Sequence[Tensor]:
        """Return the file's tensors, given values of the file's shape or rows of quantised bytes."""
        if self.columns is not None:
            tensor = tensor.unflatten(-1, (len(self.columns), -1))[..., self.columns, :].flatten(-2)
        if self.rows is not None:
            tensor = tensor.index_select(self.axis, self.rows.to(tensor.device))
        return tensor.chunk(len(self.keys), self.axis)

    def to_file(self, parameter: Tensor) -> Sequence[Tensor]:
        """Return the file's tensors for a parameter."""
        return self.arranged(self.encode(parameter.mT if self.transposed else parameter).reshape(self.file_shape))

    def from_file(self, tensors: Sequence[Tensor]) -> Tensor:
        """Undo `to_file`."""
        tensor = torch.cat([*tensors], self.axis) if tensors[1:] else tensors[0].reshape(self.file_shape)
        if self.rows is not None:
            tensor = tensor.index_select(self.axis, self.rows.argsort())
        if self.columns is not None:
            tensor = tensor.unflatten(-1, (len(self.columns), -1))[..., self.columns.argsort(), :].flatten(-2)
        return self.decode(tensor.mT if self.transposed else tensor).reshape(self.shape).contiguous()


def _swapped(*sizes: int, first: int = 0) -> Tensor:
    """Return the order that swaps two neighbouring axes, from `first` on, of rows that are laid out in `sizes`."""
    return torch.arange(int(np.prod(sizes))).view(sizes).transpose(first, first + 1).flatten()


def _value_heads(config: Any, name: str, found: Placement) -> Placement:
    """Qwen3.5 keeps the value heads of one key head together, and llama.cpp deals them out in turn."""
    keys, size = config.linear_num_key_heads, config.linear_value_head_dim
    if (repeats := config.linear_num_value_heads // keys) == 1 or name.endswith("norm.weight"):
        return found
    if name.endswith("out_proj.weight"):
        return replace(found, columns=_swapped(keys, repeats))
    rows = found.file_shape[found.axis]
    order = _swapped(keys, repeats, 1 if rows == keys * repeats else size)
    return replace(found, rows=torch.cat([torch.arange(rows - len(order)), order + rows - len(order)]))


class GgufNames:
    """How llama.cpp names and orders the parameters of a language model. Other towers have no place."""

    def __init__(self, network: Network) -> None:
        self._network, self._config, self.architecture = network, network.config, architecture_of(network.config)
        number = next(number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == self.architecture.name)
        self._names = gguf.get_tensor_name_map(number, len(network.blocks))
        #: The matrices that each parameter consists of, if it has any.
        self.matrices: dict[str, list[Matrix]] = by_parameter([*network.vocabulary_matrices, *network.matrices])
        body = network.blocks_name.rpartition(".")[0]
        self.placements = {
            name: self._placement(name, name if name.startswith(f"{body}.") else "lm_head.weight", like)
            for name, like in network.plain_tensors(()).items()
            if name.startswith(f"{body}.") or name in self.matrices
        }

    def _keys(self, name: str) -> list[str]:
        blocks, body = self._network.blocks_name, self._network.blocks_name.rpartition(".")[0]
        index, _, inner = name.removeprefix(f"{blocks}.").partition(".")
        for pattern, keys in self.architecture.names.items() if name.startswith(f"{blocks}.") else ():
            if re.fullmatch(pattern, inner):
                return [f"blk.{index}.{key}" for key in keys.split()]
        spellings = (re.sub(rf"^{body}\.", prefix, name) for prefix in (f"{body}.", "model.", "backbone."))
        key = next(filter(None, (self._names.get_name(own, (".weight", ".bias")) for own in spellings)), None)
        require(key, name)
        return [str(key)]

    def _placement(self, name: str, spelt: str, like: Tensor) -> Placement:
        config, keys, matrix = self._config, self._keys(spelt), next(iter(self.matrices.get(name, ())), None)
        transposed, kind = bool(matrix and matrix.is_transposed), keys[0].split(".", 2)[-1].partition(".")[0]
        shape = (like.mT if transposed else like.squeeze(1) if like.ndim == 3 and not matrix else like).shape
        found = Placement(
            keys, like.shape, shape, transposed, axis=-1 if like.ndim == 1 or name.endswith("bias") else -2
        )
        rows, mixture = shape[found.axis], next((b.mixture for b in self._network.blocks if b.mixture), None)
        if kind in ("attn_q", "attn_k") and self.architecture.rotates_neighbours:
            return replace(found, rows=_swapped(rows // head_size(config), 2, head_size(config) // 2, first=1))
        if kind == "attn_qkv" and self._network.family.fused_qkv == "interleaved":
            return replace(found, rows=_swapped(config.num_attention_heads, 3, head_size(config)))
        if kind == "ffn_gate_exps" and mixture and mixture.interleaved:
            return replace(found, rows=_swapped(rows // 2, 2))
        if self.architecture.offset_norms and re.search(self.architecture.offset_norms, name):
            return replace(found, encode=lambda values: values.float() + 1, decode=lambda values: values - 1)
        if kind == "ssm_a":
            found = replace(found, encode=lambda values: -values.float().exp(), decode=lambda values: (-values).log())
        if ".linear_attn." in name:
            return _value_heads(config, name, found)
        if kind in ("ssm_a", "ssm_d", "ssm_norm"):  # Mamba's, which go by head or by group
            groups = self.architecture.metadata(config)["ssm.group_count"] if kind == "ssm_norm" else rows
            return replace(found, file_shape=(groups, rows // groups))
        return replace(found, file_shape=(shape[1],), axis=-1) if kind == "ffn_gate_inp_shexp" else found

    def rope_factors(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the tensors by which llama.cpp divides the frequencies of RoPE."""
        rope = getattr(self._config, "rope_parameters", None) or {}
        rope = rope.get("full_attention", rope)
        if rope.get("rope_type") == "longrope":
            yield from ((f"rope_factors_{n}.weight", torch.tensor(rope[f"{n}_factor"])) for n in ("long", "short"))
        elif rope.get("rope_type") == "llama3" or self.architecture.name == "gemma4":
            rotary = type(self._network.body.rotary_emb)(self._config)
            own = rotary.inv_freq if hasattr(rotary, "inv_freq") else rotary.full_attention_inv_freq
            plain = rope["rope_theta"] ** -(torch.arange(len(own)) / len(own))
            yield "rope_freqs.weight", (plain / own).clamp_max(1e30)


def in_gguf(file: Path, meta: Network, dtype: torch.dtype) -> dict[str, Stored]:
    """Return the parameters in a file, each dequantised when it is read. They count as `dtype`."""
    reading, found = partial(as_user_error, f"{file} cannot be read", "copy or export it again"), {}
    with reading():
        tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}

    def read(placement: Placement) -> Tensor:
        with reading():
            parts = (gguf.dequantize(tensors[key].data, tensors[key].tensor_type) for key in placement.keys)
            return placement.from_file([torch.from_numpy(np.require(part, requirements="W")) for part in parts])

    for name, placement in GgufNames(meta).placements.items():
        if all(key in tensors for key in placement.keys):
            kind = tensors[placement.keys[0]].tensor_type.name
            found[name] = Stored(tuple(placement.shape), dtype, partial(read, placement), kind=kind)
    return found
