"""The ways in which a tile of 8 rows by 64 columns can be coded. docs/packed-format.md lists them."""

import itertools
from typing import NamedTuple

import numpy as np

TILE_ROWS, GROUP_SIZE = 8, 64
#: The bytes that hold one bit for each weight of a tile.
PLANE = TILE_ROWS * GROUP_SIZE // 8
#: The kind of matrix whose tiles each have a bit width of their own.
MIXED = "mixed"


class TileKind(NamedTuple):
    """How the weights of a tile are coded. A weight is (levels[index] − zero) · unit; see `tiles.level_indices`."""

    #: For each weight, or with a bitmap for each weight that is not zero.
    bits: int
    #: With a bitmap, the lowest bit of a code says that the weight is there.
    has_bitmap: bool
    levels: tuple[int, ...]
    zero: float
    #: It makes the levels suit a standard Gaussian.
    unit: float
    #: There are twice as many levels as codes, and the two codes before a weight's decide which half it can have.
    has_trellis: bool = False

    @property
    def fields(self) -> tuple[int, ...]:
        """The widths of the parts into which the stored codes are split, from their lowest bits up."""
        if self.has_trellis:
            return 1, *[2] * ((self.bits - 1) // 2), *[1] * ((self.bits - 1) % 2)
        return (1,) if self.has_bitmap else tuple(width for width in (8, 4, 2, 1) if self.bits & width)

    @property
    def scale_bytes(self) -> int:
        """The bytes of a tile's scales."""
        return TILE_ROWS // 2 * bool(self.bits)

    @property
    def streamed_bits(self) -> int:
        """The bits that each stored weight takes outside the planes."""
        return self.bits * self.has_bitmap

    @property
    def field_places(self) -> list[tuple[int, int, int, int, int]]:
        """Each field's (eighth of the columns, plane, lowest bit in that byte, lowest bit in the code, width)."""
        lows = zip(self.fields, itertools.accumulate(self.fields, initial=0), strict=False)
        return [(n, low + n % width, n // width * width, low, width) for width, low in lows for n in range(8)]


class PlainKind(NamedTuple):
    """A tile of 16-bit floats, or of int8 codes with a bfloat16 scale for each row. It has a TileKind's sizes."""

    dtype: str
    has_bitmap: bool

    @property
    def fields(self) -> tuple[int, ...]:
        """The bitmap is the only plane."""
        return (1,) * self.has_bitmap

    @property
    def scale_bytes(self) -> int:
        """The bytes of a tile's scales."""
        return 2 * TILE_ROWS * (self.dtype == "int8")

    @property
    def streamed_bits(self) -> int:
        """The bits of a stored weight."""
        return 8 if self.dtype == "int8" else 16


def _sparse(sizes: tuple[int, ...], unit: float) -> TileKind:
    zero, signed = sizes[-1], [*(-size for size in reversed(sizes)), *sizes]
    levels = tuple(level for value in signed for level in (zero, zero + value))
    return TileKind(len(sizes).bit_length(), True, levels, zero, unit)


def _trellis(sizes: tuple[int, ...], unit: float) -> TileKind:
    """Return the kind whose levels lie half a unit more than `sizes` on each side of zero."""
    levels = *(sizes[-1] - size for size in reversed(sizes)), *(sizes[-1] + 1 + size for size in sizes)
    return TileKind(len(sizes).bit_length() - 1, False, levels, sizes[-1] + 0.5, unit, True)


TILE_KINDS = (
    TileKind(0, False, (0,), 0, 1.0),
    _trellis((0, 1), 0.78),
    _sparse((1,), 1.3),
    _trellis((1, 4, 8, 14), 0.128),
    _sparse((7, 15), 0.13),
    _trellis((1, 4, 7, 10, 13, 17, 22, 30), 0.079),
    _sparse((3, 6, 10, 15), 0.165),
    _trellis((1, 3, 6, 9, 11, 14, 17, 20, 23, 26, 30, 34, 38, 44, 51, 63), 0.046),
    _sparse((4, 7, 10, 13, 16, 20, 25, 31), 0.08),
    _trellis((*sorted({*range(27)} - {3, 9, 14, 18, 22, 24}), *range(28, 39, 2), 41, 44, 48, 54, 63), 0.052),
    _sparse((2, 4, 6, 8, 10, 12, 14, 16, 19, 22, 25, 28, 32, 37, 43, 51), 0.06),
    TileKind(6, False, tuple(range(64)), 32, 0.1),
    TileKind(8, False, tuple(range(256)), 128, 0.03),
)
#: Each row of a tile has one of these scales, in sixteenths.
SCALE_STEPS = (4, 7, 9, 11, 13, 15, 17, 19, 21, 24, 28, 34, 45, 69, 120, 255)

_PLAIN = ("int8", "bfloat16", "float16")
ALL_KINDS: tuple[TileKind | PlainKind, ...] = (*TILE_KINDS, *(PlainKind(d, b) for d in _PLAIN for b in (False, True)))
#: For each kind of matrix, the indices into ALL_KINDS that its tiles may have.
MATRIX_KINDS = {MIXED: range(len(TILE_KINDS))} | {
    dtype: range(first, first + 2) for dtype, first in zip(_PLAIN, itertools.count(len(TILE_KINDS), 2))
}
#: Each is indexed like ALL_KINDS.
PLANES, SCALE_BYTES, STREAMED_BITS, HAS_BITMAP = np.array(
    [(sum(kind.fields), kind.scale_bytes, kind.streamed_bits, kind.has_bitmap) for kind in ALL_KINDS]
).T
#: The two lowest bits of the index that each state, 2·u[t−2] + u[t−1], reaches by each bit u[t].
TRELLIS_SUBSETS = ((0, 2), (1, 3), (2, 0), (3, 1))
