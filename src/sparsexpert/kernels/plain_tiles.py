"""Decoding and multiplying tiles of 16-bit or int8 weights in float32, as LLVM vector code.

The paths differ only in how a row's kept values are spread over its 64 columns: AVX-512 has an instruction for
it, and the others shuffle eight columns at a time by a table.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from sparsexpert.kernels.bands import ROWS, Band
from sparsexpert.kernels.emitter import F32, I8, I16, I32, I64
from sparsexpert.schemes.tile_kinds import ALL_KINDS, GROUP_SIZE, PLANE, TILE_KINDS, TILE_ROWS, PlainKind

#: How far ahead values are fetched. Without this, the product waits on memory half of the time.
_AHEAD = 4096


def _shuffles(size: int) -> np.ndarray:
    """Return (256, 16): for each byte of a bitmap, which byte of values of `size` goes where; 128 gives zero."""
    kept = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], 1, bitorder="little").astype(int)
    source = np.where(kept[..., None], (kept.cumsum(1)[..., None] - 1) * size + np.arange(size), 128)
    return np.tile(source.reshape(256, -1), 2 // size).astype(np.uint8)


class PlainBand(Band):
    """Emits the code for a band of `PlainKind`s."""

    def __init__(self, builder: Any, band: Any, groups: Any) -> None:
        super().__init__(builder, band, groups)
        self.floats = ir.VectorType(F32, self.lanes)
        builder.store(builder.lshr(builder.load(self.codes), I64(3)), self.codes)  # from bits to bytes

    def _zeros(self, kind: Any) -> Any:
        """Return zeros that the compiler cannot see through.

        It would otherwise use the zeroing form of the expansion, which on AMD waits for its register's last value.
        """
        return self.spread(self.b.trunc(self.b.lshr(self.kinds, I64(63)), kind.element), kind.count)

    def _on_top(self, codes: Any, first: int) -> Any:
        """Return a vector of int32 whose top bits are the codes from `first` on."""
        parts, count = 32 // codes.type.element.width, codes.type.count
        order = [index for lane in range(self.lanes) for index in (*[count] * (parts - 1), first + lane)]
        spread = self.b.shuffle_vector(codes, codes.type(None), ir.VectorType(I32, len(order))(order))
        return self.b.bitcast(spread, ir.VectorType(I32, self.lanes))

    def _shuffle_table(self, size: int) -> Any:
        name, module = f"shuffles_{size}", self.b.module
        if name not in module.globals:
            cgutils.global_constant(module, name, cgutils.make_bytearray(_shuffles(size).tobytes())).align = 64
        return self.b.ptrtoint(module.globals[name], I64)

    def _next_row(self, bits: int, mask: Any) -> Iterator[Any]:
        """Yield the codes of a tile's row, a vector of columns at a time, with zeros where nothing is kept."""
        b, code, size = self.b, ir.IntType(bits), bits // 8
        count = 512 // bits if self.wide else 8
        address = self.take(self.codes, GROUP_SIZE * size if mask is None else b.mul(self.count(mask), I64(size)))
        for line in range(size):
            self.prefetch(address, _AHEAD + 64 * line)
        for first in range(0, GROUP_SIZE, count):
            kind = ir.VectorType(code, count if self.wide else 16 // size)
            codes, taken = self.load(kind, address), I64(count)
            if mask is not None:
                part = mask if count == GROUP_SIZE else b.trunc(b.lshr(mask, I64(first)), ir.IntType(count))
                taken = self.count(part)
                if self.wide:
                    flags = b.bitcast(part, ir.VectorType(ir.IntType(1), count))
                    codes = self.call(
                        f"llvm.x86.avx512.mask.expand.v{count}i{bits}", kind, codes, self._zeros(kind), flags
                    )
                else:
                    order = self.load(ir.VectorType(I8, 16), self._shuffle_table(size), b.zext(part, I64), 16)
                    codes = b.bitcast(self.shuffle(b.bitcast(codes, order.type), order), kind)
            address = b.add(address, b.mul(taken, I64(size)))
            for lane in range(0, count, self.lanes):
                yield self._on_top(codes, lane)

    def _as_floats(self, kind: str, high: Any) -> Any:
        b = self.b
        if kind == "int8":
            return b.sitofp(high, self.floats)
        if kind == "bfloat16":
            return b.bitcast(high, self.floats)
        # Move float16's exponent and fraction to float32's places, and then compensate for the other bias.
        moved = b.and_(b.ashr(high, self.each(3, high)), self.each(0x8FFFE000, high))
        return b.fmul(b.bitcast(moved, self.floats), self.floats([2.0**112] * self.lanes))

    def _next_scale(self) -> Any:
        b = self.b
        value = b.bitcast(b.shl(b.zext(self.load(I16, self.take(self.scales, 2)), I32), I32(16)), F32)
        return self.spread(b.fmul(value, F32(2.0**-24)), self.lanes)  # for the codes' place in the top byte

    def _each_row(self, use: Callable[[Any, Any, list[Any], Any], None]) -> None:
        """Emit `use(row, group, vectors of weights, scale or None)` for each row of each tile."""

        def tile(kind: PlainKind, group: Any) -> None:
            bitmap = self.take(self.planes, PLANE * kind.has_bitmap)
            if kind.has_bitmap:
                self.prefetch(bitmap, _AHEAD // 4)
            with cgutils.for_range(self.b, I64(TILE_ROWS)) as loop:
                mask = self.load(I64, bitmap, loop.index, 8) if kind.has_bitmap else None
                weights = [self._as_floats(kind.dtype, codes) for codes in self._next_row(kind.streamed_bits, mask)]
                use(loop.index, group, weights, self._next_scale() if kind.scale_bytes else None)

        self.walk(range(len(TILE_KINDS), len(ALL_KINDS)), tile)

    def dot(self, tokens: Any, x: Any, out: Any, stride: Any) -> None:
        """As `MixedProduct.dot`, with float32 (groups, tokens, 64) activations at `x`."""
        b, running = self.b, self.totals(ir.ArrayType(self.floats, TILE_ROWS), tokens)

        def use(row: Any, group: Any, weights: list[Any], scale: Any) -> None:
            with self.each_token(tokens) as token:
                first = b.add(x, b.mul(b.add(b.mul(group, tokens), token), I64(4 * GROUP_SIZE)))
                inputs = [self.load(self.floats, first, 4 * lane) for lane in range(0, GROUP_SIZE, self.lanes)]
                total, own = b.fmul(weights[0], inputs[0]), b.gep(running(token), [I64(0), row])
                for pair in zip(weights[1:], inputs[1:], strict=True):
                    total = self.multiply_add(*pair, total)
                b.store(
                    b.fadd(total, b.load(own)) if scale is None else self.multiply_add(total, scale, b.load(own)), own
                )

        self._each_row(use)
        with self.each_token(tokens) as token:
            found = self.sums([b.load(b.gep(running(token), [I64(0), I64(row)])) for row in range(TILE_ROWS)])
            self.add_to(self.pointer(ROWS, b.add(out, b.mul(token, stride))), found)

    def unpack(self, out: Any) -> None:
        """Write the band to the address `out`, as float32 (8, columns)."""
        b = self.b

        def use(row: Any, group: Any, weights: list[Any], scale: Any) -> None:
            first = b.add(out, b.mul(b.add(b.mul(self.groups, row), group), I64(4 * GROUP_SIZE)))
            for lane, vector in zip(range(0, GROUP_SIZE, self.lanes), weights, strict=True):
                b.store(
                    vector if scale is None else b.fmul(vector, scale),
                    self.pointer(self.floats, first, 4 * lane),
                    align=1,
                )

        self._each_row(use)
