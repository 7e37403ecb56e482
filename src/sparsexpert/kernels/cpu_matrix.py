"""A packed matrix laid out for the CPU kernels, in NumPy."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from sparsexpert.kernels.jit import threads
from sparsexpert.kernels.layout import layout_arrays
from sparsexpert.kernels.products import multiply, product_functions, unpack, unpacking_function
from sparsexpert.schemes.streams import Streams
from sparsexpert.schemes.tile_kinds import GROUP_SIZE, MIXED, TILE_ROWS

_ROWS_AT_ONCE = 32


class CpuMatrix:
    """A matrix and its float32 bias. It keeps alive all that `fields` points to."""

    def __init__(self, packed: Streams, bias: np.ndarray | None = None) -> None:
        if bias is not None and bias.shape != (packed.rows,):
            raise ValueError("the size of its bias is wrong")
        self.packed, self.shape, is_mixed = packed, (packed.rows, packed.columns), packed.kind == MIXED
        self.layout = layout_arrays(packed, packed.kinds.ctypes.data, packed.array.ctypes.data)
        self.bias = None if bias is None else np.ascontiguousarray(bias, np.float32)
        addresses = [0 if array is None else array.ctypes.data for array in (*self.layout, self.bias)]
        self.fields = np.array(
            [[packed.rows, packed.groups, is_mixed, *addresses, *product_functions(is_mixed)]], np.int64
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return CpuMatrix, (replace(self.packed), self.bias)  # a copy must keep neither addresses nor cached views

    def times(self, x: np.ndarray) -> np.ndarray:
        """Return x·Wᵀ + bias for contiguous float32 (tokens, columns)."""
        out = np.empty((len(x), self.shape[0]), np.float32)
        with threads() as parts:
            multiply(self.fields, x, out, parts)
        return out

    def unpack_bands(self, bands: np.ndarray, dtype: Any = np.float32) -> np.ndarray:
        """Return (len(bands), 8, padded columns) of the sorted matrix, in float32 or as the int16 bits of bfloat16."""
        bands = np.ascontiguousarray(bands, np.int64)
        out = np.empty((len(bands), TILE_ROWS, self.packed.groups * GROUP_SIZE), dtype)
        addresses = self.fields.ctypes.data, bands.ctypes.data, len(bands), out.ctypes.data
        with threads() as parts:
            unpack(unpacking_function(), *addresses, out.itemsize, parts)
        return out

    @cached_property
    def _places(self) -> list[np.ndarray]:
        """Where each row and each column lies once they are sorted."""
        (rows, columns), order = self.shape, self.layout[1]
        return [part.argsort() for part in (order[:rows], order[-GROUP_SIZE * self.packed.groups :][:columns])]

    def rows(self, indices: np.ndarray) -> np.ndarray:
        """Return the rows at `indices`, unpacked to float32."""
        places, out = self._places[0][indices], np.empty((len(indices), self.shape[1]), np.float32)
        for first in range(0, len(places), _ROWS_AT_ONCE):
            bands, within = np.divmod(places[first : first + _ROWS_AT_ONCE], TILE_ROWS)
            out[first : first + len(bands)] = self.unpack_bands(bands)[np.arange(len(bands)), within][
                :, self._places[1]
            ]
        return out
