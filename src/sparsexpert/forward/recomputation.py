"""Fitting a backward pass into memory, by smaller passes and by recomputing blocks."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from torch.utils.checkpoint import checkpoint

from sparsexpert.hardware.devices import free_memory, pass_tokens
from sparsexpert.models.patching import patched_forwards
from sparsexpert.models.structure import Network

_UNKNOWN = 4


@dataclass(frozen=True)
class BackwardPlan:
    """How a training step fits into memory."""

    #: The most tokens in one pass.
    tokens: int
    #: Keep only each block's input, and run the block again on the way back.
    recompute: bool


def plan_backward(network: Network, longest: int) -> BackwardPlan:
    """Plan passes over examples of up to `longest` tokens within half of the free memory."""
    attention = getattr(network.config, "num_attention_heads", 0) * min(longest, 512) * len(network.blocks)
    channels = sum(
        sum(m.weight.shape) * (b.active_fraction if m.is_routed else 1) for b in network.blocks for m in b.matrices
    )
    # The plain forward passes of recurrent layers keep several times as much as attention does.
    per_token = round((attention + channels) * network.dtype.itemsize * (1 if network.family.packs else _UNKNOWN)) or 1
    fitting = free_memory(network.device) // 2 // per_token
    if fitting < longest or network.offloader:
        return BackwardPlan(longest, recompute=True)
    # Powers of two, so that small changes in free memory do not change how a batch is split.
    return BackwardPlan(min(pass_tokens(network.device), 2 ** (fitting.bit_length() - 1)), recompute=False)


@contextmanager
def recomputing(network: Network, plan: BackwardPlan) -> Iterator[None]:
    """Use gradient checkpointing on every block, if the plan asks for it."""
    blocks = [block.module for block in network.blocks] if plan.recompute else []
    with patched_forwards({block: partial(checkpoint, block.forward, use_reentrant=False) for block in blocks}):
        yield
