"""Rounding onto other runtimes' types: the scales are fixed first, and then errors are fed back on both sides."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from sparsexpert.methods.base import Problem
from sparsexpert.methods.feedback import Side, round_columns, round_with_feedback, sides
from sparsexpert.methods.quantisation import TILES
from sparsexpert.methods.rate_distortion import prepare
from sparsexpert.registry import Method
from sparsexpert.schemes.block_types import BLOCK_TYPES, BlockType
from sparsexpert.schemes.blocks import Blocks
from sparsexpert.schemes.scheme import CompressedWeight

#: A group's levels may span these fractions of its weights' range.
_SPANS = (1.1, 1.05, 0.95, 0.9, 0.85, 0.8, 0.72, 0.63, 0.5, 0.35)
#: Scales are sought for this many weights at a time, which on a CPU stay in its cache.
_AT_ONCE = {"cpu": 2**16, "other": 2**24}
#: A type's loss is estimated from about this many of a matrix's weights.
_SAMPLE = 2**15


def _nearest(kind: BlockType, device: torch.device) -> Callable[[Tensor], Tensor]:
    low, high = kind.levels[0], kind.levels[-1]
    if high - low + 1 == len(kind.levels):
        return lambda scaled: scaled.round().clamp_(low, high)
    # The levels are integers, so the nearest is the same throughout each half of a unit.
    levels, halves = (torch.tensor(values, device=device) for values in (kind.levels, range(2 * low, 2 * high + 1)))
    table = levels[((halves[:, None] + 0.5) / 2 - levels).abs().argmin(1)].float()
    return lambda scaled: table.index_select(0, ((scaled - low) * 2).clamp_(0, len(table) - 1).int().flatten()).view(
        scaled.shape
    )


def _over(numerator: Tensor, denominator: Tensor) -> Tensor:
    return (numerator / denominator).nan_to_num_(0, 0, 0)


def _fit_groups(kind: BlockType, weight: Tensor, costs: Tensor) -> Tensor:
    """Return the (2, rows, groups, 1) step and min of (rows, groups, size) weights whose error costs least."""
    nearest, (low, high) = _nearest(kind, weight.device), weight.aminmax(dim=2, keepdim=True)

    def mean(values: Tensor) -> Tensor:
        return (values * costs).sum(2, True)

    def tried(step: Tensor, minimum: Tensor) -> tuple[Tensor, Tensor]:
        shifted = weight + minimum if kind.has_mins else weight
        levels = nearest(shifted * _over(torch.ones_like(step), step))
        return torch.stack([step, minimum, mean(shifted.addcmul(levels, step, value=-1).square_())]), levels

    def better(first: Tensor, second: Tensor) -> Tensor:
        return torch.where(second[2] < first[2], second, first)

    low = low.clamp_max(0) if kind.has_mins else low
    widest = (high - low) / kind.levels[-1] if kind.has_mins else torch.where(high > -low, high, low) / kind.levels[0]
    minimum = -low * kind.has_mins
    best = tried(widest, minimum)[0]
    for span in _SPANS:
        best = better(best, tried(widest * span, minimum * span)[0])
    levels = tried(best[0], best[1])[1]
    centre = mean(levels) * kind.has_mins
    step = _over(mean((levels - centre) * weight), mean((levels - centre).square()))  # least squares, for those levels
    step = step.clamp_min(0) if kind.has_mins else step
    return better(best, tried(step, (step * centre - mean(weight)).clamp_min(0) * kind.has_mins)[0])[:2]


def _as_integers(kind: BlockType, values: Tensor) -> tuple[Tensor, Tensor]:
    """Return a 16-bit float for each row of (blocks, groups in a block) values, and the integers that it multiplies."""
    largest, limit = values.gather(1, values.abs().argmax(1, True)), torch.finfo(kind.dtype).max
    d = (largest / max(kind.scales.start, kind.scales[-1], key=abs)).clamp_(-limit, limit).to(kind.dtype)
    return d, _over(values, d.float()).round_().clamp_(kind.scales.start, kind.scales[-1])


def _grid(kind: BlockType, weight: Tensor, costs: Tensor) -> tuple[Tensor, Tensor, tuple[Tensor, Tensor, Tensor]]:
    """Return each weight's step and min, and what `Blocks.of` stores of them. `costs` has one for each column."""
    costs = costs.view(-1, kind.group) + 1e-30
    rows, costs = (
        max(1, _AT_ONCE.get(weight.device.type, _AT_ONCE["other"]) // weight.shape[1]),
        costs / costs.sum(1, True),
    )
    fitted = torch.cat(
        [_fit_groups(kind, part.unflatten(1, (-1, kind.group)), costs) for part in weight.split(rows)], 1
    )
    steps, mins = fitted.view(2, -1, kind.block // kind.group)
    d, scales = _as_integers(kind, steps)
    # The middle level stays where it was.
    dmin, mins = _as_integers(
        kind, (mins + (d.float() * scales - steps) * kind.levels[-1] / 2).clamp_min(0) * kind.has_mins
    )
    each = (
        (a.float() * b).view(len(weight), -1).repeat_interleave(kind.group, 1) for a, b in ((d, scales), (dmin, mins))
    )
    return next(each), next(each), (torch.cat([d, dmin], 1), scales, mins)


def _costs(side: Side) -> Tensor:
    """Return what a squared error costs in each row or column, in the matrix's own order and units."""
    return side.costs[side.axis.order.argsort()] / side.axis.scales.square()


def type_losses(types: Sequence[str], weight: Tensor, hessian: Tensor, fisher: Tensor) -> Tensor:
    """Return the loss that each type is expected to cause, which is infinite if its blocks do not divide the width."""
    rows, columns = sides(weight, hessian, fisher)
    # Rows are drawn by their cost, so each counts alike.
    totals, count = (_costs(rows) * rows.axis.scales.square()).double().cumsum(0), max(16, _SAMPLE // weight.shape[1])
    drawn = torch.searchsorted(totals, (torch.arange(count, device=weight.device) + 0.5) / count * totals[-1])
    sample, costs, losses = weight[drawn], _costs(columns), torch.full((len(types),), torch.inf)
    for number, kind in enumerate(map(BLOCK_TYPES.__getitem__, types)):
        if weight.shape[1] % kind.block == 0:
            steps, mins, _ = _grid(kind, sample, costs)
            errors = _nearest(kind, weight.device)(_over(sample + mins, steps)) * steps - mins - sample
            losses[number] = float(((errors / rows.axis.scales[drawn, None]).square() @ costs).mean() * totals[-1] / 2)
    return losses


def fit_blocks(problem: Problem) -> CompressedWeight:
    """Round to the scheme's type. Zeros are weights like any other, since these types store them as such."""
    (weight, (rows, columns)), name = prepare(problem), str(problem.scheme.grid)
    steps, mins, stored = _grid(kind := BLOCK_TYPES[name], weight, _costs(columns))
    scaled = [
        part.div_(rows.axis.scales[:, None]).div_(columns.axis.scales) for part in (steps, mins)[: 1 + kind.has_mins]
    ]
    del mins
    (levels,) = round_with_feedback(
        weight, rows, columns, partial(round_columns, _nearest(kind, weight.device)), *scaled
    )
    levels = levels[rows.axis.order.argsort()][:, columns.axis.order.argsort()]
    return CompressedWeight(problem.scheme, levels, blocks=Blocks.of(name, levels, *stored))


BLOCKS = Method(TILES.needs, fit_blocks)
