"""Tokens through all the blocks of a Llama-like model, in one compiled call and in float32.

Each token's result is the same to the last bit, whichever tokens share the call.
"""

from functools import cache

import numpy as np
from numba import prange

from sparsexpert.kernels.attention import KEYS
from sparsexpert.kernels.intrinsics import as_element, attend, call, exp2, pointer_to
from sparsexpert.kernels.jit import FAST_MATH, c_function, kernel
from sparsexpert.kernels.products import multiply

_ONE, _ZERO, _LOG2_E = np.float32(1), np.float32(0), np.float32(np.log2(np.e))
#: The columns of `places`: the address of a token's cache, the tokens that this has room for, and its position there.
_ADDRESS, _ROOM, _POSITION = range(3)


@cache
def attention_function(size: int, itemsize: int) -> int:
    """Return the address of the C function that attends from one query, for a head size and a type of cache."""

    def head(query: int, keys: int, values: int, count: int, scores: int, out: int) -> None:
        attend(size, itemsize, query, keys, values, count, scores, out)  # type: ignore[call-arg]

    return c_function(head, f"_{size}_{itemsize}").address


@kernel(fastmath=FAST_MATH)
def _normalise(x: np.ndarray, weight: np.ndarray, epsilon: float) -> None:
    total = _ZERO
    for i in range(len(weight)):
        total += x[i] * x[i]
    scale = np.float32(1 / np.sqrt(total / len(weight) + epsilon))
    for i in range(len(weight)):
        x[i] *= scale * weight[i]


@kernel()
def _add_and_normalise(hidden: np.ndarray, y: np.ndarray, weight: np.ndarray, epsilon: float, out: np.ndarray) -> None:
    for row in range(len(hidden)):
        for i in range(len(weight)):
            out[row, i] = hidden[row, i] = hidden[row, i] + y[row, i]
        _normalise(out[row], weight, epsilon)


@kernel(inline="always")
def _slot(place: np.ndarray, block: int, head: int, position: int, shape: tuple[int, ...]) -> int:
    """Return the address of a key in a cache; or of a value, whose heads count on from the keys'."""
    _, groups, size, itemsize = shape
    return place[_ADDRESS] + ((2 * groups * block + head) * place[_ROOM] + position) * size * itemsize


@kernel()
def _add_to_cache(
    y: np.ndarray,
    place: np.ndarray,
    block: int,
    head_norms: np.ndarray,
    rotates: bool,
    angles: np.ndarray,
    shape: tuple[int, ...],
    epsilon: float,
    scale: np.float32,
) -> None:
    """Normalise and rotate a token's q and k in `y`, scale its q, and write its k and v to the cache."""
    heads, groups, size, itemsize = shape
    for head in range(heads + 2 * groups):
        x = y[head * size : (head + 1) * size]
        if head < heads + groups and head_norms.shape[1]:
            _normalise(x, head_norms[int(head >= heads)], epsilon)
        low, high, cos, sin = x[: size // 2], x[size // 2 :], angles[0], angles[1]
        for i in range(size // 2 * (head < heads + groups and rotates)):
            low[i], high[i] = low[i] * cos[i] - high[i] * sin[i], high[i] * cos[i] + low[i] * sin[i]
        slot = _slot(place, block, head - heads, place[_POSITION], shape)
        wide, narrow = pointer_to(slot, np.float32), pointer_to(slot, np.int16)  # type: ignore[call-arg]
        if head < heads:
            for i in range(size):
                x[i] *= scale
        elif itemsize == 4:
            for i in range(size):
                wide[i] = x[i]
        else:
            for i in range(size):
                narrow[i] = as_element(x[i], narrow)  # type: ignore[call-arg]


@kernel()
def _attend_part(
    function: int,
    y: np.ndarray,
    places: np.ndarray,
    block: int,
    window: int,
    shape: tuple[int, ...],
    out: np.ndarray,
    part: int,
    parts: int,
) -> None:
    """One head's queries follow each other, so that its keys stay in the CPU's cache."""
    (heads, groups, size, _), rows, longest = shape, len(places), 0
    for row in range(rows):
        longest = max(longest, places[row, _POSITION] + 1)
    scores = np.empty(longest + KEYS, np.float32)
    for index in range(heads * rows * part // parts, heads * rows * (part + 1) // parts):
        head, row = divmod(index, rows)
        place, group = places[row], head // (heads // groups)
        first = max(0, place[_POSITION] + 1 - window)
        query = np.int64(y.ctypes.data) + row * y.strides[0] + 4 * size * head
        result = np.int64(out.ctypes.data) + row * out.strides[0] + 4 * size * head
        keys, values = _slot(place, block, group, first, shape), _slot(place, block, groups + group, first, shape)
        call(function, (query, keys, values, place[_POSITION] + 1 - first, np.int64(scores.ctypes.data), result))  # type: ignore[call-arg]


@kernel(parallel=True)
def _attend(
    function: int,
    y: np.ndarray,
    places: np.ndarray,
    block: int,
    window: int,
    shape: tuple[int, ...],
    out: np.ndarray,
    parts: int,
) -> None:
    heads, groups, size, itemsize = shape
    if parts == 1:
        _attend_part(function, y, places, block, window, shape, out, np.int64(0), parts)
    else:
        for part in prange(parts):
            _attend_part(
                function, y, places, block, window, (heads, groups, size, itemsize), out, np.int64(part), parts
            )


@kernel(error_model="numpy")
def _gate(y: np.ndarray, out: np.ndarray) -> None:
    """Fill `out` with SiLU(gate) · up, which lie side by side in `y`."""
    for row in range(len(out)):
        gate, up, own = y[row], y[row, out.shape[1] :], out[row]
        for i in range(len(own)):
            own[i] = gate[i] / (_ONE + exp2(-_LOG2_E * gate[i])) * up[i]  # type: ignore[call-arg]


@kernel(nogil=True)
def forward(
    hidden: np.ndarray,
    places: np.ndarray,
    angles: np.ndarray,
    wanted: int,
    matrices: np.ndarray,
    norms: np.ndarray,
    head_norms: np.ndarray,
    rotates: np.ndarray,
    windows: np.ndarray,
    shape: tuple[int, ...],
    attention: int,
    epsilon: float,
    scale: float,
    parts: int,
) -> np.ndarray:
    """Add tokens to their caches, and return the output head's input for the last `wanted` of them.

    `hidden` holds their (tokens, width) embeddings, and `angles` is (tokens, cos and sin, half the head size).
    `matrices` is (blocks, q k v o gate up down, fields), `norms` (2·blocks + 1, width), and `head_norms` (blocks,
    q and k, head size or 0). `shape` is (heads, key heads, head size, bytes of a cached number), and a cache is
    (blocks, keys and values, key heads, room, head size).
    """
    (rows, width), (heads, groups, size, _), channels = hidden.shape, shape, matrices[0, 4, 0]
    x, mixed = np.empty((rows, width), np.float32), np.empty((rows, heads * size), np.float32)
    gated = np.empty((rows, channels), np.float32)
    y = np.zeros((rows, max(width, 2 * channels, (heads + 2 * groups) * size)), np.float32)
    for block in range(len(matrices)):
        _add_and_normalise(hidden, y, norms[2 * block], epsilon, x)
        multiply(matrices[block, :3], x, y, parts)
        for row in range(rows):
            constants = epsilon, np.float32(scale) * _LOG2_E
            _add_to_cache(y[row], places[row], block, head_norms[block], rotates[block], angles[row], shape, *constants)
        if block + 1 == len(matrices):  # the cache needs nothing more of the other tokens
            first = rows - wanted
            hidden, places, x, y = hidden[first:], places[first:], x[first:], y[first:]
            mixed, gated = mixed[first:], gated[first:]
        _attend(attention, y, places, block, windows[block], shape, mixed, parts)
        multiply(matrices[block, 3:4], mixed, y, parts)
        _add_and_normalise(hidden, y, norms[2 * block + 1], epsilon, x)
        multiply(matrices[block, 4:6], x, y, parts)
        _gate(y, gated)
        multiply(matrices[block, 6:], gated, y, parts)
    _add_and_normalise(hidden, y, norms[-1], epsilon, x)
    return x
