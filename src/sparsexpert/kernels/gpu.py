"""A packed matrix laid out for the Triton kernels."""

import torch
from torch import Tensor

from sparsexpert.kernels.gpu_mixed import MixedProducts
from sparsexpert.kernels.gpu_plain import PlainProducts
from sparsexpert.kernels.operands import BaseOperand, Layout
from sparsexpert.schemes.packed import Packed
from sparsexpert.schemes.tile_kinds import GROUP_SIZE, MIXED, TILE_ROWS


class GpuOperand(BaseOperand):
    """It keeps nothing of the matrix on the host."""

    unpacked_at_once = 2**26

    def __init__(self, packed: Packed, bias: Tensor | None = None, *, device: torch.device) -> None:
        super().__init__(packed, Layout.of(packed), bias, device)
        self._products = (
            MixedProducts(packed, self.layout, self.bias)
            if packed.kind == MIXED
            else PlainProducts(packed, self.bias, device)
        )
        self.few = self._products.few

    def unpack_bands(self, bands: Tensor, dtype: torch.dtype) -> Tensor:
        """Return (len(bands), 8, padded columns): these bands of the sorted matrix, with their scales applied."""
        out = torch.empty(len(bands), TILE_ROWS, self.groups * GROUP_SIZE, dtype=dtype, device=self.device)
        self._products.unpack(bands.long().contiguous(), out)
        return out

    def times_few(self, x: Tensor) -> Tensor:
        """Return x·Wᵀ + bias for (tokens, columns), straight from the tiles."""
        out = x.new_empty(len(x), self.shape[0])
        self._products.multiply(x.contiguous(), out)
        return out
