"""Timing prefill and decoding apart, through transformers' own `generate`."""

import time
from typing import Any

import torch

from sparsexpert.models.locating import quiet_transformers
from sparsexpert.runtime.generation import decoding


class _Clock:
    """A streamer, which is handed the prompt and then each new token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: Any) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def tokens_per_second(model: Any, prompt_tokens: int, new_tokens: int) -> tuple[float, float]:
    """Return the speed of the prompt up to the first new token, and that of `new_tokens` tokens after it."""
    size, clock = model.config.get_text_config().vocab_size, _Clock()
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(size // 8, size // 2, (1, prompt_tokens), generator=generator).to(model.device)
    with decoding(model, new_tokens + 1, None), quiet_transformers():
        model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), streamer=clock)
    start, first, *_, last = clock.times
    return prompt_tokens / (first - start), new_tokens / (last - first)
