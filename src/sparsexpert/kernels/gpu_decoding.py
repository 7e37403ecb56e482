"""Triton kernels for what a decoding step does between its products. Each does the work of many of torch's."""

# Triton reads a kernel's annotations.
# mypy: disable-error-code="no-untyped-def"

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparsexpert.kernels.gpu_launch import launch, wait_for_inputs

#: The programs that share one head's keys, and the keys that one takes at a time.
SPLITS, KEYS = 8, 64


@triton.jit
def _normalise(x, weight, out, epsilon, WIDTH: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr):
    lane = tl.arange(0, BLOCK)
    factors, at = tl.load(weight + lane, lane < WIDTH), WIDTH * tl.program_id(0) + lane
    wait_for_inputs(EARLY)
    row = tl.load(x + at, lane < WIDTH, 0.0).to(tl.float32)
    unit = (row * tl.rsqrt(tl.sum(row * row) / WIDTH + epsilon)).to(x.dtype.element_ty)
    tl.store(out + at, unit.to(tl.float32) * factors.to(tl.float32), lane < WIDTH)


def rms_norm(weight: Tensor, epsilon: float, x: Tensor) -> Tensor:
    """Return weight · x / rms(x) along the last axis, rounded as Llama's RMSNorm does."""
    out, width = x.new_empty(x.shape), x.shape[-1]
    block, given = triton.next_power_of_2(width), (x.contiguous(), weight, out, epsilon)
    launch(
        _normalise,
        x.device,
        (x.numel() // width,),
        *given,
        WIDTH=width,
        BLOCK=block,
        num_warps=8 if width > 1024 else 1,
    )
    return out


@triton.jit
def _rotate_head(x, cos, sin, out, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    lane = tl.arange(0, BLOCK)
    own = tl.load(x + lane, lane < SIZE).to(tl.float32) * tl.load(cos + lane, lane < SIZE).to(tl.float32)
    other = tl.load(x + (lane + SIZE // 2) % SIZE).to(tl.float32) * tl.load(sin + lane, lane < SIZE).to(tl.float32)
    tl.store(out + lane, tl.where(lane < SIZE // 2, own - other, own + other), lane < SIZE)


@triton.jit
def _rotate(
    query, key, cos, sin, new_query, new_key,
    KEY_HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    wait_for_inputs(EARLY)
    head, token, heads = tl.program_id(0), tl.program_id(1), tl.num_programs(0) - KEY_HEADS
    if head < heads:
        source, target = query + (token * heads + head) * SIZE, new_query + (token * heads + head) * SIZE
    else:
        at = (token * KEY_HEADS + head - heads) * SIZE
        source, target = key + at, new_key + at
    _rotate_head(source, cos + token * SIZE, sin + token * SIZE, target, SIZE, BLOCK)


def _by_token(states: Tensor) -> Tensor:
    """Return (1, tokens, heads, head size), which is how a model's (1, heads, tokens, head size) lie in memory."""
    return states.transpose(1, 2).contiguous()


def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Apply Llama's rotary embedding to (1, heads, tokens, head size) queries and keys."""
    (_, heads, tokens, size), given = query.shape, (_by_token(query), _by_token(key))
    out, grid = [torch.empty_like(states) for states in given], (heads + key.shape[1], tokens)
    constants = {"KEY_HEADS": key.shape[1], "SIZE": size, "BLOCK": triton.next_power_of_2(size)}
    launch(_rotate, query.device, grid, *given, cos.contiguous(), sin.contiguous(), *out, **constants, num_warps=1)
    return out[0].transpose(1, 2), out[1].transpose(1, 2)


@triton.jit(do_not_specialize=["layer", "window"])
def _attend_to_split(
    query, key, value, caches, parts, layer, window, scale, CAP: tl.constexpr,
    KEY_HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, KEYS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """Write the weighted sum of a split's values, then its largest score and the sum of its weights."""
    wait_for_inputs(EARLY)
    split, head, row, heads = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(1)
    lane, repeats = tl.arange(0, BLOCK)[None, :], heads // KEY_HEADS
    cached, capacity = tl.load(caches + 3 * row).to(tl.int32), tl.load(caches + 3 * row + 1)
    keys = tl.multiple_of(tl.load(caches + 3 * row + 2).to(tl.pointer_type(key.dtype.element_ty)), 16)
    keys += (2 * layer * KEY_HEADS + head // repeats) * capacity * SIZE + lane
    values, new = keys + KEY_HEADS * capacity * SIZE, (row * KEY_HEADS + head // repeats) * SIZE + lane
    own = tl.load(query + (row * heads + head) * SIZE + lane, lane < SIZE, 0.0).to(tl.float32) * scale
    new_key, new_value = tl.load(key + new, lane < SIZE, 0.0), tl.load(value + new, lane < SIZE, 0.0)
    first = tl.maximum(cached + 1 - window, 0)
    span = (cached - first) // tl.num_programs(0) + 1
    start, end = first + split * span, tl.minimum(first + (split + 1) * span, cached + 1)
    top, total, weighted = -1e30, 0.0, tl.zeros((BLOCK,), tl.float32)
    while start < end:
        place = start + tl.arange(0, KEYS)[:, None]
        held = (place < tl.minimum(end, cached)) & (lane < SIZE)
        some_keys = tl.where(place == cached, new_key, tl.load(keys + place * SIZE, held, 0.0)).to(tl.float32)
        some_values = tl.where(place == cached, new_value, tl.load(values + place * SIZE, held, 0.0)).to(tl.float32)
        scores = tl.sum(some_keys * own, 1, keep_dims=True)
        if CAP > 0:
            scores = CAP * (2 / (1 + tl.exp(-2 / CAP * scores)) - 1)  # tanh
        scores = tl.where(place < end, scores, -float("inf"))
        higher = tl.maximum(top, tl.max(scores))
        weights, decay = tl.exp(scores - higher), tl.exp(top - higher)
        total, weighted = total * decay + tl.sum(weights), weighted * decay + tl.sum(weights * some_values, 0)
        top, start = higher, start + KEYS
    if (split == 0) & (head % repeats == 0) & (cached < capacity):
        tl.store(keys + cached * SIZE, new_key, lane < SIZE)
        tl.store(values + cached * SIZE, new_value, lane < SIZE)
    parts += ((row * heads + head) * tl.num_programs(0) + split) * (BLOCK + 4)
    tl.store(parts + tl.arange(0, BLOCK), weighted)
    tl.store(parts + BLOCK, top)
    tl.store(parts + BLOCK + 1, total)


@triton.jit
def _join_splits(parts, out, SPLITS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr):
    wait_for_inputs(EARLY)
    lane, part = tl.arange(0, BLOCK), parts + (tl.program_id(0) * SPLITS + tl.arange(0, SPLITS)[:, None]) * (BLOCK + 4)
    tops, totals, weighted = tl.load(part + BLOCK), tl.load(part + BLOCK + 1), tl.load(part + lane[None, :])
    decay = tl.exp(tops - tl.max(tops))
    tl.store(out + tl.program_id(0) * SIZE + lane, tl.sum(decay * weighted, 0) / tl.sum(decay * totals), lane < SIZE)


def attend(
    query: Tensor, key: Tensor, value: Tensor, caches: Tensor, layer: int, scale: float, window: int, cap: float
) -> Tensor:
    """Attend from each token of a (1, heads, tokens, head size) row to its own cache, which it joins if that has room.

    `caches` is (tokens, 3) int64: the tokens in each, its capacity, and the address of its (layers, 2, key heads,
    capacity, head size) keys and values. A `cap` of zero is none. Returns (1, tokens, heads, head size).
    """
    _, heads, tokens, size = query.shape
    sizes = {"SIZE": size, "BLOCK": triton.next_power_of_2(size)}
    parts = query.new_empty(tokens, heads, SPLITS, sizes["BLOCK"] + 4, dtype=torch.float32)
    given, out = map(_by_token, (query, key, value)), query.new_empty(1, tokens, heads, size)
    launch(
        _attend_to_split,
        query.device,
        (SPLITS, heads, tokens),
        *(*given, caches, parts, layer, window, scale),
        CAP=cap,
        KEY_HEADS=key.shape[1],
        KEYS=KEYS,
        **sizes,
    )
    launch(_join_splits, query.device, (tokens * heads,), parts, out, SPLITS=SPLITS, **sizes, num_warps=1)
    return out
