"""Decoding mixed tiles in Triton: a thread turns a tile's row into int8 levels, four to an instruction.

A row is one int64 for each bit of its codes, in which bit t belongs to column t. Three such planes are interleaved
into half-bytes, which PTX's `prmt` looks up in a table of eight bytes. Further planes choose among such tables.
"""

# Triton reads a kernel's annotations, and has neither starred tuples nor early returns.
# mypy: disable-error-code="no-untyped-def, assignment"
# ruff: noqa: RUF005, RET505

import triton
import triton.language as tl

from sparsexpert.schemes.tile_kinds import TILE_KINDS, TileKind

KINDS = tl.constexpr(len(TILE_KINDS))
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
#: The column of each of the 64 levels that `as_bytes` returns.
COLUMN_ORDER = [
    32 * half + 16 * q + 4 * j + p for half in range(2) for p in range(4) for q in range(2) for j in range(4)
]


def code_bits(kind: TileKind) -> int:
    """Return the planes of a tile on the GPU, where a weight that a bitmap leaves out has a code too."""
    return kind.bits + kind.has_bitmap


def integer_unit(kind: TileKind) -> float:
    """Return the value of the integer level 1. A trellis's levels lie between whole units, and are doubled."""
    return kind.unit / (1 + kind.has_trellis)


#: By kind. Triton's cache notices a change only in a constexpr.
_PLANES = tl.constexpr(tuple(map(code_bits, TILE_KINDS)))
_HAS_TRELLIS = tl.constexpr(tuple(kind.has_trellis for kind in TILE_KINDS))
_HAS_BITMAP = tl.constexpr(tuple(kind.has_bitmap for kind in TILE_KINDS))
_LEVELS = tl.constexpr(
    tuple(tuple(int((level - kind.zero) * (1 + kind.has_trellis)) for level in kind.levels) for kind in TILE_KINDS)
)


@triton.constexpr_function
def _table(kind: int, first: int, stride: int) -> int:
    """Return the integer levels at four indices, `stride` apart, as the bytes of an int32."""
    levels = _LEVELS.value[kind]
    return int.from_bytes([levels[(first + stride * n) % len(levels)] % 256 for n in range(4)], "little", signed=True)


@triton.jit
def _permute(low, high, selector):
    """Pick four of the eight bytes of `low` and `high`, by the four lowest half-bytes of `selector`."""
    if _INTERPRETED:
        both = high.to(tl.int64) << 32 | low.to(tl.uint32, bitcast=True).to(tl.int64)
        picked = both >> (selector << 3 & 56) & 255
        for n in tl.static_range(1, 4):
            picked |= (both >> (selector >> 4 * n - 3 & 56) & 255) << 8 * n
        return picked.to(tl.int32)
    else:
        return tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, selector], tl.int32, True, 1
        )


@triton.jit
def _spread(plane, BIT: tl.constexpr):
    """Return (rows, 2, 2, 2) words with each bit of a plane at this BIT of a half-byte."""
    w = tl.join(plane.to(tl.int32), (plane >> 32).to(tl.int32)).to(tl.uint32, bitcast=True)
    return (tl.join(tl.join(w, w >> 2), tl.join(w >> 1, w >> 3)) & 0x11111111) << BIT


@triton.jit
def _halves(word):
    return tl.join(word, word >> 16).to(tl.int32, bitcast=True)


@triton.jit
def _selector(planes, FIRST: tl.constexpr):
    """Return the half-bytes that up to three planes make."""
    word = _spread(planes[FIRST], 0)
    for bit in tl.static_range(1, 3):
        if FIRST + bit < len(planes):
            word |= _spread(planes[FIRST + bit], bit)
    return _halves(word)


@triton.jit
def _choose(clear, marked, plane):
    """Return the bytes of `marked` where the plane has a bit, and else those of `clear`."""
    return _permute(clear, marked, _halves(_spread(plane, 2) | 0x32103210))


@triton.jit
def _eight(selector, KIND: tl.constexpr, FIRST: tl.constexpr, STRIDE: tl.constexpr):
    low = tl.full(selector.shape, _table(KIND, FIRST, STRIDE), tl.int32)
    return _permute(low, tl.full(selector.shape, _table(KIND, FIRST + 4 * STRIDE, STRIDE), tl.int32), selector)


@triton.jit
def _look_up(selector, planes, BITS: tl.constexpr, KIND: tl.constexpr, FIRST: tl.constexpr, STRIDE: tl.constexpr):
    """Return the levels at FIRST + STRIDE · index, for the index that the lowest BITS planes spell."""
    if BITS <= 3:
        return _eight(selector, KIND, FIRST, STRIDE)
    else:
        lower = _look_up(selector, planes, BITS - 1, KIND, FIRST, STRIDE)
        upper = _look_up(selector, planes, BITS - 1, KIND, FIRST + (STRIDE << BITS - 1), STRIDE)
        return _choose(lower, upper, planes[BITS - 1])


@triton.jit
def row_levels(planes, tile, row, wanted, KIND: tl.constexpr):
    """Return (rows, 2, 2, 2, 2) words of four int8 levels, for a `row` of each `tile` from `planes` on."""
    BITS: tl.constexpr = _PLANES[KIND]
    source, codes = planes + (8 * BITS * tile + row), ()
    for bit in tl.static_range(1, BITS):
        codes = codes + (tl.load(source + 8 * bit, wanted),)
    lowest = tl.load(source, wanted)
    if _HAS_TRELLIS[KIND]:
        index = (lowest << 1, lowest ^ lowest << 2) + codes
        # The levels are odd and symmetric: the top bit is the sign, and complementing the others mirrors the index.
        if BITS < 4:
            words = _look_up(_selector(index, 0), index, BITS + 1, KIND, 0, 1)
        else:
            mirrored = ()
            for bit in tl.static_range(BITS):
                mirrored = mirrored + (index[bit] ^ index[BITS],)
            negative = _look_up(_selector(mirrored, 0), mirrored, BITS, KIND, 0, 1)
            words = _choose(negative, negative ^ ~0x01010101, index[BITS])
    elif _HAS_BITMAP[KIND] and BITS > 3:
        kept = _look_up(_selector(codes, 0), codes, BITS - 1, KIND, 1, 2)
        words = _choose(tl.zeros_like(kept), kept, lowest)
    else:
        index = (lowest,) + codes
        words = _eight(_selector(index, 0), KIND, 0, 1)
        for first in tl.static_range(3, BITS, 3):  # the levels are consecutive, so each three bits add their own
            words ^= _eight(_selector(index, first), KIND, 0, 1 << first) ^ _table(KIND, 0, 0)
    return words


@triton.jit
def as_bytes(words):
    """Return the (rows, 64) int8 levels in `row_levels`, in COLUMN_ORDER."""
    even = tl.join(words.to(tl.int8), (words >> 16).to(tl.int8))
    odd = tl.join((words >> 8).to(tl.int8), (words >> 24).to(tl.int8))
    return tl.reshape(tl.join(even, odd), (words.shape[0], 64))


@triton.jit
def _chained_dot(words, others, total):
    if len(words.shape) == 1:
        return tl.inline_asm_elementwise(
            "dp4a.s32.s32 $0, $1, $2, $3;", "=r,r,r,r", [words, others, total], tl.int32, True, 1
        )
    else:
        ours, theirs = tl.split(words), tl.split(others)
        return _chained_dot(ours[1], theirs[1], _chained_dot(ours[0], theirs[0], total))


@triton.jit
def dot_bytes(words, others):
    """Return the int32 product of each row of `row_levels` with the 64 int8 values in 16 `others` words."""
    others = tl.reshape(others, (1, 2, 2, 2, 2))
    if _INTERPRETED:
        return tl.sum(as_bytes(words).to(tl.int32) * as_bytes(others).to(tl.int32), 1)
    else:
        return _chained_dot(words, tl.broadcast_to(others, words.shape), tl.zeros((words.shape[0],), tl.int32))
