"""Gathering one block's Hessians and other statistics from its inputs, summed over all processes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from sparsexpert import distributed
from sparsexpert.calibration.accumulators import SecondMoment
from sparsexpert.calibration.walk import BlockInputs, can_cache
from sparsexpert.hardware.memory import releasing_memory
from sparsexpert.methods import copal
from sparsexpert.methods.base import InputStatistics
from sparsexpert.models.patching import StopForward
from sparsexpert.models.structure import Block, Group
from sparsexpert.registry import Need
from sparsexpert.schemes.masks import kth_smallest

STARVED_NOTE = "the router sent a routed expert too few tokens, so its statistics were topped up from all the tokens"
#: A clipped gap is at most this many times the median of its batch.
_MOST_GAP = 4
#: A position that predicts an answer counts as this many of a prompt.
ANSWER_WEIGHT = 8.0


@dataclass
class GroupStatistics:
    """The statistics of one group of matrices. The dictionaries are keyed by matrix name."""

    inputs: InputStatistics | None = None
    drift: dict[str, Tensor] = field(default_factory=dict)
    importance: dict[str, Tensor] = field(default_factory=dict)
    starved: bool = False

    @property
    def notes(self) -> list[str]:
        """Warnings about these statistics, for the report."""
        return [STARVED_NOTE] * self.starved + sorted(self.inputs.notes if self.inputs else ())


#: Groups that can be solved at the same time.
BlockStatistics = dict[Group, GroupStatistics]
#: Takes a group, its (tokens, channels) input, and the lengths of the segments in that.
Observer = Callable[[Group, Tensor, Sequence[int]], None]


def _empty_hessian(group: Group, full: bool) -> SecondMoment:
    return SecondMoment(group.channels, full, group.matrices[0].weight.device)


def _top_up(block: Block, batches: Sequence[BlockInputs], seen: dict[Group, int], observe: Observer) -> set[Group]:
    """Show every token to each routed expert that saw fewer tokens than it has input channels; return their groups.

    The tokens are scaled down, so that together they weigh as much as the ones that the expert lacks.
    """
    mixture, routed = block.mixture, block.routed_mlps
    least = max(group.channels for group in routed[0])
    assert mixture
    own = [sum(sum(batch.lengths) for batch in batches), *(seen[first] for first, _ in routed)]
    tokens, *counts = distributed.all_reduce(torch.tensor(own)).tolist()
    scales = {pair: ((least - n) / tokens) ** 0.5 for pair, n in zip(routed, counts, strict=True) if n < least}

    def show(lengths: Sequence[int], given: Tensor, *args: Tensor, **named: Tensor) -> None:
        rows = mixture.tokens(given, *args, *named.values())
        for (first, down), scale in scales.items():
            observe(first, rows * scale, lengths)
            observe(down, mixture.gated(first.matrices[0].module(rows)) * scale, lengths)
        raise StopForward

    for batch in batches if scales else ():
        with suppress(StopForward):
            batch.run(block, {mixture.module: partial(show, batch.lengths)})
    return {group for pair in scales for group in pair}


def _observe(block: Block, batches: Sequence[BlockInputs], groups: Sequence[Group], observe: Observer) -> set[Group]:
    """Show `observe` the groups' inputs in the block with its current weights, and return those that were topped up."""
    seen = dict.fromkeys(groups, 0)

    def see(lengths: Sequence[int], group: Group, rows: Tensor) -> None:
        if group in seen and len(rows):
            seen[group] += len(rows)
            observe(group, rows, [len(rows)] if group.is_routed else lengths)

    for batch in batches:
        batch.watch(block, partial(see, batch.lengths))
    return _top_up(block, batches, seen, observe) if block.mixture else set()


def _gather_hessians(
    block: Block, batches: Sequence[BlockInputs], groups: Sequence[Group], full: bool
) -> BlockStatistics:
    hessians = {group: _empty_hessian(group, full) for group in groups}
    starved = _observe(block, batches, groups, lambda group, rows, _: hessians[group].add(rows))
    return {
        group: GroupStatistics(InputStatistics(hessians.pop(group).all_reduce()), starved=group in starved)
        for group in groups
    }


def _gather_importance(block: Block, batches: Sequence[BlockInputs]) -> BlockStatistics:
    """Sum COPAL's importance for each matrix, with each example as one segment."""
    totals = {matrix: torch.zeros(matrix.weight.shape, device=matrix.weight.device) for matrix in block.matrices}

    def add(group: Group, rows: Tensor, lengths: Sequence[int]) -> None:
        spreads = torch.stack([copal.input_spreads(segment) for segment in rows.split(list(lengths))])
        for matrix in group.matrices:
            totals[matrix] += copal.importance(matrix.weight.float(), spreads)

    starved = _observe(block, batches, block.groups, add)
    return {
        group: GroupStatistics(
            importance={m.name: distributed.all_reduce(totals[m]) for m in group.matrices}, starved=group in starved
        )
        for group in block.groups
    }


def gather(block: Block, batches: Sequence[BlockInputs], needs: Need) -> Iterator[BlockStatistics]:
    """Yield the statistics in `needs` for all of the block's groups at once, as one stage."""
    if Need.IMPORTANCE in needs:
        yield _gather_importance(block, batches)
    elif needs & (Need.HESSIAN_DIAGONAL | Need.HESSIAN):
        yield _gather_hessians(block, batches, block.groups, Need.HESSIAN in needs)
    else:
        yield {group: GroupStatistics() for group in block.groups}


def _tracked(
    block: Block,
    original: Block,
    group: Group,
    sparse: Sequence[BlockInputs],
    dense: Sequence[BlockInputs],
    use_cache: bool,
    needs: Need,
) -> GroupStatistics:
    twin = original.groups[block.groups.index(group)]
    hessian, weight = _empty_hessian(group, full=True), group.matrices[0].weight
    # Without the streams' gap the drift is W·(X − X̃)ᵀX̃, and the product after W serves the whole group.
    halves = torch.zeros(2, weight.shape[0 if group.writes_residual else 1], weight.shape[1], device=weight.device)
    for ours, theirs in zip(sparse, dense, strict=True):
        rows = ours.reach(block, group)
        gap = theirs.reach(original, twin) - rows
        if group.writes_residual:
            streams = (theirs.residual() - ours.residual()).to(gap.dtype)
            gap = torch.addmm(streams, gap, weight.T, beta=1 / group.spec.residual_scale)
        if Need.SINKS_GUARDED in needs:
            norms = torch.linalg.vector_norm(gap, dim=1, keepdim=True, dtype=torch.float32)
            gap *= (_MOST_GAP * kth_smallest(norms[:, 0], (len(norms) + 1) // 2) / norms.clamp_min(1e-30)).clamp_max_(1)
        if Need.ANSWERS_WEIGHTED in needs and ours.supervised is not None:
            weights = torch.where(ours.supervised, ANSWER_WEIGHT, 1.0)
            roots = (weights / weights.mean()).sqrt_()[:, None].to(rows.dtype)
            rows, gap = rows * roots, gap * roots
        hessian.add(rows)
        # The drift is a small correction, so each batch's product may round to bfloat16; float16 would overflow.
        if rows.dtype == torch.float16:
            gap, rows = gap.float(), rows.float()
        for half, part in zip(halves, (slice(len(rows) // 2), slice(len(rows) // 2, None)), strict=True):
            half += gap[part].T @ rows[part]
        if group is [other for other in block.groups if not other.is_routed][-1]:
            with releasing_memory(weight.nbytes):  # the dense stream's partial results
                theirs.advance(original)
        if not use_cache:
            ours.forget()
            theirs.forget()
    distributed.all_reduce(halves)
    fast = torch.bfloat16 if weight.dtype == torch.bfloat16 else torch.float32
    drift = {
        m.name: halves if group.writes_residual else (m.weight.to(fast) @ halves.to(fast)).float()
        for m in group.matrices
    }
    return GroupStatistics(InputStatistics(hessian.all_reduce(), is_shared=len(group.matrices) > 1), drift)


def track_dense(
    block: Block, sparse: Sequence[BlockInputs], dense: Sequence[BlockInputs], needs: Need = Need.DRIFT
) -> Iterator[BlockStatistics]:
    """Yield each group with H = X̃ᵀX̃ and the drift (Y − layer(X̃))ᵀX̃; the caller prunes it before taking the next.

    X̃ is the group's input in the pruned model, and Y its output in the dense one. Where the output is added to the
    residual stream, Y also holds the gap between the two streams. The drift is kept apart for two halves of
    each batch. The dense batches end up past the block. With SINKS_GUARDED, no token's gap counts for much more than
    the median's: an attention sink's can be a thousand times as large, and would decide the whole correction.

    The two streams of a mixture are routed differently, so routed experts come last, together, and with H alone.
    """
    original, use_cache = block.copy(), can_cache(block, sparse)
    groups = [group for group in block.groups if not group.is_routed]
    for group in groups[:-1]:
        yield {group: _tracked(block, original, group, sparse, dense, use_cache, needs)}
    last = [{group: _tracked(block, original, group, sparse, dense, use_cache, needs)} for group in groups[-1:]]
    for batch in () if groups else dense:
        batch.advance(original)
    del original  # before the last solve, which needs the most memory
    yield from last
    if block.mixture:
        for batch in sparse:  # a shared expert may have been reached past the routed ones, which are about to change
            batch.forget()
        yield _gather_hessians(block, sparse, [group for group in block.groups if group.is_routed], full=True)
