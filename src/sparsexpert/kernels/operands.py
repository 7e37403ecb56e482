"""What products with a packed matrix share on every device."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from sparsexpert.kernels.layout import layout_arrays
from sparsexpert.schemes.packed import Packed
from sparsexpert.schemes.tile_kinds import GROUP_SIZE, MIXED, TILE_ROWS


class Layout(NamedTuple):
    """What a kernel needs beside a matrix's bytes. It follows from them, and so is not stored."""

    #: (bands + 1, BAND_FIELDS) int64.
    bands: Tensor
    #: The index and the scale of each sorted row and then of each sorted column, both padded to whole tiles.
    order: Tensor
    scales: Tensor
    #: For each outlier: 8 · its column + its row within the band, and its float32 value.
    positions: Tensor
    outliers: Tensor

    @classmethod
    def of(cls, packed: Packed) -> Layout:
        """Return the layout of a matrix with offsets into its kinds and its values."""
        return cls(*map(torch.from_numpy, layout_arrays(packed, 0, 0)))


class BaseOperand(ABC):
    """A packed matrix and its bias, laid out for one device's kernels."""

    #: Up to this many tokens are multiplied with the tiles; more go through the dense product.
    few: int
    #: How many weights are unpacked at a time for that.
    unpacked_at_once: int

    def __init__(self, packed: Packed, layout: Layout, bias: Tensor | None, device: torch.device) -> None:
        if bias is not None and bias.shape != (packed.rows,):
            raise ValueError("the size of its bias is wrong")
        self.shape, self.device, self.groups = (packed.rows, packed.columns), device, packed.groups
        self.bias = None if bias is None else bias.detach().to(device, torch.float32).contiguous()
        self.layout, self._is_sorted = Layout(*(part.to(device) for part in layout)), packed.kind == MIXED
        self._columns = self.layout.order[-GROUP_SIZE * self.groups :][: packed.columns]
        #: Where each row and each column lies once they are sorted.
        self._places = [order.argsort().int() for order in (self.layout.order[: packed.rows], self._columns)]

    @abstractmethod
    def unpack_bands(self, bands: Tensor, dtype: torch.dtype) -> Tensor:
        """Return (len(bands), 8, padded columns): these bands of the sorted matrix, with their scales applied."""

    @abstractmethod
    def times_few(self, x: Tensor) -> Tensor:
        """Return x·Wᵀ + bias for at most `few` tokens, straight from the tiles."""

    @property
    def _bands_at_once(self) -> int:
        return max(1, self.unpacked_at_once // (TILE_ROWS * GROUP_SIZE * self.groups))

    def _reordered(self, matrix: Tensor, columns: Tensor) -> Tensor:
        return (
            matrix.gather(1, columns.long().expand(len(matrix), -1)) if self._is_sorted else matrix[:, : len(columns)]
        )

    def rows(self, indices: Tensor, dtype: torch.dtype) -> Tensor:
        """Return the rows at `indices`, unpacked to (len(indices), columns)."""
        found = [
            self.unpack_bands(places // TILE_ROWS, dtype)[
                torch.arange(len(places), device=self.device), places % TILE_ROWS
            ]
            for places in self._places[0].index_select(0, indices).long().split(self._bands_at_once)
        ]
        return self._reordered(torch.cat(found), self._places[1])

    def times(self, x: Tensor) -> Tensor:
        """Return x·Wᵀ + bias for (tokens, columns), in x's type."""
        if x.shape[1] != self.shape[1]:
            raise ValueError(f"the input has {x.shape[1]} columns, and the matrix {self.shape[1]}")
        return self.times_few(x) if len(x) <= self.few else self._times_many(x)

    def _times_many(self, x: Tensor) -> Tensor:
        """Multiply by dense products in the sorted order, unpacking some bands at a time."""
        x, bands = self._reordered(x, self._columns), torch.arange(len(self.layout.bands) - 1, device=self.device)
        parts = [
            linear(x, self.unpack_bands(some, x.dtype).flatten(0, 1)[:, : self.shape[1]])
            for some in bands.split(self._bands_at_once)
        ]
        out = self._reordered(torch.cat(parts, 1) if parts[1:] else parts[0], self._places[0]).contiguous()
        return out if self.bias is None else out.add_(self.bias)
