"""A matrix in tiles of mixed bit widths, as the solver returns it."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from sparsexpert.schemes.streams import least_bytes
from sparsexpert.schemes.tile_kinds import (
    GROUP_SIZE,
    PLANE,
    PLANES,
    SCALE_STEPS,
    STREAMED_BITS,
    TILE_KINDS,
    TILE_ROWS,
)

#: An outlier is a uint32 position and a bfloat16 value.
OUTLIER_BYTES = 6
_FINEST = 128
_TRELLIS = torch.tensor([kind.has_trellis for kind in TILE_KINDS])
#: (kinds, 256): what each index stands for.
CODE_VALUES = torch.tensor([[(k.levels[c % len(k.levels)] - k.zero) * k.unit for c in range(256)] for k in TILE_KINDS])
TILE_SCALES = torch.tensor(SCALE_STEPS) / 16


def level_indices(codes: Tensor) -> Tensor:
    """Return the levels' indices of trellis codes along the last axis. In other kinds a code is its index.

    This is Ungerboeck's four-state code: with u the codes' lowest bits, an index ends in u[t] ⊕ u[t−2], u[t−1].
    """
    lowest = torch.nn.functional.pad(codes % 2, (2, 0))
    return 2 * (codes ^ lowest[..., :-2]) + lowest[..., 1:-1]


class Axis(NamedTuple):
    """The order and the scales of a matrix's rows, or of its columns. The tensors are uint8, in the matrix's order."""

    #: Tiles hold the rows sorted by this, with equal ones in their own order.
    ranks: Tensor
    #: A row's scale is 2 ** ((exponent − offset) / per_octave).
    exponents: Tensor
    offset: int = 192
    per_octave: int = 8

    @property
    def order(self) -> Tensor:
        """The index of each row that the tiles hold."""
        return self.ranks.int().argsort(stable=True)

    @property
    def scales(self) -> Tensor:
        """Each row's scale, in the matrix's own order."""
        return 2 ** ((self.exponents.float() - self.offset) / self.per_octave)

    def refined(self, margin: float) -> Axis:
        """Return the same scales on the finest grid on which each can still move by `margin` octaves."""
        low, high = map(int, self.exponents.aminmax())
        factor = int(max(1, min(255 / (high - low + 2 * margin * self.per_octave), _FINEST / self.per_octave)))
        start = (255 - factor * (high - low)) // 2
        exponents = (start + factor * (self.exponents.int() - low)).byte()
        return Axis(self.ranks, exponents, start + factor * (self.offset - low), factor * self.per_octave)


@dataclass(frozen=True, eq=False)
class TileCodes:
    """A tiled matrix with a byte for each code. Rows and columns are sorted, and padded to whole tiles."""

    rows: Axis
    columns: Axis
    #: (rows / 8, columns / 64) indices into TILE_KINDS.
    kinds: Tensor
    #: (rows, columns / 64) indices into TILE_SCALES.
    scales: Tensor
    #: (rows, columns).
    codes: Tensor
    #: Rising positions in the flattened codes, and the bfloat16 values that are added there.
    outlier_positions: Tensor
    outlier_values: Tensor

    def nbytes(self) -> int:
        """Return the size of the packed matrix."""
        kinds, device = self.kinds.long(), self.kinds.device
        planes, bits = (torch.from_numpy(table).to(device)[kinds] for table in (PLANES, STREAMED_BITS))
        kept = (self.codes % 2).view(len(kinds), TILE_ROWS, -1, GROUP_SIZE).sum(3, dtype=torch.uint8).sum(1)
        tiles = PLANE * planes.sum() + TILE_ROWS // 2 * kinds.count_nonzero() + ((bits * kept).sum() + 7) // 8
        fixed = least_bytes(len(self.rows.ranks), len(self.columns.ranks))
        return fixed + int(tiles) + OUTLIER_BYTES * len(self.outlier_values)

    def dequantize(self) -> Tensor:
        """Return the float32 matrix in its own order."""
        device, rows, columns = self.codes.device, self.rows, self.columns
        first = 256 * self.kinds.int().repeat_interleave(TILE_ROWS, 0)[..., None]
        codes, coded = self.codes.unflatten(1, (-1, GROUP_SIZE)), _TRELLIS.to(device)[first.long() // 256]
        places = (torch.where(coded, level_indices(codes), codes) + first).flatten()
        values = CODE_VALUES.to(device).flatten().index_select(0, places).view(*self.scales.shape, GROUP_SIZE)
        values *= TILE_SCALES.to(device)[self.scales.long()][..., None]
        values.view(-1).index_add_(0, self.outlier_positions, self.outlier_values.float())
        matrix = values.flatten(1).index_select(0, rows.order.argsort()).index_select(1, columns.order.argsort())
        return matrix.mul_(rows.scales[:, None]).mul_(columns.scales)
