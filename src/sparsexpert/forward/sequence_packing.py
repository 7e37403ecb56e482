"""Sequence packing: running examples as one row, with attention that never crosses between them.

A family that is not known to allow that gives each example a row of its own; see `padding`.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import lru_cache
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from sparsexpert.compat import attention_implementation
from sparsexpert.data.batches import Batch, positions_of
from sparsexpert.forward.norms import fused_norms
from sparsexpert.forward.padding import padded_hidden_states
from sparsexpert.models.patching import patched_forwards
from sparsexpert.models.structure import Network

_NAME = "sparsexpert_packed"
#: Up to this length, two plain products run about three times as fast on a CPU as the fused attention kernel.
_SHORT = 512


@lru_cache(maxsize=16)
def _barrier(
    length: int, window: int, dtype: torch.dtype, device: torch.device, branches: tuple[int, ...] = ()
) -> Tensor:
    """Return what to add to attention scores: zero where a position may look, minus infinity elsewhere."""
    place = positions_of(length, branches).to(device)
    branch = torch.repeat_interleave(torch.tensor([length - sum(branches), *branches])).to(device)
    allowed = ((place > place[:, None] - window) & ((branch == 0) | (branch == branch[:, None]))).tril()
    return torch.zeros(length, length, dtype=dtype, device=device).masked_fill(~allowed, -torch.inf)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    dropout: float,
    window: int,
    cap: float | None,
    branches: tuple[int, ...],
) -> Tensor:
    """Causal attention over (examples, heads, length, head size)."""
    length, repeats = query.shape[2], query.shape[1] // key.shape[1]
    on_cpu = query.is_cpu
    if cap or (on_cpu and length <= _SHORT):
        size = length if branches else max(length, _SHORT)
        barrier = _barrier(size, window, query.dtype, query.device, branches)[:length, :length]
        shared = (query * scale).reshape(*key.shape[:2], repeats * length, -1)  # the heads of one key, stacked
        scores = (shared @ key.mT).unflatten(2, (repeats, length))
        weights = ((torch.tanh(scores / cap) * cap if cap else scores) + barrier).softmax(-1)
        return (nn.functional.dropout(weights, dropout).flatten(2, 3) @ value).view(query.shape)
    if repeats > 1 and not on_cpu:  # most GPU kernels want equal head counts
        key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
    mask = _barrier(length, window, query.dtype, query.device, branches) if window < length or branches else None
    return nn.functional.scaled_dot_product_attention(
        query, key, value, mask, dropout, mask is None, scale=scale, enable_gqa=key.shape[1] != query.shape[1]
    )


def _packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    example_shapes: tuple[tuple[int, tuple[int, ...]], ...],
    scaling: float,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Attend within each example of a (1, heads, tokens, head size) row. Neighbours of one length share a call."""
    runs = [(*shape, len(list(same))) for shape, same in groupby(example_shapes)]
    sizes = [length * count for length, _, count in runs]
    pieces = zip(*(states.squeeze(0).transpose(0, 1).split(sizes) for states in (query, key, value)), strict=True)
    outputs = []
    for (length, branches, count), piece in zip(runs, pieces, strict=True):
        q, k, v = (states.unflatten(0, (count, length)).transpose(1, 2) for states in piece)
        attended = _attend(q, k, v, scaling, dropout, sliding_window or 2**30, softcap, branches)
        outputs.append(attended.transpose(1, 2).flatten(0, 1))
    return (torch.cat(outputs) if len(outputs) > 1 else outputs[0].contiguous()).unsqueeze(0), None


AttentionInterface.register(_NAME, _packed_attention)


@contextmanager
def sequence_packing(network: Network, training: bool = False) -> Iterator[None]:
    """Switch the network to sequence packing, which `hidden_states` needs, and restore it afterwards."""
    was_training, mixtures = network.model.training, {b.mixture.module: b.mixture for b in network.blocks if b.mixture}
    packs = network.family.packs
    # In training mode, some models call fused kernels on their weights, and so pass by the adapters.
    network.model.train(training and packs)
    attention = attention_implementation(network.config, _NAME) if packs else nullcontext()
    try:
        with attention, fused_norms(network), patched_forwards(mixtures):
            yield
    finally:
        network.model.train(was_training)


def hidden_states(network: Network, batch: Batch) -> Tensor:
    """Return the (tokens, width) input of the output head. Call it inside `sequence_packing`."""
    if not network.family.packs:
        return padded_hidden_states(network, batch)
    shapes = tuple(zip(batch.lengths, batch.branches, strict=True))
    output = network.body(
        input_ids=batch.ids[None], position_ids=batch.positions[None], use_cache=False, example_shapes=shapes
    )
    return output.last_hidden_state.squeeze(0)
