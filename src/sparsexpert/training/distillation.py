"""Training a compressed model toward its teacher's predictions, without changing its zeros or its size."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from sparsexpert.data.batches import Example, count_tokens
from sparsexpert.models.structure import Network
from sparsexpert.results import DISTILLING
from sparsexpert.storage.packed_file import Parts
from sparsexpert.storage.run_state import RunState
from sparsexpert.training.adapters import attach, merge
from sparsexpert.training.recipes import DISTILLATION_RANK, Schedule
from sparsexpert.training.scales import attach_scales, merge_scales
from sparsexpert.training.trainer import Log, fit

#: A step has at least this many tokens, and grows so that there are no more steps than this.
_STEP_TOKENS, _MOST_STEPS = 512, 1024
_WARMUP_STEPS = 3
#: The peak learning rate of the adapters times the model's width; and its limit, which is also the rate of the scales.
_LORA_RATE, _HIGHEST_RATE = 0.5, 1e-3


def _schedule(examples: Sequence[Example], lr: float, seed: int, masked: bool = False) -> Schedule:
    size = max(round(_STEP_TOKENS * len(examples) / count_tokens(examples)), math.ceil(len(examples) / _MOST_STEPS))
    return Schedule(1, size, lr, DISTILLATION_RANK, seed, masked)


def distill_weights(
    network: Network,
    examples: Sequence[Example],
    validation: Sequence[Example],
    masked: bool,
    seed: int,
    state: RunState,
) -> tuple[Network, Log]:
    """Train LoRA adapters on examples with soft targets, and merge them. The result replaces `network`."""
    schedule = _schedule(examples, min(_LORA_RATE / network.width, _HIGHEST_RATE), seed, masked)
    lora = partial(attach, rank=schedule.rank)
    model, log = fit(network, lora, examples, schedule, state, DISTILLING, (), validation, _WARMUP_STEPS)
    return merge(model, masked, (network, state.within("merged")) if network.offloader else None), log


def distill_scales(
    network: Network,
    packed: Parts,
    examples: Sequence[Example],
    validation: Sequence[Example],
    seed: int,
    state: RunState,
) -> tuple[Parts, Log]:
    """Train the scales of a network that holds the weights of `packed`, in place. Returns the changed file."""
    axes = {m.name: packed.matrix(m.name).axes for m in network.matrices if m.name in packed.described}
    scales, schedule = partial(attach_scales, axes=axes), _schedule(examples, _HIGHEST_RATE, seed)
    model, log = fit(network, scales, examples, schedule, state, DISTILLING, (), validation, _WARMUP_STEPS)
    trained = merge_scales(model, network, state.within("merged"))
    changed = {
        f"{name}.values": lambda name=name: packed.matrix(name).rescaled(*trained[name]).values for name in trained
    }
    return replace(packed, tensors=packed.tensors | changed), log


def outcome_note(log: Log) -> str:
    """Return what distillation did for the validation perplexity."""
    if "initial_validation_loss" not in log[0]:
        return "There was too little data to validate on, so distillation kept its last checkpoint."
    first, best = log[0]["initial_validation_loss"], min(entry.get("validation_loss", math.inf) for entry in log)
    if best >= first:
        return "Distillation did not lower the validation perplexity, so the weights from before it were kept."
    return f"Distillation took the validation perplexity from {math.exp(first):,.2f} to {math.exp(best):,.2f}."
