"""A sequence's KV cache in one tensor, whose address a CUDA graph can be given."""

from typing import Any

from torch import Tensor
from transformers import DynamicCache

#: The fewest further tokens that a cache makes room for.
_ROOM = 256


class StaticCache:
    """Keys and values with room to grow. It keeps those that have left a sliding window too."""

    def __init__(self, like: Any) -> None:
        """Make an empty one for the model that filled a transformers cache."""
        keys = like.layers[0].keys
        #: (layers, 2, key heads, capacity, head size).
        self._states: Tensor = keys.new_empty(len(like.layers), 2, keys.shape[1], 0, keys.shape[3])

    def _reserve(self, length: int) -> None:
        if (old := self._states).shape[3] < length:
            self._states = old.new_empty(*old.shape[:3], length + max(_ROOM, length // 4), old.shape[4])
            self._states[:, :, :, : old.shape[3]] = old

    def row(self, cached: int) -> tuple[int, int, int]:
        """Make room for a token after `cached` ones, and return this cache's row for `gpu_decoding.attend`."""
        self._reserve(cached + 1)
        return cached, self._states.shape[3], self._states.data_ptr()

    def to_transformers(self, cached: int) -> Any:
        """Return a transformers cache with a copy of the first `cached` tokens."""
        cache = DynamicCache()
        for layer, states in enumerate(self._states[:, :, None, :, :cached]):
            cache.update(*states, layer)
        return cache

    def extend(self, cache: Any, cached: int) -> None:
        """Take from a transformers cache what follows the first `cached` tokens."""
        self._reserve(length := cache.layers[0].keys.shape[2])
        for (keys, values), layer in zip(self._states[:, :, :, cached:length], cache.layers, strict=True):
            keys.copy_(layer.keys[0, :, cached:])
            values.copy_(layer.values[0, :, cached:])
