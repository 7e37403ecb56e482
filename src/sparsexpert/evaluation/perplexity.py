"""Perplexity over supervised tokens."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from sparsexpert import progress
from sparsexpert.data.batches import IGNORE, Example, count_targets, count_tokens, pack_all, spread
from sparsexpert.errors import NotFiniteError
from sparsexpert.evaluation.metrics import estimate, resampled
from sparsexpert.forward.loss import log_probabilities
from sparsexpert.forward.sequence_packing import hidden_states, sequence_packing
from sparsexpert.hardware.devices import pass_tokens
from sparsexpert.models.structure import Network
from sparsexpert.results import Estimate, Protocol, Score

#: By default, windows that hold this many tokens are scored; and up to eight times as many, until 2,048 are targets.
EVAL_TOKENS = 8192
_LEAST_WINDOWS = 5


def scored_windows(examples: Sequence[Example], tokens: int | None) -> list[Example]:
    """Return evenly spaced windows of about `tokens` tokens, or by default enough for a usable interval."""
    answers = count_targets(examples) / count_tokens(examples)
    return spread(examples, tokens or round(EVAL_TOKENS * min(8, max(1, 0.25 / answers))))


class Losses(NamedTuple):
    """For each window, its summed cross-entropy and how many tokens that is over."""

    sums: list[float]
    counts: list[int]
    #: The model's likeliest token in the place of each of those.
    likeliest: Sequence[int] = ()

    @property
    def perplexity(self) -> float:
        """The exponential of the mean over all tokens."""
        return float(np.exp(sum(self.sums) / sum(self.counts)))

    def _resampled(self) -> np.ndarray:
        sums, counts = np.array(self.sums), np.array(self.counts)
        return resampled(lambda picks: np.exp(sums[picks].sum() / counts[picks].sum()), len(sums))

    def interval(self) -> Estimate | None:
        """Return the perplexity with its bootstrap interval over the windows, unless they are too few."""
        return estimate(self._resampled()) if len(self.sums) >= _LEAST_WINDOWS else None

    def score(self, model: str, sparsity: float, general: float | None = None) -> Score:
        """Return a model's row of a table."""
        return Score(model, sparsity, self.perplexity, general, self.interval())

    def agreement(self, reference: Losses) -> float:
        """Return the fraction of the scored positions at which both models find the same token likeliest."""
        return float(np.mean(np.equal(self.likeliest, reference.likeliest)))

    def gap(self, reference: Losses) -> Estimate | None:
        """Return the perplexity gap to `reference`, as a fraction, with both resampled on the same windows."""
        return estimate(self._resampled() / reference._resampled() - 1) if len(self.sums) >= _LEAST_WINDOWS else None


def window_losses(network: Network, examples: Sequence[Example], label: str = "Scoring") -> Losses:
    """Score each window on its supervised tokens."""
    found = []
    with torch.no_grad(), sequence_packing(network), network.offloaded():
        for batch in progress.track(pack_all(examples, pass_tokens(network.device), network.device), label):
            supervised = batch.targets != IGNORE
            hidden = hidden_states(network, batch)[supervised]
            found.append(log_probabilities(network, hidden, batch.targets[supervised]))
    log_p, likeliest = (torch.cat(parts).cpu() for parts in zip(*found, strict=True))
    tokens, counts = -log_p.double(), [count_targets([example]) for example in examples]
    if not tokens.mean().exp().isfinite():
        raise NotFiniteError("The model's cross-entropy loss is not finite; check its weights, or try --dtype float32.")
    return Losses([float(part.sum()) for part in tokens.split(counts)], counts, likeliest.tolist())


def perplexity(network: Network, examples: Sequence[Example], label: str = "Scoring") -> float:
    """Return the perplexity over the examples' supervised tokens."""
    return window_losses(network, examples, label).perplexity


def fingerprint(examples: Sequence[Example]) -> str:
    """Return a hash of the examples' tokens, and of which are supervised."""
    digest = hashlib.sha256()
    for example in examples:
        digest.update(example.ids.int().numpy().tobytes() + example.supervised.numpy().tobytes())
    return digest.hexdigest()[:16]


def protocol_of(examples: Sequence[Example], window: int) -> Protocol:
    """Return what a perplexity on `examples` is measured on."""
    return Protocol(window, count_targets(examples), fingerprint(examples))
