"""refit's solver: mask and weights together, by ADMM (after Boža, arXiv 2401.02938).

For W (out, in) it minimises tr(G·(Z − T)·(H + λ)·(Z − T)ᵀ) over sparse Z. H is the Hessian of the matrix's
input and G the Fisher matrix of its output, both scaled to a unit diagonal. T is W moved toward the dense
model's output. In the eigenbases of G and H, each step's linear system is a division.
"""

import torch
from torch import Tensor

from sparsexpert.methods.base import Problem, diagonal
from sparsexpert.methods.conditioning import unit_diagonal
from sparsexpert.methods.spectrum import DAMPING, input_spectrum, spectrum_of
from sparsexpert.methods.tracking import drift_correction, tracking_target
from sparsexpert.methods.width import drop_channels
from sparsexpert.schemes.masks import keep_in_groups, kth_smallest, select, take
from sparsexpert.schemes.patterns import Pattern
from sparsexpert.schemes.scheme import CompressedWeight

#: The fraction of the identity that is mixed into G.
SHRINKAGE = 0.2
#: The fraction of its mean that is added to G's diagonal for N:M. A head whose attention is saturated has almost no
#: gradient, but only while it stays so. An unstructured mask removes such rows; N:M keeps some of their weights, and
#: without a floor these would be bent without limit to serve other heads.
FLOOR = 0.1
STEPS = 16
#: The fraction of the steps in which the mask is chosen anew.
RAMP = 0.8
RELAXATION = 1.6
PENALTY = 0.4, 2.0
_SAMPLE = 16384


def removal_costs(hessian: Tensor) -> Tensor:
    """Return 1 / (H⁻¹)_ii: the cost of removing a unit weight from column i when the others compensate."""
    scaled, scale = unit_diagonal(hessian)
    scaled.diagonal().add_(DAMPING)
    factor = torch.linalg.cholesky_ex(scaled).L
    inverse = torch.linalg.solve_triangular(factor, torch.eye(len(hessian), device=hessian.device), upper=False)
    return scale.square() / inverse.square_().sum(0)


def _rough_mask(values: Tensor, pattern: Pattern, progress: float, picks: Tensor, out: Tensor) -> None:
    """Write a 0/1 mask that is `progress` of the way to the pattern, with its threshold read from a sample."""
    sizes = values.abs()
    if pattern.group:
        sizes += keep_in_groups(sizes, pattern.keep, pattern.group) * sizes.max()
    rank = max(1, round(pattern.fraction * progress * len(picks)))
    torch.gt(sizes, kth_smallest(take(sizes, picks), rank), out=out)


def refit(problem: Problem) -> CompressedWeight:
    """Prune to the scheme's pattern. Without a pattern, the weight only moves toward the dense model."""
    if problem.scheme.pattern is None:
        return CompressedWeight(problem.scheme, tracking_target(problem))
    return drop_channels(problem, tracking_target(problem), SHRINKAGE) if problem.pattern.width else _admm(problem)


def _admm(problem: Problem) -> CompressedWeight:
    assert problem.inputs is not None and problem.fisher is not None
    right = problem.inputs.once(input_spectrum)
    fast, pattern = right.vectors.dtype, problem.pattern
    fisher = problem.fisher.clone()
    diagonal(fisher).add_(FLOOR * bool(problem.pattern.group) * diagonal(fisher).mean())
    left = spectrum_of(fisher) if fisher.ndim == 2 else None
    curvature = right.values if left is None else (left.values * (1 - SHRINKAGE) + SHRINKAGE)[:, None] * right.values

    rows = diagonal(fisher)
    rows = (rows / rows.mean().clamp_min(1e-30)).clamp_min(1e-8).sqrt()[:, None]
    target = (problem.weight * right.scale).mul_(rows).contiguous()
    if problem.drift is not None:
        target += drift_correction(problem.drift * rows / right.scale, right)

    size, ramp = target.numel(), round(STEPS * RAMP)
    picks = torch.randint(size, (_SAMPLE,), generator=torch.Generator().manual_seed(0)).to(target.device)
    values, sparse, kept, work = target.clone(), *(torch.empty_like(target) for _ in range(3))
    penalty = PENALTY[0]
    for step in range(1, STEPS + 1):
        if step < ramp:
            _rough_mask(values, pattern, 1 - (1 - step / ramp) ** 3, picks, kept)
        elif step == ramp:
            mask = select(values.abs(), pattern)
            kept.copy_(mask)
        torch.mul(values, kept, out=sparse)
        if step == STEPS:
            break
        earlier, penalty = penalty, PENALTY[0] * (PENALTY[1] / PENALTY[0]) ** (step / STEPS)
        dual = values.sub_(sparse).mul_(earlier / penalty)
        pull = torch.sub(sparse, target, out=work).sub_(dual).to(fast)
        shrink = (curvature + penalty).reciprocal_().mul_(penalty).to(fast)
        if left is None:  # all rows share one system, and for a tall matrix it is cheaper to form its inverse
            pull = torch.linalg.multi_dot([pull, right.vectors * shrink, right.vectors.T])
        else:
            pull = left.vectors @ (left.vectors.T @ pull @ right.vectors).mul_(shrink) @ right.vectors.T
        free = work.copy_(pull).add_(target)
        values = dual.add_(sparse.lerp_(free, RELAXATION))
    return CompressedWeight(problem.scheme, sparse.div_(right.scale).div_(rows), mask)
