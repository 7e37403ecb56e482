import itertools

import gguf
import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

from sparsexpert.compression.type_allocation import choose_types
from sparsexpert.methods.base import InputStatistics, Problem
from sparsexpert.methods.block_rounding import fit_blocks, type_losses
from sparsexpert.methods.feedback import round_columns
from sparsexpert.schemes.block_types import BLOCK_TYPES, GGUF_TYPES
from sparsexpert.schemes.blocks import Blocks
from sparsexpert.schemes.scheme import Scheme
from sparsexpert.schemes.tiles import Axis

TYPES = [*GGUF_TYPES, "W4G128", "W8G32"]


@pytest.mark.parametrize("name", TYPES)
def test_the_bytes_mean_what_was_laid_out(name):
    """llama.cpp's types are read back by its own package."""
    kind, blocks = BLOCK_TYPES[name], 3 * 512 // BLOCK_TYPES[name].block
    levels = torch.tensor(kind.levels, dtype=torch.int8)[torch.randint(len(kind.levels), (3, 512))]
    floats, groups = torch.randn(blocks, 2).to(kind.dtype), (blocks, kind.block // kind.group)
    scales, mins = (torch.randint(kind.scales.start, kind.scales.stop, groups) for _ in range(2))
    matrix = Blocks.of(name, levels, floats, scales, mins * kind.has_mins)
    d, dmin = floats.double().T[..., None, None]
    expected = d * scales[..., None] * levels.view(*groups, -1) - dmin * mins[..., None] * kind.has_mins
    torch.testing.assert_close(matrix.unpack().double(), expected.view(3, 512), rtol=1e-6, atol=1e-4)
    doubled = matrix.rescaled(Axis(torch.zeros(3), torch.tensor([8, 0, 16]), 8), None)
    torch.testing.assert_close(
        doubled.unpack(), matrix.unpack() * torch.tensor([[1], [0.5], [2]]), rtol=1e-3, atol=1e-4
    )


def test_columns_are_rounded_as_a_plain_loop_does():
    targets, steps, mins = torch.randn(6, 64), torch.rand(6, 64) / 4 + 0.1, torch.rand(6, 64)
    feedback, steps[0, 3] = torch.randn(2, 64, 64).triu(1) / 20, 0
    rounded, levels = round_columns(torch.round, targets, None, feedback, steps, mins)
    for row in range(6):
        moved = targets[row].double()
        for column in range(64):
            step, shifted = float(steps[row, column]), float(moved[column] + mins[row, column])
            level = round(shifted / step) if step else 0
            assert levels[row, column] == level
            moved -= feedback[row // 3, column] * (shifted - level * step)
    torch.testing.assert_close(rounded, levels * steps - mins)


def test_feedback_beats_rounding_to_nearest_and_its_loss_is_predicted():
    weight, x, g = torch.randn(64, 256) / 20, tiny.correlated(2048, 256), tiny.correlated(512, 64, 1)
    weight[5], weight[:, :32] = 0, 0
    hessian, fisher = (x.T @ x).float(), (g.T @ g).float()

    def loss(found):
        error = (found - weight).double()
        return float((g.T @ g @ error @ x.T @ x * error).sum() / 2)

    predicted = type_losses([*TYPES], weight, hessian, fisher)
    for name, expected in zip(TYPES, predicted.tolist(), strict=True):
        ours = loss(
            fit_blocks(Problem(weight, Scheme(grid=name), InputStatistics(hessian), fisher=fisher)).dequantize()
        )
        blind = loss(fit_blocks(Problem(weight, Scheme(grid=name))).dequantize())
        assert ours < 0.7 * blind and 0.5 * expected < ours < 1.3 * expected, name
        if name in ("Q4_0", "Q5_0", "Q8_0"):
            kind = gguf.GGMLQuantizationType[name]
            assert blind < 1.1 * loss(torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind)))
    assert type_losses(["Q4_K"], weight[:, :64], hessian[:64, :64], fisher).isinf().all()


@given(st.integers(0, 999), st.floats(0.01, 3))
def test_the_types_are_the_best_for_the_size_that_a_price_gives(seed, price):
    random = np.random.default_rng(seed)
    sizes = [dict(zip("abc", random.integers(1, 30, 3).tolist(), strict=True)) for _ in range(4)]
    losses = [{kind: random.uniform(5, 50) / size for kind, size in own.items()} for own in sizes]

    def total(tables, chosen):
        return sum(table[kind] for table, kind in zip(tables, chosen, strict=True))

    best = min(
        itertools.product("abc", repeat=4), key=lambda chosen: total(losses, chosen) + price * total(sizes, chosen)
    )
    found = choose_types(sizes, losses, total(sizes, best))
    assert total(sizes, found) <= total(sizes, best) and total(losses, found) == pytest.approx(total(losses, best))
