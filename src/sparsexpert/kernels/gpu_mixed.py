"""Triton products with mixed tiles.

One kernel multiplies each tile's int8 levels with the input, and a second adds up each row's tiles.
For that the input is split into int8 digits, relative to the largest of each 64 columns.
"""

# Triton reads a kernel's annotations, and has no starred tuples.
# mypy: disable-error-code="no-untyped-def, assignment"
# ruff: noqa: RUF005

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparsexpert.kernels.gpu_launch import launch, wait_for_inputs
from sparsexpert.kernels.gpu_layout import CHUNK, sort_tiles
from sparsexpert.kernels.gpu_levels import COLUMN_ORDER, KINDS, as_bytes, dot_bytes, integer_unit, row_levels
from sparsexpert.kernels.operands import Layout
from sparsexpert.schemes.packed import Packed
from sparsexpert.schemes.tile_kinds import GROUP_SIZE, TILE_KINDS, TILE_ROWS
from sparsexpert.schemes.tiles import TILE_SCALES

#: How many programs share a product, if it has enough chunks, and the most registers of one of their threads.
PROGRAMS, REGISTERS = 768, 80
#: The rows that a program sums.
SUM_ROWS = 32
#: The words that hold a token's digits for one program.
_ROOM = tl.constexpr(80)
#: Of one row.
_OUTLIERS_AT_ONCE = tl.constexpr(16)


@triton.jit
def _store_digits(x, room, DIGITS: tl.constexpr):
    """Write 64 inputs as integers, 16 words for each signed digit in base 256, and then what 1 stands for."""
    top = tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF).to(tl.float32, bitcast=True)  # which keeps a NaN
    unit = tl.maximum(top, 1e-25, tl.PropagateNan.ALL) * 2.0 ** (2 - 8 * DIGITS)
    whole = (tl.floor(x / unit + 0.5).to(tl.int32) + ~0x7F7F7F7F) ^ ~0x7F7F7F7F
    for digit in tl.static_range(DIGITS):
        tl.store(room.to(tl.pointer_type(tl.int8)) + 64 * digit + tl.arange(0, 64), (whole >> 8 * digit).to(tl.int8))
    tl.store(room + 16 * DIGITS, unit.to(tl.int32, bitcast=True))


@triton.jit
def _load_digits(room, DIGITS: tl.constexpr):
    digits = ()
    for digit in tl.static_range(DIGITS):
        digits = digits + (tl.load(room + 16 * digit + tl.arange(0, 16)),)
    return digits, tl.load(room + 16 * DIGITS).to(tl.float32, bitcast=True)


@triton.jit
def _times_digits(words, digits, unit):
    total = 0.0
    for digit in tl.static_range(len(digits)):
        total += dot_bytes(words, digits[digit]).to(tl.float32) * 256.0**digit
    return total * unit


@triton.jit
def _tile_scales(factors, kind, header, row):
    return tl.load(factors + 16 * kind + (header.to(tl.int32) >> 4 * row & 15))


@triton.jit(do_not_specialize=["tokens", "columns", "bands", "width", "each"])
def multiply_tiles(
    planes, chunks, headers, factors, sources, scales, x, room, sums, tokens, columns, bands, width, each,
    ONE: tl.constexpr, DIGITS: tl.constexpr, CHUNK: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """Write the (tokens, groups, sorted rows) products of the tiles. A program takes `each` chunks of one group."""
    group, lane = tl.program_id(1), tl.arange(0, 8 * CHUNK)
    start, column = group * width + each * tl.program_id(0), 64 * group + tl.arange(0, 64)
    end, headers = tl.minimum(start + each, (group + 1) * width - 1), headers + lane // 8
    chunk, header = tl.load(chunks + start), tl.load(headers + CHUNK * start)
    source, scale = tl.load(sources + column), tl.load(scales + column)
    if EARLY:  # the planes come into the L2 cache meanwhile
        line = tl.minimum((chunk >> 4) + 2 * lane, tl.load(chunks + end) >> 4)
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [planes + 8 * line], tl.int32, False, 1
        )
    wait_for_inputs(EARLY)
    room += (group * tl.num_programs(0) + tl.program_id(0)) * tokens * _ROOM
    token = 0
    while token < tokens:
        _store_digits(tl.load(x + token * columns + source).to(tl.float32) * scale, room + token * _ROOM, DIGITS)
        token += 1
    tl.debug_barrier()
    if ONE:  # a single token stays in registers
        digits, unit = _load_digits(room, DIGITS)
    while start < end:
        start += 1
        following = tl.load(chunks + start), tl.load(headers + CHUNK * start)
        factor, band = _tile_scales(factors, chunk & 15, header, lane % 8), (header >> 32).to(tl.int32)
        words = tl.zeros((8 * CHUNK, 2, 2, 2, 2), tl.int32)
        for kind in tl.static_range(1, KINDS):
            if chunk & 15 == kind:
                words = row_levels(planes + 8 * (chunk >> 4), lane // 8, lane % 8, None, kind)
        at = 8 * (group * bands + band) + lane % 8
        if ONE:
            tl.store(sums + at, _times_digits(words, digits, unit) * factor, band >= 0)
        else:
            token = 0
            while token < tokens:
                own, own_unit = _load_digits(room + token * _ROOM, DIGITS)
                total = _times_digits(words, own, own_unit) * factor
                tl.store(sums + (at + 8 * token * tl.num_programs(1) * bands), total, band >= 0)
                token += 1
        chunk, header = following


@triton.jit
def _row_outliers(first_outliers, row, inside):
    """Return the indices of the rows' first outliers, the end of each row's, and the most that a row has."""
    first, end = tl.load(first_outliers + row, inside, 0), tl.load(first_outliers + row + 1, inside, 0)
    return first[None, :] + tl.arange(0, _OUTLIERS_AT_ONCE)[:, None], end[None, :], tl.max(end - first)


@triton.jit(do_not_specialize=["rows", "columns", "bands", "groups"])
def sum_groups(
    order, scales, first_outliers, outlier_columns, outliers, bias, x, sums, out, rows, columns, bands, groups,
    ROWS: tl.constexpr, GROUPS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """Write (tokens, rows): the scaled sum of each row's tiles and outliers, and the bias."""
    row, token, group = ROWS * tl.program_id(0) + tl.arange(0, ROWS), tl.program_id(1), tl.arange(0, GROUPS)[:, None]
    inside, column_order, x = row < 8 * bands, order + 8 * bands, x + token * columns
    target, scale = tl.load(order + row, inside, 0), tl.load(scales + row, inside, 0.0)
    outlier, end, most = _row_outliers(first_outliers, row, inside)
    source = tl.load(column_order + tl.load(outlier_columns + outlier, outlier < end, 0))
    value = tl.load(outliers + outlier, outlier < end, 0.0)
    wait_for_inputs(EARLY)
    tiles = tl.load(sums + 8 * (token * groups + group) * bands + row[None, :], (group < groups) & inside[None, :], 0.0)
    extra = value * tl.load(x + source).to(tl.float32)
    while most > _OUTLIERS_AT_ONCE:
        outlier, most = outlier + _OUTLIERS_AT_ONCE, most - _OUTLIERS_AT_ONCE
        source = tl.load(column_order + tl.load(outlier_columns + outlier, outlier < end, 0))
        extra += tl.load(outliers + outlier, outlier < end, 0.0) * tl.load(x + source).to(tl.float32)
    total = scale * (tl.sum(tiles, 0) + tl.sum(extra, 0))
    if bias is not None:
        total += tl.load(bias + target)
    tl.store(out + token * rows + target, total, row < rows)


@triton.jit
def _either(first, second):
    return first | second


@triton.jit(do_not_specialize=["count", "height", "width"])
def unpack_tiles(
    planes, chunks, headers, places, factors, scales, bands, out, count, height, width,
    BANDS: tl.constexpr, CHUNK: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """Write the (count, 8, whole groups) weights of some `bands`, without their outliers."""
    wait_for_inputs(EARLY)
    lane, group, groups = 8 * BANDS * tl.program_id(0) + tl.arange(0, 8 * BANDS), tl.program_id(1), tl.num_programs(1)
    inside, row, column = lane < 8 * count, lane % 8, 64 * group + tl.arange(0, 64)[None, :]
    band = tl.load(bands + lane // 8, inside, 0)
    place = group * width * CHUNK + tl.load(places + band * groups + group)
    chunk, words = tl.load(chunks + place // CHUNK), tl.zeros((8 * BANDS, 2, 2, 2, 2), tl.int32)
    scale = _tile_scales(factors, chunk & 15, tl.load(headers + place), row) * tl.load(scales + 8 * band + row)
    present = tl.reduce(1 << (chunk & 15), 0, _either)
    for kind in tl.static_range(1, KINDS):
        if present >> kind & 1:
            found = row_levels(planes + 8 * (chunk >> 4), place % CHUNK, row, chunk & 15 == kind, kind)
            words = tl.where((chunk & 15 == kind)[:, None, None, None, None], found, words)
    levels = tl.reshape(tl.permute(tl.reshape(as_bytes(words), (8 * BANDS, 2, 4, 8)), (0, 1, 3, 2)), (8 * BANDS, 64))
    weights = levels.to(tl.float32) * scale[:, None] * tl.load(scales + height + column)
    tl.store(out + lane[:, None].to(tl.int64) * (64 * groups) + column, weights, inside[:, None])


@triton.jit
def add_outliers(first_outliers, outlier_columns, outliers, scales, bands, out, columns, EARLY: tl.constexpr):
    """Add the outliers to what `unpack_tiles` wrote."""
    wait_for_inputs(EARLY)
    row = 8 * tl.load(bands + tl.program_id(0)) + tl.arange(0, 8)
    out += (8 * tl.program_id(0) + tl.arange(0, 8)[None, :]).to(tl.int64) * columns
    outlier, end, most = _row_outliers(first_outliers, row, row >= 0)
    while most > 0:
        target = out + tl.load(outlier_columns + outlier, outlier < end, 0)
        value = tl.load(outliers + outlier, outlier < end, 0.0) * tl.load(scales + row[None, :])
        tl.store(target, tl.load(target, outlier < end, 0.0).to(tl.float32) + value, outlier < end)
        outlier, most = outlier + _OUTLIERS_AT_ONCE, most - _OUTLIERS_AT_ONCE


@cache
def _factors(device: torch.device) -> Tensor:
    """Return (kinds, scales): the value of the integer level 1."""
    return torch.outer(torch.tensor([integer_unit(kind) for kind in TILE_KINDS]), TILE_SCALES).to(device)


class MixedProducts:
    """A mixed matrix on a device."""

    #: Each token repeats the products, so more go through cuBLAS.
    few = 8

    def __init__(self, packed: Packed, layout: Layout, bias: Tensor | None) -> None:
        self._device, self._layout, self._bias, self._rows = layout.order.device, layout, bias, packed.rows
        tiles = packed.tile_codes(self._device)
        self._tiles, self._factors = sort_tiles(tiles), _factors(self._device)
        (self._bands, self._groups), self._width = tiles.kinds.shape, self._tiles.chunks.shape[1]
        (height, padded), positions = tiles.codes.shape, tiles.outlier_positions
        self._columns = [
            part[height:].view(-1, GROUP_SIZE)[:, COLUMN_ORDER].contiguous() for part in (layout.order, layout.scales)
        ]
        firsts = torch.searchsorted(positions, padded * torch.arange(height + 1, device=self._device))
        columns = positions % padded
        self._outliers = firsts.int(), columns.int(), layout.outliers * layout.scales[height + columns]

    def unpack(self, bands: Tensor, out: Tensor) -> None:
        """Write these bands of the sorted matrix into (bands, 8, padded columns)."""
        device, scales, count = self._device, self._layout.scales, len(bands)
        given = *self._tiles, self._factors, scales, bands, out, count, TILE_ROWS * self._bands, self._width
        launch(unpack_tiles, device, (triton.cdiv(count, 16), self._groups), *given, BANDS=16, CHUNK=CHUNK)
        if len(self._layout.outliers):
            launch(add_outliers, device, (count,), *self._outliers, scales, bands, out, out.shape[2], num_warps=1)

    def multiply(self, x: Tensor, out: Tensor) -> None:
        """Write x·Wᵀ + bias into (tokens, rows)."""
        (tokens, columns), bands, groups, width = x.shape, self._bands, self._groups, self._width
        each = triton.cdiv((width - 1) * groups, PROGRAMS)
        grid = triton.cdiv(width - 1, each), groups
        sums = x.new_empty(tokens, groups, bands * TILE_ROWS, dtype=torch.float32)
        room = x.new_empty(*grid, tokens, _ROOM.value, dtype=torch.int32)
        launch(
            multiply_tiles,
            self._device,
            grid,
            *(*self._tiles[:3], self._factors, *self._columns, x, room, sums, tokens, columns, bands, width, each),
            ONE=tokens == 1,
            DIGITS=x.itemsize,
            CHUNK=CHUNK,
            maxnreg=REGISTERS,
        )
        launch(
            sum_groups,
            self._device,
            (triton.cdiv(self._rows, SUM_ROWS), tokens),
            *(self._layout.order, self._layout.scales, *self._outliers, self._bias),
            *(x, sums, out, self._rows, columns, bands, groups),
            ROWS=SUM_ROWS,
            GROUPS=max(64, triton.next_power_of_2(groups)),
        )
