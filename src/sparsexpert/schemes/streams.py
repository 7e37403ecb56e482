"""The bytes of a packed matrix: its streams, and the checks on them. This needs no torch."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from sparsexpert.schemes.tile_kinds import (
    GROUP_SIZE,
    HAS_BITMAP,
    MATRIX_KINDS,
    MIXED,
    PLANE,
    PLANES,
    SCALE_BYTES,
    STREAMED_BITS,
    TILE_ROWS,
)

#: Bytes after the last stream, since kernels load whole vectors.
PADDING = 64
#: An axis begins with its offset and its steps to an octave, as int16.
AXIS_HEADER = 4


def padded_shape(rows: int, columns: int) -> tuple[int, int]:
    """Return the shape of the whole tiles that hold a matrix."""
    return rows + -rows % TILE_ROWS, columns + -columns % GROUP_SIZE


def least_bytes(rows: int, columns: int, is_sorted: bool = True) -> int:
    """Return the size of a matrix without its tiles. Only mixed matrices are sorted."""
    height, width = padded_shape(rows, columns)
    return (height * width // (8 * PLANE) + 1) // 2 + (2 * (rows + columns) + 2 * AXIS_HEADER) * is_sorted + PADDING


def exclusive_sum(counts: np.ndarray) -> np.ndarray:
    """Return the sum of the counts before each."""
    return np.cumsum(counts) - counts


def from_nibbles(stream: np.ndarray) -> np.ndarray:
    """Return the low and then the high half of each byte."""
    return np.stack([stream & 15, stream >> 4], 1).ravel()


def from_bfloat16(bits: np.ndarray) -> np.ndarray:
    """Return as float32 the bfloat16 numbers with these bytes."""
    return (bits.view("<u2").astype(np.uint32) << 16).view(np.float32)


@dataclass(frozen=True, eq=False)
class Streams:
    """A stored matrix. Making one checks every size and position, so that no kernel can read outside `values`."""

    #: A key of MATRIX_KINDS.
    kind: str
    rows: int
    columns: int
    outliers: int
    #: Bytes.
    values: Any

    @cached_property
    def array(self) -> np.ndarray:
        """A view of the bytes."""
        return self.values

    def __post_init__(self) -> None:
        sizes, values = (self.rows, self.columns, self.outliers + 1), self.array
        if self.kind not in MATRIX_KINDS or not all(type(size) is int and size > 0 for size in sizes):
            raise ValueError("its kind or shape is not valid")
        if self.outliers and self.kind != MIXED:
            raise ValueError("its kind has no outliers")
        if (values.dtype, values.ndim, values.flags.c_contiguous) != (np.uint8, 1, True):
            raise ValueError("the type of its values is wrong")
        least = least_bytes(self.rows, self.columns, self.kind == MIXED)
        if len(values) < least or self.kinds.max() >= MATRIX_KINDS[self.kind].stop:
            raise ValueError("its values are too few, or name a kind of tile that does not exist")
        positions, (height, width) = self.streams["positions"].view("<u4"), padded_shape(self.rows, self.columns)
        if (positions[1:] <= positions[:-1]).any() or (positions.astype(np.int64) >= height * width).any():
            raise ValueError("its outliers are out of order, or outside it")
        if min(self.axis_fields(name)[3] for name in ("rows", "columns")) < 1:
            raise ValueError("the grid of its scales is not valid")

    @property
    def description(self) -> dict[str, int | str]:
        """What a file's header says of it."""
        return {"kind": self.kind, "rows": self.rows, "columns": self.columns, "outliers": self.outliers}

    @property
    def groups(self) -> int:
        """The number of tiles in a band of 8 rows."""
        return -(-self.columns // GROUP_SIZE)

    @cached_property
    def kinds(self) -> np.ndarray:
        """Each tile's index into ALL_KINDS, a band after another."""
        count = -(-self.rows // TILE_ROWS) * self.groups
        return from_nibbles(self.array[-((count + 1) // 2) :])[:count] + MATRIX_KINDS[self.kind].start

    def tile_sizes(self) -> np.ndarray:
        """Return (3, tiles): each tile's bytes of planes, its bytes of scales, and its bits in the stream of codes."""
        planes, stored, sparse = PLANES[self.kinds], np.full(len(self.kinds), 8 * PLANE), HAS_BITMAP[self.kinds] > 0
        if PLANE * planes.sum() > len(self.array):
            raise ValueError("the size of its values is wrong")
        bitmaps = self.array[: PLANE * planes.sum()].reshape(-1, PLANE)[exclusive_sum(planes)[sparse]]
        stored[sparse] = np.bitwise_count(bitmaps.view(np.uint64)).sum(1, np.int64)
        return np.stack([PLANE * planes, SCALE_BYTES[self.kinds], STREAMED_BITS[self.kinds] * stored])

    @cached_property
    def band_sizes(self) -> np.ndarray:
        """(3, bands): the sums of `tile_sizes`."""
        return self.tile_sizes().reshape(3, -1, self.groups).sum(2)

    @cached_property
    def streams(self) -> dict[str, np.ndarray]:
        """The parts of `values`, by name. No offset is stored, so none can be wrong."""
        planes, scales, bits = self.band_sizes.sum(1).tolist()
        sizes = {"planes": planes, "codes": (bits + 7) // 8, "scales": scales}
        sizes |= {"positions": 4 * self.outliers, "outliers": 2 * self.outliers}
        sizes |= {name: (AXIS_HEADER + 2 * getattr(self, name)) * (self.kind == MIXED) for name in ("rows", "columns")}
        sizes |= {"padding": PADDING, "kinds": (len(self.kinds) + 1) // 2}
        if sum(sizes.values()) != len(self.array):
            raise ValueError("the size of its values is wrong")
        return dict(zip(sizes, np.split(self.array, np.cumsum(list(sizes.values()))[:-1]), strict=True))

    def axis_fields(self, name: str) -> tuple[np.ndarray, np.ndarray, int, int]:
        """Return the fields of the `Axis` of the "rows" or the "columns"."""
        if self.kind != MIXED:
            return np.zeros(getattr(self, name), np.uint8), np.zeros(getattr(self, name), np.uint8), 0, 8
        header, bytes_ = np.split(self.streams[name], [AXIS_HEADER])
        return *np.split(bytes_, 2), *header.view("<i2").tolist()  # type: ignore[return-value]
