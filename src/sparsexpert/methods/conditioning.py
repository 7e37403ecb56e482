"""Recognising a Hessian that too little or too uniform text has left singular."""

import torch
from torch import Tensor

from sparsexpert.errors import NotFiniteError
from sparsexpert.methods.base import InputStatistics

RAISED = 10.0
DEAD_NOTE = "some input channels were always zero, so their damping was raised and their weights pruned first"
SINGULAR_NOTE = "the calibration text is too short or too repetitive, so damping was raised tenfold"


def unit_diagonal(hessian: Tensor) -> tuple[Tensor, Tensor]:
    """Return H scaled to a unit diagonal, and the scale sqrt(D). A dead channel gets a very small scale."""
    squares = hessian.diagonal()
    scale = squares.maximum(squares.mean() * 1e-14).clamp_min(1e-24).sqrt()
    scaled = (hessian / scale).div_(scale[:, None])
    scaled.diagonal().fill_(1)
    return scaled, scale


def damping_factor(inputs: InputStatistics) -> float:
    """Return by how much to multiply the usual damping, and note on `inputs` what was found.

    H counts as singular when over a quarter of its channels are, to one part in a thousand, combinations of others.
    """
    if not inputs.hessian.diagonal().sum().isfinite():
        raise NotFiniteError("The model's activations are not finite; try --dtype float32.")
    if not inputs.hessian.diagonal().all():
        inputs.notes.add(DEAD_NOTE)
    scaled, _ = unit_diagonal(inputs.hessian)
    scaled.diagonal().add_(1e-4)
    factor, failed = torch.linalg.cholesky_ex(scaled)
    if failed or (factor.diagonal().square() < 1e-3).float().mean() > 0.25:
        inputs.notes.add(SINGULAR_NOTE)
        return RAISED
    return 1.0
