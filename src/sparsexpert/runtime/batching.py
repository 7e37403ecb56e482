"""Forward passes for sequences that each have a KV cache of their own."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, DynamicCache

from sparsexpert.compat import attention_implementation, cache_keyword, takes
from sparsexpert.hardware.devices import has_triton
from sparsexpert.models.families import family_of
from sparsexpert.models.structure import Network
from sparsexpert.runtime.context import Context
from sparsexpert.runtime.static_cache import StaticCache

_NAME = "sparsexpert_batched"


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


def next_logits(model: Any, ids: Tensor, cache: Any, cached: int) -> tuple[Tensor, Any]:
    """Return the float32 (rows, vocabulary) logits after tokens that follow `cached` ones, and any cache."""
    keyword = cache_keyword(model)
    given: dict[str, Any] = {keyword: cache, "use_cache": True} if keyword else {}
    if takes(model, "position_ids"):  # as `generate` does, since not every model counts what its cache holds
        given["position_ids"] = torch.arange(cached, cached + ids.shape[1], device=ids.device).expand_as(ids)
    output = model(input_ids=ids, **given, **{"logits_to_keep": 1} if takes(model, "logits_to_keep") else {})
    return output.logits[:, -1].float(), output.get(keyword)


def can_capture(network: Network) -> bool:
    """Say whether a decoding step can be a CUDA graph, in which the host cannot look at a position or a router."""
    rope = str(getattr(network.config, "rope_parameters", None))
    return (
        network.device.type == "cuda"
        and has_triton()
        and network.family.packs
        and not ("dynamic" in rope or "longrope" in rope or network.is_mixture)
    )


class BatchedModel:
    """Runs a transformers model on several sequences, which share at most its matrix products."""

    def __init__(self, model: Any, graph: bool = True) -> None:
        """With `graph`, a decoding step is a CUDA graph where `can_capture` says so."""
        self._model, self._config, self._packs = model, model.config.get_text_config(), family_of(model.config).packs
        rope = getattr(self._config, "rope_parameters", None) or {}
        #: LongRoPE rotates all positions of a pass differently once the last is beyond this.
        self._short = rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else math.inf
        self._graph = None
        if graph and model.device.type == "cuda" and can_capture(network := Network(model)):
            from sparsexpert.runtime.cuda_graph import GraphDecoder  # which needs Triton

            self._graph = GraphDecoder(network)

    def _extended(self, ids: Tensor, cache: Any, cached: int) -> tuple[Tensor, Any]:
        """Return what `next_logits` does, with the kind of cache that `decode` takes."""
        if not self._graph:
            if cache is None and self._packs:  # Granite 4 Vision makes none by itself
                cache = DynamicCache(config=self._config)
            return next_logits(self._model, ids, cache, cached)
        logits, filled = next_logits(
            self._model, ids, cache.to_transformers(cached) if cache else DynamicCache(), cached
        )
        cache = cache or StaticCache(filled)
        cache.extend(filled, cached)
        return logits, cache

    def _tensor(self, values: Sequence[int]) -> Tensor:
        return torch.tensor([values], device=self._model.device)

    @torch.no_grad()
    def prefill(self, context: Context, most: int) -> np.ndarray:
        """Add about `most` more tokens to the cache, and return the logits after the last of them."""
        # A recurrent state may take only one token at a time, once it has any.
        continues = self._packs or (context.cache is not None and context.cached + 1 == len(context.tokens))
        if context.cached <= self._short < len(context.tokens) or not continues:
            context.cached, most = 0, len(context.tokens)
        ids = context.tokens[context.cached : context.cached + most]
        cache = context.cache if context.cached else None
        logits, context.cache = self._extended(self._tensor(ids), cache, context.cached)
        context.cached += len(ids)
        return logits[0].cpu().numpy()

    @torch.no_grad()
    def decode(self, contexts: Sequence[Context]) -> list[np.ndarray]:
        """Return the logits after each sequence's last token, which alone is not yet in its cache."""
        if self._graph and contexts:
            return self._graph.decode(contexts)
        together, found = [context for context in contexts if len(context.tokens) <= self._short], {}
        if len(together) > 1 and self._packs:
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
