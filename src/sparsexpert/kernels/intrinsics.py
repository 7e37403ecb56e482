"""What compiled Python calls to reach the vector code, raw memory and bfloat16. Addresses are int64."""

from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from sparsexpert.kernels import attention
from sparsexpert.kernels.emitter import I16, I32, I64, Emitter
from sparsexpert.kernels.mixed_products import MixedProduct
from sparsexpert.kernels.mixed_tiles import MixedBand
from sparsexpert.kernels.plain_tiles import PlainBand


def _procedure(count: int, emit: Callable[..., None]) -> tuple[Any, Callable[..., Any]]:
    """Return the definition of an intrinsic that takes `count` integers. `emit` gets a builder and those."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        emit(builder, *arguments)
        return context.get_dummy_value()

    return types.none(*[types.int64] * count), generate


def _dot(kind: Any, builder: Any, band: Any, groups: Any, tokens: Any, *arguments: Any) -> None:
    """A single token gets code of its own, which keeps its totals in registers."""
    with builder.if_else(builder.icmp_signed("==", tokens, I64(1))) as branches:
        for branch, count in zip(branches, (I64(1), tokens), strict=True):
            with branch:
                kind(builder, band, groups).dot(count, *arguments)


@intrinsic
def dot_mixed(_: Any, band: Any, groups: Any, tokens: Any, codes: Any, steps: Any, out: Any, stride: Any) -> Any:
    """Run `MixedProduct.dot`."""
    return _procedure(7, partial(_dot, MixedProduct))


@intrinsic
def dot_plain(_: Any, band: Any, groups: Any, tokens: Any, x: Any, out: Any, stride: Any) -> Any:
    """Run `PlainBand.dot`."""
    return _procedure(6, partial(_dot, PlainBand))


@intrinsic
def unpack_mixed(_: Any, band: Any, groups: Any, out: Any) -> Any:
    """Run `MixedBand.unpack`."""
    return _procedure(3, lambda builder, band, groups, out: MixedBand(builder, band, groups).unpack(out))


@intrinsic
def unpack_plain(_: Any, band: Any, groups: Any, out: Any) -> Any:
    """Run `PlainBand.unpack`."""
    return _procedure(3, lambda builder, band, groups, out: PlainBand(builder, band, groups).unpack(out))


@intrinsic
def call(_: Any, function: Any, arguments: Any) -> Any:
    """Call the C function at an address with a tuple of integers."""

    def emit(context: Any, b: Any, _: Any, given: Any) -> Any:
        signature = ir.FunctionType(ir.VoidType(), [I64] * len(arguments))
        b.call(b.inttoptr(given[0], signature.as_pointer()), cgutils.unpack_tuple(b, given[1]))
        return context.get_dummy_value()

    return types.none(types.int64, types.UniTuple(types.int64, len(arguments))), emit


@intrinsic
def pointer_to(_: Any, address: Any, kind: Any) -> Any:
    """Return an address as a pointer to a NumPy scalar type, or to an array's."""
    pointer = types.CPointer(kind.dtype)

    def emit(context: Any, b: Any, _: Any, arguments: Any) -> Any:
        return b.inttoptr(arguments[0], context.get_value_type(pointer))

    return pointer(types.int64, kind), emit


@intrinsic
def exp2(_: Any, value: Any) -> Any:
    """Return `attention.exp2` of a float32. Unlike a call to the C library, a loop of these can be vectorised."""
    return types.float32(types.float32), lambda _, b, __, arguments: attention.exp2(Emitter(b), arguments[0])


@intrinsic(prefer_literal=True)
def attend(
    _: Any, size: Any, itemsize: Any, query: Any, keys: Any, values: Any, count: Any, scores: Any, out: Any
) -> Any:
    """Run `Head.attend`. The first two arguments must be constants."""

    def emit(builder: Any, _: Any, __: Any, *arguments: Any) -> None:
        attention.Head(builder, size.literal_value, itemsize.literal_value).attend(*arguments)

    return _procedure(8, emit)


@intrinsic
def as_element(_: Any, value: Any, like: Any) -> Any:
    """Return a float32 as an element of the array or pointer `like`: itself, or the bits of the nearest bfloat16."""

    def emit(_: Any, b: Any, __: Any, arguments: Any) -> Any:
        if like.dtype == types.float32:
            return arguments[0]
        bits = b.bitcast(arguments[0], I32)
        return b.trunc(b.lshr(b.add(bits, b.add(b.and_(b.lshr(bits, I32(16)), I32(1)), I32(0x7FFF))), I32(16)), I16)

    return like.dtype(types.float32, like), emit
