"""SparseGPT (arXiv 2301.00774): remove weights column by column, and update those to the right."""

from collections.abc import Callable

import torch
from torch import Tensor

from sparsexpert.errors import SparsexpertError
from sparsexpert.methods.base import InputStatistics, Problem
from sparsexpert.methods.conditioning import damping_factor
from sparsexpert.schemes.masks import drop_lowest, keep_in_groups
from sparsexpert.schemes.scheme import CompressedWeight

BLOCK = 128
DAMPING = 0.01
_PANEL = 16


def inverse_hessian_cholesky(inputs: InputStatistics) -> Tensor:
    """Return the upper Cholesky factor U of (H + damping)⁻¹.

    With rows and columns reversed, U is the inverse of H's own factor, so H⁻¹ is never formed.
    """
    hessian = inputs.hessian.flip(0, 1)
    hessian.diagonal().add_((DAMPING * damping_factor(inputs) * hessian.diagonal().mean()).clamp_min(1e-24))
    factor, failed = torch.linalg.cholesky_ex(hessian)
    if failed:
        raise SparsexpertError("The calibration statistics cannot be factorised; use more varied text.")
    identity = torch.eye(len(hessian), device=hessian.device)
    return torch.linalg.solve_triangular(factor, identity, upper=False).flip(0, 1)


def sweep(
    columns: Tensor,
    upper: Tensor,
    error: Callable[[int, Tensor], None],
    begin_block: Callable[[int, int], None],
    unit: int,
) -> None:
    """Go through the rows of Wᵀ. `error(i, out)` writes what column i loses, e; each later j changes by −e·U_ij / U_ii.

    Updates reach distant columns in batched products. A block is up to date when it begins, and so is each `unit`.
    """
    spread, width = (upper / upper.diagonal()[:, None]).triu(1).T.contiguous(), len(columns)
    panel = max(1, _PANEL // unit) * unit
    block = max(1, BLOCK // panel) * panel
    for start in range(0, width, block):
        end = min(start + block, width)
        begin_block(start, end)
        errors = torch.empty_like(columns[start:end])
        for low in range(start, end, panel):
            high = min(low + panel, end)
            near = columns[low:high]
            for i in range(low, high):
                error(i, lost := errors[i - start])
                near.addr_(spread[low:high, i], lost, alpha=-1)
            columns[high:end].addmm_(spread[high:end, low:high], errors[low - start : high - start], alpha=-1)
        columns[end:].addmm_(spread[end:, start:end], errors, alpha=-1)


def sparsegpt(problem: Problem) -> CompressedWeight:
    """Prune by the saliency |w_i| / U_ii, and update the rest. It works on Wᵀ, so that a column is contiguous."""
    assert problem.inputs is not None
    pattern, upper = problem.pattern, problem.inputs.once(inverse_hessian_cholesky)
    columns = problem.weight.T.clone(memory_format=torch.contiguous_format)
    pivots, removed, rows = upper.diagonal()[:, None], torch.zeros_like(columns), columns.shape[1]

    def begin_block(start: int, end: int) -> None:
        if not pattern.group:
            count = pattern.zeros(end * rows) - pattern.zeros(start * rows)
            saliency = columns[start:end].abs() / pivots[start:end]
            removed[start:end] = ~drop_lowest(saliency.view(1, -1), count).view(-1, rows)

    def error(i: int, out: Tensor) -> None:
        if pattern.group and i % pattern.group == 0:
            group = slice(i, i + pattern.group)
            removed[group] = ~keep_in_groups((columns[group].abs() / pivots[group]).T, pattern.keep, pattern.group).T
        torch.mul(columns[i], removed[i], out=out)

    sweep(columns, upper, error, begin_block, pattern.group or 1)
    return CompressedWeight(problem.scheme, columns.T, removed.T == 0)
