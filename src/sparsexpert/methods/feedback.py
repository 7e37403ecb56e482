"""Rounding a matrix with its errors fed back on both sides (after YAQA, arXiv 2505.22988), for any grid.

Within a group of columns, errors go to later ones as in GPTQ (arXiv 2210.17323). Later groups and later blocks of rows
get them by the equivalent LDLQ (arXiv 2307.13304), which needs no inverse of H. A block of a group of columns needs
only those above it and to its left, so the blocks of one anti-diagonal are rounded together.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from sparsexpert.errors import NotFiniteError
from sparsexpert.methods.base import diagonal
from sparsexpert.methods.conditioning import unit_diagonal
from sparsexpert.schemes.tile_kinds import GROUP_SIZE, TILE_ROWS
from sparsexpert.schemes.tiles import Axis

#: The fraction of its diagonal that is added to H, and of its diagonal's mean that is added to G's.
DAMPING, FLOOR = 0.1, 0.1
#: Rows in one block do not compensate for each other.
BLOCK_ROWS = 32
#: Without feedback between rows, this many are solved at once: few enough for a CPU's caches, or enough to fill a GPU.
_INDEPENDENT_ROWS, _INDEPENDENT_ROWS_ON_CUDA = 2048, 16384
#: Takes (rows, 64) targets, the cost of a squared error in each, the (blocks, 64, 64) feedback within the group, and
#: the same part of each further matrix. Returns the rounded targets, and then whatever is to be kept, as (rows, any).
Rounder = Callable[..., Sequence[Tensor]]


@dataclass(frozen=True)
class Side:
    """The rows or the columns of a matrix: sorted, scaled and padded to whole blocks."""

    axis: Axis
    #: What a squared error costs once the later blocks have compensated for it, as a factor for each row.
    costs: Tensor
    #: (blocks, size, block): how much of each row's error a later block takes on. None for a diagonal.
    feedback: Tensor | None = None
    #: For columns, (groups, 64, 64) and strictly upper triangular: GPTQ's feedback within each group.
    within: Tensor | None = None


def _exponents(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return the scales of the rows and columns, as `Axis` has them, under which the weights look standard Gaussian."""
    sizes, columns = weight.abs(), weight.new_ones(weight.shape[1])
    present = sizes.sign()
    counts = [present.sum(dimension).clamp_min(1) for dimension in (1, 0)]
    for _ in range(3):
        rows = (sizes @ columns.reciprocal()).div_(0.8 * counts[0]).clamp_min(2**-24)
        columns = (rows.reciprocal() @ sizes).div_(0.8 * counts[1]).clamp_min(2**-7)
    row_exponents, column_exponents = ((8 * s.log2() + 192).round().clamp(0, 255).byte() for s in (rows, columns))
    return row_exponents, column_exponents


def _side(curvature: Tensor, exponents: Tensor, damping: float, floor: float, block: int, in_turn: bool) -> Side:
    """`curvature` is H, G or a diagonal. The most costly rows come first, so that the most are left to compensate.

    Those of a block are rounded `in_turn`, or else together.
    """
    own, size = diagonal(curvature), len(exponents)
    added = damping * own + floor * own.mean() + 1e-30
    costs = (own + added) * Axis(exponents, exponents).scales.square()
    axis = Axis((costs.argsort(descending=True, stable=True).argsort() * 256 // size).byte(), exponents)
    order, padding = axis.order, -size % block
    if curvature.ndim == 1:
        return Side(axis, pad(costs[order], (0, padding), value=1e-30))
    backward = order.flip(0)
    matrix = curvature.index_select(0, backward).gather(1, backward.expand(size, -1))
    matrix.diagonal().add_(added[backward])
    matrix = unit_diagonal(matrix)[0]
    factor, failed = torch.linalg.cholesky_ex(matrix)
    if failed and damping < DAMPING:  # too near singular for float32
        return _side(curvature, exponents, DAMPING, floor, block, in_turn)
    del matrix
    # The scaled matrix is (roots · factor)·(roots · factor)ᵀ, and `factor` is upper triangular.
    factor, roots = factor.flip(0, 1), pad(costs[order].sqrt(), (0, padding), value=1e-15).view(-1, block)
    factor = pad(factor, (0, padding, 0, padding)) if padding else factor
    factor.diagonal()[size:] = 1
    by_block = factor.unflatten(1, (-1, block)).transpose(0, 1)
    corners = by_block.unflatten(1, (-1, block)).diagonal().permute(2, 0, 1)
    inverses = torch.linalg.solve_triangular(corners, torch.eye(block, device=factor.device), upper=True)
    inverses /= roots[:, None]
    feedback = (by_block @ inverses).mul_(roots.view(-1, 1))
    if not in_turn:
        return Side(axis, (corners.square().sum(2) * roots.square()).flatten(), feedback)
    pivots = corners.diagonal(dim1=1, dim2=2) * roots
    return Side(axis, pivots.square().flatten(), feedback, (pivots[..., None] * inverses).triu(1))


def sides(weight: Tensor, hessian: Tensor | None, fisher: Tensor | None, damping: float = 1.0) -> tuple[Side, Side]:
    """Return the rows and the columns of an (out, in) weight. `damping` multiplies the usual damping of H.

    Without H or G, an error costs the same in every column or row, relative to its scale.
    """
    rows, columns = _exponents(weight)
    hessian, least = (Axis(columns, columns).scales ** -2, 0.0) if hessian is None else (hessian, 1e-8)
    fisher, floor = (Axis(rows, rows).scales ** -2, 0.0) if fisher is None else (fisher, FLOOR)
    block = BLOCK_ROWS if fisher.ndim == 2 else TILE_ROWS
    found = (
        _side(fisher, rows, 0, floor, block, in_turn=False),
        _side(hessian, columns, damping * DAMPING, least, GROUP_SIZE, in_turn=True),
    )
    if not torch.stack([side.costs.sum() for side in found]).isfinite().all():
        raise NotFiniteError("The model's activations or gradients are not finite; try --dtype float32.")
    return found


def _wavefront(
    rounder: Rounder, rows: Tensor | None, columns: Side, row_costs: Tensor, weight: Tensor, *further: Tensor
) -> list[Tensor]:
    """Return what the rounder keeps of sorted and scaled rows, each with the rows as its first axis."""
    height, groups = len(weight), weight.shape[1] // GROUP_SIZE
    size = height if rows is None else BLOCK_ROWS
    shape = (blocks := height // size), size, groups, GROUP_SIZE
    within = weight.new_zeros(groups, GROUP_SIZE, GROUP_SIZE) if columns.within is None else columns.within
    # Along an anti-diagonal the groups go down as the blocks of rows go up, so those are stored from the last one up.
    into_block, kept = None if rows is None else rows.flip(0).mT, list[Tensor]()
    column_errors, row_errors = (
        weight.new_zeros(shape),
        weight.new_zeros(groups, blocks * (rows is not None), size, GROUP_SIZE),
    )
    for front in range(blocks + groups - 1):
        first, end = max(0, front - blocks + 1), min(groups, front + 1)
        group = torch.arange(first, end, device=weight.device)
        block, stored = front - group, slice(blocks - 1 - front + first, blocks - 1 - front + end)
        at, left, above = (block, slice(None), group), (end - 1) * GROUP_SIZE, (front - first) * size
        targets = wanted = given = weight.view(shape)[at]
        if into_block is not None:
            targets = wanted = given.baddbmm(
                into_block[stored, :, :above], row_errors[first:end].flatten(1, 2)[:, :above]
            )
        if columns.feedback is not None:
            targets = wanted.baddbmm(column_errors[stored].flatten(2)[..., :left], columns.feedback[first:end, :left])
        costs = row_costs.view(blocks, size, 1)[block] * columns.costs.view(groups, 1, GROUP_SIZE)[first:end]
        beside = (matrix.view(shape)[at].flatten(0, 1) for matrix in further)
        results = rounder(targets.flatten(0, 1), costs.flatten(0, 1), within[first:end], *beside)
        rounded, *found = (result.unflatten(0, (-1, size)) for result in results)
        kept = kept or [part.new_zeros(blocks, size, groups, part.shape[2]) for part in found]
        for whole, part in zip(kept, found, strict=True):
            whole[at] = part
        column_errors[blocks - 1 - block, :, group] = wanted - rounded
        if into_block is not None:
            row_errors[group, block] = given - rounded
    return [whole.view(height, -1) for whole in kept]


def round_with_feedback(weight: Tensor, rows: Side, columns: Side, rounder: Rounder, *further: Tensor) -> list[Tensor]:
    """Round an (out, in) weight, divided by its scales. Returns what `rounder` keeps, sorted and padded.

    The `further` matrices have the weight's shape, and the rounder sees them beside it.
    """

    def arranged(matrix: Tensor) -> Tensor:
        ordered = matrix.index_select(0, rows.axis.order).gather(1, columns.axis.order.expand_as(matrix))
        return pad(ordered, (0, len(columns.costs) - matrix.shape[1], 0, len(rows.costs) - len(matrix)))

    matrices = rows.costs, *map(arranged, ((weight / rows.axis.scales[:, None]).div_(columns.axis.scales), *further))
    independent = _INDEPENDENT_ROWS_ON_CUDA if weight.is_cuda else _INDEPENDENT_ROWS
    step = len(rows.costs) if rows.feedback is not None else independent
    parts = zip(*(matrix.split(step) for matrix in matrices), strict=True)
    solved = [_wavefront(rounder, rows.feedback, columns, *part) for part in parts]
    return [torch.cat(part) for part in zip(*solved, strict=True)]


def round_columns(
    nearest: Callable[[Tensor], Tensor],
    targets: Tensor,
    _: Tensor,
    feedback: Tensor,
    steps: Tensor,
    mins: Tensor | None = None,
) -> list[Tensor]:
    """A `Rounder` onto step · level − min, given the function to the `nearest` level. It keeps the int8 levels.

    Where the step is zero, so is the level.
    """

    def by_column(matrix: Tensor) -> Tensor:
        return matrix.T.unflatten(1, (len(feedback), -1)).clone(memory_format=torch.contiguous_format)

    moved, by_step = by_column(targets if mins is None else targets + mins), by_column(steps)
    levels, inverses = torch.empty_like(moved), torch.where(by_step != 0, by_step.reciprocal(), 0)
    for column, shares in enumerate(feedback.permute(1, 2, 0)[..., None]):
        levels[column] = nearest(moved[column] * inverses[column])
        errors = moved[column].addcmul_(levels[column], by_step[column], value=-1)
        moved[column + 1 :].addcmul_(shares[column + 1 :], errors, value=-1)
    found = levels.flatten(1).T * (steps != 0)
    return [found * steps if mins is None else found * steps - mins, found.to(torch.int8)]
