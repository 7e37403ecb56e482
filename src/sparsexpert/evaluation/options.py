"""The likelihood of each option after a prompt. The prompt is run once, however many options it has."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sparsexpert import progress
from sparsexpert.data.batches import Example, pack_all
from sparsexpert.errors import NotFiniteError
from sparsexpert.forward.loss import log_probabilities
from sparsexpert.forward.sequence_packing import hidden_states, sequence_packing
from sparsexpert.hardware.devices import pass_tokens
from sparsexpert.models.structure import Network

#: A prompt's tokens, and those of each option.
Question = tuple[list[int], list[list[int]]]


def _example(question: Question) -> Example:
    """Lay the options after the prompt as branches. An option's last token predicts nothing, and is left out."""
    prompt, options = question
    ids = torch.tensor(prompt + [token for option in options for token in option[:-1]])
    branches = tuple(len(option) - 1 for option in options if len(option) > 1)
    return Example(ids, torch.zeros_like(ids, dtype=torch.bool), branches)


def option_likelihoods(network: Network, questions: Sequence[Question]) -> list[Tensor]:
    """Return, for each question, the summed log probability of each option."""
    batches = pack_all(map(_example, questions), pass_tokens(network.device), network.device)
    waiting, found = iter(questions), []
    with torch.no_grad(), sequence_packing(network), network.offloaded():
        for batch in progress.track(batches, "Scoring options"):
            taken = [next(waiting) for _ in batch.lengths]
            places, at = [], 0
            for prompt, options in taken:
                at += len(prompt)
                last = at - 1
                for option in options:
                    places += [last, *range(at, at + len(option) - 1)]
                    at += len(option) - 1
            every = [option for _, options in taken for option in options]
            targets = torch.tensor([token for option in every for token in option], device=network.device)
            tokens = log_probabilities(network, hidden_states(network, batch)[places], targets)[0].cpu()
            if not tokens.isfinite().all():
                raise NotFiniteError("The model's output is not finite; check its weights, or try --dtype float32.")
            sums = torch.stack([part.sum() for part in tokens.split(list(map(len, every)))])
            found += sums.split([len(options) for _, options in taken])
    return found
