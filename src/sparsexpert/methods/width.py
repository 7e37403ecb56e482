"""Removing whole input channels of a matrix, with the others refitted to make up for them."""

import torch
from torch import Tensor

from sparsexpert.methods.base import Problem
from sparsexpert.methods.conditioning import damping_factor, unit_diagonal
from sparsexpert.methods.refit import SHRINKAGE, repaired
from sparsexpert.patterns import Pattern

ROUNDS = 16
DAMPING = 0.15
#: Stock kernels and GGUF's blocks want a multiple of this.
_STEP = 32


def channels_kept(channels: int, pattern: Pattern) -> int:
    step = _STEP if channels >= 16 * _STEP else 1
    return max(step, round(channels * (1 - pattern.share) / step) * step)


def drop_channels(problem: Problem) -> tuple[Tensor, Tensor]:
    """In each round, drop the channels with the least w_iᵀ·G·w_i / (H⁻¹)_ii, and solve for the rest."""
    assert problem.inputs is not None and problem.sensitivity is not None
    gram, scale = unit_diagonal(problem.inputs.moments)
    gram.diagonal().add_(DAMPING * damping_factor(problem.inputs))
    inverse, weight = torch.cholesky_inverse(torch.linalg.cholesky_ex(gram).L), repaired(problem) * scale
    metric = problem.sensitivity.lerp(problem.sensitivity.diagonal().diag(), SHRINKAGE)
    channels = len(gram)
    left, surplus = torch.arange(channels, device=gram.device), channels - channels_kept(channels, problem.pattern)
    for done in range(1, ROUNDS + 1):
        count = len(left) - (channels - round(surplus * done / ROUNDS))
        order = ((metric @ weight).mul_(weight).sum(0) / inverse.diagonal()).argsort(stable=True)
        gone, stay = order[:count], order[count:]
        shift = torch.linalg.solve_ex(inverse[gone][:, gone], inverse[gone][:, stay]).result
        weight = weight[:, stay] - weight[:, gone] @ shift
        inverse, left = inverse[stay][:, stay] - inverse[stay][:, gone] @ shift, left[stay]
    full = torch.zeros_like(problem.weight).index_copy_(1, left, weight).div_(scale)
    return full, torch.zeros_like(full, dtype=torch.bool).index_fill_(1, left, True)
