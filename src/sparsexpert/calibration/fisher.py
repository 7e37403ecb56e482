"""The Fisher pass: how much the cross-entropy loss depends on each output of each matrix.

The backward pass goes a block at a time. Each block's inputs wait on disk, and the block is run again on the way back.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sparsexpert import progress
from sparsexpert.calibration.accumulators import SecondMoment
from sparsexpert.calibration.vocabulary import embedding_fisher, head_statistics, table_fishers, table_outputs
from sparsexpert.calibration.walk import BlockInputs, enter, own_batches
from sparsexpert.data.batches import Batch, Example, count_tokens
from sparsexpert.errors import NotFiniteError
from sparsexpert.forward.loss import summed_loss
from sparsexpert.forward.sequence_packing import sequence_packing
from sparsexpert.methods.base import diagonal
from sparsexpert.models.arguments import map_shared, shared_tensors
from sparsexpert.models.specs import MLP_IN, OTHER
from sparsexpert.models.structure import Block, Group, Network
from sparsexpert.storage.run_state import RunState, SaveTimer, Tensors

#: The fraction of the calibration data that goes through the backward pass.
FISHER_FRACTION = 0.5
VOCABULARY = "vocabulary"
_MOST_OUTPUTS = 8192


def has_full_fisher(group: Group) -> bool:
    """Say whether to keep the whole Fisher matrix G. MLP channels are gated one by one, so their diagonal is enough.

    A routed expert sees too few tokens for more than the diagonal, and an unknown map may have too many outputs.
    """
    if group.role == OTHER:
        return all(len(matrix.weight) <= _MOST_OUTPUTS for matrix in group.matrices)
    return not group.is_routed and group.role != MLP_IN


def _numbered(tensors: Sequence[Tensor]) -> Tensors:
    return {str(number): tensor for number, tensor in enumerate(tensors)}


def _last_gradient(network: Network, batch: Batch, hidden: Tensor) -> Tensor:
    """Return the loss gradient at the last block's output."""
    leaf = hidden.detach().requires_grad_()
    with torch.enable_grad(), network.skipping_blocks(leaf.clone()):
        return torch.autograd.grad(summed_loss(network, batch)[0], leaf)[0]


def _backward(block: Block, entered: BlockInputs, hidden: Tensor, gradient: Tensor) -> Tensor:
    """Return the gradient at a block's input. That of shared keys and values goes to the block that made them."""
    arguments, leaf = entered.arguments[block.index], hidden.requires_grad_()
    map_shared(arguments, lambda _, tensor: tensor if tensor.is_leaf else tensor.detach())
    before = {key: t.requires_grad_() for key, t in shared_tensors(arguments).items() if t.is_floating_point()}
    outputs = {BlockInputs(leaf, entered.lengths, entered.arguments).run(block): gradient}
    for key, made in shared_tensors(arguments).items():
        if key in before and made is not before[key] and (later := before.pop(key).grad) is not None:
            outputs[made] = later
    leaves = [leaf, *before.values(), *entered.tables.values()]
    torch.autograd.backward([*outputs], [*outputs.values()], retain_graph=bool(entered.tables), inputs=leaves)
    assert leaf.grad is not None
    return leaf.grad


def _back_through(
    block: Block, batches: Sequence[BlockInputs], gradients: list[Tensor], inputs: Callable[[str], Tensor]
) -> Tensors:
    """Backpropagate `gradients` in place to the block's input, and return each matrix's summed Fisher matrix G."""
    sums = {
        m: SecondMoment(len(m.weight), has_full_fisher(g), m.weight.device) for g in block.groups for m in g.matrices
    }

    def watch(total: SecondMoment, _: nn.Module, __: Any, output: Tensor) -> None:
        output.register_hook(lambda gradient: total.add(gradient.flatten(0, -2)))

    with ExitStack() as hooks, torch.enable_grad():
        for matrix, total in sums.items():
            hooks.enter_context(matrix.module.register_forward_hook(partial(watch, total)))
        for number, entered in enumerate(batches):
            hidden = inputs(str(number)).to(gradients[number].device)
            gradients[number] = _backward(block, entered, hidden, gradients[number])
    found = {}
    for matrix, total in sums.items():
        whole = found[matrix.name] = total.all_reduce()
        # Too few tokens to tell the outputs apart.
        if matrix.is_routed and total.all_reduce_count() < block.routed_mlps[0][0].channels:
            whole.fill_(whole.mean())
    if not torch.stack([diagonal(whole).sum() for whole in found.values()]).isfinite().all():
        raise NotFiniteError("The model's gradients are not finite; try --dtype float32.")
    return found


def _entered(network: Network, batch: Batch, vocabulary: bool) -> BlockInputs:
    tables: dict[nn.Module, Tensor] = {}
    with table_outputs(network, tables) if vocabulary and network.spec.tables else nullcontext():
        return replace(enter(network, batch), tables=tables)


def measure_fisher(network: Network, examples: Sequence[Example], state: RunState, vocabulary: bool = False) -> None:
    """Save each matrix's Fisher G = ∇ᵀ∇ per token, or its diagonal, in `state` by block; ∇ is the output gradient.

    With `vocabulary`, the entry VOCABULARY gets the statistics of the embedding and the head, also per token.
    """
    if state.has(network.blocks[0].name):
        return
    spilled, saved = state.local(durable=False), state.local(durable=True)
    reached = state.value("reached") if state.has("reached") else None
    blocks, token_batches = network.blocks[:reached], own_batches(network, examples)
    with torch.no_grad(), sequence_packing(network), progress.task("Gathering the Fisher", 2 * len(blocks)) as advance:
        batches = [_entered(network, batch, vocabulary) for batch in token_batches]
        for block in network.each(blocks):
            spilled.put(block.name, _numbered([inputs.hidden for inputs in batches]))
            for inputs in batches:
                inputs.hidden = inputs.run(block)
            advance()
        if vocabulary and not reached:
            state.put("head", head_statistics(network, token_batches, [inputs.hidden for inputs in batches]))
        gradients = []
        for number, (batch, inputs) in enumerate(zip(token_batches, batches, strict=True)):
            if reached:
                gradients.append(saved.tensor(f"gradients-{reached}", str(number)).to(network.device))
            else:
                gradients.append(_last_gradient(network, batch, inputs.hidden))
            inputs.hidden = inputs.hidden.new_empty(0)
        tokens, timer = count_tokens(examples), SaveTimer()
        # Only the gradients of the hidden states are saved.
        resumes = not (network.spec.tables or any(block.spec.shares_state for block in blocks))
        for block in network.each(blocks[::-1]):
            found = _back_through(block, batches, gradients, partial(spilled.tensor, block.name))
            spilled.drop(block.name)
            if vocabulary and not block.index:
                head, embedding = state.tensors("head"), embedding_fisher(network, token_batches, gradients)
                sums = {"head": head["head"], "embedding": embedding} | table_fishers(
                    network, [b.tables for b in batches]
                )
                state.put(VOCABULARY, head | {name: total / tokens for name, total in sums.items()})
            state.put(block.name, {name: found.pop(name).div_(tokens) for name in list(found)})
            if block.index and resumes and timer.broadcast_due():
                saved.put(f"gradients-{block.index}", _numbered(gradients))
                state.put("reached", {}, block.index)
                saved.drop(f"gradients-{reached}")
                reached = block.index
            advance()
    saved.clear()
