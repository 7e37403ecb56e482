"""The Triton kernels for packed matrices and for the trellis, against their plain references."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from accelerator import DEVICE, needs_gpu, needs_triton
from hypothesis import given, settings
from hypothesis import strategies as st
from packings import matrices

from sparsexpert.methods import tile_search, trellis
from sparsexpert.schemes.packed import pack_mixed, pack_plain
from sparsexpert.schemes.tile_kinds import TILE_KINDS
from sparsexpert.schemes.tiles import Axis, TileCodes

pytestmark = needs_triton
ON_GPU = DEVICE.type == "cuda"


def operand_of(packed, bias=None):
    from sparsexpert.kernels.gpu import GpuOperand

    return GpuOperand(packed, bias, device=DEVICE)


def random_tiles(kinds, outliers=40, device="cpu"):
    each, (bands, groups) = kinds.repeat_interleave(8, 0).repeat_interleave(64, 1), kinds.shape
    counts, sparse = torch.tensor([(len(k.levels) >> k.has_trellis, k.has_bitmap) for k in TILE_KINDS])[each].unbind(2)
    codes, positions = torch.randint(256, each.shape) % counts, torch.randint(each.numel(), (outliers,)).unique()
    axes = [Axis(*torch.randint(184, 200, (2, size)).byte().to(device)) for size in each.shape]
    parts = kinds, torch.randint(16, (8 * bands, groups)), codes * (codes & 1 | 1 - sparse)
    rest = positions.to(device), torch.randn(len(positions)).bfloat16().to(device)
    return TileCodes(*axes, *(part.byte().to(device) for part in parts), *rest)


def assert_product(operand, x, weight, tolerance):
    expected = x.double() @ weight.double().T
    error = (operand.times(x.to(DEVICE)).cpu() - expected).norm(dim=1) / expected.norm(dim=1)
    assert error.max() < tolerance


@settings(max_examples=100 if ON_GPU else 10)
@given(matrices(), st.sampled_from([1, 2, 11]), st.booleans())
def test_the_triton_kernels_equal_the_plain_product(case, tokens, biased):
    packed, weight = case
    x, bias = torch.randn(tokens, packed.columns), torch.randn(packed.rows) if biased else None
    operand, order = operand_of(packed, bias), torch.randperm(packed.rows)
    rows, slack = operand.rows(order[:4].to(DEVICE), torch.float32).cpu(), 1e-5 * (packed.kind == "mixed")
    torch.testing.assert_close(rows, weight[order[:4]].float(), atol=slack, rtol=slack)
    expected = x.double() @ weight.T + (bias if biased else 0)
    torch.testing.assert_close(operand.times(x.to(DEVICE)).cpu().double(), expected, atol=2e-5 + 100 * slack, rtol=1e-5)


def test_every_kind_and_runs_of_several_chunks_in_half_precision():
    packed = pack_mixed(random_tiles(torch.cat([torch.arange(len(TILE_KINDS)), torch.full((17,), 3)])[:, None], 600))
    assert_product(operand_of(packed), torch.randn(1, 64).half(), packed.unpack(), 5e-4)


@pytest.mark.slow
def test_the_kernels_compile_for_an_h100(tmp_path):
    """The interpreter takes code that the compiler refuses."""
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    script = Path(__file__).parents[1] / "compile_kernels.py"
    done = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and len(set(done.stdout.split())) == 10, done.stderr


@needs_gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-6), (torch.float16, 1e-3), (torch.bfloat16, 8e-3)])
@pytest.mark.parametrize("kind", ["mixed", "plain"])
def test_large_products_with_a_few_huge_inputs(kind, dtype, tolerance):
    packed = pack_mixed(random_tiles(torch.randint(len(TILE_KINDS), (300, 70)), 9000))
    if kind == "plain":
        packed = pack_plain(packed.unpack().bfloat16())
    operand, weight = operand_of(packed), packed.unpack()
    for tokens in (1, 2, 8, 9):
        x = torch.randn(tokens, packed.columns) / 64
        assert_product(operand, (x * torch.where(torch.rand_like(x) < 1e-3, 1000, 1)).to(dtype), weight, tolerance)
    x[0, 5] = torch.nan
    assert operand.times(x[:1].to(DEVICE, dtype)).isnan().any()


@needs_gpu
def test_packing_on_the_gpu_gives_the_same_bytes_and_a_matrix_takes_little_more_there():
    kinds, found = torch.tensor([1, 3, 5, 7])[torch.randint(4, (256, 64))], []
    for device in ("cpu", DEVICE):
        torch.manual_seed(0)
        found.append(pack_mixed(random_tiles(kinds, device=device)))
    assert torch.equal(found[0].values, found[1].values)
    before, operand = torch.cuda.memory_allocated(), operand_of(found[0])
    assert operand and 1 < (torch.cuda.memory_allocated() - before) / len(found[0].values) < 1.15


@pytest.mark.parametrize("sparsity", [0, 0.5] if ON_GPU else [0.2])
def test_the_triton_search_equals_the_one_in_torch(monkeypatch, sparsity):
    """Every kind and scale, with feedback and outliers. A near tie may send a few rows down another path."""
    from sparsexpert.kernels import gpu_trellis

    if not ON_GPU:  # the interpreter's time goes by programs
        monkeypatch.setattr(gpu_trellis, "ROWS", 128)
    rows = 9 * len(TILE_KINDS)
    x, costs, pruned = torch.randn(rows, 64) ** 3 / 3, 50 * torch.rand(rows, 64), torch.rand(rows, 64) < sparsity
    given = x, costs, pruned, torch.arange(rows) // 9, torch.randint(16, (rows,)), (torch.randn(3, 64, 64) / 20).triu(1)
    found = []
    for search in (lambda *own: gpu_trellis.viterbi_in_triton(*own[:2], *own[2]), trellis.viterbi_in_torch):
        monkeypatch.setattr(tile_search, "viterbi", search)
        found.append(tile_search.round_group(*(part.to(DEVICE) for part in given)))
    fast, plain = found
    same = (fast[0] == plain[0]).all(1)
    assert same.float().mean() > 0.95 and fast[1].any()
    torch.testing.assert_close(fast[2][same], plain[2][same], atol=1e-4, rtol=1e-4)
