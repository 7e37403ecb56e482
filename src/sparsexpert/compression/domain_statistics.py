"""Statistics that add up across domains: gathered on the dense model, and enough to prune it without any text.

A block's statistics are keyed by "KIND:MATRIX". Symmetric matrices are upper triangles. The first block also has
the statistics of the embedding and the head, with a count that tells what part of a sum had them.
"""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from sparsexpert.calibration.accumulators import from_triangle, to_triangle
from sparsexpert.calibration.fisher import FISHER_FRACTION, VOCABULARY, has_full_fisher, measure_fisher
from sparsexpert.calibration.hessians import BlockStatistics, GroupStatistics
from sparsexpert.calibration.statistics import Statistics, resumable_walk, subset, with_saliency
from sparsexpert.calibration.vocabulary import vocabulary_curvature
from sparsexpert.compression.allocation import uses_saliency
from sparsexpert.compression.pruning import prune_network
from sparsexpert.compression.sizing import Compress, compress_network, with_costs
from sparsexpert.data.batches import Example, count_tokens
from sparsexpert.errors import NotFiniteError
from sparsexpert.methods.base import InputStatistics, diagonal
from sparsexpert.models.structure import Block, Network
from sparsexpert.registry import Method, Need
from sparsexpert.settings.groups import SparsityOptions
from sparsexpert.storage.packed_file import Parts
from sparsexpert.storage.run_state import RunState, Tensors


def statistics_bytes(network: Network, method: Method) -> int:
    """Return the size of one domain's statistics. The network needs no weights."""

    def entries(channels: int, full: bool) -> int:
        return channels * (channels + 1) // 2 if full else channels

    size, width = network.vocabulary_matrices[0].weight.shape
    tables = sum(matrix.weight.shape[1] ** 2 for matrix in network.table_matrices)
    count = (2 * width**2 + tables + size + 1) * (Need.FISHER in method.needs)
    for block in network.blocks:
        if method.needs & (Need.HESSIAN | Need.HESSIAN_DIAGONAL):
            count += sum(entries(group.channels, Need.HESSIAN in method.needs) for group in block.groups)
        if Need.FISHER in method.needs:
            count += sum(
                entries(len(m.weight), has_full_fisher(group)) for group in block.groups for m in group.matrices
            )
        if Need.IMPORTANCE in method.needs:
            count += sum(matrix.weight.numel() for matrix in block.matrices)
    return 4 * count


def _flat(matrix: Tensor) -> Tensor:
    return to_triangle(matrix.cpu()) if matrix.ndim == 2 else matrix.cpu()


def gather_domain(network: Network, method: Method, examples: Sequence[Example], state: RunState) -> Iterator[Tensors]:
    """Gather a domain's statistics in `state`, and return an iterator that yields and deletes them by block.

    Every domain weighs the same: Hessians are per token, and the Fisher matrices have a geometric mean of one.
    """
    tokens, measured, gathered = count_tokens(examples), state.within("fisher"), state.within("statistics")
    has_fisher, level = Need.FISHER in method.needs, 1.0
    if has_fisher:
        measure_fisher(network, subset(examples, FISHER_FRACTION), measured, vocabulary=True)
        means = [
            diagonal(measured.tensor(block.name, matrix.name)).mean()
            for block in network.blocks
            for matrix in block.matrices
            if not matrix.is_routed
        ]
        level = float(torch.stack(means).clamp_min(1e-30).log().mean().exp())

    def scale(block: Block, stages: Iterator[BlockStatistics]) -> tuple[Tensors, None]:
        tensors: Tensors = {}
        for group, found in next(stages).items():
            if found.inputs:
                tensors[f"inputs:{group.name}"] = _flat(found.inputs.hessian) / tokens
            tensors |= {f"importance:{name}": value.cpu() / tokens for name, value in found.importance.items()}
        for name, fisher in measured.tensors(block.name).items() if has_fisher else ():
            tensors[f"outputs:{name}"] = _flat(fisher) / level
        if has_fisher and not block.index:
            vocabulary = measured.tensors(VOCABULARY) | {"domains": torch.ones(1)}
            vocabulary["probability"] /= level
            tensors |= {f"{VOCABULARY}:{name}": value for name, value in vocabulary.items()}
        if not all(tensor.sum().isfinite() for tensor in tensors.values()):
            raise NotFiniteError("The model's activations are not finite; try --dtype float32.")
        return tensors, None

    def take(name: str) -> Tensors:
        tensors = gathered.tensors(name)
        gathered.drop(name)
        return tensors

    resumable_walk(network, examples, method.needs & ~Need.DRIFT, "Gathering statistics", gathered, scale)
    return map(take, [block.name for block in network.blocks])


def _unpacked(block: Block, tensors: Tensors) -> tuple[BlockStatistics, Tensors]:
    """Return a block's statistics by group, and its Fisher matrices by matrix."""
    device = block.matrices[0].weight.device

    def restored(flat: Tensor, channels: int) -> Tensor:
        return (flat if len(flat) == channels else from_triangle(flat, channels)).to(device)

    groups, fisher = {group: GroupStatistics() for group in block.groups}, {}
    for group, found in groups.items():
        if (flat := tensors.get(f"inputs:{group.name}")) is not None:
            found.inputs = InputStatistics(restored(flat, group.channels))
        for matrix in group.matrices:
            if (importance := tensors.get(f"importance:{matrix.name}")) is not None:
                found.importance[matrix.name] = importance.to(device)
            if (flat := tensors.get(f"outputs:{matrix.name}")) is not None:
                fisher[matrix.name] = restored(flat, len(matrix.weight))
    return groups, fisher


def prune_from_statistics(
    network: Network, method: Method, read: Callable[[int], Tensors], options: SparsityOptions, state: RunState
) -> list[str]:
    """Prune the dense network in place from a store's statistics, read by block number, and return notes."""
    statistics = Statistics(read=lambda block: _unpacked(block, read(block.index)))
    if uses_saliency(method, options):
        statistics = with_saliency(network, statistics, state)
    return prune_network(network, method, statistics, options, state)


def compress_from_statistics(
    network: Network, read: Callable[[int], Tensors], step: Compress, state: RunState
) -> tuple[Parts, list[str]]:
    """Compress the network in place from a store's statistics, and return the contents of the file and notes."""
    stored = {name.partition(":")[2]: value for name, value in read(0).items() if name.startswith(f"{VOCABULARY}:")}
    fraction = float(stored.pop("domains", 0))
    vocabulary = vocabulary_curvature(network, {name: value / fraction for name, value in stored.items()})
    statistics = Statistics(read=lambda block: _unpacked(block, read(block.index)), vocabulary=vocabulary)
    unmeasured = () if stored else list(vocabulary)
    packed, notes = compress_network(
        network, with_costs(network, statistics, step.layout, state), step, state, unmeasured
    )
    if fraction < 0.999 and (not step.layout or step.layout.vocabulary):
        rule = "the other domains stand in" if stored else "they get one bit more than the mean, alike for every token"
        notes.append(f"Domains added by 0.1.0 have no statistics for the embedding and the head, so {rule}.")
    return packed, notes
