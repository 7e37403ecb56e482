"""Moving a weight so that, on the compressed model's inputs, it gives the dense model's outputs.

Least squares would fit the noise of the calibration text. So the correction in each direction is shrunk to the part of
its energy on which two halves of the data agree, which tends to one as the data grows.
"""

import torch
from torch import Tensor

from sparsexpert.methods.base import Problem
from sparsexpert.methods.spectrum import Spectrum, leading_spectrum


def _agreed(halves: Tensor) -> Tensor:
    """Return the sum of (2, out, directions) halves, shrunk in each direction."""
    first, second = halves.float()
    agreed, both = (first * second).sum(0), first + second
    return both.mul_((4 * agreed / both.square().sum(0).clamp_min(1e-30)).clamp(0, 1))


def drift_correction(drift: Tensor, spectrum: Spectrum) -> Tensor:
    """Return the change of a weight, given the (2, out, in) drift of two halves of the data.

    The directions are the spectrum's eigenvectors, and for what those leave, the columns of its Cholesky factor.
    """
    vectors = spectrum.vectors
    along = drift.to(vectors.dtype) @ vectors
    change = (_agreed(along) / spectrum.values).to(vectors.dtype) @ vectors.T
    if spectrum.rest is None:
        return change
    product, lower = spectrum.rest
    rest = torch.addmm(drift.flatten(0, 1), (along / spectrum.values).flatten(0, 1), product.T, alpha=-1)
    whitened = torch.linalg.solve_triangular(lower.T, rest, upper=True, left=False).unflatten(0, (2, -1))
    del rest
    return change.add_(torch.linalg.solve_triangular(lower, _agreed(whitened), upper=False, left=False))


def tracking_target(problem: Problem) -> Tensor:
    """Return the weight moved toward the dense model, with nothing removed."""
    if problem.drift is None:
        return problem.weight
    inputs = problem.inputs
    assert inputs is not None
    spectrum = inputs.once(leading_spectrum) if inputs.is_shared else leading_spectrum(inputs)
    return problem.weight + drift_correction(problem.drift / spectrum.scale, spectrum) / spectrum.scale
