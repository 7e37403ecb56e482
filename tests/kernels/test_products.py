import copy
import os
import platform
import subprocess
import sys
from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from packings import by_the_definition, plain_matrices, tile_codes

from sparsexpert.kernels import cpu_matrix, emitter
from sparsexpert.kernels.cpu import CpuOperand
from sparsexpert.schemes.packed import pack_mixed, pack_plain

PATHS = {"AVX2": ("haswell", "+avx2,+fma"), "portable": ("generic", "")}


@given(plain_matrices())
def test_unpacking_is_exact(case):
    packed, weight = case
    assert torch.equal(packed.unpack().double(), weight)


@given(plain_matrices(), st.sampled_from([1, 3, 11]), st.booleans())
def test_kernels_equal_the_plain_product(case, tokens, biased):
    packed, weight = case
    x, bias = torch.randn(tokens, packed.columns), torch.randn(packed.rows) if biased else None
    operand, order = copy.deepcopy(CpuOperand(packed, bias)), torch.randperm(packed.rows)
    for dtype in (torch.float32, torch.bfloat16):
        assert torch.equal(operand.rows(order, dtype), weight[order].float().to(dtype))
    torch.testing.assert_close(
        operand.times(x).double(), x.double() @ weight.T + (bias if biased else 0), atol=2e-5, rtol=1e-5
    )
    assert emitter.path() == os.environ.get("EXPECTED_PATH", emitter.path())


@given(tile_codes())
def test_tiles_unpack_to_what_was_packed(tiles):
    packed = pack_mixed(tiles)
    assert torch.equal(packed.unpack(), tiles.dequantize()) and len(packed.values) == tiles.nbytes()
    torch.testing.assert_close(packed.unpack().double(), by_the_definition(tiles), atol=1e-5, rtol=1e-5)


@given(tile_codes(), st.sampled_from([1, 3, 11]), st.booleans(), st.sampled_from([1, 5]))
def test_tile_kernels_equal_the_plain_product(tiles, tokens, biased, parts):
    """Inputs that are whole numbers once scaled, with 127 in each group, lose nothing as int8."""
    weight, columns = by_the_definition(tiles), tiles.columns
    x = torch.randint(-127, 128, (tokens, weight.shape[1])).float()
    x[0], x[:, columns.order[::64]] = -127, 127
    x, bias = x / columns.scales / 127, torch.randn(len(weight)) if biased else None
    operand, order = copy.deepcopy(CpuOperand(pack_mixed(tiles), bias)), torch.randperm(len(weight))
    torch.testing.assert_close(operand.rows(order, torch.float32).double(), weight[order], atol=1e-5, rtol=1e-5)
    with (
        patch.object(cpu_matrix, "threads", lambda: nullcontext(parts)),
        patch.object(CpuOperand, "unpacked_at_once", 1),
    ):
        found = operand.times(x).double()
    torch.testing.assert_close(found, x.double() @ weight.T + (bias if biased else 0), atol=2e-2, rtol=1e-4)
    x[0, 0] = torch.nan
    assert operand.times(x)[0].isnan().any() or not weight[:, 0].any()


@pytest.mark.parametrize("path", ["AVX2", pytest.param("portable", marks=pytest.mark.slow)])
def test_the_other_paths(path):
    """Numba is told that it has an older CPU, so the code can use nothing newer."""
    if path == "AVX2" and (emitter.path() == "portable" or platform.machine() not in ("x86_64", "AMD64")):
        pytest.skip("this CPU has no AVX2")
    if path == emitter.path():
        pytest.skip("the other tests run this CPU's own path")
    name, features = PATHS[path]
    environment = os.environ | {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features, "EXPECTED_PATH": path}
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "kernels_equal"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_tiles_and_threads(monkeypatch):
    monkeypatch.setattr(CpuOperand, "unpacked_at_once", 1)
    weight, x, bias = torch.randn(151, 70).bfloat16().relu(), torch.randn(9, 70), torch.randn(151)
    operand = CpuOperand(pack_plain(weight), bias)
    torch.testing.assert_close(operand.times(x), x @ weight.float().T + bias)
    monkeypatch.setattr(cpu_matrix, "threads", lambda: nullcontext(7))
    torch.testing.assert_close(operand.times(x[:2]), x[:2] @ weight.float().T + bias)
    torch.testing.assert_close(operand.times(x), x @ weight.float().T + bias)


def test_bad_calls_never_reach_a_kernel():
    operand = CpuOperand(pack_plain(torch.ones(3, 5).bfloat16()))
    for row in (-1, 3):
        with pytest.raises(IndexError):
            operand.rows(torch.tensor([row]), torch.float32)
    with pytest.raises(ValueError, match="6 columns"):
        operand.times(torch.ones(1, 6))
