"""Examples, and sequence packing: a batch is examples laid end to end, without padding."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

IGNORE = -100


class SoftTargets(NamedTuple):
    """A teacher's likeliest tokens at each supervised position, as (positions, k). The others have what is left."""

    ids: Tensor
    probabilities: Tensor

    @classmethod
    def joined(cls, parts: Iterable[SoftTargets], device: torch.device) -> SoftTargets:
        """Return the positions of all the parts."""
        return cls(*(torch.cat(tensors).to(device) for tensors in zip(*parts, strict=True)))


@dataclass(frozen=True, eq=False)
class Example:
    """One window of tokens. `supervised[t]` says that token t is predicted from those before it."""

    ids: Tensor
    supervised: Tensor
    #: The lengths of alternative endings that close `ids`. Each sees what precedes them all, and none of the others.
    branches: tuple[int, ...] = ()
    #: For distillation: what is learnt in place of the supervised tokens themselves.
    soft: SoftTargets | None = None

    def __len__(self) -> int:
        return len(self.ids)

    @classmethod
    def of_text(cls, ids: Tensor) -> Example:
        """Return a window in which every token after the first is predicted."""
        return cls(ids, torch.arange(len(ids)) > 0)


@dataclass(frozen=True, eq=False)
class Batch:
    """Examples in one row. `targets[t]` is the token that position t must predict, or IGNORE."""

    ids: Tensor
    positions: Tensor
    targets: Tensor
    lengths: tuple[int, ...]
    branches: tuple[tuple[int, ...], ...]
    soft: SoftTargets | None = None


def positions_of(length: int, branches: tuple[int, ...]) -> Tensor:
    """Return an example's (length,) position ids. Each branch continues from the end of the common prefix."""
    stem = length - sum(branches)
    return torch.cat([torch.arange(stem), *(torch.arange(stem, stem + size) for size in branches)])


def pack_sequences(examples: Sequence[Example], device: torch.device) -> Batch:
    """Return the examples as one batch on `device`, whose tensors are each (tokens,)."""
    ids = torch.cat([example.ids for example in examples]).long()
    positions = torch.cat([positions_of(len(example), example.branches) for example in examples])
    supervised = torch.cat([example.supervised for example in examples]) & (positions > 0)
    targets = torch.where(supervised, ids, IGNORE).roll(-1)
    branches = tuple(example.branches for example in examples)
    soft = SoftTargets.joined((e.soft for e in examples if e.soft), device) if examples[0].soft else None
    return Batch(ids.to(device), positions.to(device), targets.to(device), tuple(map(len, examples)), branches, soft)


def pack_all(examples: Iterable[Example], tokens: int, device: torch.device) -> list[Batch]:
    """Return the examples in order, in batches of at most `tokens` tokens; a longer example is a batch of its own."""
    groups: list[list[Example]] = []
    size = tokens
    for example in examples:
        if size + len(example) > tokens:
            groups.append([])
            size = 0
        groups[-1].append(example)
        size += len(example)
    return [pack_sequences(group, device) for group in groups]


def count_tokens(examples: Iterable[Example]) -> int:
    """Return the total length of the examples."""
    return sum(map(len, examples))


def count_targets(examples: Iterable[Example]) -> int:
    """Return how many of the examples' tokens are predicted."""
    return sum(int(example.supervised[1:].sum()) for example in examples)


def evenly[T](items: Sequence[T], count: int | None) -> list[T]:
    """Return `count` evenly spaced items, or all if it is None or there are no more."""
    if count is None or count >= len(items):
        return list(items)
    return [items[index] for index in torch.linspace(0, len(items) - 1, count).long().tolist()]


def spread(examples: Sequence[Example], tokens: int | None) -> list[Example]:
    """Return evenly spaced examples that hold about `tokens` tokens: at least one, and all if `tokens` is None."""
    total = count_tokens(examples)
    if tokens is None or total <= tokens:
        return list(examples)
    return resample(examples, tokens)


def resample(examples: Sequence[Example], tokens: float) -> list[Example]:
    """Return examples that hold about `tokens` tokens, repeating them if they hold fewer."""
    rounds, rest = divmod(max(1, round(len(examples) * tokens / count_tokens(examples))), len(examples))
    return [*examples] * rounds + evenly(examples, rest)
