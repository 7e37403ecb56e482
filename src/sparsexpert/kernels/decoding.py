"""One token of each sequence through all the blocks of a Llama-like model, in one compiled call and in float32."""

import numpy as np
from numba import carray, prange

from sparsexpert.kernels.intrinsics import as_element, as_float32, pointer_to
from sparsexpert.kernels.jit import FAST_MATH, kernel
from sparsexpert.kernels.products import multiply

_ONE, _ZERO = np.float32(1), np.float32(0)


@kernel(fastmath=FAST_MATH)
def _normalise(x: np.ndarray, weight: np.ndarray, epsilon: float, out: np.ndarray) -> None:
    total = _ZERO
    for i in range(len(weight)):
        total += x[i] * x[i]
    scale = np.float32(1 / np.sqrt(total / len(weight) + epsilon))
    for i in range(len(weight)):
        out[i] = x[i] * scale * weight[i]


@kernel(fastmath=FAST_MATH)
def _rotate(x: np.ndarray, cos: np.ndarray, sin: np.ndarray) -> None:
    half = len(cos) // 2
    for i in range(half):
        x[i], x[half + i] = x[i] * cos[i] - x[half + i] * sin[i], x[half + i] * cos[i] + x[i] * sin[i]


@kernel(fastmath=FAST_MATH)
def _attend_part(
    query: np.ndarray, cache: np.ndarray, scores: np.ndarray, scale: np.float32, out: np.ndarray, part: int, parts: int
) -> None:
    """`cache` is (keys and values, groups, room, head size), and `scores` (heads, tokens) is scratch."""
    (heads, tokens), size = scores.shape, cache.shape[3]
    for head in range(heads * part // parts, heads * (part + 1) // parts):
        own, group = slice(head * size, (head + 1) * size), head // (heads // cache.shape[1])
        q, result, keys, values, weights = query[own], out[own], cache[0, group], cache[1, group], scores[head]
        top, total = np.float32(-np.inf), _ZERO
        for token in range(tokens):
            score = _ZERO
            for i in range(size):
                score += q[i] * as_float32(keys[token, i])  # type: ignore[call-arg]
            weights[token] = score
            top = max(top, score)
        for token in range(tokens):
            weights[token] = np.exp((weights[token] - top) * scale)
            total += weights[token]
        for i in range(size):
            result[i] = 0
        for token in range(tokens):
            weight = weights[token] / total
            for i in range(size):
                result[i] += weight * as_float32(values[token, i])  # type: ignore[call-arg]


@kernel(parallel=True, fastmath=FAST_MATH)
def _attend(
    query: np.ndarray, cache: np.ndarray, scores: np.ndarray, scale: np.float32, out: np.ndarray, parts: int
) -> None:
    if parts == 1:
        _attend_part(query, cache, scores, scale, out, 0, parts)
    else:
        for part in prange(parts):
            _attend_part(query, cache, scores, scale, out, np.int64(part), parts)


@kernel(fastmath=FAST_MATH)
def _add_to_cache(
    y: np.ndarray,
    head_norms: np.ndarray,
    rotates: bool,
    angles: np.ndarray,
    cache: np.ndarray,
    heads: int,
    epsilon: float,
) -> None:
    """Normalise and rotate q and k in `y`, and write k and v to `cache`, (keys and values, groups, size)."""
    groups, size = cache.shape[1:]
    for head in range(heads + 2 * groups):
        vector = y[head * size : (head + 1) * size]
        if head < heads + groups:
            if head_norms.shape[1]:
                _normalise(vector, head_norms[int(head >= heads)], epsilon, vector)
            if rotates:
                _rotate(vector, angles[0], angles[1])
        if head >= heads:
            slot = cache[(head - heads) // groups, (head - heads) % groups]
            for i in range(size):
                slot[i] = as_element(vector[i], cache)  # type: ignore[call-arg]


@kernel(fastmath=FAST_MATH)
def _add_and_normalise(hidden: np.ndarray, y: np.ndarray, weight: np.ndarray, epsilon: float, out: np.ndarray) -> None:
    for row in range(len(hidden)):
        for i in range(len(weight)):
            hidden[row, i] += y[row, i]
        _normalise(hidden[row], weight, epsilon, out[row])


@kernel(fastmath=FAST_MATH)
def decode(
    hidden: np.ndarray,
    matrices: np.ndarray,
    norms: np.ndarray,
    head_norms: np.ndarray,
    rotates: np.ndarray,
    angles: np.ndarray,
    caches: np.ndarray,
    like: np.ndarray,
    epsilon: float,
    scale: float,
    parts: int,
) -> None:
    """Turn (sequences, width) embeddings into the output head's input, and add their keys and values to the caches.

    `matrices` is (blocks, q k v o gate up down, fields), `norms` (2·blocks + 1, width), `head_norms` (blocks, q and k,
    head size or 0), and `angles` (sequences, cos and sin, head size). `caches` has each sequence's address, room and
    length. A cache is (blocks, keys and values, groups, room, head size), and differs from `like` only in its room.
    """
    (rows, width), groups, size, channels = hidden.shape, like.shape[2], like.shape[4], matrices[0, 4, 0]
    heads = matrices[0, 0, 0] // size
    x, mixed, gated = [np.empty((rows, columns), np.float32) for columns in (width, heads * size, channels)]
    y = np.zeros((rows, max(width, 2 * channels, (heads + 2 * groups) * size)), np.float32)
    for block in range(len(matrices)):
        _add_and_normalise(hidden, y, norms[2 * block], epsilon, x)
        multiply(matrices[block, :3], x, y, parts)
        for row in range(rows):
            address, room, place = caches[row]
            cache = carray(pointer_to(address, like), (len(matrices), 2, groups, room, size))[block]  # type: ignore[call-arg]
            _add_to_cache(y[row], head_norms[block], rotates[block], angles[row], cache[:, :, place], heads, epsilon)
            _attend(y[row], cache, np.empty((heads, place + 1), np.float32), np.float32(scale), mixed[row], parts)
        multiply(matrices[block, 3:4], mixed, y, parts)
        _add_and_normalise(hidden, y, norms[2 * block + 1], epsilon, x)
        multiply(matrices[block, 4:6], x, y, parts)
        for row in range(rows):
            for i in range(channels):
                gated[row, i] = y[row, i] / (_ONE + np.exp(-y[row, i])) * y[row, channels + i]
        multiply(matrices[block, 6:], gated, y, parts)
    _add_and_normalise(hidden, y, norms[-1], epsilon, hidden)
