"""Multiplying tiles of mixed bit widths by int8 activations, as LLVM vector code.

Levels are unsigned bytes and activations signed ones, which is what x86 multiplies. A tile's sums are exact integers,
so a token's result does not depend on how many tokens share the call.
"""

import itertools
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from sparsexpert.compat import cpu_features
from sparsexpert.kernels.bands import ROWS
from sparsexpert.kernels.emitter import F32, I8, I64
from sparsexpert.kernels.mixed_tiles import NOT_EMPTY, MixedBand
from sparsexpert.schemes.tile_kinds import GROUP_SIZE, TILE_KINDS, TILE_ROWS, TileKind

#: Each load of a decoded vector serves this many tokens. Their sums fill half of AVX2's registers.
_TOKENS_AT_ONCE = 4
#: Takes an eighth of a tile's columns, and returns a vector of levels for each vector of its rows.
Levels = Callable[[int], list[Any]]


class MixedProduct(MixedBand):
    """Emits the product of a band of `TileKind`s."""

    def __init__(self, builder: Any, band: Any, groups: Any) -> None:
        super().__init__(builder, band, groups)
        self._has_quads = self.wide or self.path == "NEON" or "+avxvnni" in cpu_features()
        #: The row of each lane of a tile's sums.
        self._lane_rows = [lane // 2 for lane in range(16)] if self.wide else [0, 1, 4, 5, 2, 3, 6, 7]
        self._floats = ir.VectorType(F32, len(self._lane_rows))

    def _multiply_pairs(self, left: Any, right: Any) -> Any:
        """Multiply lanes and add neighbours, in twice the width. Of bytes, `left` is unsigned."""
        b, small = self.b, left.type == self.bytes
        result = self.words if small else self.ints
        if self.x86:
            return self.call(f"llvm.x86.avx2.{'pmadd.ub.sw' if small else 'pmadd.wd'}", result, left, right)
        wide = ir.VectorType(result.element, left.type.count)
        products = b.mul((b.zext if small else b.sext)(left, wide), b.sext(right, wide))
        return b.add(*(self.pick(products, range(first, wide.count, 2)) for first in (0, 1)))

    def _add_quads(self, total: Any, levels: Any, x: Any) -> Any:
        """Add the products of each four bytes to a lane of `total`, in one instruction. Arm's levels are signed."""
        if self.x86:
            return self.call(f"llvm.x86.avx512.vpdpbusd.{64 * self.rows}", self.ints, total, levels, x)
        halves = zip(*map(self.halves, (total, levels, x)), strict=True)
        return self.join(*(self.call("llvm.aarch64.neon.sdot.v4i32.v16i8", half[0].type, *half) for half in halves))

    def _chain(self, kind: TileKind) -> int:
        """Return how many eighths are summed in one register: as many as 16 bits hold, which may be none."""
        if self._has_quads:
            return 4  # sums have 32 bits, but each step takes four cycles
        return next(count for count in (8, 4, 2, 1, 0) if count * 2 * 127 * max(kind.levels) < 2**15)

    def _chain_sums(self, eighths: range, levels: Levels, inputs: list[Any]) -> list[Any]:
        """Return the int32 products of some eighths: for each token, one for each vector of rows."""
        b = self.b
        sums = [(self.ints if self._has_quads else self.words)(None)] * (len(inputs) * TILE_ROWS // self.rows)
        for eighth in eighths:
            x = [b.bitcast(self.spread(self.load(I64, at, 8 * eighth), self.rows), self.bytes) for at in inputs]
            sums = [
                self._add_quads(total, vector, own)
                if self._has_quads
                else b.add(total, self._multiply_pairs(vector, own))
                for total, (own, vector) in zip(sums, itertools.product(x, levels(eighth)), strict=True)
            ]
        return sums if self._has_quads else [self._multiply_pairs(total, self.each(1, total)) for total in sums]

    def _tile_sums(self, chain: int, levels: Levels, inputs: list[Any]) -> list[Any]:
        """Return a tile's int32 product with the activations at each of `inputs`, in the order of `_lane_rows`."""
        b = self.b
        if not chain:

            def half_bytes(take: Any, operand: int, eighth: int) -> list[Any]:
                return [take(vector, self.each(operand, vector)) for vector in levels(eighth)]

            low, high = (self._tile_sums(8, partial(half_bytes, *how), inputs) for how in ((b.and_, 15), (b.lshr, 4)))
            return [b.add(x, b.shl(y, self.each(4, y))) for x, y in zip(low, high, strict=True)]
        chains = (self._chain_sums(range(first, first + chain), levels, inputs) for first in range(0, 8, chain))
        sums = reduce(lambda left, right: [*map(b.add, left, right, strict=True)], chains)
        return sums if self.wide else [*map(self.add_pairs, sums[::2], sums[1::2], strict=True)]

    def dot(self, tokens: Any, codes: Any, steps: Any, out: Any, stride: Any) -> None:
        """Add the band's product with each token to the 8 floats at `out` + token · `stride`.

        At `codes` are int8 (groups, tokens, 64) activations, and at `steps` their (groups, tokens, scale and sum).
        One token meets a tile in registers. For more it is decoded to the stack, so that kinds share their loops.
        """
        b, lanes, single = self.b, self._floats.count, isinstance(tokens, ir.Constant)
        running, halves = self.totals(self._floats, tokens), TILE_ROWS // self.rows
        room = cgutils.alloca_once(b, self.bytes, size=8 * halves)
        scales, zero = (cgutils.alloca_once(b, self._floats) for _ in range(2))
        waiting = cgutils.alloca_once_value(b, I8(-1))  # the chain of the tile in `room`

        def multiply(chain: int, levels: Levels, group: Any, first: Any, count: int) -> None:
            own = [b.add(first, I64(number)) for number in range(count)]
            places = [b.add(b.mul(group, tokens), token) for token in own]
            found = self._tile_sums(chain, levels, [b.add(codes, b.mul(place, I64(GROUP_SIZE))) for place in places])
            for token, place, sums in zip(own, places, found, strict=True):
                step, total = (self.spread(self.load(F32, b.add(steps, I64(at)), place, 8), lanes) for at in (0, 4))
                product = self.multiply_add(total, b.load(zero), b.fmul(b.sitofp(sums, self._floats), step))
                b.store(self.multiply_add(product, b.load(scales), b.load(running(token))), running(token))

        def decode(kind: TileKind, group: Any) -> None:
            shift = 128 * (self.path == "NEON" and kind.bits == 8)
            by_rows = [self._levels(kind, planes) for planes in self._next_planes(kind)]
            levels = [[b.sub(x, self.each(shift, x)) for x in vectors] for vectors in zip(*by_rows, strict=True)]
            b.store(b.fmul(found := self._next_scales(self._lane_rows), self.each(kind.unit / 16, found)), scales)
            b.store(self.each((shift - kind.zero) * TILE_ROWS / lanes, found), zero)
            if single:
                multiply(self._chain(kind), levels.__getitem__, group, I64(0), 1)
                return
            for index, vector in enumerate(itertools.chain(*levels)):
                b.store(vector, b.gep(room, [I64(index)]))
            b.store(I8(self._chain(kind)), waiting)

        def decoded(eighth: int) -> list[Any]:
            return [b.load(b.gep(room, [I64(halves * eighth + half)])) for half in range(halves)]

        def multiply_decoded(group: Any) -> None:
            whole = b.sub(tokens, b.urem(tokens, I64(_TOKENS_AT_ONCE)))
            for chain in sorted({self._chain(TILE_KINDS[number]) for number in NOT_EMPTY}):
                with b.if_then(b.icmp_signed("==", b.load(waiting), I8(chain))):
                    for first, end, count in (I64(0), whole, _TOKENS_AT_ONCE), (whole, tokens, 1):
                        with self.each_token(end, first, count) as token:
                            multiply(chain, decoded, group, token, count)
            b.store(I8(-1), waiting)

        self.walk(NOT_EMPTY, decode, None if single else multiply_decoded)
        with self.each_token(tokens) as token:
            found = b.load(running(token))
            if self.wide:
                found = b.fadd(*(self.pick(found, range(first, 16, 2)) for first in (0, 1)))
            else:
                found = self.pick(found, self._lane_rows)  # that order is its own inverse
            self.add_to(self.pointer(ROWS, b.add(out, b.mul(token, stride))), found)
