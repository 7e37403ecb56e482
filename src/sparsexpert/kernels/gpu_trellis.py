"""`methods.trellis.viterbi` in Triton. A program keeps the four paths of a few rows in registers."""

# Triton reads a kernel's annotations, and has no starred tuples.
# mypy: disable-error-code="no-untyped-def, assignment"
# ruff: noqa: RUF005

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparsexpert.kernels.gpu_launch import launch, wait_for_inputs
from sparsexpert.schemes.tile_kinds import TRELLIS_SUBSETS

#: The rows of a program, which is one warp.
ROWS = 2
_SUBSETS = tl.constexpr(TRELLIS_SUBSETS)


@triton.jit
def _survivor(paths, branches, shares, here, STATE: tl.constexpr):
    """Return the cheaper of the two paths into a state, extended by one column."""
    first, second = paths[STATE // 2], paths[2 + STATE // 2]
    other = branches[4 + STATE][0] < branches[STATE][0]
    error = tl.where(other, branches[4 + STATE][1], branches[STATE][1])
    moved = tl.where(here, error, tl.where(other, second[2], first[2]) - error * shares)
    total = tl.where(other, branches[4 + STATE][0], branches[STATE][0])
    return total, 2 * tl.where(other, second[1], first[1]) + STATE % 2, moved


@triton.jit(do_not_specialize=["count", "block_rows"])
def search(
    targets, feedback, values, grids, costs, dead, far, lowest, errors, stride, cap, count, block_rows,
    ROWS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """A path is its cost, its bits, and a row with the errors so far and then the later targets as those moved them."""
    wait_for_inputs(EARLY)
    row = tl.minimum(ROWS * tl.program_id(0) + tl.arange(0, ROWS), count - 1)[:, None]
    lane, grid = tl.arange(0, 64)[None, :], grids + 5 * row
    offset, slope, scale = tl.load(grid), tl.load(grid + 1), tl.load(grid + 4)
    low, high = tl.load(grid + 2), tl.load(grid + 3)
    start, zero = tl.load(targets + 64 * row + lane), tl.zeros((ROWS, 1), tl.float32)
    barred = zero + 1e30, zero.to(tl.int64), start
    paths = (zero, zero.to(tl.int64), start), barred, barred, barred
    for column in range(64):
        at, here, branches = 64 * row + column, lane == column, ()
        cost, least, most = tl.load(costs + at), tl.load(dead + at), tl.load(far + at)
        for state in tl.static_range(4):
            target = tl.sum(tl.where(here, paths[state][2], 0.0), 1, keep_dims=True)
            place = offset + target * slope
            place = tl.where(place > low, tl.minimum(place, high), low).to(tl.int32)  # a NaN too stays inside
            kept = tl.where(tl.abs(target) >= least, scale, 0.0)
            for bit in tl.static_range(2):
                error = target - tl.load(values + place + stride * _SUBSETS[state][bit]) * kept
                total = paths[state][0] + tl.minimum(error * error * cost, cap)
                branches = branches + ((total, tl.where(tl.abs(error) <= most, error, 0.0)),)
        shares, extended = tl.load(feedback + 64 * (64 * (row // block_rows) + column) + lane), ()
        for state in tl.static_range(4):
            extended = extended + (_survivor(paths, branches, shares, here, state),)
        paths = extended
    best, bits, found = paths[0]
    for state in tl.static_range(1, 4):
        better = paths[state][0] < best
        best = tl.where(better, paths[state][0], best)
        bits, found = tl.where(better, paths[state][1], bits), tl.where(better, paths[state][2], found)
    tl.store(lowest + 64 * row + lane, bits >> 63 - lane & 1)
    tl.store(errors + 64 * row + lane, found)


def viterbi_in_triton(
    targets: Tensor,
    feedback: Tensor,
    values: Tensor,
    stride: int,
    rows: Tensor,
    costs: Tensor,
    dead: Tensor,
    far: Tensor,
    cap: float,
) -> tuple[Tensor, Tensor]:
    """Return the codes' lowest bits and the errors. After `feedback`, the arguments are the fields of `RowGrids`."""
    given, count = (part.contiguous() for part in (targets, feedback, values, rows, costs, dead, far)), len(targets)
    found = targets.new_empty(targets.shape, dtype=torch.uint8), targets.new_empty(targets.shape)
    sizes = stride, float(cap), count, count // len(feedback)
    launch(search, targets.device, (triton.cdiv(count, ROWS),), *given, *found, *sizes, ROWS=ROWS, num_warps=1)
    return found
