"""A walk that shelves what each block gave, so that a later run can go on from the last block."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from sparsexpert.batches import Example
from sparsexpert.methods.base import Need
from sparsexpert.models.structure import Block, Network
from sparsexpert.pruning.gather import Stage, gather, track
from sparsexpert.pruning.walk import Passage, walk
from sparsexpert.shelf import Shelf, Tensors

#: Takes a block and its statistics, which are gathered as they are asked for. Returns tensors and a JSON value.
Work = Callable[[Block, Iterator[Stage]], tuple[Tensors, Any]]


def record(
    network: Network,
    examples: Sequence[Example],
    needs: Need,
    label: str,
    shelf: Shelf,
    work: Work,
    restore: Callable[[Block], None] = lambda block: None,
    read_only: bool = False,
) -> None:
    """Shelve each block's work under its name. Where that is there already, `restore` redoes its change to the block.

    The batches then only pass through such a block, which brings them to where the unbroken run had them.
    """
    done = [block for block in network.blocks if shelf.has(block.name)]
    dense: list[Passage] = []

    def visit(block: Block, passages: list[Passage]) -> None:
        if Need.DRIFT in needs and not block.index:
            dense.extend(passage.fork() for passage in passages)
        if block not in done:
            stages = track(block, passages, dense) if Need.DRIFT in needs else gather(block, passages, needs)
            shelf.put(block.name, *work(block, stages))
            return
        for passage in dense:
            passage.advance(block)
        for passage in passages if read_only else ():
            passage.passed = passage.run(block)
        restore(block)

    walk(network, examples if needs and len(done) < len(network.blocks) else [], label, visit, read_only)
