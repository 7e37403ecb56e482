"""Compressing to a size: calibrate, allocate, solve."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import torch

from sparsexpert.calibration.fisher import FISHER_FRACTION
from sparsexpert.calibration.hessians import BlockStatistics
from sparsexpert.calibration.statistics import SALIENCY_FRACTION, Statistics, subset, with_fisher, with_saliency
from sparsexpert.compression.pipeline import Compressor, packed_parts
from sparsexpert.compression.size_allocation import SizeAllocation
from sparsexpert.data.batches import Example, count_tokens
from sparsexpert.methods.quantisation import TILES
from sparsexpert.methods.rate_distortion import sample_costs
from sparsexpert.models.structure import Network
from sparsexpert.storage.packed_file import Parts
from sparsexpert.storage.run_state import RunState, Tensors


def _sample_block(stage: BlockStatistics, fisher: Tensors) -> Tensors:
    return {
        m.name: sample_costs(m.weight.float(), found.inputs.hessian, fisher[m.name].to(m.weight.device))
        for group, found in stage.items()
        for m in group.matrices
        if found.inputs
    }


def with_costs(network: Network, statistics: Statistics, state: RunState) -> Statistics:
    """Return `statistics` with a sample of costs for every matrix, from which any size can be allocated."""
    samples, examples = with_saliency(network, statistics, state, _sample_block).saliency or {}, statistics.examples
    factor = count_tokens(examples) / count_tokens(subset(examples, SALIENCY_FRACTION)) if examples else 1
    costs = {name: factor * sample for name, sample in samples.items()}
    for matrix in network.vocabulary_matrices:
        costs[matrix.name] = sample_costs(matrix.weight.float(), *statistics.vocabulary[matrix.name])
    return replace(statistics, saliency=costs)


def calibrate_for_size(network: Network, examples: Sequence[Example], state: RunState) -> Statistics:
    """Gather what any size needs from the whole model, before any block changes."""
    return with_costs(network, with_fisher(network, examples, FISHER_FRACTION, state, vocabulary=True), state)


def compress_network(
    network: Network,
    statistics: Statistics,
    size: int,
    dtype: torch.dtype,
    state: RunState,
    unmeasured: Collection[str] = (),
) -> tuple[Parts, list[str]]:
    """Compress in place, resuming from `state`. Returns a packed file of at most `size` bytes, and notes.

    `dtype` is that of the parameters that are not packed, and `unmeasured` is as in `SizeAllocation`.
    """
    allocation = SizeAllocation.of_size(network, size, dtype, statistics.saliency or {}, unmeasured)
    notes = Compressor(network, TILES, allocation, statistics).run(saved := state.within("compressed"))
    return packed_parts(network, saved, dtype), notes
