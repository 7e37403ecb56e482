"""Text that a model generates: unprompted, as a stand-in for general data, or to continue a prompt."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig

from sparsexpert import progress
from sparsexpert.data.batches import Example
from sparsexpert.hardware.devices import pass_tokens
from sparsexpert.models.building import output_head
from sparsexpert.models.folders import token_ids
from sparsexpert.models.locating import quiet_transformers
from sparsexpert.models.structure import Network
from sparsexpert.runtime.batching import next_logits

WINDOW = 128
_ROWS_AT_ONCE = 64


@torch.no_grad()
def generate_general_text(
    network: Network, start: list[int], end: int, tokens: int, window: int, seed: int
) -> list[Example]:
    """Sample about `tokens` tokens from the model's own distribution, each window from the start of a document.

    `start` is the tokenizer's start token, if it has one; without one, documents follow the `end` token.
    """
    length = min(window, WINDOW)
    rows = max(1, round(tokens / length))
    generator = torch.Generator().manual_seed(seed)
    examples: list[Example] = []
    steps = -(-rows // _ROWS_AT_ONCE) * (length - len(start))
    with network.offloaded(), progress.task("Generating general text", steps) as advance:
        for draws in torch.rand(rows, length - len(start), generator=generator).split(_ROWS_AT_ONCE):
            ids = [torch.full((len(draws), 1), (start or [end])[0], device=network.device)]
            cache = None
            for draw in draws.T.contiguous().to(network.device):
                cached = 0 if cache is None else len(ids) - 1
                logits, cache = next_logits(network.model, torch.cat(ids[cached:], 1), cache, cached)
                logits[:, end] = -torch.inf
                cumulative = logits.softmax(-1).cumsum(-1)
                ids.append(torch.searchsorted(cumulative, draw[:, None] * cumulative[:, -1:]))
                advance()
            examples += map(Example.of_text, torch.cat(ids[-length:], 1).int().cpu())
    return examples


def _like_lengths(prompts: Sequence[Sequence[int]], most_tokens: int) -> list[list[int]]:
    """Group the prompts' indices, longest first, so that a group padded to its first stays within the budget."""
    groups: list[list[int]] = []
    for index in sorted(range(len(prompts)), key=lambda index: -len(prompts[index])):
        if not groups or len(groups[-1]) >= min(_ROWS_AT_ONCE, most_tokens // len(prompts[groups[-1][0]])):
            groups.append([])
        groups[-1].append(index)
    return groups


@contextmanager
def decoding(
    model: Any, tokens: int, stops: Collection[int] | None, penalty: float = 1.0, temperature: float = 0.0
) -> Iterator[list[int]]:
    """Set `model.generate` to at most `tokens` new tokens, and yield the stop tokens: `stops` and the model's own.

    With None, nothing ends it. Whatever else the model's own settings ask for is left out. `penalty` above one
    discourages repeats.
    """
    own = model.generation_config
    ends = [] if stops is None else sorted(token_ids(*stops, own.eos_token_id))
    drawing = {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {"do_sample": False}
    ending = {"eos_token_id": ends, "pad_token_id": ends[0]} if ends else {}
    model.generation_config = GenerationConfig(
        max_new_tokens=tokens, repetition_penalty=penalty, use_cache=True, **drawing, **ending
    )
    # Given the prompt's last position, torch copies a frozen head once for each row; a trainable one it does not.
    frozen = [parameter for parameter in output_head(model).parameters() if not parameter.requires_grad]
    try:
        for parameter in frozen:
            parameter.requires_grad_(True)
        yield ends
    finally:
        model.generation_config = own
        for parameter in frozen:
            parameter.requires_grad_(False)


def continue_prompts(
    model: Any,
    prompts: Sequence[Sequence[int]],
    tokens: int,
    stops: Collection[int],
    penalty: float = 1.0,
    temperature: float = 0.0,
) -> list[list[int]]:
    """Return what the model generates after each prompt, without the token that ended it."""
    generated: list[list[int]] = [[] for _ in prompts]
    with decoding(model, tokens, stops, penalty, temperature) as ends:
        for group in progress.track(_like_lengths(prompts, 8 * pass_tokens(model.device)), "Generating"):
            rows = [torch.tensor(prompts[index], device=model.device) for index in group]
            ids = pad_sequence(rows, True, ends[0], "left")
            present = pad_sequence(list(map(torch.ones_like, rows)), True, 0, "left")
            with quiet_transformers():
                output = model.generate(input_ids=ids, attention_mask=present)
            for index, row in zip(group, output[:, ids.shape[1] :].tolist(), strict=True):
                generated[index] = list(takewhile(lambda token: token not in ends, row))
    return generated
