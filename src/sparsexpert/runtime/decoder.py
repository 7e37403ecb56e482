"""The forward pass of a packed Llama-like model on the CPU. It needs neither torch nor transformers."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sparsexpert.kernels.cpu_matrix import CpuMatrix
from sparsexpert.kernels.decoding import attention_function, forward
from sparsexpert.kernels.jit import threads
from sparsexpert.kernels.threads import thread_count
from sparsexpert.runtime.context import Context
from sparsexpert.runtime.decoder_config import MATRICES, DecoderConfig

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"
_NORMS = "input_layernorm", "post_attention_layernorm"
#: A pass takes at most this many tokens for each thread, which bounds the memory of its activations.
_TOKENS_PER_THREAD = 128


class Decoder:
    """Runs an `Engine`'s sequences. A cache is an array of (blocks, keys and values, key heads, room, head size)."""

    def __init__(
        self, config: DecoderConfig, matrices: Mapping[str, CpuMatrix], weights: Mapping[str, np.ndarray], wide: bool
    ) -> None:
        """`matrices` and the norms' `weights` have transformers' names. A `wide` cache is float32, else bfloat16."""
        self.config, self.cache_dtype = config, np.dtype(np.float32 if wide else np.int16)
        layers = [f"model.layers.{number}" for number in range(len(config.blocks))]
        self._blocks = [[matrices[f"{layer}.{name}"] for name in MATRICES] for layer in layers]
        self._embedding, self._head = matrices[EMBEDDING], matrices.get(HEAD, matrices[EMBEDDING])
        names = [f"{layer}.{name}" for layer in layers for name in _NORMS]
        self._norms = np.array([weights[f"{name}.weight"] for name in (*names, "model.norm")], np.float32)
        names = [f"{layer}.self_attn.{name}_norm.weight" for layer in layers for name in "qk"]
        head_norms = [weights[name] if config.has_head_norms else () for name in names]
        self._head_norms = np.array(head_norms, np.float32).reshape(
            len(layers), 2, config.head_size * config.has_head_norms
        )
        self._frequencies = np.array(config.frequencies, np.float32)
        self._rotates = np.array([block.rotates for block in config.blocks])
        self._windows = np.array([block.window or 2**62 for block in config.blocks], np.int64)
        self._check_shapes()
        self.__setstate__({})

    def _check_shapes(self) -> None:
        """The kernels trust these sizes."""
        config, width, channels = self.config, self._embedding.shape[1], self._blocks[0][4].shape[0]
        queries, keys = config.heads * config.head_size, config.key_heads * config.head_size
        wanted = [(queries, width), (keys, width), (keys, width), (width, queries)]
        wanted += [(channels, width), (channels, width), (width, channels)]
        if (
            any([matrix.shape for matrix in block] != wanted for block in self._blocks)
            or (self._head.shape, self._norms.shape[1:]) != (self._embedding.shape, (width,))
            or config.heads % config.key_heads
        ):
            raise ValueError("the shapes of its weights do not fit the model")

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Take the addresses of the matrices, and again in a copy."""
        vars(self).update(state)
        self._matrices = np.array([[matrix.fields[0] for matrix in block] for block in self._blocks])

    def empty_cache(self, tokens: int) -> np.ndarray:
        """Return a cache with room for `tokens`, and for some more."""
        config, room = self.config, tokens + max(64, tokens // 4)
        return np.empty((len(config.blocks), 2, config.key_heads, room, config.head_size), self.cache_dtype)

    def hidden_states(
        self, ids: Sequence[int], caches: Sequence[np.ndarray], positions: Sequence[int], wanted: int
    ) -> np.ndarray:
        """Add each token to its cache, and return the head's input for the last `wanted` of them."""
        config, places = (
            self.config,
            np.array(
                [
                    (cache.ctypes.data, cache.shape[3], position)
                    for cache, position in zip(caches, positions, strict=True)
                ],
                np.int64,
            ),
        )
        assert len(ids) == len(places) and (places[:, 2] < places[:, 1]).all()
        turns = np.outer(places[:, 2].astype(np.float32), self._frequencies)
        angles = np.stack([np.cos(turns), np.sin(turns)], 1) * np.float32(config.rope_scale)
        shape = config.heads, config.key_heads, config.head_size, self.cache_dtype.itemsize
        tables = self._matrices, self._norms, self._head_norms, self._rotates, self._windows
        hidden, attention = self._embedding.rows(np.asarray(ids)), attention_function(*shape[2:])
        with threads() as parts:
            return forward(
                hidden, places, angles, wanted, *tables, shape, attention, config.epsilon, config.scale, parts
            )

    def copy_prefix(self, source: Context, target: Context, count: int, more: int = 0) -> None:
        """Give `target` a new cache, for its tokens and `more`, that holds the first `count` of `source`."""
        cache = self.empty_cache(len(target.tokens) + more)
        if count:
            cache[:, :, :, :count] = source.cache[:, :, :, :count]
        target.cache, target.cached = cache, count

    def _make_room(self, context: Context, more: int) -> None:
        if context.cache is None or context.cache.shape[3] < len(context.tokens) + more:
            self.copy_prefix(context, context, context.cached, more)

    def prefill(self, context: Context, most: int) -> np.ndarray:
        """Add up to `most` more tokens to the cache, and return the logits after the last of them."""
        self._make_room(context, 0)
        end, step = min(len(context.tokens), context.cached + most), _TOKENS_PER_THREAD * thread_count()
        for first in range(context.cached, end, step):
            ids = context.tokens[first : min(end, first + step)]
            hidden = self.hidden_states(ids, [context.cache] * len(ids), range(first, first + len(ids)), 1)
        context.cached = end
        return self._head.times(hidden)[0]

    def verify(self, contexts: Sequence[Context], drafts: Sequence[Sequence[int]]) -> list[np.ndarray]:
        """Return the logits after each sequence's last token, and after each token of its draft.

        The draft's keys and values are left in the cache, but `cached` does not count them.
        """
        ids, caches, positions = list[int](), list[np.ndarray](), list[int]()
        for context, draft in zip(contexts, drafts, strict=True):
            self._make_room(context, len(draft))
            ids += [context.tokens[-1], *draft]
            caches += [context.cache] * (1 + len(draft))
            positions += range(context.cached, context.cached + 1 + len(draft))
        logits = iter(self._head.times(self.hidden_states(ids, caches, positions, len(ids))) if ids else ())
        for context in contexts:
            context.cached += 1
        return [np.array([next(logits) for _ in range(1 + len(draft))]) for draft in drafts]

    def decode(self, contexts: Sequence[Context]) -> list[np.ndarray]:
        """Return the logits after each sequence's last token, which alone is not yet in its cache."""
        return [logits[0] for logits in self.verify(contexts, [()] * len(contexts))]
