"""Threaded products with packed matrices, and unpacking them. The kernels are compiled on first use.

With mixed tiles, the activations of a product are rounded to int8, by groups.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numba import prange

from sparsexpert.kernels.intrinsics import (
    as_element,
    call,
    dot_mixed,
    dot_plain,
    pointer_to,
    unpack_mixed,
    unpack_plain,
)
from sparsexpert.kernels.jit import FAST_MATH, kernel
from sparsexpert.kernels.operands import BAND_FIELDS
from sparsexpert.schemes.tile_kinds import GROUP_SIZE, TILE_ROWS

#: A matrix reaches a kernel as these int64 fields. From _BANDS on they are addresses: of the fields of its `Layout`, of
#: its bias or zero, and of `product_function`.
_ROWS, _GROUPS, _IS_MIXED, _BANDS, _ORDER, _SCALES, _POSITIONS, _OUTLIERS, _BIAS, _PRODUCT = range(10)
_BAND, _FIRST_OUTLIER, _WORK = len(BAND_FIELDS), BAND_FIELDS.index("outliers"), BAND_FIELDS.index("work")


@kernel(inline="always")
def _first_band(matrix: Any, count: int, part: int, parts: int) -> int:
    """Return where a thread begins, so that all have the same work."""
    bands, low, high = pointer_to(matrix[_BANDS], np.int64), 0, count
    wanted = bands[_BAND * count + _WORK] * part // parts
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if bands[_BAND * middle + _WORK] < wanted else (low, middle)
    return low


@kernel(fastmath=FAST_MATH, error_model="numpy")
def _round_groups(x: np.ndarray, codes: np.ndarray, steps: np.ndarray) -> None:
    """Fill (groups, 64) int8 `codes` and (groups, scale and sum) `steps`. A last, added group holds the first's error.

    The first group has the few channels whose activations are many times the others', so 8 bits are too few for it.
    """
    groups, magnitudes = len(steps) - 1, x.view(np.int32)
    for group in range(groups + 1):
        top, total = np.int32(0), np.float32(0)
        for i in range(GROUP_SIZE):  # as integers, so that the loop is vectorised and a NaN is the largest
            top = max(top, np.int32(magnitudes[group, i] & 0x7FFFFFFF))
        step = np.int32(top).view(np.float32) / np.float32(127) + np.float32(1e-30)
        for i in range(GROUP_SIZE):
            code = np.rint(x[group, i] / step)
            codes[group, i] = np.int32(code)
            total += code
        steps[group, 0], steps[group, 1] = step, step * total
        for i in range(GROUP_SIZE * (group == 0)):
            x[groups, i] = x[0, i] - step * codes[0, i]


def _multiply_part(
    fields: int, x: int, x_stride: int, out: int, out_stride: int, tokens: int, part: int, parts: int
) -> None:
    matrix = pointer_to(fields, np.int64)
    rows, groups, count = matrix[_ROWS], matrix[_GROUPS], (matrix[_ROWS] + TILE_ROWS - 1) // TILE_ROWS
    bands, order = pointer_to(matrix[_BANDS], np.int64), pointer_to(matrix[_ORDER], np.uint32)
    scales, positions = pointer_to(matrix[_SCALES], np.float32), pointer_to(matrix[_POSITIONS], np.uint32)
    outliers, bias = pointer_to(matrix[_OUTLIERS], np.float32), pointer_to(matrix[_BIAS], np.float32)
    first, end = _first_band(matrix, count, part, parts), _first_band(matrix, count, part + 1, parts)
    width = (groups + 1) * GROUP_SIZE
    room = np.empty(tokens * width + 16, np.float32)
    start = -np.int64(room.ctypes.data) % 64 // 4  # a load that straddles two cache lines costs double
    inputs = room[start : start + tokens * width].reshape(tokens, groups + 1, GROUP_SIZE)
    codes, steps = np.empty(inputs.shape, np.int8), np.empty((tokens, groups + 1, 2), np.float32)
    for token in range(tokens):
        given, scaled = pointer_to(x + token * x_stride, np.float32), pointer_to(inputs[token].ctypes.data, np.float32)
        for column in range(groups * GROUP_SIZE):
            scaled[column] = given[order[TILE_ROWS * count + column]] * scales[TILE_ROWS * count + column]
        if matrix[_IS_MIXED]:
            _round_groups(inputs[token], codes[token], steps[token])
    # Sorted rows lie all over the output, so they are written last, and threads do not contend for its cache lines.
    sums = np.zeros((tokens, (end - first) * TILE_ROWS), np.float32)
    for band in range(first, end):
        for token in range(tokens):
            address, own = (
                matrix[_BANDS] + 8 * _BAND * band,
                sums.ctypes.data + token * sums.strides[0] + 4 * TILE_ROWS * (band - first),
            )
            values = inputs.ctypes.data + 4 * token * width
            if not matrix[_IS_MIXED]:
                dot_plain(address, groups, values, own)
            for again in range(2 * matrix[_IS_MIXED]):
                at = token * (groups + 1) + again * groups
                dot_mixed(
                    address,
                    1 if again else groups,
                    codes.ctypes.data + GROUP_SIZE * at,
                    steps.ctypes.data + 8 * at,
                    own,
                )
            for index in range(bands[_BAND * band + _FIRST_OUTLIER], bands[_BAND * (band + 1) + _FIRST_OUTLIER]):
                column, row = divmod(positions[index], TILE_ROWS)
                pointer_to(own, np.float32)[row] += outliers[index] * pointer_to(values, np.float32)[column]
    for token in range(tokens):
        result = pointer_to(out + token * out_stride, np.float32)
        for row in range(TILE_ROWS * first, min(TILE_ROWS * end, rows)):
            value = sums[token, np.uint64(row - TILE_ROWS * first)] * scales[row]
            result[order[row]] = value + bias[order[row]] if matrix[_BIAS] else value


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


@cache
def _compiled(function: Callable[..., None]) -> Any:
    """Other kernels call the vector code by its address. Called by name, it would be compiled again into each."""
    return kernel(f"void({', '.join(['int64'] * function.__code__.co_argcount)})", fastmath=FAST_MATH)(function)


def product_function() -> int:
    """Return the address of the C function that fills one thread's part of a product."""
    return _compiled(_multiply_part).address


def unpacking_function() -> int:
    """Return the address of the C function that unpacks one thread's part of some bands."""
    return _compiled(_unpack_part).address


@kernel()
def _multiply_each(matrices: np.ndarray, x: np.ndarray, out: np.ndarray, part: int, parts: int) -> None:
    source, target = np.int64(x.ctypes.data), np.int64(out.ctypes.data)
    for index in range(len(matrices)):
        fields = np.int64(matrices.ctypes.data) + index * matrices.strides[0]
        call(matrices[index, _PRODUCT], (fields, source, x.strides[0], target, out.strides[0], len(x), part, parts))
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
