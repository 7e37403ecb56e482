"""The solver for tiles, against float64."""

import itertools

import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sparsexpert.methods import feedback, rate_distortion, tile_search, trellis
from sparsexpert.methods.base import InputStatistics, Problem
from sparsexpert.methods.feedback import sides
from sparsexpert.methods.rate_distortion import expected_bits, fit_tiles, round_to_tiles, sample_costs
from sparsexpert.methods.tile_search import round_group
from sparsexpert.schemes.scheme import Scheme
from sparsexpert.schemes.streams import least_bytes
from sparsexpert.schemes.tile_kinds import TILE_KINDS
from sparsexpert.schemes.tiles import TILE_SCALES, level_indices


def problem(rows=96, columns=192):
    inputs, gradients = tiny.correlated(1024, columns), tiny.correlated(1024, rows, seed=1)
    return torch.randn(rows, columns), (inputs.T @ inputs / 1024).float(), (gradients.T @ gradients / 1024).float()


def damped(hessian, fisher):
    hessian, fisher = hessian.double(), fisher.double()
    floor = feedback.FLOOR * fisher.diagonal().mean() * torch.eye(len(fisher))
    return hessian + feedback.DAMPING * hessian.diagonal().diag(), fisher + floor


def objective(tiles, weight, hessian, fisher, price):
    error, (hessian, fisher) = (tiles.dequantize() - weight).double(), damped(hessian, fisher)
    return float(torch.trace(fisher @ error @ hessian @ error.T) / (2 * price) + 8 * tiles.nbytes()) / weight.numel()


def price_for(weight, hessian, fisher):
    return float(sample_costs(weight, hessian, fisher).log().mean().exp()) / 12


def sorted_and_scaled(curvature, side):
    scales, order = side.axis.scales.double(), side.axis.order
    return (curvature * scales * scales[:, None])[order][:, order]


def test_costs_and_feedback_are_those_of_the_inverse_hessians_cholesky_factor():
    weight, hessian, fisher = problem()
    columns = sides(weight, hessian, fisher)[1]
    upper = torch.linalg.cholesky(sorted_and_scaled(damped(hessian, fisher)[0], columns).inverse(), upper=True)
    torch.testing.assert_close(columns.costs.double(), upper.diagonal() ** -2, rtol=1e-3, atol=0)
    shares = (upper / upper.diagonal()[:, None]).triu(1)
    corners = torch.stack([shares[first : first + 64, first : first + 64] for first in (0, 64, 128)])
    torch.testing.assert_close(columns.within.double(), corners, rtol=1e-2, atol=1e-3)


def block_ldl(matrix, block):
    """Return the U of U·D·Uᵀ, where D is block diagonal, and U upper triangular with identities on its diagonal."""
    upper = torch.linalg.cholesky(matrix.flip(0, 1)).flip(0, 1)
    return (
        upper
        @ torch.block_diag(*(upper[at : at + block, at : at + block] for at in range(0, len(upper), block))).inverse()
    )


@pytest.mark.parametrize("shape", [(96, 192), (160, 128), (64, 320)])
def test_the_wavefront_gives_each_block_the_feedback_of_all_earlier_ones(monkeypatch, shape):
    """Only then does the loss separate: the LDL factors on both sides turn the total error into those at rounding."""
    weight, hessian, fisher = problem(*shape)
    (rows, columns), seen, height = sides(weight, hessian, fisher), [], feedback.BLOCK_ROWS

    def watched(targets, *others):
        found = round_group(targets, *others)
        seen.append(targets - found[2])
        return found

    monkeypatch.setattr(rate_distortion, "round_group", watched)
    tiles = round_to_tiles(weight, rows, columns, price_for(weight, hessian, fisher))
    errors = torch.zeros(len(weight) // height, height, shape[1] // 64, 64, dtype=torch.float64)
    for front, error in enumerate(seen):
        for group, part in enumerate(error.split(height), max(0, front + 1 - len(errors))):
            errors[front - group, :, group] = part
    right, left = map(block_ldl, map(sorted_and_scaled, damped(hessian, fisher), (columns, rows)), (64, height))
    total = (weight - tiles.dequantize()) / rows.axis.scales[:, None] / columns.axis.scales
    total = total[rows.axis.order][:, columns.axis.order].double()
    torch.testing.assert_close(left.T @ total @ right, errors.view(shape), atol=1e-3, rtol=0)


def test_feedback_on_each_side_lowers_the_objective():
    weight, hessian, fisher = problem()
    price = price_for(weight, hessian, fisher)
    cases = [(hessian, fisher), (hessian, fisher.diagonal()), (hessian.diagonal().diag(), fisher.diagonal())]
    found = [
        objective(round_to_tiles(weight, *sides(weight, *case), price), weight, hessian, fisher, price)
        for case in cases
    ]
    assert found[0] < found[1] - 0.05 < found[2] - 0.1


@pytest.mark.parametrize("factor", [8, 1, 1 / 16])
def test_the_bits_are_foretold(factor):
    case = problem()
    price = factor * price_for(*case)
    found = 8 * (round_to_tiles(case[0], *sides(*case), price).nbytes() - least_bytes(96, 192)) / case[0].numel()
    assert found == pytest.approx(float(expected_bits(sample_costs(*case), price)), abs=0.35)


def test_a_huge_weight_becomes_an_outlier_and_costs_its_neighbours_little():
    weight, hessian, fisher = problem()
    price = price_for(weight, hessian, fisher)
    before = objective(round_to_tiles(weight, *sides(weight, hessian, fisher), price), weight, hessian, fisher, price)
    weight[5, 7] = 64
    tiles = round_to_tiles(weight, *sides(weight, hessian, fisher), price)
    assert tiles.dequantize()[5, 7] == pytest.approx(64, abs=1.5) and len(tiles.outlier_values)
    assert objective(tiles, weight, hessian, fisher, price) < before + 0.05


@settings(max_examples=20)
@given(st.integers(1, 40), st.integers(1, 100), st.floats(0, 6), st.integers(-20, 20), st.sampled_from([0, 0.5, 1]))
def test_no_price_exceeds_the_size_or_fills_a_zero(rows, columns, bits, exponent, sparsity):
    weight, hessian, fisher = problem(rows, columns)
    weight *= torch.rand_like(weight) >= sparsity
    most = least_bytes(rows, columns) + int(bits * rows * columns / 8)
    scheme = Scheme(None, "mixed", 10.0**exponent, (int(0.9 * most), most))
    found = fit_tiles(Problem(weight, scheme, InputStatistics(hessian), fisher=fisher))
    assert len(found.pack().values) <= most and not found.dequantize()[weight == 0].any()
    assert found.dequantize().isfinite().all()


@pytest.mark.parametrize(("number", "bits", "lloyd_max"), [(1, 1, 4.40), (3, 2, 9.30), (5, 3, 14.62), (7, 4, 20.22)])
def test_the_trellis_finds_the_best_path_and_beats_the_best_scalar_quantiser(number, bits, lloyd_max):
    """`lloyd_max` is that quantiser's signal-to-noise ratio on a Gaussian, in decibels."""
    x, kind, scale = torch.randn(256, 64), TILE_KINDS[number], float(TILE_SCALES[5])
    chosen = torch.full((256,), number), torch.full((256,), 5)
    codes, _, rounded = round_group(x, torch.ones_like(x), None, *chosen, torch.zeros(1, 64, 64))
    levels = (torch.tensor(kind.levels).double() - kind.zero) * kind.unit * scale
    torch.testing.assert_close(rounded, levels[level_indices(codes).long()].float())
    totals = {(0, 0): torch.zeros(256)}
    for column in x.double().T:
        errors, earlier, totals = (column[:, None] - levels).square(), totals, {}
        for ((before, last), total), bit in itertools.product(earlier.items(), (0, 1)):
            cost = total + errors[:, 2 * (bit ^ before) + last :: 4].amin(1)
            totals[last, bit] = cost.minimum(totals.get((last, bit), cost))
    torch.testing.assert_close((x - rounded).square().sum(1), torch.stack([*totals.values()]).amin(0).float())
    assert codes.max() < 2**bits and -10 * (x - rounded).square().mean().log10() > lloyd_max + 0.35


@pytest.mark.parametrize("sparsity", [0, 0.5])
def test_the_cpu_search_equals_the_one_in_torch(monkeypatch, sparsity):
    """Every kind and scale, with feedback and outliers. A near tie may send a few rows down another path."""
    rows = 8 * len(TILE_KINDS)
    x, costs, pruned = torch.randn(rows, 64) ** 3 / 3, 50 * torch.rand(rows, 64), torch.rand(rows, 64) < sparsity
    given = x, costs, pruned, torch.arange(rows) // 8, torch.randint(16, (rows,)), (torch.randn(2, 64, 64) / 20).triu(1)
    fast = round_group(*given)
    monkeypatch.setattr(tile_search, "viterbi", trellis.viterbi_in_torch)
    plain = round_group(*given)
    same = (fast[0] == plain[0]).all(1)
    assert same.float().mean() > 0.95 and fast[1].any()
    torch.testing.assert_close(fast[2][same], plain[2][same], atol=1e-4, rtol=1e-4)
