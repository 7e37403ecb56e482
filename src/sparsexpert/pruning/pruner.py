"""Pruning a model on calibration data."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sparsexpert.batches import Example, count_tokens, spread
from sparsexpert.config import HALF, Selecting
from sparsexpert.methods.base import Method, Need
from sparsexpert.models.structure import Block, Network
from sparsexpert.pruning import sensitivity
from sparsexpert.pruning.gather import Stage
from sparsexpert.pruning.recording import record
from sparsexpert.pruning.solver import Solver, has_budgets, importance_samples, shelved_samples
from sparsexpert.shelf import Shelf, Tensors

LEAST_TOKENS = 16384
#: The share of the calibration data from which budgets are set.
_BUDGET_SHARE = 0.25


def calibration_budget(network: Network, tokens: int | None) -> int:
    """Return the user's budget, or at least eight tokens for each channel of the widest input, as a power of two.

    An expert of a mixture sees only its share of the tokens, and its inputs count as wider by as much.
    """
    widest = max(
        group.channels * (len(block.mlps) // network.config.num_experts_per_tok if group.is_routed else 1)
        for block in network.blocks
        for group in block.groups
    )
    return tokens or max(LEAST_TOKENS, 1 << (8 * widest - 1).bit_length())


@dataclass(frozen=True)
class Survey:
    """What a method learns from the dense model before it prunes. It holds for any unstructured sparsity."""

    shelf: Shelf | None = None
    samples: Tensors | None = None

    def sensitivity(self, block: Block) -> Tensors:
        return self.shelf.tensors(block.name) if self.shelf else {}


def _part(examples: Sequence[Example], share: float) -> list[Example]:
    return spread(examples, max(4096, round(count_tokens(examples) * share)))


def backward_share(examples: Sequence[Example]) -> list[Example]:
    return _part(examples, sensitivity.SHARE)


def survey(network: Network, method: Method, examples: Sequence[Example], settings: Selecting, shelf: Shelf) -> Survey:
    if Need.SENSITIVITY not in method.needs:
        return Survey()
    # An N:M pattern has no budgets to lean on, and gains from sensitivities of all the data.
    patterned, measured = (settings.sparsity or HALF).group, shelf.within("sensitivity")
    sensitivity.measure_sensitivity(network, examples if patterned else backward_share(examples), measured)
    if not has_budgets(method, settings):
        return Survey(measured)

    def sample(block: Block, stages: Iterator[Stage]) -> tuple[Tensors, None]:
        return importance_samples(next(stages), measured.tensors(block.name)), None

    budgets = shelf.within("budgets")
    record(network, _part(examples, _BUDGET_SHARE), Need.GRAM, "Setting budgets", budgets, sample, read_only=True)
    return Survey(measured, shelved_samples(network, budgets))


def prune_network(
    network: Network,
    method: Method,
    examples: Sequence[Example],
    settings: Selecting,
    shelf: Shelf | None = None,
    known: Survey | None = None,
) -> list[str]:
    """Prune in place, going on from whatever the shelf has, and return notes for the report.

    Each block is calibrated on the output of the pruned blocks before it, except that importance is always gathered
    on the dense model.
    """
    shelf = shelf or Shelf.temporary()
    found = known or survey(network, method, examples, settings, shelf)
    solver = Solver(network, method, settings, found.samples)
    return solver.run(examples, shelf, lambda block, stages: (stages, found.sensitivity(block)))
