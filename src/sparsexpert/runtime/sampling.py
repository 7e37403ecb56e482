"""Choosing the next token of one sequence."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

#: The nucleus is first sought among this many tokens, since sorting the whole vocabulary takes milliseconds.
_LIKELY = 512
#: A draw chooses a run of this many tokens and then one of those, since a running sum of them all is slow.
_RUN = 256


@dataclass(frozen=True)
class Sampling:
    """How one answer is generated."""

    max_new_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    #: None draws from the system's entropy.
    seed: tuple[int, ...] | None = None
    #: How many of the likeliest tokens to report beside each chosen one. None reports no probability at all.
    logprobs: int | None = None


class Token(NamedTuple):
    """A generated token. Log probabilities are the model's own, before temperature and `top_p`."""

    id: int
    logprob: float | None = None
    likeliest: tuple[tuple[int, float], ...] = ()


def _likeliest(values: np.ndarray, count: int) -> np.ndarray:
    found = np.argpartition(-values, count)[:count] if count < len(values) else np.arange(len(values))
    return found[np.argsort(-values[found], kind="stable")]


def nucleus(weights: np.ndarray, top_p: float) -> np.ndarray:
    """Return the fewest tokens that hold `top_p` of the weight, and at least one."""
    wanted = top_p * weights.sum(dtype=np.float64)
    for count in (_LIKELY, len(weights)):
        order = _likeliest(weights, count)
        if (kept := np.searchsorted(weights[order].cumsum(dtype=np.float64), wanted)) < len(order):
            break
    return order[: kept + 1]


def _draw(weights: np.ndarray, random: np.random.Generator) -> int:
    totals = weights.cumsum(dtype=np.float64)
    return int(np.searchsorted(totals[:-1], random.random() * totals[-1], "right"))


def choose_token(logits: np.ndarray, sampling: Sampling, random: np.random.Generator) -> Token:
    """Return the next token, given finite (vocabulary,) logits."""
    token = int(logits.argmax())
    if sampling.temperature:
        weights = np.exp((logits - logits[token]) / np.float32(max(sampling.temperature, 1e-20)))
        if sampling.top_p < 1:
            # In the vocabulary's order, so that rounding which swaps two equally likely tokens changes no draw.
            allowed = np.sort(nucleus(weights, sampling.top_p))
            token = int(allowed[_draw(weights[allowed], random)])
        else:
            first = _RUN * _draw(np.add.reduceat(weights, np.arange(0, len(weights), _RUN)), random)
            token = first + _draw(weights[first : first + _RUN], random)
    if sampling.logprobs is None:
        return Token(token)
    log_p = logits - logits.max()
    log_p -= np.log(np.exp(log_p).sum())
    return Token(
        token, float(log_p[token]), tuple((int(i), float(log_p[i])) for i in _likeliest(log_p, sampling.logprobs))
    )
