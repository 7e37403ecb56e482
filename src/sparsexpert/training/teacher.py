"""What a teacher gives: more text, and next-token distributions that are computed once and kept as top entries."""

import itertools
import random
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from sparsexpert import distributed, progress
from sparsexpert.data.batches import IGNORE, Batch, Example, SoftTargets, count_targets, count_tokens, pack_all
from sparsexpert.errors import NotFiniteError
from sparsexpert.forward.loss import predictions
from sparsexpert.forward.sequence_packing import hidden_states, sequence_packing
from sparsexpert.hardware.devices import pass_tokens
from sparsexpert.models.structure import Network
from sparsexpert.runtime.generation import continue_prompts
from sparsexpert.storage.run_state import RunState

TOP_K = 128
#: An int32 token and a float16 probability for each entry.
BYTES_PER_TARGET = 6 * TOP_K
#: Each process does this many batches between saves.
_BATCHES = 8
#: Generated text is saved this many rows at a time, and continues this many tokens of a document.
_ROWS, _OPENING = 64, 24
_CPU = torch.device("cpu")


def _top_entries(network: Network, batches: Sequence[Batch]) -> list[SoftTargets]:
    found = []
    for batch in batches:
        for log_p in predictions(network, hidden_states(network, batch)[batch.targets != IGNORE]):
            top, ids = log_p.topk(min(TOP_K, log_p.shape[1]))
            found.append(SoftTargets(ids.int().cpu(), top.exp_().half().cpu()))
    if not all(part.probabilities.isfinite().all() for part in found):
        raise NotFiniteError("The model's predictions are not finite; check its weights, or try --dtype float32.")
    return found


def with_soft_targets(network: Network, examples: Sequence[Example], state: RunState) -> list[Example]:
    """Return the examples with the network's predictions, resuming from `state`. The processes share the work."""
    batches, parts = pack_all(examples, pass_tokens(network.device), network.device), []
    step = _BATCHES * distributed.world_size()
    with torch.no_grad(), sequence_packing(network), network.offloaded():
        for first in progress.track(range(0, len(batches), step), "Running the teacher"):
            if not state.has(name := f"batch-{first}"):
                own = batches[first : first + step][_BATCHES * distributed.rank() :][:_BATCHES]
                found = itertools.chain(*distributed.all_gather_results(partial(_top_entries, network, own)))
                state.put(name, SoftTargets.joined(found, _CPU)._asdict())
            parts.append(SoftTargets(**state.tensors(name)))
    counts = [count_targets([example]) for example in examples]
    ids, probabilities = (tensor.split(counts) for tensor in SoftTargets.joined(parts, _CPU))
    return [replace(e, soft=SoftTargets(*own)) for e, *own in zip(examples, ids, probabilities, strict=True)]


def _opening(example: Example, chance: random.Random) -> list[int]:
    """Return the prompt of an example with answers, or the first token and a random passage of a document."""
    first, ids = int(example.supervised.int().argmax()), example.ids.tolist()
    if first > 1:
        return ids[:first]
    length = max(1, min(_OPENING, len(ids) // 4))
    start = chance.randrange(1, len(ids) - length + 1)
    return ids[:1] + ids[start : start + length - 1]


def _continued(network: Network, examples: Sequence[Example], stops: Collection[int], seed: int) -> list[Tensor]:
    """Return the ids of a sampled continuation of each example's opening, and then the openings' lengths."""
    chance = random.Random(seed)
    prompts = [_opening(example, chance) for example in examples]
    room = max(map(len, examples)) - max(map(len, prompts))
    tokens = min(room, max(len(example) - len(prompt) for example, prompt in zip(examples, prompts, strict=True)))
    torch.manual_seed(seed)
    with network.offloaded():
        answers = continue_prompts(network.model, prompts, tokens, stops, temperature=1.0)
    # Soft targets take the place of the tokens, so any last token serves to keep the position at which the text ended.
    rows = [(prompt + answer + [0])[: len(prompt) + tokens] for prompt, answer in zip(prompts, answers, strict=True)]
    return [torch.tensor(part, dtype=torch.int32) for part in (*rows, list(map(len, prompts)))]


def topped_up(
    network: Network, examples: Sequence[Example], tokens: int, stops: Collection[int], seed: int, state: RunState
) -> list[Example]:
    """Return the examples and about `tokens` tokens more, in the network's continuations of their openings."""
    found, sources = list(examples), itertools.cycle(examples)
    mean = count_tokens(examples) / len(examples)
    while (rows := min(_ROWS, int(tokens / mean))) > 0:
        number = len(found)
        chosen = list(itertools.islice(sources, rows))
        if not state.has(name := f"generated-{number}"):
            parts = distributed.broadcast_result(partial(_continued, network, chosen, stops, seed + number))
            state.put(name, {str(index): part for index, part in enumerate(parts)})
        saved = state.tensors(name)
        for index, first in enumerate(saved[str(rows)].tolist()):
            ids = saved[str(index)]
            found.append(Example(ids, torch.arange(len(ids)) >= first))
            tokens -= len(ids)
    return found
