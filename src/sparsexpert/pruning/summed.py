"""Statistics that add up across domains: gathered on the dense model, and enough to prune it without any text.

A block's statistics go by "KIND:MATRIX". Symmetric matrices are upper triangles.
"""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from sparsexpert.batches import Example, count_tokens
from sparsexpert.config import Selecting
from sparsexpert.errors import NotFiniteError
from sparsexpert.methods.base import Inputs, Method, Need
from sparsexpert.models.structure import Block, Network
from sparsexpert.pruning.gather import GroupStatistics, Stage
from sparsexpert.pruning.pruner import backward_share
from sparsexpert.pruning.recording import record
from sparsexpert.pruning.sensitivity import is_coupled, measure_sensitivity
from sparsexpert.pruning.solver import Solver, has_budgets, importance_samples, shelved_samples
from sparsexpert.shelf import Shelf, Tensors
from sparsexpert.statistics import diagonal, from_triangle, to_triangle


def statistics_bytes(network: Network, method: Method) -> int:
    """Return the size of one domain's statistics. The network needs no weights."""

    def moments(channels: int, full: bool) -> int:
        return channels * (channels + 1) // 2 if full else channels

    count = 0
    for block in network.blocks:
        if method.needs & (Need.GRAM | Need.SQUARES):
            count += sum(moments(group.channels, Need.GRAM in method.needs) for group in block.groups)
        if Need.SENSITIVITY in method.needs:
            count += sum(moments(len(matrix.weight), is_coupled(block, matrix)) for matrix in block.matrices)
        if Need.IMPORTANCE in method.needs:
            count += sum(matrix.weight.numel() for matrix in block.matrices)
    return 4 * count


def _flat(moments: Tensor) -> Tensor:
    return to_triangle(moments.cpu()) if moments.ndim == 2 else moments.cpu()


def gather_domain(network: Network, method: Method, examples: Sequence[Example], shelf: Shelf) -> Iterator[Tensors]:
    """Shelve a domain's statistics, scaled so that every domain weighs the same. The result takes them off.

    Input statistics are per token. Sensitivities share one factor, which sets their geometric mean to one.
    """
    tokens, measured, gathered = count_tokens(examples), shelf.within("sensitivity"), shelf.within("statistics")
    sensitive, level = Need.SENSITIVITY in method.needs, 1.0
    if sensitive:
        measure_sensitivity(network, backward_share(examples), measured)
        means = [
            diagonal(measured.tensor(block.name, matrix.name)).mean()
            for block in network.blocks
            for matrix in block.matrices
            if not matrix.is_routed
        ]
        level = float(torch.stack(means).clamp_min(1e-30).log().mean().exp())

    def scale(block: Block, stages: Iterator[Stage]) -> tuple[Tensors, None]:
        tensors: Tensors = {}
        for group, found in next(stages).items():
            if found.inputs:
                tensors[f"inputs:{group.name}"] = _flat(found.inputs.moments) / tokens
            tensors |= {f"importance:{name}": value.cpu() / tokens for name, value in found.importance.items()}
        for name, moments in measured.tensors(block.name).items() if sensitive else ():
            tensors[f"outputs:{name}"] = _flat(moments) / level
        if not all(tensor.sum().isfinite() for tensor in tensors.values()):
            raise NotFiniteError("The model's activations are not finite; try --dtype float32.")
        return tensors, None

    def take(name: str) -> Tensors:
        tensors = gathered.tensors(name)
        gathered.drop(name)
        return tensors

    record(network, examples, method.needs & ~Need.DRIFT, "Gathering statistics", gathered, scale, read_only=True)
    return map(take, [block.name for block in network.blocks])


def _unpacked(block: Block, tensors: Tensors) -> tuple[Stage, Tensors]:
    """Return a block's statistics by group, and its sensitivities by matrix."""
    device = block.matrices[0].weight.device

    def moments(flat: Tensor, channels: int) -> Tensor:
        return (flat if len(flat) == channels else from_triangle(flat, channels)).to(device)

    groups, sensitivity = {group: GroupStatistics() for group in block.groups}, {}
    for group, found in groups.items():
        if (flat := tensors.get(f"inputs:{group.name}")) is not None:
            found.inputs = Inputs(moments(flat, group.channels))
        for matrix in group.matrices:
            if (importance := tensors.get(f"importance:{matrix.name}")) is not None:
                found.importance[matrix.name] = importance.to(device)
            if (flat := tensors.get(f"outputs:{matrix.name}")) is not None:
                sensitivity[matrix.name] = moments(flat, len(matrix.weight))
    return groups, sensitivity


def prune_from_statistics(
    network: Network, method: Method, read: Callable[[int], Tensors], settings: Selecting, shelf: Shelf
) -> list[str]:
    """Prune the dense network in place, one block's statistics at a time, and return notes for the report."""

    def sample(block: Block, _: Iterator[Stage]) -> tuple[Tensors, None]:
        return importance_samples(*_unpacked(block, read(block.index))), None

    def stored(block: Block, _: Iterator[Stage]) -> tuple[list[Stage], Tensors]:
        stage, sensitivity = _unpacked(block, read(block.index))
        return [stage], sensitivity

    samples, budgets = None, shelf.within("budgets")
    if has_budgets(method, settings):
        record(network, [], Need.NOTHING, "Setting budgets", budgets, sample)
        samples = shelved_samples(network, budgets)
    return Solver(network, method, settings, samples).run([], shelf, stored)
