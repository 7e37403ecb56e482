"""The CPU kernels, for torch's tensors."""

import sys
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsexpert.kernels.cpu_matrix import CpuMatrix
from sparsexpert.kernels.emitter import path
from sparsexpert.kernels.operands import BaseOperand, Layout
from sparsexpert.schemes.packed import Packed
from sparsexpert.schemes.tile_kinds import MIXED


def as_array(tensor: Tensor) -> np.ndarray:
    """Return a NumPy view of a tensor; bfloat16 is viewed as int16."""
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


class CpuOperand(BaseOperand):
    """A `CpuMatrix` in a torch model."""

    few, unpacked_at_once = 8, 2**22

    def __init__(self, packed: Packed, bias: Tensor | None = None) -> None:
        self.packed, self.matrix = packed, CpuMatrix(packed, None if bias is None else bias.detach().float().numpy())
        super().__init__(packed, Layout(*map(torch.from_numpy, self.matrix.layout)), bias, torch.device("cpu"))
        if packed.kind == MIXED and path() != "portable":  # int8 products outrun torch's floats
            self.few = sys.maxsize

    def __reduce__(self) -> tuple[Any, ...]:
        return CpuOperand, (replace(self.packed), self.bias)  # a copy must keep neither addresses nor cached views

    def unpack_bands(self, bands: Tensor, dtype: torch.dtype) -> Tensor:
        """Return (len(bands), 8, padded columns): these bands of the sorted matrix, with their scales applied."""
        if dtype == torch.bfloat16:
            return torch.from_numpy(self.matrix.unpack_bands(bands.numpy(), np.int16)).view(dtype)
        return torch.from_numpy(self.matrix.unpack_bands(bands.numpy())).to(dtype)

    def times_few(self, x: Tensor) -> Tensor:
        """Return x·Wᵀ + bias for (tokens, columns), straight from the tiles."""
        return torch.from_numpy(self.matrix.times(x.float().contiguous().numpy())).to(x.dtype)
