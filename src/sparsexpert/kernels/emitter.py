"""Helpers for writing kernels as LLVM vector code."""

from functools import partial
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from sparsexpert.compat import cpu_features

I8, I16, I32, I64, F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
FAST = ("fast",)


def path() -> str:
    """Return which kernels this CPU gets: AVX-512, AVX2 or portable."""
    if {"+avx512vbmi2", "+avx512bw", "+avx512vl", "+avx512vbmi", "+avx512vnni"} <= (present := cpu_features()):
        return "AVX-512"
    return "AVX2" if "+avx2" in present else "portable"


class Emitter:
    """Wraps an llvmlite builder, `b`, for this CPU."""

    def __init__(self, builder: Any) -> None:
        self.b, self.path = builder, path()

    def pointer(self, kind: Any, address: Any, offset: Any = 0, size: int = 1) -> Any:
        """Return a pointer to `kind` at `address` + `offset` · `size`."""
        offset = I64(offset) if isinstance(offset, int) else offset
        return self.b.inttoptr(self.b.add(address, self.b.mul(offset, I64(size))), kind.as_pointer())

    def load(self, kind: Any, address: Any, offset: Any = 0, size: int = 1) -> Any:
        """Load an unaligned `kind` from `address` + `offset` · `size`."""
        return self.b.load(self.pointer(kind, address, offset, size), align=1)

    def call(self, name: str, result: Any, *arguments: Any) -> Any:
        """Call an LLVM intrinsic."""
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.b.call(cgutils.get_or_insert_function(self.b.module, signature, name), arguments)

    def prefetch(self, address: Any, offset: int) -> None:
        """Fetch a cache line for reading."""
        self.call("llvm.prefetch.p0", ir.VoidType(), self.pointer(I8, address, offset), I32(0), I32(3), I32(1))

    def pick(self, vector: Any, lanes: Any) -> Any:
        """Return the vector of these lanes."""
        return self.b.shuffle_vector(vector, vector, ir.VectorType(I32, len(lanes))(list(lanes)))

    def spread(self, value: Any, count: int) -> Any:
        """Return a vector with `value` in each lane."""
        return self.pick(self.b.insert_element(ir.VectorType(value.type, count)(None), value, I32(0)), [0] * count)

    def each(self, value: float, like: Any) -> Any:
        """Return a vector of the type of `like`, with `value` in each lane."""
        return like.type([value] * like.type.count)

    def add_to(self, total: Any, vector: Any) -> None:
        """Add a float vector to the one at the pointer `total`."""
        self.b.store(self.b.fadd(self.b.load(total, align=4), vector, flags=FAST), total, align=4)

    def add_pairs(self, left: Any, right: Any) -> Any:
        """Return the sums of neighbouring lanes: in each four, two of `left` and then two of `right`, as x86 has it."""
        count, add = left.type.count, partial(self.b.fadd, flags=FAST) if left.type.element == F32 else self.b.add
        evens = [lane // 4 * 4 + lane % 2 * 2 + lane % 4 // 2 * count for lane in range(count)]
        orders = (ir.VectorType(I32, count)([lane + odd for lane in evens]) for odd in (0, 1))
        return add(*(self.b.shuffle_vector(left, right, order) for order in orders))

    def count(self, mask: Any) -> Any:
        """Return the number of set bits, as int64."""
        return self.b.ctpop(self.b.zext(mask, I64) if mask.type != I64 else mask)

    def shuffle(self, table: Any, indices: Any) -> Any:
        """Look bytes up in a table of 16; an index of 128 gives zero."""
        b, count = self.b, indices.type.count
        if self.path != "portable":
            name = {16: "ssse3.pshuf.b.128", 32: "avx2.pshuf.b", 64: "avx512.pshuf.b.512"}[count]
            return self.call(
                f"llvm.x86.{name}", indices.type, self.pick(table, [n % 16 for n in range(count)]), indices
            )
        found, within = indices, b.and_(indices, self.each(15, indices))
        for lane in map(I32, range(count)):
            found = b.insert_element(found, b.extract_element(table, b.extract_element(within, lane)), lane)
        return b.select(b.icmp_signed("<", indices, self.each(0, indices)), self.each(0, found), found)
