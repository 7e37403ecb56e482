"""A matrix as it is stored and multiplied. docs/packed-format.md has the layout, and this is its plain reference."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from sparsexpert.schemes.streams import PADDING, Streams, exclusive_sum, from_nibbles, padded_shape
from sparsexpert.schemes.tile_kinds import (
    GROUP_SIZE,
    HAS_BITMAP,
    MIXED,
    PLANE,
    PLANES,
    STREAMED_BITS,
    TILE_KINDS,
    TILE_ROWS,
    TileKind,
)
from sparsexpert.schemes.tiles import Axis, TileCodes

_TILE = TILE_ROWS * GROUP_SIZE


def in_groups(matrix: Tensor) -> Tensor:
    """Return (rows, groups, GROUP_SIZE), with zeros after the last column."""
    return pad(matrix, (0, -matrix.shape[1] % GROUP_SIZE)).unflatten(1, (-1, GROUP_SIZE))


def _by_tile(matrix: Tensor, groups: int) -> np.ndarray:
    """Return (tiles, 8 rows, entries) from a matrix of whole tiles."""
    bands = matrix.cpu().numpy().reshape(len(matrix) // TILE_ROWS, TILE_ROWS, groups, -1)
    return bands.swapaxes(1, 2).reshape(-1, TILE_ROWS, bands.shape[3])


def _by_row(tiles: np.ndarray, groups: int) -> Tensor:
    """Undo `_by_tile`."""
    bands = tiles.reshape(len(tiles) // groups, groups, TILE_ROWS, -1)
    return torch.from_numpy(bands.swapaxes(1, 2).reshape(len(bands) * TILE_ROWS, -1))


def _by_eighth(codes: Tensor) -> Tensor:
    """Return a (bands, groups, 8 eighths, 8 rows, 8 columns) view. A plane's byte holds one column of each eighth."""
    return codes.view(len(codes) // TILE_ROWS, TILE_ROWS, -1, 8, 8).permute(0, 2, 3, 1, 4)


def _tiles_by_kind(kinds: np.ndarray, device: torch.device) -> Iterator[tuple[TileKind, Tensor, Tensor]]:
    """Yield each kind that is there, with the indices of its tiles and of their first planes."""
    firsts = exclusive_sum(PLANES[kinds])
    for number, kind in enumerate(TILE_KINDS):
        if len(own := np.flatnonzero(kinds == number)):
            yield kind, torch.from_numpy(own).to(device), torch.from_numpy(firsts[own]).to(device)


def _nibbles(values: np.ndarray) -> np.ndarray:
    values = np.pad(values.astype(np.uint8), (0, len(values) % 2))
    return values[::2] | values[1::2] << 4


def _axis_bytes(axis: Axis) -> np.ndarray:
    header = np.array([axis.offset, axis.per_octave], "<i2").view(np.uint8)
    return np.concatenate([header, axis.ranks.cpu().numpy(), axis.exponents.cpu().numpy()])


def _streamed(kinds: np.ndarray, codes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the tiles with a bitmap, their codes, and which of (tiles, rows, bits of a code, columns) are streamed."""
    own = np.flatnonzero(HAS_BITMAP[kinds])
    bits = STREAMED_BITS[kinds[own]]
    tiles, used = (torch.from_numpy(a).to(codes.device) for a in (own, np.arange(bits.max(initial=0)) < bits[:, None]))
    sparse = codes.index_select(0, tiles).view(-1, 8, TILE_ROWS, 8).permute(0, 2, 3, 1).reshape(-1, TILE_ROWS, 1, 64)
    return tiles, sparse, (sparse & 1).view(torch.bool) & used[:, None, :, None]


@dataclass(frozen=True, eq=False)
class Packed(Streams):
    """A stored matrix whose bytes are a tensor on the CPU."""

    values: Tensor

    @cached_property
    def array(self) -> np.ndarray:
        """A view of the bytes."""
        if (self.values.dtype, self.values.device.type) != (torch.uint8, "cpu"):
            raise ValueError("the type of its values is wrong")
        return self.values.numpy()

    def axis(self, name: str) -> Axis:
        """Return the order and scales of the "rows" or the "columns"."""
        ranks, exponents, *grid = self.axis_fields(name)
        return Axis(torch.from_numpy(ranks), torch.from_numpy(exponents), *grid)

    @property
    def axes(self) -> tuple[Axis, Axis]:
        """Copies of the rows' and the columns' order and scales, which do not keep the matrix in memory."""
        rows, columns = (
            a._replace(ranks=a.ranks.clone(), exponents=a.exponents.clone())
            for a in map(self.axis, ("rows", "columns"))
        )
        return rows, columns

    def rescaled(self, rows: Axis, columns: Axis) -> Packed:
        """Return a mixed matrix with other scales. Its size is the same."""
        streams = self.streams | {"rows": _axis_bytes(rows), "columns": _axis_bytes(columns)}
        return replace(self, values=torch.from_numpy(np.concatenate(list(streams.values()))))

    def outlier_list(self) -> tuple[Tensor, Tensor]:
        """Return the outliers' int64 positions and bfloat16 values."""
        positions, values = self.streams["positions"].view("<u4"), self.streams["outliers"].view("<i2")
        return torch.from_numpy(positions.astype(np.int64)), torch.from_numpy(values.copy()).view(torch.bfloat16)

    def unpack(self, device: torch.device | str = "cpu") -> Tensor:
        """Return the (rows, columns) matrix: in its own type at 16 bits, else in float32."""
        if self.kind == MIXED:
            return self.tile_codes(torch.device(device)).dequantize()
        return self._unpack_plain().to(device)

    def _unpack_plain(self) -> Tensor:
        tiles, sparse = self.streams["codes"].view("i1" if self.kind == "int8" else "<i2"), HAS_BITMAP[self.kinds] > 0
        if sparse.any():
            stored = np.ones((len(sparse), _TILE), bool)
            stored[sparse] = np.unpackbits(self.streams["planes"], bitorder="little").view(bool).reshape(-1, _TILE)
            stream, tiles = tiles, np.zeros(stored.size, tiles.dtype)
            tiles[np.flatnonzero(stored)] = stream
        matrix = _by_row(tiles.reshape(-1, _TILE), self.groups).view(getattr(torch, self.kind))
        if self.kind == "int8":
            scales = _by_row(self.streams["scales"].view("<i2").reshape(-1, TILE_ROWS), self.groups)
            matrix = (in_groups(matrix) * scales.view(torch.bfloat16).float()[..., None]).flatten(1)
        return matrix[: self.rows, : self.columns].clone(memory_format=torch.contiguous_format)

    def tile_codes(self, device: torch.device) -> TileCodes:
        """Undo `pack_mixed`, on a device."""
        kinds, planes = self.kinds, torch.from_numpy(self.streams["planes"]).view(-1, PLANE).to(device)
        codes = torch.empty(len(kinds), 8, PLANE, dtype=torch.uint8, device=device)
        for kind, tiles, first in _tiles_by_kind(kinds, device):
            own = [planes.index_select(0, first + plane) for plane in range(sum(kind.fields))]
            found = codes.new_zeros(8, len(first), PLANE)
            for eighth, plane, place, low, width in kind.field_places:
                found[eighth] |= (own[plane] >> place & 2**width - 1) << low
            codes[tiles] = found.transpose(0, 1)
        tiles, sparse, stored = _streamed(kinds, codes)
        stream = torch.from_numpy(np.unpackbits(self.streams["codes"], bitorder="little")).to(device)
        for bit, part in enumerate(codes.new_zeros(stored.shape).masked_scatter_(stored, stream).unbind(2), 1):
            sparse[:, :, 0] |= part << bit
        codes[tiles] = sparse.view(-1, PLANE, 8).mT
        matrix = codes.new_empty(padded_shape(self.rows, self.columns))
        _by_eighth(matrix).copy_(codes.view(-1, self.groups, 8, TILE_ROWS, 8))
        scales = np.zeros((len(kinds), TILE_ROWS), np.uint8)
        scales[kinds > 0] = from_nibbles(self.streams["scales"]).reshape(-1, TILE_ROWS)
        rows, columns = (Axis(a.ranks.to(device), a.exponents.to(device), *a[2:]) for a in self.axes)
        parts = torch.from_numpy(kinds).view(-1, self.groups), _by_row(scales, self.groups), matrix
        return TileCodes(rows, columns, *(part.to(device) for part in (*parts, *self.outlier_list())))


def _joined(kinds: np.ndarray, *streams: np.ndarray) -> Tensor:
    parts = *streams, np.zeros(PADDING, np.uint8), _nibbles(kinds)
    return torch.from_numpy(np.concatenate([part.ravel().view(np.uint8) for part in parts]))


def pack_mixed(tiles: TileCodes) -> Packed:
    """Return a matrix of mixed tiles as it is stored. Most of the work is done on its device."""
    kinds, groups = tiles.kinds.cpu().numpy().ravel(), tiles.kinds.shape[1]
    codes = _by_eighth(tiles.codes.contiguous()).reshape(-1, 8, PLANE)
    planes = codes.new_empty(PLANES[kinds].sum(), PLANE)
    for kind, own, first in _tiles_by_kind(kinds, codes.device):
        chosen, found = codes.index_select(0, own), codes.new_zeros(sum(kind.fields), len(own), PLANE)
        for eighth, plane, place, low, width in kind.field_places:
            found[plane] |= (chosen[:, eighth] >> low & 2**width - 1) << place
        for plane, part in enumerate(found):
            planes[first + plane] = part
    _, sparse, stored = _streamed(kinds, codes)
    bits = sparse >> torch.arange(1, stored.shape[2] + 1, device=codes.device).byte()[:, None] & 1
    stream = bits.numpy()[stored.numpy()] if bits.is_cpu else bits[stored].cpu().numpy()  # NumPy's is faster
    values = _joined(
        kinds,
        planes.cpu().numpy(),
        np.packbits(stream, bitorder="little"),
        _nibbles(_by_tile(tiles.scales, groups)[kinds > 0].ravel()),
        tiles.outlier_positions.cpu().numpy().astype("<u4"),
        tiles.outlier_values.cpu().view(torch.int16).numpy(),
        _axis_bytes(tiles.rows),
        _axis_bytes(tiles.columns),
    )
    return Packed(MIXED, len(tiles.rows.ranks), len(tiles.columns.ranks), len(tiles.outlier_values), values)


def pack_plain(codes: Tensor, scales: Tensor | None = None) -> Packed:
    """Pack (out, in) 16-bit weights, or int8 codes with their (out, groups) bfloat16 scales.

    A tile has a bitmap where that makes it smaller.
    """
    (rows, columns), (height, width), bits = codes.shape, padded_shape(*codes.shape), 8 * codes.itemsize
    integers = pad(codes.view(torch.int16) if bits == 16 else codes, (0, width - columns, 0, height - rows))
    tiles = _by_tile(integers, width // GROUP_SIZE).reshape(-1, _TILE)
    stored = (tiles & 0x7FFF if bits == 16 else tiles) != 0  # −0 is a zero too
    bitmaps = np.packbits(stored, 1, "little")
    sparse = (_TILE - np.bitwise_count(bitmaps.view(np.uint64)).sum(1, np.int64)) * bits > _TILE
    stored[~sparse] = True
    streams = [bitmaps[sparse], np.compress(stored.ravel(), tiles) if sparse.any() else tiles]
    if scales is not None:
        streams.append(_by_tile(pad(scales.view(torch.int16), (0, 0, 0, height - rows)), width // GROUP_SIZE))
    return Packed(str(codes.dtype).removeprefix("torch."), rows, columns, 0, _joined(sparse, *streams))
