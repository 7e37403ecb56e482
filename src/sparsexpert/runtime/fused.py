"""Decoding one token of each sequence without running the model's Python code, which is slower than its products."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer
from transformers.modeling_outputs import BaseModelOutputWithPast

from sparsexpert.kernels.cpu import as_array
from sparsexpert.kernels.decoding import decode
from sparsexpert.kernels.jit import threads
from sparsexpert.models.structure import Network

_CACHE_NAMES = ("cache", "past_key_values")
#: For more, unpacking into the dense product is faster.
_MOST_SEQUENCES = 16
_UNDERSTOOD = {
    "input_ids",
    "attention_mask",
    "position_ids",
    "use_cache",
    "cache_position",
    "return_dict",
    "own_caches",
    *_CACHE_NAMES,
}


@dataclass
class _Room:
    """A cache's keys and values with room to grow. The cache's own tensors are views of it."""

    whole: Tensor
    parts: list[Tensor]
    #: The views last given to the cache. If it holds others, someone has changed it.
    given: list[Tensor]


def _room(cache: Any, length: int) -> _Room:
    held = [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]
    room = getattr(cache, "_sparsexpert_room", None)
    if room is None or room.whole.shape[3] <= length or any(a is not b for a, b in zip(held, room.given, strict=True)):
        _, groups, _, size = held[0].shape
        whole = held[0].new_empty(len(cache.layers), 2, groups, length + max(64, length // 4), size)
        room = cache._sparsexpert_room = _Room(whole, list(whole.flatten(0, 1).split(1)), held)
        for part, tensor in zip(room.parts, held, strict=True):
            part[:, :, :length] = tensor
    return room


def can_fuse(network: Network) -> bool:
    """Say whether the fused decoding kernel computes what this model does."""
    config = network.config
    return (
        network.family.fuses
        and network.model.config is config
        and config.hidden_act == "silu"
        and config.num_attention_heads % config.num_key_value_heads == 0
    )


class FusedForward:
    """Takes the place of the body's forward pass, and hands every other kind of call on to it."""

    def __init__(self, network: Network) -> None:
        self._body, self._blocks = network.body, network.blocks
        layers: list[Any] = [block.module for block in network.blocks]
        norms = [norm for layer in layers for norm in (layer.input_layernorm, layer.post_attention_layernorm)]
        self._norms = torch.stack([norm.weight for norm in (*norms, self._body.norm)]).float().numpy()
        attention = [layer.self_attn for layer in layers]
        self._head_norms = np.zeros((len(layers), 2, 0), np.float32)
        if hasattr(attention[0], "q_norm"):
            weights = [torch.stack([module.q_norm.weight, module.k_norm.weight]) for module in attention]
            self._head_norms = torch.stack(weights).float().numpy()
        self._rotates = np.array([bool(getattr(module, "use_rope", True)) for module in attention])
        self._shape = network.config.num_key_value_heads, attention[0].head_dim
        self._window = getattr(network.config, "sliding_window", None) or math.inf
        self._constants = float(network.config.rms_norm_eps), float(attention[0].scaling)
        self._operands = [[matrix.layer.operand for matrix in block.matrices] for block in network.blocks]
        self.__setstate__({})

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Take the addresses from the operands, and again in a copy."""
        vars(self).update(state)
        self._matrices = np.array([[operand.fields[0] for operand in block] for block in self._operands])

    def _holds(self, cache: Any) -> bool:
        """Say whether the kernel can attend to a cache, which it does to the whole."""
        if type(cache) is not DynamicCache or len(cache.layers) != len(self._blocks):
            return False
        keys = cache.layers[0].keys
        return (
            all(type(layer) is DynamicLayer for layer in cache.layers)
            and keys is not None
            and keys.shape[:2] + keys.shape[3:] == (1, *self._shape)
            and keys.shape[2] < self._window
            and keys.dtype in (torch.float32, torch.bfloat16)
        )

    def _fits(self, arguments: dict[str, Any], caches: Sequence[Any]) -> bool:
        ids, mask, config = arguments.get("input_ids"), arguments.get("attention_mask"), self._body.config
        asked = {name for name, value in arguments.items() if value is not None and value is not False}
        return (
            ids is not None
            and ids.shape == (1, len(caches))
            and len(caches) <= _MOST_SEQUENCES
            and asked <= _UNDERSTOOD
            and all(map(self._holds, caches))
            and not (config.output_hidden_states or config.output_attentions)
            and (mask is None or (isinstance(mask, Tensor) and mask.ndim == 2 and bool(mask.all())))
        )

    def __call__(self, *args: Any, **arguments: Any) -> Any:
        """Decode with the fused kernel if the call allows it, and else run the body's own forward pass.

        With `own_caches`, as in `BatchedModel`, each token of the row belongs to another sequence.
        """
        body = self._body
        cache = next((arguments[name] for name in _CACHE_NAMES if arguments.get(name) is not None), None)
        if args or not self._fits(arguments, caches := arguments.get("own_caches", [cache])):
            return type(body).forward(body, *args, **arguments)
        lengths, places = [own.layers[0].keys.shape[2] for own in caches], arguments.get("position_ids")
        embedded = body.embed_tokens(arguments["input_ids"])
        hidden, rooms = embedded.float().contiguous(), list(map(_room, caches, lengths))
        angles = torch.stack(body.rotary_emb(hidden, torch.tensor([lengths]) if places is None else places), 2)
        tables = (
            self._matrices,
            self._norms,
            self._head_norms,
            self._rotates,
            angles.view(len(caches), 2, self._shape[1]).numpy(),
        )
        where = [
            (room.whole.data_ptr(), room.whole.shape[3], length) for room, length in zip(rooms, lengths, strict=True)
        ]
        with threads() as parts:
            decode(hidden[0].numpy(), *tables, np.array(where), as_array(rooms[0].whole), *self._constants, parts)
        for own, room, length in zip(caches, rooms, lengths, strict=True):
            room.given = [part.narrow(2, 0, length + 1) for part in room.parts]
            for layer, keys, values in zip(own.layers, room.given[::2], room.given[1::2], strict=True):
                layer.keys, layer.values = keys, values
        return BaseModelOutputWithPast(hidden.to(embedded.dtype), cache)
