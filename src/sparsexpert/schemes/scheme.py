"""`Scheme`, which says what a compressed matrix may look like, and `CompressedWeight`, a matrix under one."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sparsexpert.errors import SparsexpertError
from sparsexpert.schemes.block_types import BLOCK_TYPES
from sparsexpert.schemes.blocks import Blocks
from sparsexpert.schemes.masks import select
from sparsexpert.schemes.packed import Packed, in_groups, pack_mixed, pack_plain
from sparsexpert.schemes.patterns import Pattern
from sparsexpert.schemes.streams import least_bytes, padded_shape
from sparsexpert.schemes.tile_kinds import MIXED
from sparsexpert.schemes.tiles import TileCodes

#: An embedding outgrows a block, so it is rounded this many weights at a time.
_AT_ONCE = 2**20
_LARGEST_INT8 = 127


StoredMatrix = Packed | Blocks


def stored_matrix(description: dict[str, Any], values: Tensor) -> StoredMatrix:
    """Return the matrix that has this `description`."""
    return (Blocks if description["kind"] in BLOCK_TYPES else Packed)(**description, values=values)


def int8_scales(weight: Tensor) -> Tensor:
    """Return the (out, groups) bfloat16 scales at which each group's largest weight has the largest int8 code."""
    return (in_groups(weight).abs().amax(-1).float() / _LARGEST_INT8).clamp_min(1e-30).bfloat16()


def int8_codes(scaled: Tensor) -> Tensor:
    """Return the nearest int8 codes, as floats. None is zero, so that rounding leaves the mask as it is."""
    return scaled.abs().round_().clamp_(1, _LARGEST_INT8).copysign_(scaled)


@dataclass(frozen=True)
class Scheme:
    """A sparsity pattern, a grid of codes, or both."""

    #: The weights to remove. Without a pattern, zeros stay where they are.
    pattern: Pattern | None = None
    #: A key of `MATRIX_KINDS` or `BLOCK_TYPES`. Without one, weights stay floats of the model's type.
    grid: str | None = None
    #: For mixed tiles: λ, the loss that a bit is worth. It gives way where the matrix's bytes would leave `size_range`.
    price: float = 0.0
    size_range: tuple[int, int] = (0, 0)
    #: For mixed tiles, in place of those two: the mean bits of a weight that is not zero.
    bits: int = 0

    def nbytes(self, rows: int, columns: int, itemsize: int, zeros: int = 0) -> int:
        """Return the most bytes that a matrix with `zeros` takes in a file. Without a grid, a weight has `itemsize`."""
        if self.grid is None:
            return rows * columns * itemsize
        if self.grid == MIXED and not self.bits:
            return self.size_range[1]
        bits, scale_bits = {MIXED: (self.bits, 1 / 8), "int8": (8, 1 / 4)}.get(self.grid, (16, 0))
        size, zeros = (
            math.prod(padded_shape(rows, columns)),
            self.pattern.zeros(rows * columns) if self.pattern else zeros,
        )
        stored = (size - zeros) * bits + size * bool(zeros) + size * scale_bits
        return least_bytes(rows, columns, self.grid == MIXED) + math.ceil(stored / 8)

    def project(self, weight: Tensor) -> CompressedWeight:
        """Return the nearest (out, in) matrix of this scheme: the largest weights are kept, and each is rounded.

        Mixed tiles are a search and not a rounding; see `methods.rate_distortion`.
        """
        assert self.grid != MIXED
        mask = select(weight.abs().float(), self.pattern) if self.pattern else weight.bool()
        if self.grid is None:
            return CompressedWeight(self, weight, mask)
        if self.grid != "int8":
            return self._lossless(weight * mask if self.pattern else weight, mask)
        rows, codes, scales = max(1, _AT_ONCE // weight.shape[1]), [], []
        for part, kept in zip(weight.split(rows), mask.split(rows), strict=True):
            scales.append(int8_scales(part))
            nearest = int8_codes(in_groups(part.float()) / scales[-1][..., None]).flatten(1)[:, : weight.shape[1]]
            codes.append(nearest.mul_(kept).to(torch.int8))
        return CompressedWeight(self, torch.cat(codes), mask, torch.cat(scales))

    def _lossless(self, weight: Tensor, mask: Tensor) -> CompressedWeight:
        for dtype in dict.fromkeys((getattr(torch, str(self.grid)), torch.bfloat16, torch.float16)):
            if dtype == weight.dtype or torch.equal(weight.to(dtype).to(weight.dtype), weight):
                return CompressedWeight(self, weight.to(dtype), mask)
        raise SparsexpertError("16 bits cannot hold this model's float32 weights; round them with --dtype bfloat16.")


@dataclass(frozen=True, eq=False)
class CompressedWeight:
    """An (out, in) matrix under a scheme. Solvers return it, and formats store it."""

    scheme: Scheme
    #: Floats, or int8 codes that `scales` multiply. What they hold outside the mask is ignored.
    codes: Tensor
    #: True where a weight is kept. None if nothing was removed.
    mask: Tensor | None = None
    #: (out, groups) bfloat16.
    scales: Tensor | None = None
    #: For mixed tiles: what gives `codes` their values and their places.
    tiles: TileCodes | None = None
    #: For another runtime's type: the whole matrix.
    blocks: Blocks | None = None

    def dequantize(self) -> Tensor:
        """Return the float32 matrix."""
        if self.tiles:
            return self.tiles.dequantize()
        if self.blocks:
            return self.blocks.unpack(self.codes.device)
        if self.scales is not None:
            return (in_groups(self.codes) * self.scales.float()[..., None]).flatten(1)[:, : self.codes.shape[1]]
        return self.codes.float() if self.mask is None else self.codes.float() * self.mask

    def pack(self) -> StoredMatrix:
        """Return the matrix as its format lays it out. The scheme must have a grid."""
        return self.blocks or (pack_mixed(self.tiles) if self.tiles else pack_plain(self.codes, self.scales))
