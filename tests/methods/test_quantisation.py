import pytest
import tiny
import torch

from sparsexpert.methods.base import InputStatistics, Problem
from sparsexpert.methods.feedback import DAMPING, sides
from sparsexpert.methods.quantisation import quantisation_method
from sparsexpert.schemes.patterns import parse_pattern
from sparsexpert.schemes.scheme import Scheme

SCHEMES = {16: Scheme(grid="bfloat16"), 8: Scheme(grid="int8"), 4: Scheme(grid="mixed", bits=4)}


def quantise(weight, bits, inputs=None):
    compressed = quantisation_method(bits, bool(inputs)).solver(Problem(weight, SCHEMES[bits], inputs))
    assert torch.equal(compressed.dequantize(), compressed.pack().unpack().float())
    return compressed


def sparse(rows, columns):
    weight = torch.randn(rows, columns)
    return weight * (weight.abs() > weight.abs().median())


@pytest.mark.parametrize(("bits", "most", "error"), [(16, 0.57, 0), (8, 0.34, 0.01), (4, 0.21, 0.07)])
def test_sizes_and_errors_at_half(bits, most, error):
    weight = sparse(192, 576).bfloat16().float()
    packed, promised = quantise(weight, bits).pack(), SCHEMES[bits].nbytes(192, 576, 2, int((weight == 0).sum()))
    assert 0.97 * promised <= len(packed.values) <= promised <= most * 2 * weight.numel()
    assert (packed.unpack() - weight).norm() <= error * weight.norm() and not packed.unpack()[weight == 0].any()


def test_without_data_small_columns_are_as_exact_as_large_ones():
    """Their inputs are often the largest."""
    weight = torch.randn(128, 256) * torch.logspace(-1.5, 0, 256)
    errors = (quantise(weight, 4).dequantize() - weight).norm(dim=0) / weight.norm(dim=0)
    assert errors.view(4, 64).mean(1).max() < 0.09


def test_a_projection_keeps_the_largest_weights_and_rounds_them():
    weight = torch.randn(8, 128)
    rounded, kept = (
        Scheme(parse_pattern("2:4"), "int8").project(weight),
        weight.view(-1, 4).abs().argsort().argsort() > 1,
    )
    torch.testing.assert_close(rounded.dequantize(), weight * kept.view(8, 128), atol=0.02, rtol=0)


def test_int8_compensation_is_the_float64_recurrence():
    """After each column is rounded, the later ones are solved for again by least squares."""
    weight, x = sparse(12, 150), tiny.correlated(600, 150)
    weight[3], weight[4, 7] = 0, 1e-9
    hessian = x.T @ x
    found, order = (
        quantise(weight, 8, InputStatistics(hessian.float())),
        sides(weight, hessian.float(), None)[1].axis.order,
    )
    ours, wanted = found.dequantize().double(), weight.double()
    assert torch.equal(ours == 0, weight == 0)
    codes = torch.cat([torch.arange(-127, 0), torch.arange(1, 128)]).double()
    hessian += DAMPING * hessian.diagonal().diag()
    for done, column in enumerate(order):
        scale, later, kept = found.scales[:, column // 64].double(), order[done + 1 :], weight[:, column] != 0
        nearest = (wanted[:, column, None] / scale[:, None] - codes).abs().amin(1)
        assert ((wanted[:, column] - ours[:, column]).abs() / scale <= nearest + 0.01)[kept].all()
        wanted[:, later] += (wanted - ours)[:, column, None] * torch.linalg.solve(
            hessian[later][:, later], hessian[later, column]
        )
    plain = quantise(weight, 8).dequantize().double()
    assert (x @ (ours - weight).T).norm() < (x @ (plain - weight).T).norm()
