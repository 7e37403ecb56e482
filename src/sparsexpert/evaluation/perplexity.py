"""Perplexity over supervised tokens."""

import hashlib
from collections.abc import Sequence

import torch

from sparsexpert import progress
from sparsexpert.batches import Example, count_targets, pack_all
from sparsexpert.errors import NotFiniteError
from sparsexpert.models.hardware import pass_tokens
from sparsexpert.models.head import summed_loss
from sparsexpert.models.packed import packed
from sparsexpert.models.structure import Network
from sparsexpert.results import Protocol


def perplexity(network: Network, examples: Sequence[Example], label: str = "Scoring") -> float:
    batches = pack_all(examples, pass_tokens(network.device), network.device)
    with torch.no_grad(), packed(network), network.paging():
        losses = torch.stack([summed_loss(network, batch)[0] for batch in progress.track(batches, label)])
    result = (losses.cpu().double().sum() / count_targets(examples)).exp()
    if not result.isfinite():
        raise NotFiniteError("The model's loss is not finite; check its weights, or try --dtype float32.")
    return float(result)


def fingerprint(examples: Sequence[Example]) -> str:
    digest = hashlib.sha256()
    for example in examples:
        digest.update(example.ids.int().numpy().tobytes() + example.supervised.numpy().tobytes())
    return digest.hexdigest()[:16]


def protocol_of(examples: Sequence[Example], window: int) -> Protocol:
    return Protocol(window, count_targets(examples), fingerprint(examples))
