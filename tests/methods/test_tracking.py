"""Tracking with only the leading eigenvectors of a wide Hessian."""

import pytest
import tiny
import torch

from sparsexpert.methods import spectrum
from sparsexpert.methods.base import InputStatistics, Problem
from sparsexpert.methods.tracking import tracking_target
from sparsexpert.schemes.scheme import Scheme


def change(monkeypatch, whole_up_to, hessian, drift):
    monkeypatch.setattr(spectrum, "WHOLE_UP_TO", whole_up_to)
    inputs = InputStatistics(hessian.float())
    return tracking_target(Problem(torch.zeros(drift.shape[1:]), Scheme(), inputs, drift=drift.float())).double()


@pytest.mark.parametrize("whole_up_to", [0, 160])
def test_halves_that_agree_give_ridge_regression_and_one_alone_gives_nothing(monkeypatch, whole_up_to):
    x = tiny.correlated(800, 160)
    hessian, drift = x.T @ x, torch.randn(800, 24).double().T @ x
    wanted = drift @ (hessian + spectrum.DAMPING * hessian.diagonal().diag()).inverse()
    found = change(monkeypatch, whole_up_to, hessian, drift.expand(2, -1, -1) / 2)
    assert (found - wanted).norm() < 1e-3 * wanted.norm()
    assert not change(monkeypatch, whole_up_to, hessian, torch.stack([drift, 0 * drift])).any()


def test_the_leading_eigenvectors_do_as_well_as_all_on_held_out_rows(monkeypatch):
    train, held_out = (x := tiny.correlated(4000, 160)).split([800, 3200])
    truth = torch.randn(64, 160).double() / x.std(0)
    gaps = (clean := train @ truth.T) + 2 * clean.std() * torch.randn_like(clean)
    drift = gaps.view(2, 400, -1).mT @ train.view(2, 400, -1)
    whole, leading = (change(monkeypatch, most, train.T @ train, drift) for most in (160, 0))
    plain = torch.linalg.lstsq(train, gaps).solution.T
    whole, leading, plain = ((held_out @ (found - truth).T).square().sum() for found in (whole, leading, plain))
    assert leading < 1.1 * whole < plain


def test_dead_channels_and_too_few_tokens_leave_the_change_finite(monkeypatch):
    x = tiny.correlated(6, 160) * (torch.arange(160) % 4 > 0)
    found = change(monkeypatch, 0, x.T @ x, torch.randn(2, 8, 3).double() @ x.view(2, 3, -1))
    assert found.isfinite().all() and found.any() and found[:, ::4].abs().max() < 10 * found[:, 1::4].abs().max()
