"""The block walk: calibration inputs move through the model one block at a time."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from sparsexpert import distributed, progress
from sparsexpert.data.batches import IGNORE, Batch, Example, pack_all
from sparsexpert.forward.sequence_packing import hidden_states, sequence_packing
from sparsexpert.hardware.devices import free_memory, pass_tokens
from sparsexpert.models.arguments import Arguments, forked, split_arguments
from sparsexpert.models.patching import StopForward, patched_forwards
from sparsexpert.models.structure import Block, Group, Network
from sparsexpert.models.tracing import first_tensor

Watcher = Callable[[Group, Tensor], None]
#: The most bytes of partial results to keep, however much is free.
MOST_CACHED = 2**32


@dataclass
class BlockInputs:
    """One batch's hidden states at the input of the current block."""

    #: What enters the current block: (1, tokens, width), or a row for each example if they are not packed.
    hidden: Tensor
    lengths: tuple[int, ...]
    #: For each block, its arguments after the hidden state.
    arguments: list[Arguments]
    #: The walk changes no weight, so `watch` keeps the block's output in `passed`.
    read_only: bool = False
    #: (tokens,): which positions predict a token, if the batch has prompts, whose tokens are not predicted.
    supervised: Tensor | None = None
    passed: Tensor | None = None
    #: In the Fisher pass: the outputs of the per-layer embeddings, from which autograd reaches the arguments.
    tables: dict[nn.Module, Tensor] = field(default_factory=dict)
    #: Results of the current block's finished parts, and the input at which an unfinished part was stopped.
    finished: dict[nn.Module, Any] = field(default_factory=dict)
    stopped: dict[nn.Module, tuple[Group, Tensor]] = field(default_factory=dict)
    #: The outputs so far of the current block's groups that write to the residual stream.
    written: dict[Group, Tensor] = field(default_factory=dict)

    def fork(self) -> BlockInputs:
        """Return a second stream that starts from the same hidden states."""
        return BlockInputs(self.hidden, self.lengths, forked(self.arguments))

    def forget(self) -> None:
        """Drop the partial results that `reach` cached."""
        self.finished.clear()
        self.stopped.clear()
        self.written.clear()

    def run(self, block: Block, replacements: dict[nn.Module, Callable[..., Any]] | None = None) -> Tensor:
        """Return the block's output, with the forward passes in `replacements` patched in."""
        args, kwargs = self.arguments[block.index]
        with patched_forwards(replacements or {}):
            return first_tensor(block.module(self.hidden, *args, **kwargs))

    def watch(self, block: Block, watcher: Watcher) -> None:
        """Show `watcher` the (tokens, channels) input of each group.

        The block's last matrix is run only in a read-only walk, which keeps the output for `advance`.
        """
        unseen = set(block.groups)

        def see(group: Group, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            watcher(group, inputs[0].flatten(0, -2))
            unseen.discard(group)
            if not (unseen or self.read_only):
                raise StopForward

        with ExitStack() as hooks, suppress(StopForward):
            for group in block.groups:
                hooks.enter_context(group.matrices[0].module.register_forward_pre_hook(partial(see, group)))
            self.passed = self.run(block)

    def _replays(self, block: Block) -> dict[nn.Module, Callable[..., Any]]:
        """Return forward passes for the block's parts that skip whatever `reach` has computed already."""

        def replay(part: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if part in self.stopped:
                group, rows = self.stopped.pop(part)
                output = group.matrices[0].module(rows)
                self.finished[part] = (
                    output if (extras := group.spec.owner_extras) is None else (output, *[None] * extras)
                )
            elif part not in self.finished:
                self.finished[part] = forward(*args, **kwargs)
            return self.finished[part]

        parts = map(block.module.get_submodule, block.spec.parts)
        return {part: partial(replay, part, part.forward) for part in parts}

    def reach(self, block: Block, group: Group) -> Tensor:
        """Run the block up to `group` and return the group's (tokens, channels) input.

        Groups are reached in running order, and the matrices before `group` must not change afterwards: the work
        done so far is remembered, until `forget`.
        """
        seen: list[Tensor] = []

        def stop(rows: Tensor) -> None:
            seen.append(rows)
            raise StopForward

        def keep(writer: Group, _: nn.Module, __: Any, output: Tensor) -> None:
            # A result that is kept in `finished` is never overwritten, but another may be.
            self.written[writer] = output if writer.spec.owner else output.clone()

        with ExitStack() as hooks, suppress(StopForward):
            for writer in (other for other in block.groups if other.writes_residual):
                hooks.enter_context(writer.matrices[0].module.register_forward_hook(partial(keep, writer)))
            self.run(block, self._replays(block) | {group.matrices[0].module: stop})
        if group.spec.owner:
            self.stopped[block.module.get_submodule(group.spec.owner)] = group, seen[0]
        return seen[0].flatten(0, -2)

    def residual(self) -> Tensor:
        """Return the float32 residual stream at the group last reached, as far as outputs are added to it directly."""
        stream = self.hidden.flatten(0, -2).float()
        for group, output in self.written.items():
            stream = stream.add(output.flatten(0, -2), alpha=group.spec.residual_scale)
        return stream

    def advance(self, block: Block) -> None:
        """Replace `hidden` with the block's output."""
        self.hidden = self.run(block, self._replays(block)) if self.passed is None else self.passed
        self.passed = None
        self.forget()


def enter(network: Network, batch: Batch, read_only: bool = False) -> BlockInputs:
    """Run what precedes the blocks, and record the arguments that the model gives to each block."""
    calls: list[tuple[Tensor, Arguments]] = []

    def record(block: Block, *given: Any, **named: Any) -> Any:
        hidden, args, kwargs = split_arguments(given, named)
        calls.append((hidden, (args, kwargs)))
        if len(calls) == len(network.blocks):
            raise StopForward
        return block.result(hidden)

    with patched_forwards({block.module: partial(record, block) for block in network.blocks}), suppress(StopForward):
        hidden_states(network, batch)
    supervised = batch.targets != IGNORE
    has_prompts = int(supervised.sum()) < len(supervised) - len(batch.lengths)
    return BlockInputs(
        calls[0][0],
        batch.lengths,
        [arguments for _, arguments in calls],
        read_only,
        supervised if has_prompts else None,
    )


def own_batches(network: Network, examples: Sequence[Example]) -> list[Batch]:
    """Return this process's part of the batches, which may be empty."""
    # Padding would count in the statistics, so examples that are not packed share a batch only with their like.
    alike = [examples] if network.family.packs else ([*same] for _, same in groupby(sorted(examples, key=len), len))
    batches = [batch for some in alike for batch in pack_all(some, pass_tokens(network.device), network.device)]
    return batches[distributed.rank() :: distributed.world_size()]


def walk(
    network: Network,
    examples: Sequence[Example],
    label: str,
    visit: Callable[[Block, list[BlockInputs]], None],
    read_only: bool = False,
) -> None:
    """Call `visit` on each block in turn; the inputs then pass through the block as the visit left it.

    In a walk that is `read_only`, they pass through it as they were watched, which saves a second pass.
    """
    with torch.no_grad(), sequence_packing(network):
        inputs = [enter(network, batch, read_only) for batch in own_batches(network, examples)]
        for block in network.each(progress.track(network.blocks, label)):
            visit(block, inputs)
            if block is not network.blocks[-1]:
                for batch in inputs:
                    batch.advance(block)


def cached_bytes(block: Block, tokens: int, width: int, itemsize: int) -> int:
    """Return the bytes that cached partial results of the dense and the sparse stream take in one block."""
    return 2 * tokens * (4 * width + max(group.channels for group in block.groups)) * itemsize


def can_cache(block: Block, inputs: Sequence[BlockInputs]) -> bool:
    """Say whether two streams' partial results fit in memory. Either way the numbers are the same."""
    weight, tokens = block.matrices[0].weight, sum(sum(batch.lengths) for batch in inputs)
    width = inputs[0].hidden[0, 0].numel() if inputs else 0
    return cached_bytes(block, tokens, width, weight.element_size()) < min(MOST_CACHED, free_memory(weight.device) // 4)
