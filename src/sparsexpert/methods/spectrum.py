"""Eigendecompositions of Hessians and Fisher matrices."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sparsexpert.hardware.devices import product_dtype
from sparsexpert.methods.base import InputStatistics
from sparsexpert.methods.conditioning import damping_factor, unit_diagonal

DAMPING = 0.1
#: A Hessian with more channels than the first has only one eigenvector found for each so many of them.
WHOLE_UP_TO, _CHANNELS_PER_VECTOR = 2048, 16
#: The widest matrices that torch.linalg.eigh is given. Its workspace is counted in 32 bits, which fails from about
#: 23,200 rows in cuSOLVER, and from 32,767 in LAPACK's syevd.
WIDEST_ON_CUDA, WIDEST_ON_CPU = 23_000, 32_000


@dataclass(frozen=True)
class Spectrum:
    """The eigendecomposition of a symmetric matrix that was scaled to a unit diagonal by dividing by `scale`."""

    scale: Tensor
    values: Tensor
    vectors: Tensor
    #: If `vectors` only approximate the leading ones: the matrix's product with them, and its lower Cholesky factor.
    rest: tuple[Tensor, Tensor] | None = None


def _eigh(symmetric: Tensor) -> tuple[Tensor, Tensor]:
    """Return the eigenvalues and eigenvectors, on the CPU if the device cannot compute them."""
    if len(symmetric) > WIDEST_ON_CPU:
        from scipy.linalg import eigh  # slow to import

        values, vectors = eigh(symmetric.cpu().numpy(), driver="evr")  # syevr's workspace is linear in the width
        return torch.from_numpy(values), torch.from_numpy(vectors)
    return torch.linalg.eigh(symmetric.cpu() if symmetric.is_mps or len(symmetric) > WIDEST_ON_CUDA else symmetric)


def spectrum_of(symmetric: Tensor) -> Spectrum:
    """Return all the eigenvalues and eigenvectors."""
    scaled, scale = unit_diagonal(symmetric)
    values, vectors = _eigh(scaled)
    return Spectrum(scale, values.clamp_min(0).to(scale), vectors.to(scale.device, product_dtype(scale.device)))


def input_spectrum(inputs: InputStatistics) -> Spectrum:
    """Return the whole spectrum of the damped Hessian."""
    damping = DAMPING * inputs.once(damping_factor)
    spectrum = spectrum_of(inputs.hessian)
    spectrum.values.add_(damping)
    return spectrum


def leading_spectrum(inputs: InputStatistics) -> Spectrum:
    """Return the spectrum of the damped Hessian: of a wide one only the top, by a step of subspace iteration."""
    if len(inputs.hessian) <= WHOLE_UP_TO:
        return inputs.once(input_spectrum)
    damping, (scaled, scale) = DAMPING * inputs.once(damping_factor), unit_diagonal(inputs.hessian)
    scaled.diagonal().add_(damping)
    basis = torch.linalg.qr(scaled @ torch.linalg.qr(scaled[::_CHANNELS_PER_VECTOR].T).Q).Q
    product = scaled @ basis
    values, rotation = (part.to(scale) for part in _eigh(basis.T @ product))
    rest = product @ rotation, torch.linalg.cholesky_ex(scaled).L
    return Spectrum(scale, values.clamp_min(damping), basis @ rotation, rest)
