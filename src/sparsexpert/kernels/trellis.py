"""`methods.trellis.viterbi` for the CPU, a row at a time, so that its paths stay in the nearest cache."""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from sparsexpert.kernels.jit import FAST_MATH, kernel, threads
from sparsexpert.schemes.tile_kinds import GROUP_SIZE, TRELLIS_SUBSETS

_SUBSETS = np.array(TRELLIS_SUBSETS)
_ZERO = np.float32(0)


@kernel(fastmath=FAST_MATH)
def _search_part(
    given: Any, stride: int, cap: np.float32, lowest: np.ndarray, found: np.ndarray, part: int, parts: int
) -> None:
    targets, feedback, values, rows, costs, dead, far = given
    # For each path, the targets of the later columns as its errors have moved them.
    moved, fresh = np.empty((4, GROUP_SIZE), np.float32), np.empty((4, GROUP_SIZE), np.float32)
    totals, sums, branch = np.empty(4, np.float32), np.empty(8, np.float32), np.empty(8, np.float32)
    origins, errors = np.empty((GROUP_SIZE, 4), np.uint8), np.empty((GROUP_SIZE, 4), np.float32)
    for row in range(len(targets) * part // parts, len(targets) * (part + 1) // parts):
        offset, slope, low, high, scale = rows[row, 0], rows[row, 1], rows[row, 2], rows[row, 3], rows[row, 4]
        block = row // (len(targets) // len(feedback))
        for state in range(4):
            totals[state] = 1e30 if state else 0
            for i in range(GROUP_SIZE):
                moved[state, i] = targets[row, i]
        for column in range(GROUP_SIZE):
            for state in range(4):
                target = moved[state, column]
                place = offset + target * slope
                place = np.int64(min(place, high) if place > low else low)  # a NaN too must stay inside the table
                kept = scale if abs(target) >= dead[row, column] else _ZERO
                for bit in range(2):
                    error = target - values[np.uint64(place + stride * _SUBSETS[state, bit])] * kept
                    sums[2 * state + bit] = totals[state] + min(error * error * costs[row, column], cap)
                    branch[2 * state + bit] = error if abs(error) <= far[row, column] else _ZERO
            for state in range(4):
                taken = np.uint64(state + 4 * (sums[state + 4] < sums[state]))
                error, origin = branch[taken], taken >> np.uint64(1)
                totals[state], origins[column, state], errors[column, state] = sums[taken], origin, error
                for i in range(GROUP_SIZE):
                    fresh[state, i] = moved[origin, i] - error * feedback[block, column, i]
            moved, fresh = fresh, moved
        last = np.int64(totals.argmin())
        for column in range(GROUP_SIZE - 1, -1, -1):
            lowest[row, column], found[row, column] = last % 2, errors[column, last]
            last = np.int64(origins[column, last])


@kernel(parallel=True)
def _search(given: Any, stride: int, cap: np.float32, lowest: np.ndarray, found: np.ndarray, parts: int) -> None:
    if parts == 1:
        _search_part(given, stride, cap, lowest, found, 0, parts)
    else:
        for part in prange(parts):
            _search_part(given, stride, cap, lowest, found, np.int64(part), parts)


def viterbi_on_cpu(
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
    given = tuple(part.contiguous().numpy() for part in (targets, feedback, values, rows, costs, dead, far))
    lowest, errors = torch.empty(targets.shape, dtype=torch.uint8), torch.empty(targets.shape)
    with threads() as parts:
        _search(given, stride, np.float32(cap), lowest.numpy(), errors.numpy(), parts)
    return lowest, errors
