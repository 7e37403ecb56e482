"""The statistics that compression starts from, and a resumable block walk that gathers them."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from sparsexpert.calibration.fisher import VOCABULARY, measure_fisher
from sparsexpert.calibration.hessians import BlockStatistics, gather, track_dense
from sparsexpert.calibration.vocabulary import vocabulary_curvature
from sparsexpert.calibration.walk import BlockInputs, enter, own_batches, walk
from sparsexpert.data.batches import Example, count_tokens, spread
from sparsexpert.methods.base import diagonal
from sparsexpert.methods.refit import removal_costs
from sparsexpert.methods.saliency import sample_saliency
from sparsexpert.models.structure import Block, Network
from sparsexpert.registry import Need
from sparsexpert.storage.run_state import RunState, Tensors

LEAST_TOKENS = 16384
#: The fraction of the calibration data from which sparsity is allocated.
SALIENCY_FRACTION = 0.25
#: Attention sinks form within the first of this many parts of the blocks, and a correction there can make them fail.
_SINK_BLOCKS = 8

#: Takes a block and its statistics, which are gathered as they are asked for. Returns tensors and a JSON value.
Work = Callable[[Block, Iterator[BlockStatistics]], tuple[Tensors, Any]]


@dataclass(frozen=True)
class Statistics:
    """Calibration examples, or statistics from a domain store in their place."""

    examples: Sequence[Example] = ()
    #: Returns a block's stored statistics by group, if there are any, and its Fisher matrices by name.
    read: Callable[[Block], tuple[BlockStatistics, Tensors]] = lambda block: ({}, {})
    #: For each matrix, a sorted sample of its weights' saliency.
    saliency: Tensors | None = None
    #: H and the diagonal of G for the embedding and the head, by name.
    vocabulary: Mapping[str, tuple[Tensor, Tensor]] = field(default_factory=dict)


def calibration_budget(network: Network, tokens: int | None) -> int:
    """Return the user's budget, or at least eight tokens for each channel of the widest input, as a power of two.

    A routed expert sees only a fraction of the tokens, and its inputs count as wider by as much.
    """
    widest = max(
        (
            round(group.channels / (block.active_fraction if group.is_routed else 1))
            for block in network.blocks
            for group in block.groups
        ),
        default=1,
    )
    return tokens or max(LEAST_TOKENS, 1 << (8 * widest - 1).bit_length())


def subset(examples: Sequence[Example], fraction: float) -> list[Example]:
    """Return evenly spaced examples with a fraction of the tokens, and at least 4,096."""
    return spread(examples, max(4096, round(count_tokens(examples) * fraction)))


def resumable_walk(
    network: Network,
    examples: Sequence[Example],
    needs: Need,
    label: str,
    state: RunState | None,
    work: Work,
    restore: Callable[[Block], None] | None = None,
    sequential: bool = False,
    change_embedding: Callable[[], None] | None = None,
) -> None:
    """Call `work` on each block, and save its result in `state` under the block's name.

    For a block that `state` already has, `restore` reapplies the result and the batches only pass through. If
    `sequential`, they pass through each block as the work left it. `change_embedding` is called before the first
    block, and does not reach the dense stream.
    """
    done = [block for block in network.blocks if state and state.has(block.name)]
    dense: list[BlockInputs] = []

    def statistics(block: Block, batches: list[BlockInputs]) -> Iterator[BlockStatistics]:
        guarded = Need.SINKS_GUARDED in needs
        if Need.DRIFT in needs and block.index >= guarded * (len(network.blocks) // _SINK_BLOCKS):
            return track_dense(block, batches, dense, needs)
        for batch in dense:
            batch.advance(block)
        return gather(block, batches, needs)

    def visit(block: Block, batches: list[BlockInputs]) -> None:
        if Need.DRIFT in needs and not block.index:
            dense.extend(batch.fork() for batch in batches)
        if change_embedding and not block.index:
            change_embedding()
            for batch, tokens in zip(batches, own_batches(network, examples), strict=False):
                entered = enter(network, tokens)
                batch.hidden, batch.arguments = entered.hidden, entered.arguments
        if block not in done:
            result = work(block, statistics(block, batches))
            return state.put(block.name, *result) if state else None
        for batch in dense:
            batch.advance(block)
        for batch in () if sequential else batches:
            batch.passed = batch.run(block)
        return restore(block) if restore else None

    walk(network, examples if needs and len(done) < len(network.blocks) else [], label, visit, not sequential)


def _removal_saliency(stage: BlockStatistics, fisher: Tensors) -> Tensors:
    """Routed experts pool their samples, so that one which this domain seldom uses is not emptied."""
    samples, pools = {}, defaultdict(list)
    for group, found in stage.items():
        assert found.inputs
        costs = removal_costs(found.inputs.hessian)
        for matrix in group.matrices:
            samples[matrix.name] = sample_saliency(matrix.weight, diagonal(fisher[matrix.name]), costs)
            if matrix.is_routed:
                pools[group.role].append(matrix.name)
    for names in pools.values():
        pooled = torch.cat([samples[name] for name in names]).sort().values[len(names) // 2 :: len(names)]
        samples |= dict.fromkeys(names, pooled)
    return samples


def with_fisher(
    network: Network, examples: Sequence[Example], fraction: float, state: RunState, vocabulary: bool = False
) -> Statistics:
    """Return the examples with the Fisher matrices of the current weights, from a `fraction` of them."""
    saved = state.within("fisher")
    measure_fisher(network, subset(examples, fraction), saved, vocabulary)
    statistics = Statistics(examples, lambda block: ({}, saved.tensors(block.name)))
    if not vocabulary:
        return statistics
    found, tokens = vocabulary_curvature(network, saved.tensors(VOCABULARY)), count_tokens(examples)
    return replace(statistics, vocabulary={name: (tokens * h, g) for name, (h, g) in found.items()})  # as the blocks' H


def with_saliency(
    network: Network,
    statistics: Statistics,
    state: RunState,
    sample_block: Callable[[BlockStatistics, Tensors], Tensors] = _removal_saliency,
) -> Statistics:
    """Return `statistics` with samples of saliency, from which any unstructured sparsity or size can be allocated."""

    def sample(block: Block, stages: Iterator[BlockStatistics]) -> tuple[Tensors, None]:
        stored, fisher = statistics.read(block)
        return sample_block(stored or next(stages), fisher), None

    saved, examples = state.within("saliency"), subset(statistics.examples, SALIENCY_FRACTION)
    resumable_walk(network, examples, Need.HESSIAN, "Allocating", saved, sample)
    samples = {name: sample for block in network.blocks for name, sample in saved.tensors(block.name).items()}
    return replace(statistics, saliency=samples)
