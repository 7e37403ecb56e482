"""Forward passes for sequences that each have a KV cache of their own."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, DynamicCache

from sparsexpert.compat import attention_implementation, cache_keyword
from sparsexpert.models.structure import Network

_NAME = "sparsexpert_batched"


@dataclass(eq=False)
class Context:
    """A sequence's tokens, and the KV cache of the first `cached` of them."""

    tokens: list[int]
    cache: Any = None
    cached: int = 0


def _batched_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    own_caches: Sequence[Any],
    scaling: float,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Attend from each token of a (1, heads, sequences, head size) row to its own cache, which it joins."""
    queries, outputs = query[0].transpose(0, 1).unflatten(1, (key.shape[1], -1)), []  # the heads of one key, stacked
    for cache, own, *new in zip(own_caches, queries.split(1), key.split(1, 2), value.split(1, 2), strict=True):
        keys, values = cache.update(*new, module.layer_idx)  # of a sliding window, only what is in it
        if softcap:
            outputs.append((torch.tanh(own @ keys.mT * (scaling / softcap)) * softcap).softmax(-1) @ values)
        else:
            outputs.append(nn.functional.scaled_dot_product_attention(own, keys, values, scale=scaling))
    return torch.cat(outputs).flatten(1, 2)[None], None


AttentionInterface.register(_NAME, _batched_attention)


class BatchedModel:
    """Runs a transformers model on several sequences, which share its matrix products and nothing else."""

    def __init__(self, model: Any) -> None:
        self._model, self._keyword, self._config = model, cache_keyword(model), Network(model).config
        rope = getattr(self._config, "rope_parameters", None) or {}
        #: LongRoPE rotates all positions of a pass differently once the last is beyond this.
        self._short = rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else math.inf

    def _tensor(self, values: Sequence[int]) -> Tensor:
        return torch.tensor([values], device=self._model.device)

    @torch.no_grad()
    def prefill(self, context: Context, most: int) -> np.ndarray:
        """Add about `most` more tokens to the cache, and return the logits after the last of them."""
        if context.cached <= self._short < len(context.tokens):
            context.cached, most = 0, len(context.tokens)
        if not context.cached:
            context.cache = DynamicCache(config=self._model.config)
        ids = context.tokens[context.cached : context.cached + most]
        output = self._model(self._tensor(ids), use_cache=True, logits_to_keep=1, **{self._keyword: context.cache})
        context.cached += len(ids)
        return output.logits[0, -1].float().cpu().numpy()

    @torch.no_grad()
    def decode(self, contexts: Sequence[Context]) -> list[np.ndarray]:
        """Return the logits after each sequence's last token, which alone is not yet in its cache."""
        together, found = [context for context in contexts if len(context.tokens) <= self._short], {}
        if len(together) > 1:
            with attention_implementation(self._config, _NAME):
                output = self._model(
                    self._tensor([context.tokens[-1] for context in together]),
                    position_ids=self._tensor([context.cached for context in together]),
                    use_cache=False,
                    own_caches=[context.cache for context in together],
                )
            found = dict(zip(together, output.logits[0].float().cpu().numpy(), strict=True))
            for context in together:
                context.cached += 1
        return [found[context] if context in found else self.prefill(context, 1) for context in contexts]
