"""Downstream sensitivity: how much the loss depends on each output of each matrix.

The backward pass goes a block at a time. Each block's inputs wait on disk, and the block is run again on the way back.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sparsexpert import progress
from sparsexpert.batches import Batch, Example, count_tokens
from sparsexpert.errors import NotFiniteError
from sparsexpert.models.head import summed_loss
from sparsexpert.models.packed import packed
from sparsexpert.models.patching import forwards
from sparsexpert.models.structure import Block, Matrix, Network
from sparsexpert.pruning.walk import Passage, enter, own_batches
from sparsexpert.shelf import Pace, Shelf, Tensors
from sparsexpert.statistics import Moments, diagonal

#: The share of the calibration data that goes through the backward pass.
SHARE = 0.5


def is_coupled(block: Block, matrix: Matrix) -> bool:
    """Say whether to keep all of G. The MLP's channels are gated one by one, so there its diagonal does as well.

    An expert of a mixture sees too few tokens for more than the diagonal.
    """
    return not matrix.is_routed and matrix not in block.groups[2].matrices


def _numbered(tensors: Sequence[Tensor]) -> Tensors:
    return {str(number): tensor for number, tensor in enumerate(tensors)}


def _last_gradient(network: Network, batch: Batch, hidden: Tensor) -> Tensor:
    """Return the loss gradient at the last block's output."""
    leaf = hidden.detach().requires_grad_()
    with torch.enable_grad(), forwards({block.module: lambda *_, **__: leaf for block in network.blocks}):
        return torch.autograd.grad(summed_loss(network, batch)[0], leaf)[0]


def _back_through(
    block: Block, passages: Sequence[Passage], gradients: list[Tensor], inputs: Callable[[str], Tensor]
) -> Tensors:
    """Move the gradients to the block's input, and return each matrix's summed G."""
    moments = {m: Moments(len(m.weight), is_coupled(block, m), m.weight.device) for m in block.matrices}

    def watch(total: Moments, _: nn.Module, __: Any, output: Tensor) -> None:
        output.register_hook(lambda gradient: total.add(gradient.flatten(0, -2)))

    with ExitStack() as hooks, torch.enable_grad():
        for matrix, total in moments.items():
            hooks.enter_context(matrix.module.register_forward_hook(partial(watch, total)))
        for number, passage in enumerate(passages):
            leaf = inputs(str(number)).to(gradients[number].device).requires_grad_()
            output = Passage(leaf, passage.lengths, passage.arguments).run(block)
            (gradients[number],) = torch.autograd.grad(output, leaf, gradients[number])
    found = {}
    for matrix, total in moments.items():
        whole = found[matrix.name] = total.total()
        if matrix.is_routed and total.count() < block.mlps[0][0].channels:  # too few tokens to tell outputs apart
            whole.fill_(whole.mean())
    if not torch.stack([diagonal(whole).sum() for whole in found.values()]).isfinite().all():
        raise NotFiniteError("The model's gradients are not finite; try --dtype float32.")
    return found


def measure_sensitivity(network: Network, examples: Sequence[Example], shelf: Shelf) -> None:
    """Shelve under each block's name its matrices' G = ∇ᵀ∇ per token, or its diagonal; ∇ is an output's gradient."""
    if shelf.has(network.blocks[0].name):
        return
    spilled, saved = shelf.own(durable=False), shelf.own(durable=True)
    reached = shelf.value("reached") if shelf.has("reached") else None
    blocks, batches = network.blocks[:reached], own_batches(network, examples)
    with torch.no_grad(), packed(network), progress.task("Measuring sensitivity", 2 * len(blocks)) as advance:
        passages = [enter(network, batch) for batch in batches]
        for block in network.each(blocks):
            spilled.put(block.name, _numbered([passage.hidden for passage in passages]))
            for passage in passages:
                passage.hidden = passage.run(block)
            advance()
        gradients = []
        for number, (batch, passage) in enumerate(zip(batches, passages, strict=True)):
            if reached:
                gradients.append(saved.tensor(f"gradients-{reached}", str(number)).to(network.device))
            else:
                gradients.append(_last_gradient(network, batch, passage.hidden))
            passage.hidden = passage.hidden.new_empty(0)
        tokens, pace = count_tokens(examples), Pace()
        for block in network.each(blocks[::-1]):
            found = _back_through(block, passages, gradients, partial(spilled.tensor, block.name))
            spilled.drop(block.name)
            shelf.put(block.name, {name: found.pop(name).div_(tokens) for name in list(found)})
            if block.index and pace.due():
                saved.put(f"gradients-{block.index}", _numbered(gradients))
                shelf.put("reached", {}, block.index)
                saved.drop(f"gradients-{reached}")
                reached = block.index
            advance()
    saved.clear()
