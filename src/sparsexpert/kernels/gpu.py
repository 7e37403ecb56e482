"""The packed format's Triton kernel.

A program takes one band, some tiles at a time, with a lane for each weight. Running sums of the tiles' sizes and of
their bitmaps tell a lane where its bits are, so no offset is kept below the band.
"""

from functools import cache
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from sparsexpert.kernels.operands import BAND_FIELDS, BaseOperand, Layout
from sparsexpert.schemes.packed import Packed
from sparsexpert.schemes.tile_kinds import (
    GROUP_SIZE,
    HAS_BITMAP,
    PLANES,
    SCALE_BYTES,
    STREAMED_BITS,
    TILE_KINDS,
    TILE_ROWS,
)
from sparsexpert.schemes.tiles import CODE_VALUES, TILE_SCALES

#: The most tiles that a program takes at a time.
STEP = 8
_BAND = tl.constexpr(len(BAND_FIELDS))
_MOST_STREAMED = tl.constexpr(max(kind.streamed_bits for kind in TILE_KINDS))


@cache
def kind_tables(device: torch.device) -> tuple[Tensor, ...]:
    """Return the kinds' sizes, the place of each bit of a code in the planes by eighth, and the levels and scales."""
    places = torch.full((len(TILE_KINDS), 8, 8), -1, dtype=torch.int32)
    for number, kind in enumerate(TILE_KINDS):
        for eighth, plane, place, low, width in kind.field_places:
            places[number, low : low + width, eighth] = 8 * plane + place + torch.arange(width)
    trellis = [number < len(TILE_KINDS) and TILE_KINDS[number].has_trellis for number in range(len(PLANES))]
    sizes = torch.from_numpy(np.stack([PLANES, SCALE_BYTES, STREAMED_BITS, HAS_BITMAP, trellis], 1)).int()
    return tuple(table.to(device) for table in (sizes, places, CODE_VALUES, TILE_SCALES))


@triton.jit
def _bit(bytes, place, wanted):  # type: ignore[no-untyped-def]
    return (tl.load(bytes + (place >> 3), wanted, 0).to(tl.int32) >> (place & 7).to(tl.int32)) & 1


@triton.jit
def _before(sizes, axis: tl.constexpr):  # type: ignore[no-untyped-def]
    return tl.cumsum(sizes, axis) - sizes


@triton.jit
def packed_kernel(  # type: ignore[no-untyped-def]
    values,
    kinds,
    bands,
    order,
    scales,
    positions,
    outliers,
    bias,
    sizes,
    places,
    levels,
    steps,
    chosen,
    x,
    out,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    KIND: tl.constexpr,
    STEP: tl.constexpr,
):
    """With `x`, write (tokens, ROWS) products. Without it, unpack the `chosen` bands into (bands, 8, whole groups)."""
    GROUPS: tl.constexpr = (COLUMNS + 63) // 64
    HEIGHT: tl.constexpr = (ROWS + 7) // 8 * 8
    slot = tl.program_id(0).to(tl.int64)
    band = slot if chosen is None else tl.load(chosen + slot)
    fields = bands + _BAND * band
    planes_at, scales_at, codes_at = tl.load(fields + 1), tl.load(fields + 2), tl.load(fields + 3)
    row, lane = tl.arange(0, 8)[None, :, None], tl.arange(0, 64)[None, None, :]
    within = lane % 8 * 8 + lane // 8 if KIND == "mixed" else lane  # lanes follow the bits of a plane's row
    total = tl.zeros((STEP, 8, 64), tl.float32)
    for start in range(0, GROUPS, STEP):
        group = start + tl.arange(0, STEP)[:, None, None]
        inside, column = group < GROUPS, 64 * group + within
        kind = tl.load(kinds + band * GROUPS + group, inside, 0).to(tl.int32)  # kind 0 is empty
        planes, scale_bytes = 64 * tl.load(sizes + 5 * kind), tl.load(sizes + 5 * kind + 1)
        bits, has_bitmap = tl.load(sizes + 5 * kind + 2), tl.load(sizes + 5 * kind + 3) > 0
        plane, scale_at = (
            values + planes_at + _before(planes, 0) + 8 * row,
            values + scales_at + _before(scale_bytes, 0),
        )
        stored = tl.where(has_bitmap, _bit(plane, lane, has_bitmap), (bits > 0).to(tl.int32))
        in_row = tl.sum(stored, 2, keep_dims=True)
        in_tile = bits * tl.sum(in_row, 1, keep_dims=True)
        row_at = codes_at + _before(in_tile, 0) + bits * _before(in_row, 1)
        planes_at, scales_at, codes_at = (
            planes_at + tl.sum(planes),
            scales_at + tl.sum(scale_bytes),
            codes_at + tl.sum(in_tile),
        )
        if KIND == "mixed":
            code, first = tl.zeros((STEP, 8, 64), tl.int32), row_at + _before(stored, 2)
            for bit in tl.static_range(8):
                place = tl.load(places + 64 * kind + 8 * bit + lane % 8)
                code |= _bit(plane + 64 * (place >> 3) + lane // 8, place & 7, place >= 0) << bit
            for bit in tl.static_range(_MOST_STREAMED):
                code |= _bit(values, first + bit * in_row, (stored > 0) & (bit < bits)) << (bit + 1)
            has_trellis = tl.load(sizes + 5 * kind + 4) > 0
            last = _bit(plane + ((within - 1) & 7), (within - 1) >> 3, has_trellis & (within >= 1))
            earlier = _bit(plane + ((within - 2) & 7), (within - 2) >> 3, has_trellis & (within >= 2))
            index = tl.where(has_trellis, 2 * (code ^ earlier) + last, code)
            step = (tl.load(scale_at + row // 2, scale_bytes > 0, 0).to(tl.int32) >> (row % 2 * 4)) & 15
            weight = tl.load(levels + 256 * kind + index) * tl.load(steps + step)
            outlier, end = tl.load(fields + 4), tl.load(fields + _BAND + 4)
            while outlier < end:
                weight += tl.where(tl.load(positions + outlier) == 8 * column + row, tl.load(outliers + outlier), 0.0)
                outlier += 1
            weight *= tl.load(scales + 8 * band + row) * tl.load(scales + HEIGHT + column, inside, 0.0)
        else:
            source = values + ((row_at + bits * _before(stored, 2)) >> 3)
            if KIND == "int8":
                scale = tl.load((scale_at + 2 * row), inside, 0).to(tl.int32) << 16
                scale |= tl.load((scale_at + 2 * row + 1), inside, 0).to(tl.int32) << 24
                weight = tl.load(source, stored > 0, 0).to(tl.int8, bitcast=True).to(tl.float32) * scale.to(
                    tl.float32, bitcast=True
                )
            elif KIND == "bfloat16":
                word = tl.load(source.to(tl.pointer_type(tl.int16)), stored > 0, 0)
                weight = (word.to(tl.int32) << 16).to(tl.float32, bitcast=True)
            else:
                weight = tl.load(source.to(tl.pointer_type(tl.float16)), stored > 0, 0.0).to(tl.float32)
        if x is None:
            tl.store(out + (8 * slot + row) * (64 * GROUPS) + column, weight, inside)
        else:
            own = tl.load(order + HEIGHT + column, column < COLUMNS, 0)
            total += weight * tl.load(x + tl.program_id(1) * COLUMNS + own, column < COLUMNS, 0.0).to(tl.float32)
    if x is not None:
        sorted_rows = 8 * band + tl.arange(0, 8)
        result, target = tl.sum(tl.sum(total, 2), 0), tl.load(order + sorted_rows)
        if bias is not None:
            result += tl.load(bias + target)
        tl.store(out + tl.program_id(1) * ROWS + target, result, sorted_rows < ROWS)


class GpuOperand(BaseOperand):
    """A packed matrix laid out for the Triton kernel."""

    few, unpacked_at_once = 4, 2**26

    def __init__(self, packed: Packed, bias: Tensor | None = None, *, device: torch.device) -> None:
        super().__init__(packed, Layout.of(packed), bias, device)
        own = packed.values.to(device), torch.from_numpy(packed.kinds).to(device)
        self.tensors, step = (
            (*own, *self.layout, self.bias, *kind_tables(device)),
            min(STEP, triton.next_power_of_2(self.groups)),
        )
        self.constants: dict[str, Any] = {
            "ROWS": packed.rows,
            "COLUMNS": packed.columns,
            "KIND": packed.kind,
            "STEP": step,
        }

    def _launch(self, grid: tuple[int, ...], bands: Tensor | None, x: Tensor | None, out: Tensor) -> Tensor:
        with torch.cuda.device(self.device if self.device.type == "cuda" else -1):
            packed_kernel[grid](*self.tensors, bands, x, out, **self.constants)
        return out

    def unpack_bands(self, bands: Tensor, dtype: torch.dtype) -> Tensor:
        """Return (len(bands), 8, padded columns): these bands of the sorted matrix, with their scales applied."""
        out = torch.empty(len(bands), TILE_ROWS, self.groups * GROUP_SIZE, dtype=dtype, device=self.device)
        return self._launch((len(bands),), bands.long().contiguous(), None, out)

    def times_few(self, x: Tensor) -> Tensor:
        """Return x·Wᵀ + bias for (tokens, columns), straight from the tiles."""
        return self._launch(
            (len(self.layout.bands) - 1, len(x)), None, x.contiguous(), x.new_empty(len(x), self.shape[0])
        )
