"""ForeSight's downstream factors: the squared norm of what the next matrix does with each output."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from sparsexpert.models.families import family_of
from sparsexpert.models.specs import ATTENTION_IN, ATTENTION_OUT
from sparsexpert.models.structure import Block, Matrix


def _attention_factors(block: Block, inputs: Sequence[Tensor], out: Tensor) -> list[Tensor]:
    """v takes the column norms of the output matrix, summed over the heads of its group.

    q and k follow the authors' released code: the partner's norm over one head's rows for each input column (k's group
    for q; the group's q heads for k).
    """
    heads, interleaved = block.config.num_attention_heads, family_of(block.config).fused_qkv == "interleaved"
    size = out.shape[1] // heads
    groups = (sum(map(len, inputs)) // size - heads) // 2
    if interleaved:
        q, k, _ = inputs[0].unflatten(0, (heads, 3, size)).unbind(1)
    else:
        q, k, _ = inputs if inputs[1:] else inputs[0].split([heads * size, groups * size, groups * size])

    def by_group(weight: Tensor) -> Tensor:
        return weight.reshape(groups, -1, weight.shape[-1]).square().sum(1)

    factors = [
        by_group(k).repeat_interleave(heads // groups * size, 0),
        by_group(q).repeat_interleave(size, 0),
        out.square().sum(0).view(groups, -1, size).sum(1).view(-1, 1).expand(-1, q.shape[-1]),
    ]
    if interleaved:
        return [torch.stack([part.unflatten(0, (heads, size)) for part in factors], 1).flatten(0, 2)]
    return factors if inputs[1:] else [torch.cat(factors)]


def downstream_factors(block: Block, weights: Mapping[Matrix, Tensor]) -> dict[Matrix, Tensor]:
    """Given a block's (out, in) weights, return for each a factor that broadcasts against it.

    gate and up take down's column norms, and the attention output the mean of gate's and up's. Other matrices get one.
    """
    factors, entering = {matrix: weight.new_ones(1, 1) for matrix, weight in weights.items()}, []
    for first, last in block.mlps:
        channels, inputs = weights[last.matrices[0]].square().sum(0)[:, None], [weights[m] for m in first.matrices]
        branches = sum(map(len, inputs)) // len(channels)
        entering.append(torch.stack([weight.square().sum(0) for weight in inputs]).sum(0)[:, None] / branches)
        if first.is_routed and block.mixture and block.mixture.interleaved:
            channels = channels.repeat_interleave(branches, 0)
        factors |= {matrix: channels.repeat(len(weights[matrix]) // len(channels), 1) for matrix in first.matrices}
    for first, last in zip(block.with_role(ATTENTION_IN), block.with_role(ATTENTION_OUT), strict=True):
        found = _attention_factors(block, [weights[matrix] for matrix in first.matrices], weights[last.matrices[0]])
        factors |= zip(first.matrices, found, strict=True)
        fitting = [norms for norms in entering if len(norms) == len(last.matrices[0].weight)]
        factors |= {last.matrices[0]: torch.stack(fitting).mean(0)} if fitting else {}
    return factors
