"""Threaded products with packed matrices, and unpacking them. The kernels are compiled on first use.

With mixed tiles, the activations of a product are rounded to int8, by groups.
"""

from typing import Any

import numpy as np
from numba import prange

from sparsexpert.kernels.bands import MOST_TOKENS
from sparsexpert.kernels.intrinsics import (
    as_element,
    call,
    dot_mixed,
    dot_plain,
    pointer_to,
    unpack_mixed,
    unpack_plain,
)
from sparsexpert.kernels.jit import FAST_MATH, c_function, kernel
from sparsexpert.kernels.layout import BAND_FIELDS
from sparsexpert.schemes.tile_kinds import GROUP_SIZE, TILE_ROWS

#: A matrix reaches a kernel as these int64 fields. From _BANDS on they are addresses: of the fields of its `Layout`, of
#: its bias or zero, and of the `product_functions`.
_ROWS, _GROUPS, _IS_MIXED, _BANDS, _ORDER, _SCALES, _POSITIONS, _OUTLIERS, _BIAS, _PRODUCT, _DOT = range(11)
_BAND, _FIRST_OUTLIER, _WORK = len(BAND_FIELDS), BAND_FIELDS.index("outliers"), BAND_FIELDS.index("work")
#: The activations of the tokens that share a decoded tile take about this many bytes, to stay in the L2 cache.
_BLOCK_BYTES = 2**18
#: With this many tokens for each, threads share out the tokens and not the rows, so each token is rounded only once.
_TOKENS_PER_THREAD = 32


@kernel(inline="always")
def _first_band(matrix: Any, count: int, part: int, parts: int) -> int:
    """Return where a thread begins, so that all have the same work."""
    bands, low, high = pointer_to(matrix[_BANDS], np.int64), 0, count
    wanted = bands[_BAND * count + _WORK] * part // parts
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if bands[_BAND * middle + _WORK] < wanted else (low, middle)
    return low


@kernel(inline="always")
def _aligned(count: int) -> tuple[np.ndarray, Any]:
    """Return room for `count` bytes, and an address in it. A load that straddles two cache lines costs double."""
    room = np.empty(count + 64, np.uint8)
    return room, np.int64(room.ctypes.data) + -np.int64(room.ctypes.data) % 64


@kernel(fastmath=FAST_MATH, error_model="numpy")
def _round_group(source: int, target: int, summary: int) -> None:
    """Round 64 floats to int8 at `target`, and write their scale and their sum at `summary`."""
    x, magnitudes, codes = pointer_to(source, np.float32), pointer_to(source, np.int32), pointer_to(target, np.int8)
    top, total = np.int32(0), np.float32(0)
    for i in range(GROUP_SIZE):  # as integers, so that the loop is vectorised and a NaN is the largest
        top = max(top, np.int32(magnitudes[i] & 0x7FFFFFFF))
    step = np.int32(top).view(np.float32) / np.float32(127) + np.float32(1e-30)
    for i in range(GROUP_SIZE):
        code = np.rint(x[i] / step)
        codes[i] = np.int32(code)
        total += code
    steps = pointer_to(summary, np.float32)
    steps[0], steps[1] = step, step * total


@kernel(inline="always")
def _gather(matrix: Any, x: int, stride: int, tokens: int, inputs: int, codes: int, steps: int) -> None:
    """Write the activations as (groups, tokens, 64), sorted and scaled; and for mixed tiles, also rounded.

    The first group has the few channels whose activations are many times the others', so 8 bits are too few for it.
    A last, added group holds its error.
    """
    groups, height = matrix[_GROUPS], (matrix[_ROWS] + TILE_ROWS - 1) // TILE_ROWS * TILE_ROWS
    for token in range(tokens):
        given = pointer_to(x + token * stride, np.float32)
        for group in range(groups + matrix[_IS_MIXED]):
            at, first = group * tokens + token, 4 * (height + GROUP_SIZE * group)
            own = pointer_to(inputs + 4 * GROUP_SIZE * at, np.float32)
            if group < groups:
                order, scales = (
                    pointer_to(matrix[_ORDER] + first, np.uint32),
                    pointer_to(matrix[_SCALES] + first, np.float32),
                )
                for i in range(GROUP_SIZE):
                    own[i] = given[order[i]] * scales[i]
            else:
                exact, step = (
                    pointer_to(inputs + 4 * GROUP_SIZE * token, np.float32),
                    pointer_to(steps, np.float32)[2 * token],
                )
                for i in range(GROUP_SIZE):
                    own[i] = exact[i] - step * np.float32(pointer_to(codes + GROUP_SIZE * token, np.int8)[i])
            if matrix[_IS_MIXED]:
                _round_group(inputs + 4 * GROUP_SIZE * at, codes + GROUP_SIZE * at, steps + 8 * at)


@kernel(inline="always")
def _add_outliers(matrix: Any, band: int, tokens: int, inputs: int, out: int, stride: int) -> None:
    bands, positions = pointer_to(matrix[_BANDS], np.int64), pointer_to(matrix[_POSITIONS], np.uint32)
    for index in range(bands[_BAND * band + _FIRST_OUTLIER], bands[_BAND * (band + 1) + _FIRST_OUTLIER]):
        column, row = np.int64(positions[index]) // TILE_ROWS, np.int64(positions[index]) % TILE_ROWS
        x = pointer_to(inputs + 4 * (column // GROUP_SIZE * tokens * GROUP_SIZE + column % GROUP_SIZE), np.float32)
        weight = pointer_to(matrix[_OUTLIERS], np.float32)[index]
        for token in range(tokens):
            pointer_to(out + token * stride, np.float32)[row] += weight * x[token * GROUP_SIZE]


def _multiply_part(
    fields: int, x: int, x_stride: int, out: int, out_stride: int, count: int, part: int, parts: int
) -> None:
    matrix = pointer_to(fields, np.int64)
    rows, groups, bands = matrix[_ROWS], matrix[_GROUPS], (matrix[_ROWS] + TILE_ROWS - 1) // TILE_ROWS
    order, scales = pointer_to(matrix[_ORDER], np.uint32), pointer_to(matrix[_SCALES], np.float32)
    first, end = _first_band(matrix, bands, part, parts), _first_band(matrix, bands, part + 1, parts)
    most = max(16, min(MOST_TOKENS, _BLOCK_BYTES // (groups * GROUP_SIZE)) // (1 if matrix[_IS_MIXED] else 4))
    blocks = (count + most - 1) // most
    # Sorted rows lie all over the output, so they are written last, and threads do not contend for its cache lines.
    stride, records = 4 * TILE_ROWS * (end - first) + 64, min(count, most) * (groups + 1)
    room, inputs = _aligned(records * (5 * GROUP_SIZE + 8))
    codes, steps = inputs + 4 * GROUP_SIZE * records, inputs + 5 * GROUP_SIZE * records
    sums = np.empty((min(count, most), stride // 4), np.float32)
    for block in range(blocks):
        start = count * block // blocks
        tokens = count * (block + 1) // blocks - start
        _gather(matrix, x + start * x_stride, x_stride, tokens, inputs, codes, steps)
        sums.fill(0)
        for band in range(first, end):
            address, own = (
                matrix[_BANDS] + 8 * _BAND * band,
                np.int64(sums.ctypes.data) + 4 * TILE_ROWS * (band - first),
            )
            call(matrix[_DOT], (address, groups, tokens, codes if matrix[_IS_MIXED] else inputs, steps, own, stride))
            if matrix[_IS_MIXED]:
                at = groups * tokens
                call(matrix[_DOT], (address, 1, tokens, codes + GROUP_SIZE * at, steps + 8 * at, own, stride))
                _add_outliers(matrix, band, tokens, inputs, own, stride)
        for token in range(tokens):
            result, bias = (
                pointer_to(out + (start + token) * out_stride, np.float32),
                pointer_to(matrix[_BIAS], np.float32),
            )
            for row in range(TILE_ROWS * first, min(TILE_ROWS * end, rows)):
                value = sums[token, np.uint64(row - TILE_ROWS * first)] * scales[row]
                result[order[row]] = value + bias[order[row]] if matrix[_BIAS] else value
    room[0] = 0  # Numba frees an array after its last use


def _dot_mixed(band: int, groups: int, tokens: int, codes: int, steps: int, out: int, stride: int) -> None:
    dot_mixed(band, groups, tokens, codes, steps, out, stride)


def _dot_plain(band: int, groups: int, tokens: int, x: int, _: int, out: int, stride: int) -> None:
    dot_plain(band, groups, tokens, x, out, stride)


def _unpack_part(fields: int, chosen: int, count: int, out: int, itemsize: int, part: int, parts: int) -> None:
    matrix = pointer_to(fields, np.int64)
    bands, scales = pointer_to(matrix[_BANDS], np.int64), pointer_to(matrix[_SCALES], np.float32)
    positions, outliers = pointer_to(matrix[_POSITIONS], np.uint32), pointer_to(matrix[_OUTLIERS], np.float32)
    width, height = matrix[_GROUPS] * GROUP_SIZE, (matrix[_ROWS] + TILE_ROWS - 1) // TILE_ROWS * TILE_ROWS
    room = np.empty(TILE_ROWS * width, np.float32)
    for place in range(count * part // parts, count * (part + 1) // parts):
        band, target = pointer_to(chosen, np.int64)[place], out + place * TILE_ROWS * width * itemsize
        address = target if itemsize == 4 else np.int64(room.ctypes.data)
        weights, narrow = pointer_to(address, np.float32), pointer_to(target, np.int16)
        if matrix[_IS_MIXED]:
            unpack_mixed(matrix[_BANDS] + 8 * _BAND * band, matrix[_GROUPS], address)
            for index in range(bands[_BAND * band + _FIRST_OUTLIER], bands[_BAND * (band + 1) + _FIRST_OUTLIER]):
                weights[positions[index] % TILE_ROWS * width + positions[index] // TILE_ROWS] += outliers[index]
            for row in range(TILE_ROWS):
                scale = scales[TILE_ROWS * band + row]
                for column in range(width):
                    weights[row * width + column] *= scale * scales[height + column]
        else:
            unpack_plain(matrix[_BANDS] + 8 * _BAND * band, matrix[_GROUPS], address)
        for index in range(TILE_ROWS * width * (itemsize == 2)):
            narrow[index] = as_element(weights[index], narrow)


def product_functions(is_mixed: bool) -> tuple[int, int]:
    """Return the addresses of the C functions that fill one thread's part of a product, and one band of that."""
    return c_function(_multiply_part).address, c_function(_dot_mixed if is_mixed else _dot_plain).address


def unpacking_function() -> int:
    """Return the address of the C function that unpacks one thread's part of some bands."""
    return c_function(_unpack_part).address


@kernel()
def _multiply_each(matrices: np.ndarray, x: np.ndarray, out: np.ndarray, part: int, parts: int) -> None:
    first, end = 0, len(x)
    if len(x) >= _TOKENS_PER_THREAD * parts:
        first, end, part, parts = len(x) * part // parts, len(x) * (part + 1) // parts, 0, 1
    source, target = np.int64(x.ctypes.data) + first * x.strides[0], np.int64(out.ctypes.data) + first * out.strides[0]
    for index in range(len(matrices)):
        fields = np.int64(matrices.ctypes.data) + index * matrices.strides[0]
        call(
            matrices[index, _PRODUCT], (fields, source, x.strides[0], target, out.strides[0], end - first, part, parts)
        )
        target += 4 * matrices[index, _ROWS]


@kernel(parallel=True)
def multiply(matrices: np.ndarray, x: np.ndarray, out: np.ndarray, parts: int) -> None:
    """Fill float32 (tokens, the rows of all the matrices) from (tokens, columns). `matrices` is (count, fields)."""
    if parts == 1:
        _multiply_each(matrices, x, out, 0, parts)
    else:
        for part in prange(parts):
            _multiply_each(matrices, x, out, np.int64(part), parts)


@kernel(parallel=True)
def unpack(function: int, fields: int, bands: int, count: int, out: int, itemsize: int, parts: int) -> None:
    """Write `count` bands, whose int64 numbers are at `bands`, to `out`: in float32 or, at 2 bytes, in bfloat16."""
    if parts == 1:
        call(function, (fields, bands, count, out, itemsize, 0, parts))
    else:
        for part in prange(parts):
            call(function, (fields, bands, count, out, itemsize, np.int64(part), parts))
