"""Eigendecompositions wider than torch.linalg.eigh can take."""

import pytest
import tiny
import torch
from scipy.linalg import lapack

from sparsexpert.methods import spectrum
from sparsexpert.methods.base import InputStatistics


@pytest.mark.parametrize(("width", "device"), [(22_016, "meta"), (28_672, "cpu")])
def test_a_hessian_too_wide_for_cusolver_is_decomposed_on_the_cpu(width, device, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: torch.zeros(()).expand(tensor.shape))
    monkeypatch.setattr(torch.linalg, "eigh", lambda matrix: matrix.device.type)
    assert spectrum._eigh(torch.empty(width, width, device="meta")) == device


def test_every_width_has_a_workspace_that_lapack_can_count():
    assert 0 < lapack.ssyevd_lwork(spectrum.WIDEST_ON_CPU)[0] < 2**31
    assert 0 < lapack.ssyevr_lwork(53_248)[0] < 2**31


@pytest.mark.parametrize("tokens", [2000, 40], ids=["full rank", "singular"])
def test_a_hessian_too_wide_for_torch_gives_the_same_solution(tokens, monkeypatch):
    monkeypatch.setattr(spectrum, "product_dtype", lambda device: torch.float32)
    x, weight = tiny.correlated(tokens, 200).float(), torch.randn(16, 200)

    def solve():
        return tiny.solve("refit", weight, 0.5, InputStatistics(x.T @ x), fisher=torch.ones(16))

    expected = solve()
    monkeypatch.setattr(spectrum, "WIDEST_ON_CPU", 100)
    monkeypatch.delattr(torch.linalg, "eigh")
    ours = solve()
    assert (ours.mask == expected.mask).float().mean() > 0.995
    assert (ours.dequantize() - expected.dequantize()).norm() < 0.02 * expected.dequantize().norm()
