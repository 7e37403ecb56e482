"""Choosing which weights stay. True always means kept, and counts are exact whatever the ties."""

import numpy as np
import torch
from torch import Tensor

from sparsexpert.schemes.patterns import Pattern


def take(values: Tensor, indices: Tensor) -> Tensor:
    """Index the flattened `values` as `Tensor.take` does, with indices of any integer type."""
    return values.flatten().index_select(0, indices.flatten()).view_as(indices)


def kth_smallest(values: Tensor, k: int) -> Tensor:
    """Return the k-th smallest (from 1) along the last dimension, which is kept with size 1."""
    if values.is_cpu:  # numpy's vectorised selection is several times faster than torch's
        return torch.from_numpy(np.partition(values.numpy(), k - 1, axis=-1)[..., k - 1 : k].copy())
    return values.sort().values[..., k - 1 : k]


def drop_lowest(scores: Tensor, count: int) -> Tensor:
    """Remove exactly `count` entries from each row of a 2-D score; among equals, the earliest go."""
    if count == 0:
        return torch.ones_like(scores, dtype=torch.bool)
    threshold = kth_smallest(scores, count)
    kept = scores > threshold
    if scores.is_cpu and int(kept.count_nonzero()) == scores.numel() - count * len(scores):
        return kept  # no ties; elsewhere the question would cost a synchronisation
    tied = scores == threshold
    return kept | (tied & (tied.cumsum(-1) > count - (scores < threshold).sum(-1, keepdim=True)))


def keep_in_groups(scores: Tensor, keep: int, group: int) -> Tensor:
    """Keep the `keep` highest of every `group` neighbours along the last dimension."""
    if group > 16:
        return drop_lowest(scores.reshape(-1, group), group - keep).view(scores.shape)
    # Comparing all pairs, one long vector at a time, beats sorting millions of tiny groups.
    members = scores.reshape(-1, group).T.contiguous()
    beaten = torch.zeros_like(members)
    won = torch.empty_like(members[0])
    for later in range(group):
        for earlier in range(later):
            torch.ge(members[later], members[earlier], out=won)
            beaten[later] += won
            beaten[earlier] -= won
        beaten[later] += group - 1 - later
    return (beaten >= group - keep).T.reshape(scores.shape)


def select(scores: Tensor, pattern: Pattern, within_rows: bool = False) -> Tensor:
    """Return the mask of an (out, in) score, comparing across the matrix or within each output row.

    Where the count does not divide among the rows, the rows with the weakest next candidate lose one more.
    """
    if pattern.group:
        return keep_in_groups(scores, pattern.keep, pattern.group)
    zeros = pattern.zeros(scores.numel())
    if not within_rows:
        return drop_lowest(scores.reshape(1, -1), zeros).view(scores.shape)
    each, extra = divmod(zeros, len(scores))
    mask = drop_lowest(scores, each)
    if extra:
        weakest, column = scores.masked_fill(~mask, torch.inf).min(1)
        mask.scatter_(1, column[:, None], drop_lowest(weakest[None], extra).T)
    return mask


def cast_masked(weight: Tensor, mask: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast a weight so that its zeros are exactly the mask's.

    A kept weight that is zero, or rounds to it, becomes the smallest normal number: a saved model's mask can then be
    read from its weights.
    """
    cast = weight.to(dtype) * mask
    return cast.add_(mask ^ cast.bool(), alpha=torch.finfo(dtype).tiny)


def cast_keeping_zeros(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast a parameter; in a matrix, no weight rounds to zero."""
    cast = weight.to(dtype)
    is_exact = dtype == weight.dtype or dtype.itemsize > weight.itemsize
    if is_exact or weight.ndim < 2 or (weight.is_cpu and cast.count_nonzero() == weight.count_nonzero()):
        return cast
    return cast_masked(weight, weight.bool(), dtype)
