"""Timing prefill and decoding apart. Each function returns the tokens a second of both."""

import time
from typing import Any

import numpy as np
lazy import torch

from sparsexpert.models.locating import quiet_transformers
from sparsexpert.runtime.context import Context
from sparsexpert.runtime.engine import PREFILL_TOKENS, Model
lazy from sparsexpert.runtime.generation import decoding


def _prompt(vocabulary: int, tokens: int) -> list[int]:
    return np.random.default_rng(0).integers(vocabulary // 8, vocabulary // 2, tokens).tolist()


def engine_speed(model: Model, vocabulary: int, prompt_tokens: int, new_tokens: int) -> tuple[float, float]:
    """Time the passes that an `Engine` makes, with no draft and no cache to reuse."""
    context, start = Context(_prompt(vocabulary, prompt_tokens)), time.perf_counter()
    while context.cached < prompt_tokens:
        logits = model.prefill(context, PREFILL_TOKENS)
    first = time.perf_counter()
    for _ in range(new_tokens):
        context.tokens.append(int(logits.argmax()))
        (logits,) = model.decode([context])
    return prompt_tokens / (first - start), new_tokens / (time.perf_counter() - first)


class _Clock:
    """A streamer, which is handed the prompt and then each new token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: Any) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def tokens_per_second(model: Any, prompt_tokens: int, new_tokens: int) -> tuple[float, float]:
    """Time transformers' own `generate`: up to the first new token, and then `new_tokens` more."""
    ids = torch.tensor([_prompt(model.config.get_text_config().vocab_size, prompt_tokens)], device=model.device)
    clock = _Clock()
    with decoding(model, new_tokens + 1, None), quiet_transformers():
        model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), streamer=clock)
    start, first, *_, last = clock.times
    return prompt_tokens / (first - start), new_tokens / (last - first)
