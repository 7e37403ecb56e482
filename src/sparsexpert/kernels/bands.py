"""Emitting the loop over one band of a packed matrix: a row of tiles, which is 8 rows of weights."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from sparsexpert.kernels.emitter import F32, I8, I64, Emitter
from sparsexpert.schemes.tile_kinds import ALL_KINDS, TILE_ROWS

#: A float32 for each row of a band.
ROWS = ir.VectorType(F32, TILE_ROWS)
#: A tile is decoded once for up to this many tokens.
MOST_TOKENS = 128


class Band(Emitter):
    """Holds a cursor into each stream. `band` is the address of a row of `Layout.bands`."""

    def __init__(self, builder: Any, band: Any, groups: Any) -> None:
        super().__init__(builder)
        self.groups = groups
        self.kinds, *streams = (self.load(I64, band, 8 * index) for index in range(4))
        self.planes, self.scales, self.codes = (cgutils.alloca_once_value(builder, start) for start in streams)

    def take(self, cursor: Any, size: Any) -> Any:
        """Return a cursor's place, and move it on by `size`."""
        place = self.b.load(cursor)
        self.b.store(self.b.add(place, I64(size) if isinstance(size, int) else size), cursor)
        return place

    @contextmanager
    def each_token(self, tokens: Any, first: Any = None, step: int = 1) -> Iterator[Any]:
        """Emit the enclosed code for every `step`-th of `tokens`, from the `first` on, and yield its index."""
        if isinstance(tokens, ir.Constant):
            yield I64(0)
            return
        b, before, first = self.b, self.b.block, first or I64(0)
        body, after = b.append_basic_block(), b.append_basic_block()
        b.cbranch(b.icmp_unsigned("<", first, tokens), body, after)
        b.position_at_end(body)
        yield (index := b.phi(I64))
        index.add_incoming(first, before)
        index.add_incoming(following := b.add(index, I64(step)), b.block)
        back = b.cbranch(b.icmp_unsigned("<", following, tokens), body, after)
        b.position_at_end(after)
        # Unrolling gains nothing, and doubles the time to compile. A loop's metadata must refer to itself.
        option = b.module.add_metadata([ir.MetaDataString(b.module, "llvm.loop.unroll.disable")])
        loop = ir.MDValue(b.module, [], str(len(b.module.metadata)))
        loop.operands = loop, option
        back.set_metadata("llvm.loop", loop)

    def totals(self, kind: Any, tokens: Any) -> Callable[[Any], Any]:
        """Return a function that points to a token's running total, which is a `kind` that starts at zero."""
        b, single = self.b, isinstance(tokens, ir.Constant)
        room = cgutils.alloca_once(b, kind, size=1 if single else MOST_TOKENS)
        with self.each_token(tokens) as token:
            b.store(kind(None), b.gep(room, [token]))
        return lambda token: b.gep(room, [token])

    def walk(
        self, numbers: Iterable[int], use: Callable[[Any, Any], None], then: Callable[[Any], None] | None = None
    ) -> None:
        """Emit `use(kind, group)` for each tile whose kind is among `numbers`, and `then(group)` for every tile."""
        b = self.b
        with cgutils.for_range(b, self.groups) as loop:
            found, done = self.load(I8, self.kinds, loop.index), b.append_basic_block()
            switch = b.switch(found, done)
            for number in numbers:
                switch.add_case(I8(number), block := b.append_basic_block())
                b.position_at_end(block)
                use(ALL_KINDS[number], loop.index)
                b.branch(done)
            b.position_at_end(done)
            if then:
                then(loop.index)
