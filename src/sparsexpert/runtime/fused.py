"""The `Decoder` inside a transformers model, whose Python code is slower than its products when it decodes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer
from transformers.modeling_outputs import BaseModelOutputWithPast

from sparsexpert.kernels.cpu import as_array
from sparsexpert.runtime.decoder import EMBEDDING, Decoder
from sparsexpert.runtime.decoder_config import decoder_config

_CACHE_NAMES = ("cache", "past_key_values")
_UNDERSTOOD = {
    "input_ids",
    "attention_mask",
    "position_ids",
    "use_cache",
    "cache_position",
    "return_dict",
    *_CACHE_NAMES,
}


def decoder_of(model: Any, wide: bool) -> Decoder | None:
    """Return a decoder that shares the matrices of a packed model on the CPU, if it can run that.

    A `wide` cache is float32.
    """
    if model.dtype == torch.float16 or not (config := decoder_config(model)):
        return None
    modules: dict[str, Any] = dict(model.named_modules())
    if any(isinstance(module, torch.nn.Linear) for module in modules.values()):
        return None
    matrices = {name: module.operand.matrix for name, module in modules.items() if hasattr(module, "operand")}
    matrices[EMBEDDING] = modules[EMBEDDING].operands[0].matrix
    weights = {name: weight.detach().float().numpy() for name, weight in model.named_parameters()}
    return Decoder(config, matrices, weights, wide)


@dataclass
class _Room:
    """A cache's keys and values with room to grow. The cache's own tensors are views of it."""

    whole: Tensor
    parts: list[Tensor]
    #: The views last given to the cache. If it holds others, someone has changed it.
    given: list[Tensor]


class FusedForward:
    """Takes the place of the body's forward pass for one token of one sequence, and hands other calls on to it."""

    def __init__(self, body: Any, decoder: Decoder) -> None:
        self._body, self.decoder = body, decoder
        self._dtype = torch.float32 if decoder.cache_dtype == np.float32 else torch.bfloat16

    def _room(self, cache: Any, length: int) -> _Room:
        held = [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]
        room = getattr(cache, "_sparsexpert_room", None)
        if (
            room is None
            or room.whole.shape[3] <= length
            or any(a is not b for a, b in zip(held, room.given, strict=True))
        ):
            whole = torch.from_numpy(self.decoder.empty_cache(length)).view(self._dtype)
            room = cache._sparsexpert_room = _Room(whole, list(whole.flatten(0, 1).split(1)), held)
            for part, tensor in zip(room.parts, held, strict=True):
                part[:, :, :length] = tensor
        return room

    def _holds(self, cache: Any) -> bool:
        """Say whether a cache has every token of one sequence, in the decoder's type."""
        config = self.decoder.config
        if type(cache) is not DynamicCache or len(cache.layers) != len(config.blocks):
            return False
        keys = cache.layers[0].keys
        return (
            all(type(layer) is DynamicLayer for layer in cache.layers)
            and keys is not None
            and (*keys.shape[:2], *keys.shape[3:], keys.dtype) == (1, config.key_heads, config.head_size, self._dtype)
        )

    def _fits(self, arguments: dict[str, Any], cache: Any) -> bool:
        ids, mask, places = map(arguments.get, ("input_ids", "attention_mask", "position_ids"))
        asked = {name for name, value in arguments.items() if value is not None and value is not False}
        return (
            ids is not None
            and ids.shape == (1, 1)
            and int(ids) >= 0
            and asked <= _UNDERSTOOD
            and self._holds(cache)
            and not (self._body.config.output_hidden_states or self._body.config.output_attentions)
            and (mask is None or (isinstance(mask, Tensor) and mask.ndim == 2 and bool(mask.all())))
            and (places is None or places.tolist() == [[cache.get_seq_length()]])
        )

    def __call__(self, *args: Any, **arguments: Any) -> Any:
        """Decode with the decoder if the call allows it, and else run the body's own forward pass."""
        cache: Any = next((arguments[name] for name in _CACHE_NAMES if arguments.get(name) is not None), None)
        if args or not self._fits(arguments, cache):
            return type(self._body).forward(self._body, *args, **arguments)
        room = self._room(cache, length := cache.get_seq_length())
        hidden = self.decoder.hidden_states([int(arguments["input_ids"])], [as_array(room.whole)], [length], 1)
        room.given = [part.narrow(2, 0, length + 1) for part in room.parts]
        for layer, keys, values in zip(cache.layers, room.given[::2], room.given[1::2], strict=True):
            layer.keys, layer.values = keys, values
        return BaseModelOutputWithPast(torch.from_numpy(hidden)[None].to(self._dtype), cache)
