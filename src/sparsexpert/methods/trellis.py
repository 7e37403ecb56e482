"""Viterbi's search through the four-state trellis of `tiles.level_indices`, with error feedback on each path."""

from typing import NamedTuple

import torch
from torch import Tensor

from sparsexpert.hardware.devices import has_triton
from sparsexpert.schemes.masks import take
from sparsexpert.schemes.tile_kinds import GROUP_SIZE, TRELLIS_SUBSETS


class RowGrids(NamedTuple):
    """What the weights of some rows can round to, and at what cost."""

    #: The nearest level for each place, in four subsets that lie `stride` apart.
    values: Tensor
    stride: int
    #: (rows, 5): a target's place is offset + slope · target, from low to high; and the last scales the level.
    rows: Tensor
    #: Each (rows, 64): the cost of a squared error, the size below which a target becomes zero, and the error above
    #: which it is stored exactly, as an outlier.
    costs: Tensor
    dead: Tensor
    far: Tensor
    outlier_cost: float


def viterbi(targets: Tensor, feedback: Tensor, grids: RowGrids) -> tuple[Tensor, Tensor]:
    """Return the cheapest path of each row of (rows, 64) targets: the codes' lowest bits, and the errors.

    `feedback` is (blocks, 64, 64), for equal blocks of rows. Each surviving path keeps its own errors, and so gets its
    own feedback.
    """
    if targets.is_cuda and has_triton():
        from sparsexpert.kernels.gpu_trellis import viterbi_in_triton

        return viterbi_in_triton(targets, feedback, *grids)
    if not targets.is_cpu:
        return viterbi_in_torch(targets, feedback, grids)
    from sparsexpert.kernels.trellis import viterbi_on_cpu  # Numba is slow to import

    return viterbi_on_cpu(targets, feedback, *grids)


def viterbi_in_torch(targets: Tensor, feedback: Tensor, grids: RowGrids) -> tuple[Tensor, Tensor]:
    """The same for any device, with all rows at once."""
    rows, device, count = len(targets), targets.device, 4 * len(feedback)
    offset, slope, low, high, scale = grids.rows.T.contiguous()
    subsets = grids.stride * torch.tensor(TRELLIS_SUBSETS, dtype=torch.int32, device=device)[..., None]
    steps = feedback.permute(2, 0, 1).repeat(1, 4, 1)[:, :, None]
    errors, paths = targets.new_zeros(4 * rows, GROUP_SIZE), torch.zeros(4 * rows, dtype=torch.long, device=device)
    totals = targets.new_full((4, rows), 1e30)
    totals[0] = 0
    # A state is 2·u[t−2] + u[t−1]. So state s comes from s div 2 or from 2 + s div 2, by the bit s mod 2.
    state = torch.arange(4, device=device).repeat_interleave(rows)
    earlier, bits = state // 2 * rows + torch.arange(rows, device=device).repeat(4), state % 2
    by_column = (part.T.contiguous() for part in (targets, grids.costs, grids.dead, grids.far))
    for column, (step, target, costs, dead, far) in enumerate(zip(steps, *by_column, strict=True)):
        moved = target - torch.bmm(step, errors.view(count, -1, GROUP_SIZE).mT).view(4, 1, rows)
        values = take(grids.values, torch.addcmul(offset, moved, slope).clamp_(low, high).int() + subsets)
        error = torch.addcmul(moved, values, scale * (moved.abs() >= dead), value=-1)
        first, second = error.square().mul_(costs).clamp_max_(grids.outlier_cost).add_(totals[:, None]).view(2, -1)
        error = error.mul_(error.abs() <= far).view(2, -1)
        other, totals = second < first, torch.minimum(first, second).view(4, rows)
        survivors = earlier.add(other, alpha=2 * rows)
        errors, paths = errors.index_select(0, survivors), bits.add(paths.index_select(0, survivors), alpha=2)
        errors[:, column] = torch.where(other, error[1], error[0])
    best = totals.argmin(0) * rows + torch.arange(rows, device=device)
    return ((paths[best, None] >> torch.arange(GROUP_SIZE - 1, -1, -1, device=device)) % 2).byte(), errors[best]
