"""Compressing to a size: calibrate, allocate, solve."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from sparsexpert.calibration.fisher import FISHER_FRACTION
from sparsexpert.calibration.hessians import BlockStatistics
from sparsexpert.calibration.statistics import SALIENCY_FRACTION, Statistics, subset, with_fisher, with_saliency
from sparsexpert.compression.pipeline import Compressor, packed_parts
from sparsexpert.compression.size_allocation import SizeAllocation
from sparsexpert.compression.type_allocation import allocate_types
from sparsexpert.data.batches import Example, count_tokens
from sparsexpert.methods.block_rounding import BLOCKS, type_losses
from sparsexpert.methods.quantisation import TILES
from sparsexpert.methods.rate_distortion import sample_costs
from sparsexpert.models.structure import Network
from sparsexpert.schemes.blocks import BlockLayout
from sparsexpert.storage.packed_file import Parts
from sparsexpert.storage.run_state import RunState, Tensors


@dataclass(frozen=True)
class Compress:
    """A recipe step that fits the model into a file of at most `size` bytes. A packed one keeps pruned weights zero."""

    size: int
    #: The type of the parameters that are not quantised.
    dtype: torch.dtype
    #: For another format than the packed one.
    layout: BlockLayout | None = None

    @property
    def format(self) -> str:
        """The name of the file's format."""
        return self.layout.format if self.layout else "packed"


def with_costs(network: Network, statistics: Statistics, layout: BlockLayout | None, state: RunState) -> Statistics:
    """Return `statistics` with costs for every matrix, from which any size can be allocated."""
    if layout and len(layout.types) == 1:
        return statistics
    measure = partial(type_losses, layout.types) if layout else sample_costs

    def sample_block(stage: BlockStatistics, fisher: Tensors) -> Tensors:
        return {
            m.name: measure(m.weight.float(), found.inputs.hessian, fisher[m.name].to(m.weight.device))
            for group, found in stage.items()
            for m in group.matrices
            if found.inputs
        }

    samples, examples = with_saliency(network, statistics, state, sample_block).saliency or {}, statistics.examples
    factor = count_tokens(examples) / count_tokens(subset(examples, SALIENCY_FRACTION)) if examples else 1
    costs = {name: factor * sample for name, sample in samples.items()}
    for matrix in network.vocabulary_matrices if not layout or layout.vocabulary else ():
        costs[matrix.name] = measure(matrix.weight.float(), *statistics.vocabulary[matrix.name])
    return replace(statistics, saliency=costs)


def calibrate_for_size(
    network: Network, examples: Sequence[Example], state: RunState, layout: BlockLayout | None = None
) -> Statistics:
    """Gather what any size needs from the whole model, before any block changes."""
    statistics = with_fisher(network, examples, FISHER_FRACTION, state, vocabulary=not layout or layout.vocabulary)
    return with_costs(network, statistics, layout, state)


def compress_network(
    network: Network, statistics: Statistics, step: Compress, state: RunState, unmeasured: Collection[str] = ()
) -> tuple[Parts, list[str]]:
    """Compress in place, resuming from `state`. Returns the contents of the file, and notes.

    `unmeasured` is as in `SizeAllocation`.
    """
    costs, saved = statistics.saliency or {}, state.within("compressed")
    if step.layout:
        method, allocation = BLOCKS, allocate_types(network, step.layout, step.size, costs, unmeasured)
    else:
        method, allocation = TILES, SizeAllocation.of_size(network, step.size, step.dtype, costs, unmeasured)
    notes = Compressor(network, method, allocation, statistics).run(saved)
    return packed_parts(network, saved, step.dtype), notes
