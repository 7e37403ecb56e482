"""What differs on a GPU. These run on CUDA where there is one; elsewhere on the CPU, with Triton's interpreter."""

import pytest
import tiny
import torch
from accelerator import DEVICE, needs_gpu, needs_triton
from torch.utils._python_dispatch import TorchDispatchMode

import sparsexpert
from sparsexpert.calibration.accumulators import SecondMoment
from sparsexpert.calibration.checking import check_network
from sparsexpert.methods import refit, sparsegpt
from sparsexpert.methods.base import InputStatistics, Problem
from sparsexpert.methods.quantisation import fit_int8
from sparsexpert.models.loading import ModelSource
from sparsexpert.models.structure import Network
from sparsexpert.registry import METHODS
from sparsexpert.runtime import loading, two_of_four
from sparsexpert.runtime.batching import BatchedModel
from sparsexpert.runtime.context import Context
from sparsexpert.schemes.scheme import Scheme
from sparsexpert.settings.groups import Hardware


@needs_triton
@pytest.mark.parametrize(("family", "bits"), [("llama", 16), ("gpt2", 4)])
def test_a_packed_model_runs_in_triton(family, bits, notes, tmp_path):
    base = tiny.save(tmp_path / "base", family, num_hidden_layers=1)
    sparsexpert.prune(base, notes, tmp_path / "sparse", method="magnitude", dtype="bfloat16", no_eval=True)
    source = ModelSource(sparsexpert.export(tmp_path / "sparse", tmp_path / "packed", bits=bits).out)
    ours = source.assembled(torch.float32, loading.installer(DEVICE, triton=True)).to(DEVICE)
    plain = source.load(DEVICE, torch.float32).model
    for length in (1, 9):
        ids = tiny.examples([length])[0].ids[None].to(DEVICE)
        torch.testing.assert_close(ours(ids).logits, plain(ids).logits, atol=1e-4, rtol=1e-4)


class Waits(TorchDispatchMode):
    """Counts the operations for which a GPU's host must wait. Meta tensors take the paths that a GPU's do."""

    def __init__(self):
        super().__init__()
        self.count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            self.count += 1
            return True if args[0].dtype == torch.bool else 0
        return func(*args, **(kwargs or {}))  # whatever else needs the values fails on a meta tensor


def waits(solve, width):
    def meta(*shape):
        return torch.empty(shape, device="meta")

    with Waits() as counter:
        solve(
            meta(8, width),
            InputStatistics(meta(width, width)),
            meta(8, 1),
            meta(8, 8),
            meta(2, 8, width),
            meta(8, width),
        )
    return counter.count


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("sparsity", ["0.5", "2:4"])
def test_no_solver_loop_waits_for_the_device(method, sparsity, monkeypatch):
    monkeypatch.setattr(sparsegpt, "BLOCK", 16)

    def solve(weight, *statistics):
        tiny.solve(method, weight, sparsity, *statistics)

    monkeypatch.setattr(refit, "STEPS", 3)
    few = waits(solve, 16)
    monkeypatch.setattr(refit, "STEPS", 6)
    assert waits(solve, 48) == few <= 5


def test_the_quantising_loop_does_not_either():
    def solve(weight, inputs, *_):
        fit_int8(Problem(weight, Scheme(grid="int8"), inputs))

    assert 0 < waits(solve, 16) == waits(solve, 80)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("full", [True, False])
def test_statistics_are_float32_under_narrow_models(dtype, full):
    rows, hessian = (300 * tiny.correlated(2000, 24)).to(DEVICE, dtype), SecondMoment(24, full, DEVICE)
    for batch in rows.split(500):
        hessian.add(batch)
    total, expected = hessian.all_reduce(), rows.double().T @ rows.double()
    assert total.dtype == torch.float32 and expected.max() > torch.finfo(torch.float16).max
    torch.testing.assert_close(
        total.double(), expected if full else expected.diagonal(), rtol=0, atol=1e-5 * float(expected.max())
    )


@pytest.fixture(scope="module")
def two_four(tmp_path_factory, notes):
    base = tiny.save(tmp_path_factory.mktemp("wide") / "base", hidden_size=64, intermediate_size=128)
    options = {"method": "magnitude", "sparsity": "2:4", "only": ["mlp", "k_proj"], "no_eval": True}
    return ModelSource(sparsexpert.prune(base, notes, base.with_name("sparse"), **options).out)


def test_two_of_four_kernels_are_used_only_where_they_are_faster(two_four, base):
    def seconds(weight):
        return 1 if weight.dtype != torch.float64 else 0.5 if len(weight) == 128 else 2

    converted = two_of_four.use_where_faster(two_four.load(tiny.CPU, torch.float32), torch.Tensor.double, seconds)
    assert [name.split(".")[-1] for name in converted] == ["gate_proj", "up_proj"] * 2
    assert not two_of_four.use_where_faster(ModelSource(base).load(tiny.CPU, torch.float32), None, None)
    assert two_of_four._seconds(torch.ones(64, 64, device=DEVICE)) > 0


@needs_gpu
def test_two_of_four_kernels_compute_the_same(two_four):
    network, ids = two_four.load(DEVICE, torch.float16), tiny.examples()[0].ids[None].to(DEVICE)
    if not two_of_four.has_kernels(network):
        pytest.skip("this GPU has no 2:4 kernels")
    expected = loading.open_model(two_four, Hardware(dtype="float16"), only_to_run=False)(ids).logits
    assert two_of_four.use_where_faster(network, seconds=lambda weight: type(weight) is torch.Tensor)
    torch.testing.assert_close(network.model(ids).logits, expected, atol=0.05, rtol=0.05)
    batched, context = BatchedModel(network.model), Context(ids[0, :-1].tolist())
    batched.prefill(context, len(context.tokens))
    context.tokens.append(int(ids[0, -1]))
    assert batched.decode([context])[0] == pytest.approx(expected[0, -1].tolist(), abs=0.05, rel=0.05)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("verb", ["prune", "adapt"])
def test_narrow_types_on_the_device_agree_with_float32_on_the_cpu(tuned, notes, tmp_path, verb, dtype):
    ours, plain = (
        getattr(sparsexpert, verb)(tuned, notes, tmp_path / kind, device=device, dtype=kind, seq_len=32)
        for device, kind in ((str(DEVICE), dtype), ("cpu", "float32"))
    )
    assert ours.sparsity == 0.5 and ours.comparison.loss == pytest.approx(plain.comparison.loss, abs=0.03)


@needs_gpu
def test_compressing_on_the_gpu_agrees_with_the_cpu(tuned, notes, tmp_path):
    ours, plain = (
        sparsexpert.compress(tuned, notes, tmp_path / device, size="24kB", device=device, dtype="float32", seq_len=32)
        for device in ("cuda", "cpu")
    )
    assert ours.comparison.loss == pytest.approx(plain.comparison.loss, abs=0.02)


@needs_gpu
@pytest.mark.parametrize("family", [*tiny.CONFIGS, *tiny.MIXTURES, *tiny.CURRENT])
def test_rounding_on_the_gpu_stays_within_the_bound_of_the_check(family):
    check_network(Network(tiny.model(family).to(DEVICE)), replay=True)
