"""Accumulators that add up over batches and over domains. Sums are float32, whatever the model's type."""

from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from sparsexpert import distributed
from sparsexpert.compat import bfloat16_products, cpu_has_bfloat16

_STRIP, _WIDEST_STRIP = 192, 512


def _add_upper_triangle(rows: Tensor, total: Tensor) -> None:
    """Add the upper triangle of rowsᵀ·rows to `total`, in strips, which skips much of the mirror half.

    On a CPU, bfloat16 rows are multiplied as they are and summed in float32, which is exact and twice as fast.
    """
    if rows.is_cuda and rows.element_size() == 2:  # the same, on tensor cores
        total += torch.mm(rows.T, rows, out_dtype=torch.float32)
        return
    exact = rows.dtype == torch.bfloat16 and rows.is_cpu and cpu_has_bfloat16()
    strips = [
        strip.float().contiguous() for strip in rows.split(min(_WIDEST_STRIP, max(_STRIP, rows.shape[1] // 4)), 1)
    ]
    width = strips[0].shape[1]
    with bfloat16_products() if exact else nullcontext():
        for row, left in enumerate(strips):
            for column, right in enumerate(strips[row:], row):
                tile = total[row * width : (row + 1) * width, column * width : (column + 1) * width]
                tile += left.T @ right


def _mirrored(upper: Tensor) -> Tensor:
    """Copy the upper triangle to the lower one, in place and a strip at a time."""
    upper.triu_()
    for first in range(0, len(upper), _WIDEST_STRIP):
        strip = slice(first, first + _WIDEST_STRIP)
        upper[first:, strip] += upper[strip, first:].triu(1).T
    return upper


def to_triangle(symmetric: Tensor) -> Tensor:
    """Return the upper triangle of a matrix on the CPU, row after row."""
    return torch.from_numpy(symmetric.numpy()[~np.tri(len(symmetric), k=-1, dtype=bool)])


def from_triangle(flat: Tensor, size: int) -> Tensor:
    """Return the symmetric (size, size) matrix whose upper triangle `to_triangle` flattened."""
    upper = torch.zeros(size, size)
    upper.numpy()[~np.tri(size, k=-1, dtype=bool)] = flat.numpy()
    return _mirrored(upper)


class SecondMoment:
    """A running Hessian or Fisher matrix: XᵀX over (tokens, channels) rows X if `full`, else only its diagonal."""

    def __init__(self, channels: int, full: bool, device: torch.device) -> None:
        self._sum = torch.zeros((channels,) * (1 + full), device=device)
        self._count = 0

    def add(self, rows: Tensor) -> None:
        """Add (tokens, channels) rows."""
        self._count += len(rows)
        if self._sum.ndim == 2:
            _add_upper_triangle(rows, self._sum)
        else:
            self._sum += rows.to(torch.float32, copy=True).square_().sum(0)

    def all_reduce_count(self) -> int:
        """Return how many rows all processes have added."""
        return int(distributed.all_reduce(torch.tensor(self._count)))

    def all_reduce(self) -> Tensor:
        """Return the sum over all processes. Call it once."""
        distributed.all_reduce(self._sum)
        return _mirrored(self._sum) if self._sum.ndim == 2 else self._sum
