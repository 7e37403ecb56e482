"""One query's attention to a head's keys and values, as LLVM vector code."""

import math
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from sparsexpert.kernels.emitter import F32, I32, I64, Emitter

#: Keys are scored this many at a time.
KEYS = 8
_SCORES = ir.VectorType(F32, KEYS)
_AHEAD = 2048


def exp2(code: Emitter, x: Any) -> Any:
    """Return 2 to the power of a float32 or a vector, within 3e-7. It is zero below 2⁻¹⁰⁰, and never infinite."""
    b, single = code.b, x.type == F32

    def constant(value: float) -> Any:
        return F32(value) if single else code.each(value, x)

    capped = b.select(b.fcmp_ordered(">", x, constant(127)), constant(127), x)
    whole = code.call(f"llvm.rint.{'' if single else f'v{x.type.count}'}f32", x.type, capped)
    fraction, *terms = b.fsub(capped, whole), *(constant(math.log(2) ** n / math.factorial(n)) for n in range(7))
    found = terms.pop()
    while terms:
        found = code.multiply_add(found, fraction, terms.pop())
    # Adding 2²³ leaves a whole number in the lowest bits, and from there it is shifted into the exponent.
    bits = b.bitcast(b.fadd(whole, constant(2**23 + 127)), I32 if single else ir.VectorType(I32, x.type.count))
    power = b.bitcast(b.shl(bits, I32(23) if single else code.each(23, bits)), x.type)
    return b.select(b.fcmp_ordered("<", x, constant(-100)), constant(0), b.fmul(found, power))


class Head(Emitter):
    """Emits the code for an even head `size`, and a cache of float32 or, at an `itemsize` of 2, bfloat16."""

    def __init__(self, builder: Any, size: int, itemsize: int) -> None:
        super().__init__(builder)
        self._size, self._bytes, self._narrow = size, size * itemsize, itemsize == 2
        self._vector = ir.VectorType(F32, size)
        #: bfloat16 is widened fastest in pairs, which puts the even channels before the odd ones.
        self._order = [*range(0, size, 2), *range(1, size, 2)] if self._narrow else [*range(size)]

    def _row(self, address: Any, index: Any) -> Any:
        """Return a key or a value in float32, with its channels in `_order`."""
        b, first = self.b, self.b.add(address, self.b.mul(index, I64(self._bytes)))
        for line in range(0, self._bytes, 64):
            self.prefetch(first, _AHEAD + line)
        if not self._narrow:
            return self.load(self._vector, first)
        pairs = self.load(ir.VectorType(I32, self._size // 2), first)
        return b.bitcast(
            self.join(b.shl(pairs, self.each(16, pairs)), b.and_(pairs, self.each(-65536, pairs))), self._vector
        )

    def _pieces(self, vector: Any) -> list[Any]:
        """Return a head's channels in whole vectors, with zeros after the last."""
        lanes = (
            [min(first + lane, self._size) for lane in range(self.lanes)] for first in range(0, self._size, self.lanes)
        )
        return [self.b.shuffle_vector(vector, self._vector(None), ir.VectorType(I32, self.lanes)(own)) for own in lanes]

    def _dot(self, query: list[Any], key: Any) -> Any:
        pairs = zip(query, self._pieces(key), strict=True)
        total = self.b.fmul(*next(pairs))
        for pair in pairs:
            total = self.multiply_add(*pair, total)
        return total

    def _larger(self, left: Any, right: Any) -> Any:
        return self.b.select(self.b.fcmp_ordered(">", left, right), left, right)

    def _across(self, combine: Any, vector: Any) -> Any:
        """Return a vector of scores with all its lanes combined in each."""
        for distance in (4, 2, 1):
            vector = combine(vector, self.pick(vector, [lane ^ distance for lane in range(KEYS)]))
        return vector

    def attend(self, query: Any, keys: Any, values: Any, count: Any, scores: Any, out: Any) -> None:
        """Write the mean of `count` values, weighted by 2 ** (query · key), to `out`.

        `scores` is scratch for `count` + KEYS floats.
        """
        b, nothing = self.b, _SCORES([-math.inf] * KEYS)
        own = self._pieces(self.pick(self.load(self._vector, query), self._order))
        top, total, mean = (cgutils.alloca_once_value(b, v) for v in (nothing, _SCORES(None), self._vector(None)))
        with cgutils.for_range_slice(b, I64(0), count, I64(KEYS)) as (first, _):
            places = [self.call("llvm.smin.i64", I64, b.add(first, I64(n)), b.sub(count, I64(1))) for n in range(KEYS)]
            found = self.sums([self._dot(own, self._row(keys, place)) for place in places])
            self.store(found, scores, first, 4)
            b.store(self._larger(found, b.load(top)), top)
        self.store(nothing, scores, count, 4)
        largest = self._across(self._larger, b.load(top))
        with cgutils.for_range_slice(b, I64(0), count, I64(KEYS)) as (first, _):
            weights = exp2(self, b.fsub(self.load(_SCORES, scores, first, 4), largest))
            self.store(weights, scores, first, 4)
            self.add_to(total, weights)
        with cgutils.for_range(b, count) as loop:
            weight = self.spread(self.load(F32, scores, loop.index, 4), self._size)
            b.store(self.multiply_add(weight, self._row(values, loop.index), b.load(mean)), mean)
        found = b.fdiv(b.load(mean), self.pick(self._across(b.fadd, b.load(total)), [0] * self._size))
        self.store(self.pick(found, [self._order.index(channel) for channel in range(self._size)]), out)
