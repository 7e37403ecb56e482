"""The statistics of the embedding and the head, gathered during the Fisher pass.

An error e in a token's row of the head costs about ½·p·eᵀHe, where p is the token's probability and H the Hessian of
the head's input. In the embedding, H is the Fisher matrix of its output. A tied matrix pays for both.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from sparsexpert import distributed
from sparsexpert.calibration.accumulators import SecondMoment
from sparsexpert.calibration.walk import enter
from sparsexpert.data.batches import IGNORE, Batch
from sparsexpert.forward.loss import summed_predictions
from sparsexpert.forward.sequence_packing import hidden_states
from sparsexpert.models.patching import patched_forwards
from sparsexpert.models.structure import Network, embedding_and_head
from sparsexpert.storage.run_state import Tensors

#: The mean prediction is taken from one position in this many.
_STRIDE = 4
#: The Fisher matrices understate what errors in the blocks cost, so the vocabulary's costs are lowered to match.
_WEIGHT = 0.5


def head_statistics(network: Network, batches: Sequence[Batch], outputs: Sequence[Tensor]) -> Tensors:
    """Return the head's summed Hessian and each token's probability, given the last block's `outputs`.

    The probability is half the mean prediction, a quarter the token's frequency, and a quarter uniform.
    """
    size, width = embedding_and_head(network.model)[1].weight.shape
    hessian, sums = SecondMoment(width, True, network.device), torch.zeros(2, size, device=network.device)
    for batch, output in zip(batches, outputs, strict=True):
        with network.skipping_blocks(output):
            rows = hidden_states(network, batch)[batch.targets != IGNORE]
        hessian.add(rows)
        sums[0] += summed_predictions(network, rows[::_STRIDE])
        sums[1] += batch.ids.bincount(minlength=size)[:size]
    predicted, seen = distributed.all_reduce(sums) / sums.sum(1, keepdim=True).clamp_min(1e-30)
    return {"head": hessian.all_reduce(), "probability": predicted / 2 + seen / 4 + 1 / (4 * size)}


def embedding_fisher(network: Network, batches: Sequence[Batch], gradients: Sequence[Tensor]) -> Tensor:
    """Return the summed Fisher matrix of the embedding's rows, given the `gradients` at the first block's input."""
    embedding = network.model.get_input_embeddings()
    fisher = SecondMoment(embedding.weight.shape[1], True, network.device)
    for batch, gradient in zip(batches, gradients, strict=True):
        leaf = embedding(batch.ids.view(len(gradient), -1)).requires_grad_()
        with torch.enable_grad(), patched_forwards({embedding: lambda *_, found=leaf: found.clone()}):
            (rows,) = torch.autograd.grad(enter(network, batch).hidden, leaf, gradient)
        fisher.add(rows.flatten(0, 1) * getattr(embedding, "embed_scale", 1))
    return fisher.all_reduce()


@contextmanager
def table_outputs(network: Network, leaves: dict[nn.Module, Tensor]) -> Iterator[None]:
    """Put the outputs of the per-layer embeddings into `leaves`, where autograd will leave their gradients."""

    def keep(module: nn.Module, _: Any, output: Tensor) -> Tensor:
        return leaves.setdefault(module, output.requires_grad_()).clone()

    with ExitStack() as hooks, torch.enable_grad():
        for name in network.spec.tables:
            hooks.enter_context(network.model.get_submodule(name).register_forward_hook(keep))
        yield


def table_fishers(network: Network, leaves: Sequence[dict[nn.Module, Tensor]]) -> Tensors:
    """Return the summed Fisher matrix of each per-layer embedding's rows, given each batch's `table_outputs`."""
    found = {}
    for matrix in network.table_matrices:
        fisher, scale = (
            SecondMoment(matrix.weight.shape[1], True, network.device),
            getattr(matrix.module, "embed_scale", 1),
        )
        for gradient in (own[matrix.module].grad for own in leaves):
            if gradient is not None:
                fisher.add(matrix.view(gradient.flatten(0, -2)) * scale)
        found[matrix.name] = fisher.all_reduce()
    return found


def vocabulary_curvature(network: Network, statistics: Tensors) -> dict[str, tuple[Tensor, Tensor]]:
    """Return H and the diagonal of G for each of the vocabulary's matrices. Without statistics, ones."""
    matrices, device = network.vocabulary_matrices, network.device
    if not statistics:
        hessian = torch.eye(matrices[0].weight.shape[1], device=device)
        return {m.name: (hessian, torch.ones(len(m.weight), device=device)) for m in matrices}
    embedding, head, probability = (statistics[name].to(device) for name in ("embedding", "head", "probability"))
    tables = [statistics[matrix.name].to(device) for matrix in network.table_matrices]
    hessians = ([embedding + head] if len(matrices) == 1 + len(tables) else [embedding, head]) + tables
    # Molmo embeds tokens that it never predicts.
    rows = _WEIGHT * torch.cat([probability, probability.min().expand(len(matrices[0].weight))])
    return {m.name: (hessian, rows[: len(m.weight)]) for m, hessian in zip(matrices, hessians, strict=True)}
