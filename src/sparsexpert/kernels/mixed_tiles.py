"""Decoding tiles of mixed bit widths, as LLVM vector code.

A vector holds 8 columns of 8 rows with AVX-512, and else of 4 rows, a byte for each weight. Arm's path differs from
AVX2's in a few instructions, and the portable one is AVX2's in generic code.
"""

from functools import reduce
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from sparsexpert.compat import cpu_features
from sparsexpert.kernels.bands import ROWS, Band
from sparsexpert.kernels.emitter import F32, I8, I16, I32, I64, Emitter
from sparsexpert.schemes.tile_kinds import GROUP_SIZE, PLANE, SCALE_STEPS, TILE_KINDS, TILE_ROWS, TileKind

_AHEAD = 2048
NOT_EMPTY = range(1, len(TILE_KINDS))
#: In each 16-bit word: the lower field of every pair of neighbouring fields, by their width.
_LOWER = {1: 0x5555, 2: 0x3333, 4: 0x0F0F}


class MixedBand(Band):
    """Emits the code for a band of `TileKind`s."""

    def __init__(self, builder: Any, band: Any, groups: Any) -> None:
        super().__init__(builder, band, groups)
        self.rows = TILE_ROWS if self.wide else TILE_ROWS // 2
        self.bytes, self.words, self.ints, self.longs = (
            ir.VectorType(lane, 64 * self.rows // lane.width) for lane in (I8, I16, I32, I64)
        )

    def _called_shuffle(self, table: Any, indices: Any) -> Any:
        """Shuffle in a function of its own, since hundreds of copies of the portable code take minutes to compile."""
        signature = ir.FunctionType(indices.type, [table.type, indices.type])
        function = cgutils.get_or_insert_function(self.b.module, signature, f"shuffle_{indices.type.count}")
        if function.is_declaration:
            function.linkage, body = "internal", Emitter(ir.IRBuilder(function.append_basic_block()))
            function.attributes.add("noinline")
            body.b.ret(body.shuffle(*function.args))
        return self.b.call(function, [table, indices])

    def _look_up(self, table: tuple[int, ...], indices: Any) -> Any:
        if len(table) <= 16:
            arguments = ir.VectorType(I8, 16)([*table, *[0] * (16 - len(table))]), indices
            return self._called_shuffle(*arguments) if self.path == "portable" else self.shuffle(*arguments)
        if self.wide:
            return self.call(
                "llvm.x86.avx512.permvar.qi.512", self.bytes, self.bytes([*table] * (64 // len(table))), indices
            )
        # A shuffle gives zero for a negative index, and reads only the low four bits of any other.
        b, found, parts = self.b, indices.type(None), [table[first : first + 16] for first in range(0, len(table), 16)]
        for number, (earlier, part) in enumerate(zip([(0,) * 16, *parts], parts, strict=False)):
            rise = tuple(new - old for old, new in zip(earlier, part, strict=True))
            found = b.add(found, self._look_up(rise, b.sub(indices, self.each(16 * number, indices))))
        return found

    def _deposit(self, words: list[Any], masks: list[Any]) -> Any:
        """Return a vector in which the low bits of each word lie at the set bits of its mask."""
        b = self.b

        def vector(lanes: list[Any]) -> Any:
            return reduce(
                lambda so_far, n: b.insert_element(so_far, lanes[n], I32(n)), range(self.rows), self.longs(None)
            )

        if self.x86 and "+bmi2" in cpu_features():
            return vector([self.call("llvm.x86.bmi.pdep.64", I64, *pair) for pair in zip(words, masks, strict=True)])
        # A bit moves up by the count of clear bits below its place: by each power of two in that count, largest first.
        bits, mask = vector(words), vector(masks)
        shifts = [self.each(2**power, mask) for power in range(6)]
        places, gaps, moves = mask, b.shl(b.not_(mask), shifts[0]), []
        for shift in shifts:
            odd = reduce(lambda parity, step: b.xor(parity, b.shl(parity, step)), shifts, gaps)
            moves.append(b.and_(odd, places))
            places, gaps = b.or_(b.xor(places, moves[-1]), b.lshr(moves[-1], shift)), b.and_(gaps, b.not_(odd))
        for shift, moved in zip(shifts[::-1], moves[::-1], strict=True):
            bits = b.or_(b.and_(bits, b.not_(moved)), b.and_(b.shl(bits, shift), moved))
        return b.and_(bits, mask)

    def _sparse_planes(self, bitmap: Any, count: int) -> list[Any]:
        """Return `count` planes of a vector's rows, read from the stream of codes."""
        b, masks = self.b, [self.load(I64, bitmap, 8 * row) for row in range(self.rows)]

        def word(mask: Any) -> Any:
            place = self.take(self.codes, self.count(mask))
            low, high = (self.load(I64, b.lshr(place, I64(3)), offset) for offset in (0, 1))
            shift = b.and_(place, I64(7))
            return b.or_(b.lshr(low, shift), b.shl(high, b.sub(I64(8), shift)))

        words = [word(mask) for mask in masks for _ in range(count)]
        return [b.bitcast(self._deposit(words[plane::count], masks), self.words) for plane in range(count)]

    def _widen(self, low: list[Any], high: list[Any] | None) -> list[Any]:
        """Return the planes of a field of twice the width, from those of its lower half and its upper half."""
        b, lower, width = self.b, self.each(_LOWER[len(low)], low[0]), self.each(len(low), low[0])
        if high is None:
            return [b.and_(x, lower) for x in low] + [b.and_(b.lshr(x, width), lower) for x in low]
        pairs, upper = list(zip(low, high, strict=True)), b.not_(lower)
        if self.wide:  # a select by bits is one instruction
            even = [b.or_(b.and_(x, lower), b.and_(b.shl(y, width), upper)) for x, y in pairs]
            return even + [b.or_(b.and_(b.lshr(x, width), lower), b.and_(y, upper)) for x, y in pairs]
        swaps = [b.and_(b.xor(b.lshr(x, width), y), lower) for x, y in pairs]
        return [b.xor(x, b.shl(swap, width)) for x, swap in zip(low, swaps, strict=True)] + list(
            map(b.xor, high, swaps)
        )

    def _delayed(self, plane: Any, columns: int) -> Any:
        """Return a plane of single bits in which each column has the bit of an earlier one."""
        b, rows = self.b, self.b.bitcast(plane, self.longs)
        wrapped = b.and_(b.lshr(rows, self.each(63 - 8 * columns, rows)), self.each(0xFEFE >> 16 - 8 * columns, rows))
        return b.bitcast(b.or_(b.shl(rows, self.each(8 * columns, rows)), wrapped), self.words)

    def _levels(self, kind: TileKind, planes: Any) -> list[Any]:
        """Return the levels of a vector's rows, as a vector for each eighth of the columns."""
        b, loaded = self.b, iter([self.load(self.words, planes, PLANE * plane) for plane in range(sum(kind.fields))])
        fields = [[next(loaded) for _ in range(width)] for width in kind.fields]
        fields += [[plane] for plane in self._sparse_planes(planes, kind.bits)] if kind.has_bitmap else []
        if kind.has_trellis:  # see `tiles.level_indices`
            (lowest,) = fields[0]
            fields[0] = self._widen([self._delayed(lowest, 1)], [b.xor(lowest, self._delayed(lowest, 2))])
        for width in _LOWER:
            narrow = [field for field in fields if len(field) == width]
            if width == 4 and len(kind.levels) <= 8:
                # A shuffle reads the low half of a byte and its top bit, which is clear, so no mask is needed.
                fields = [[*narrow[0], *(b.lshr(plane, self.each(4, plane)) for plane in narrow[0])]]
            else:
                widened = map(self._widen, narrow[::2], [*narrow[1::2], None])
                fields = [field for field in fields if len(field) > width] + list(widened)
        codes = [b.bitcast(vector, self.bytes) for vector in fields[0]]
        uniform = not kind.has_trellis and kind.levels == tuple(range(len(kind.levels)))
        return codes if uniform else [self._look_up(kind.levels, vector) for vector in codes]

    def _next_planes(self, kind: TileKind) -> list[Any]:
        """Return where the next tile's planes begin, for each vector of its rows."""
        planes = self.take(self.planes, PLANE * sum(kind.fields))
        for plane in range(sum(kind.fields)):
            self.prefetch(planes, _AHEAD + PLANE * plane)
        return [self.b.add(planes, I64(8 * row)) for row in range(0, TILE_ROWS, self.rows)]

    def _next_scales(self, rows: list[int]) -> Any:
        """Return the next tile's scales in sixteenths, as a float for each of `rows`."""
        b, packed = self.b, self.spread(self.load(I32, self.take(self.scales, TILE_ROWS // 2)), len(rows))
        steps = b.and_(b.lshr(packed, packed.type([4 * row for row in rows])), self.each(15, packed))
        found = b.bitcast(self._look_up(SCALE_STEPS, b.bitcast(steps, ir.VectorType(I8, 4 * len(rows)))), packed.type)
        return b.sitofp(b.and_(found, self.each(255, found)), ir.VectorType(F32, len(rows)))

    def unpack(self, out: Any) -> None:
        """Write the band to the address `out`, as float32 (8, columns)."""
        b = self.b
        levels = b.ptrtoint(cgutils.alloca_once(b, ir.ArrayType(I8, 8 * PLANE), zfill=True), I64)
        scales, zero = cgutils.alloca_once_value(b, ROWS(None)), cgutils.alloca_once_value(b, F32(0))

        def use(kind: TileKind, _: Any) -> None:
            for half, planes in enumerate(self._next_planes(kind)):
                for eighth, vector in enumerate(self._levels(kind, planes)):
                    b.store(vector, self.pointer(self.bytes, levels, PLANE * eighth + 32 * half), align=1)
            b.store(b.fmul(self._next_scales([*range(TILE_ROWS)]), ROWS([kind.unit / 16] * TILE_ROWS)), scales)
            b.store(F32(kind.zero), zero)

        def write(group: Any) -> None:
            for row in range(TILE_ROWS):
                scale = self.pick(b.load(scales), [row] * 8)
                first = b.add(out, b.mul(b.add(b.mul(self.groups, I64(row)), group), I64(4 * GROUP_SIZE)))
                for eighth in range(8):
                    found = b.uitofp(self.load(ir.VectorType(I8, 8), levels, PLANE * eighth + 8 * row), ROWS)
                    weights = b.fmul(b.fsub(found, self.spread(b.load(zero), 8)), scale)
                    b.store(weights, self.pointer(ROWS, first, 32 * eighth), align=1)
            b.store(ROWS(None), scales)  # for an empty tile

        self.walk(NOT_EMPTY, use, write)
