"""Helpers for writing kernels as LLVM vector code."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from sparsexpert.compat import cpu_features

I8, I16, I32, I64, F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()


def path() -> str:
    """Return which kernels this CPU gets: AVX-512, AVX2, NEON (with Arm's dot product) or portable."""
    if {"+avx512vbmi2", "+avx512bw", "+avx512vl", "+avx512vbmi", "+avx512vnni"} <= (present := cpu_features()):
        return "AVX-512"
    return "AVX2" if "+avx2" in present else "NEON" if "+dotprod" in present else "portable"


class Emitter:
    """Wraps an llvmlite builder, `b`, for this CPU.

    No sum is left for the compiler to reorder, so a token's result does not depend on the tokens beside it.
    """

    def __init__(self, builder: Any) -> None:
        self.b, self.path = builder, path()
        self.x86, self.wide = self.path.startswith("AVX"), self.path == "AVX-512"
        #: The floats in a vector.
        self.lanes = 16 if self.wide else 8

    def pointer(self, kind: Any, address: Any, offset: Any = 0, size: int = 1) -> Any:
        """Return a pointer to `kind` at `address` + `offset` · `size`."""
        offset = I64(offset) if isinstance(offset, int) else offset
        return self.b.inttoptr(self.b.add(address, self.b.mul(offset, I64(size))), kind.as_pointer())

    def load(self, kind: Any, address: Any, offset: Any = 0, size: int = 1) -> Any:
        """Load an unaligned `kind` from `address` + `offset` · `size`."""
        return self.b.load(self.pointer(kind, address, offset, size), align=1)

    def store(self, value: Any, address: Any, offset: Any = 0, size: int = 1) -> None:
        """Store an unaligned value at `address` + `offset` · `size`."""
        self.b.store(value, self.pointer(value.type, address, offset, size), align=1)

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

    def join(self, left: Any, right: Any) -> Any:
        """Return two vectors as one."""
        count = 2 * left.type.count
        return self.b.shuffle_vector(left, right, ir.VectorType(I32, count)(list(range(count))))

    def halves(self, vector: Any) -> list[Any]:
        """Undo `join`."""
        half = vector.type.count // 2
        return [self.pick(vector, range(first, first + half)) for first in (0, half)]

    def spread(self, value: Any, count: int) -> Any:
        """Return a vector with `value` in each lane."""
        return self.pick(self.b.insert_element(ir.VectorType(value.type, count)(None), value, I32(0)), [0] * count)

    def each(self, value: float, like: Any) -> Any:
        """Return a vector of the type of `like`, with `value` in each lane."""
        return like.type([value] * like.type.count)

    def multiply_add(self, left: Any, right: Any, addend: Any) -> Any:
        """Return left · right + addend for float32 or a vector of it."""
        suffix = "f32" if left.type == F32 else f"v{left.type.count}f32"
        return self.call(f"llvm.fmuladd.{suffix}", left.type, left, right, addend)

    def add_to(self, total: Any, vector: Any) -> None:
        """Add a float vector to the one at the pointer `total`."""
        self.b.store(self.b.fadd(self.b.load(total, align=4), vector), total, align=4)

    def add_pairs(self, left: Any, right: Any) -> Any:
        """Return the sums of neighbouring lanes: in each four, two of `left` and then two of `right`, as x86 has it."""
        count, add = left.type.count, self.b.fadd if left.type.element == F32 else self.b.add
        evens = [lane // 4 * 4 + lane % 2 * 2 + lane % 4 // 2 * count for lane in range(count)]
        orders = (ir.VectorType(I32, count)([lane + odd for lane in evens]) for odd in (0, 1))
        parts = [self.b.shuffle_vector(left, right, order) for order in orders]
        if self.x86:  # without a fence, LLVM makes a horizontal add of this, which is slower
            floats = ir.VectorType(F32, count)
            fenced = self.call(f"llvm.arithmetic.fence.v{count}f32", floats, self.b.bitcast(parts[0], floats))
            parts[0] = self.b.bitcast(fenced, left.type)
        return add(*parts)

    def sums(self, vectors: Sequence[Any]) -> Any:
        """Return the sum of each of 8 float vectors."""
        found = [self.b.fadd(*self.halves(vector)) if self.wide else vector for vector in vectors]
        for _ in range(2):
            found = list(map(self.add_pairs, found[::2], found[1::2]))
        halves = (ir.VectorType(I32, 8)([first + lane for lane in (0, 1, 2, 3, 8, 9, 10, 11)]) for first in (0, 4))
        return self.b.fadd(*(self.b.shuffle_vector(*found, half) for half in halves))

    def count(self, mask: Any) -> Any:
        """Return the number of set bits, as int64."""
        return self.b.ctpop(self.b.zext(mask, I64) if mask.type != I64 else mask)

    def shuffle(self, table: Any, indices: Any) -> Any:
        """Look bytes up in a table of 16; an index of 128 gives zero."""
        b, count = self.b, indices.type.count
        if self.x86:
            name = {16: "ssse3.pshuf.b.128", 32: "avx2.pshuf.b", 64: "avx512.pshuf.b.512"}[count]
            return self.call(
                f"llvm.x86.{name}", indices.type, self.pick(table, [n % 16 for n in range(count)]), indices
            )
        if self.path == "NEON" and count == 32:
            return self.join(*(self.shuffle(table, half) for half in self.halves(indices)))
        if self.path == "NEON":
            return self.call("llvm.aarch64.neon.tbl1.v16i8", table.type, table, b.and_(indices, self.each(0x8F, table)))
        found, within = indices, b.and_(indices, self.each(15, indices))
        for lane in map(I32, range(count)):
            found = b.insert_element(found, b.extract_element(table, b.extract_element(within, lane)), lane)
        return b.select(b.icmp_signed("<", indices, self.each(0, indices)), self.each(0, found), found)
