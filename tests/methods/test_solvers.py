import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

from sparsexpert.methods import refit, spectrum
from sparsexpert.methods.base import InputStatistics
from sparsexpert.methods.conditioning import DEAD_NOTE, SINGULAR_NOTE
from sparsexpert.methods.saliency import allocate_sparsity, sample_saliency
from sparsexpert.methods.surgeon import partial_brain_surgeon
from sparsexpert.schemes.patterns import Pattern, parse_pattern


def solve(method, weight, x, sparsity, **statistics):
    statistics = {name: value.float() for name, value in statistics.items()}
    inputs = InputStatistics((x.T @ x).float())
    pruned = tiny.solve(method, weight.float(), sparsity, inputs, **statistics)
    return pruned.dequantize().double(), pruned.mask, inputs.notes


def lowest(values, count):
    removed = torch.zeros(values.shape, dtype=torch.bool)
    return removed.scatter(-1, values.argsort()[..., :count], True)


def test_magnitude_and_wanda_follow_their_formulas():
    weight, x = torch.randn(6, 20).double(), tiny.correlated(80, 20)
    assert torch.equal(solve("magnitude", weight, x, 0.5)[1].flatten(), ~lowest(weight.abs().flatten(), 60))
    assert torch.equal(solve("wanda", weight, x, 0.5)[1], ~lowest(weight.abs() * x.norm(dim=0), 10))


def plain_sparsegpt(weight, x, pattern):
    """Optimal Brain Surgeon one column at a time, inverting what remains of H at each."""
    weight, hessian = weight.clone(), x.T @ x
    hessian += 0.01 * hessian.diagonal().mean() * torch.eye(len(hessian))
    rows = [torch.linalg.inv(hessian[i:, i:])[0] for i in range(len(hessian))]
    pivots, removed = torch.stack([row[0] for row in rows]), torch.zeros(weight.shape, dtype=torch.bool)
    span = pattern.group or 128
    for i, row in enumerate(rows):
        if i % span == 0:
            saliency = weight[:, i : i + span] ** 2 / pivots[i : i + span]
            flat = saliency if pattern.group else saliency.flatten()
            removed[:, i : i + span] = lowest(flat, pattern.zeros(flat.shape[-1])).view(saliency.shape)
        weight[:, i:] -= torch.outer(weight[:, i] * removed[:, i] / row[0], row)
    return weight


@pytest.mark.parametrize("sparsity", ["0.5", "0.75", "2:4", "3:5"])
def test_sparsegpt_equals_the_float64_recursion(sparsity):
    weight, x = torch.randn(6, 180).double(), tiny.correlated(700, 180)
    expected = plain_sparsegpt(weight, x, parse_pattern(sparsity))
    torch.testing.assert_close(solve("sparsegpt", weight, x, sparsity)[0], expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("coupled", [True, False])
@pytest.mark.parametrize("products", [torch.float32, torch.bfloat16])
def test_refit_reaches_the_float64_optimum_for_its_mask(coupled, products, monkeypatch):
    monkeypatch.setattr(spectrum, "product_dtype", lambda device: products)
    weight, x, gradients = torch.randn(10, 16).double(), tiny.correlated(200, 16), tiny.correlated(200, 10, seed=1)
    drift, g = torch.randn(200, 10).double().T @ x, gradients.T @ gradients
    g = g if coupled else g.diagonal().diag()
    ours, mask, _ = solve(
        "refit", weight, x, 0.5, fisher=g if coupled else g.diagonal(), drift=drift.expand(2, -1, -1) / 2
    )

    h = x.T @ x + spectrum.DAMPING * x.square().sum(0).diag()
    target = (weight + drift @ h.inverse()).flatten()
    curvature, kept = torch.kron(g.lerp(g.diagonal().diag(), refit.SHRINKAGE), h), mask.flatten()
    best = torch.zeros_like(target)
    best[kept] = torch.linalg.solve(curvature[kept][:, kept], curvature[kept] @ target)
    ours_cost, best_cost, plain_cost = (
        (z - target) @ curvature @ (z - target) for z in (ours.flatten(), best, target * kept)
    )
    assert best_cost <= ours_cost <= 1.01 * best_cost < 0.9 * plain_cost


@pytest.mark.parametrize("sparsity", ["0.5", "0.8", "2:4"])
def test_refit_loses_less_than_sparsegpt(sparsity):
    weight, x = torch.randn(48, 64).double(), tiny.correlated(2000, 64)
    ours, theirs = (solve(name, weight, x, sparsity, fisher=torch.ones(48))[0] for name in ("refit", "sparsegpt"))
    assert (x @ (ours - weight).T).norm() < (x @ (theirs - weight).T).norm()


def test_refit_repairs_only_what_both_halves_agree_on():
    weight, x, g = torch.randn(10, 16).double(), tiny.correlated(200, 16), torch.ones(10)
    drift = torch.randn(200, 10).double().T @ x
    one_sided = solve("refit", weight, x, 0.5, fisher=g, drift=torch.stack([drift, 0 * drift]))[0]
    torch.testing.assert_close(one_sided, solve("refit", weight, x, 0.5, fisher=g)[0])


def test_removal_costs_equal_float64():
    x = tiny.correlated(100, 12)
    damped = x.T @ x + spectrum.DAMPING * x.square().sum(0).diag()
    torch.testing.assert_close(refit.removal_costs((x.T @ x).float()), (1 / damped.inverse().diagonal()).float())


@pytest.mark.parametrize("method", ["sparsegpt", "refit"])
def test_degenerate_inputs_raise_the_damping_and_say_so(method):
    weight, x, g = torch.randn(8, 32).double(), tiny.correlated(300, 32), torch.ones(8)
    assert solve(method, weight, x, 0.5, fisher=g)[2] == set()
    x[:, 3] = 0
    new, mask, notes = solve(method, weight, x, 0.5, fisher=g)
    assert notes == {DEAD_NOTE} and new.isfinite().all() and mask.sum() == 128
    new, mask, notes = solve(method, weight, x[:3].repeat(50, 1), 0.5, fisher=g)
    assert SINGULAR_NOTE in notes and new.isfinite().all() and mask.sum() == 128


@given(st.lists(st.tuples(st.integers(2, 150), st.floats(0, 4)), min_size=1, max_size=5), st.floats(0.01, 0.99))
def test_allocations_add_up_exactly(matrices, fraction):
    sizes = {str(i): side * side for i, (side, _) in enumerate(matrices)}
    samples = {
        str(i): sample_saliency(torch.randn(side, side) * scale, torch.ones(side), torch.ones(side))
        for i, (side, scale) in enumerate(matrices)
    }
    patterns = allocate_sparsity(samples, sizes, fraction)
    assert sum(patterns[name].zeros(size) for name, size in sizes.items()) == Pattern(fraction).zeros(
        sum(sizes.values())
    )


def test_allocations_match_one_exact_threshold():
    weights = {"weak": torch.randn(200, 100), "strong": torch.randn(100, 100)}
    factors = {"weak": torch.rand(200), "strong": 9 * torch.rand(100)}
    costs = torch.rand(100)
    scores = {name: weight.square() * factors[name][:, None] * costs for name, weight in weights.items()}
    threshold = torch.cat([score.flatten() for score in scores.values()]).median()
    samples = {name: sample_saliency(weight, factors[name], costs) for name, weight in weights.items()}
    patterns = allocate_sparsity(samples, {name: weight.numel() for name, weight in weights.items()}, 0.5)
    for name, score in scores.items():
        assert patterns[name].fraction == pytest.approx((score < threshold).float().mean().item(), abs=0.02)


@pytest.mark.parametrize("kappa", [0.0, 0.1, 1.0, 7.0])
def test_the_surgeon_equals_float64_least_squares_row_by_row(kappa):
    merged, a, squares, mask = torch.randn(9, 40), torch.randn(4, 40), torch.rand(40) + 0.1, torch.rand(9, 40) > 0.5
    change = partial_brain_surgeon(merged, a, mask, squares, kappa)
    root = squares.double().sqrt()
    for row, kept, ours in zip(merged.double(), mask, change, strict=True):
        design = (a.double() * root).T
        system = torch.cat([design[~kept], kappa**0.5 * design[kept], 1e-4 * torch.eye(4)])
        wanted = torch.cat([-(row * root)[~kept], torch.zeros(int(kept.sum()) + 4)])
        torch.testing.assert_close(ours.double(), torch.linalg.lstsq(system, wanted).solution, atol=1e-5, rtol=1e-4)


def test_under_a_pattern_rows_without_gradient_are_not_bent_to_serve_the_others():
    x, weight, gradients = tiny.correlated(400, 32), torch.randn(8, 32).double(), torch.randn(400, 8).double()
    gradients[:, 0] = 1e-3 * (gradients[:, 1] + 0.1 * gradients[:, 0])
    new = solve("refit", weight, x, "2:4", fisher=gradients.T @ gradients)[0]
    assert (x @ (new - weight)[0]).norm() < (x @ weight[0]).norm()
