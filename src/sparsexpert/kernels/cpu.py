"""A packed matrix laid out for the CPU kernels."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsexpert.kernels.jit import threads
from sparsexpert.kernels.operands import BaseOperand, Layout
from sparsexpert.kernels.products import multiply, product_function, unpack, unpacking_function
from sparsexpert.schemes.packed import Packed
from sparsexpert.schemes.tile_kinds import GROUP_SIZE, MIXED, TILE_ROWS


def as_array(tensor: Tensor) -> np.ndarray:
    """Return a NumPy view of a tensor; bfloat16 is viewed as int16."""
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


class CpuOperand(BaseOperand):
    """It keeps alive all that `fields` points to."""

    few, unpacked_at_once = 8, 2**22

    def __init__(self, packed: Packed, bias: Tensor | None = None) -> None:
        layout = Layout.of(packed, packed.kinds.ctypes.data, packed.values.data_ptr())
        super().__init__(packed, layout, bias, torch.device("cpu"))
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in (*self.layout, self.bias)]
        self.packed = packed
        self.fields = np.array(
            [[packed.rows, self.groups, packed.kind == MIXED, *addresses, product_function()]], np.int64
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return CpuOperand, (replace(self.packed), self.bias)  # a copy must keep neither addresses nor cached views

    def unpack_bands(self, bands: Tensor, dtype: torch.dtype) -> Tensor:
        """Return (len(bands), 8, padded columns): these bands of the sorted matrix, with their scales applied."""
        bands, written = bands.long().contiguous(), dtype if dtype == torch.bfloat16 else torch.float32
        out = torch.empty(len(bands), TILE_ROWS, self.groups * GROUP_SIZE, dtype=written)
        with threads() as parts:
            unpack(
                unpacking_function(),
                self.fields.ctypes.data,
                bands.data_ptr(),
                len(bands),
                out.data_ptr(),
                out.itemsize,
                parts,
            )
        return out.to(dtype)

    def times_few(self, x: Tensor) -> Tensor:
        """Return x·Wᵀ + bias for (tokens, columns), straight from the tiles."""
        out = np.empty((len(x), self.shape[0]), np.float32)
        with threads() as parts:
            multiply(self.fields, x.float().contiguous().numpy(), out, parts)
        return torch.from_numpy(out).to(x.dtype)
