"""The decoding step as a CUDA graph, and its kernels."""

import pytest
import tiny
import torch
from accelerator import DEVICE, needs_gpu, needs_triton
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.models.llama.modeling_llama import LlamaRMSNorm, apply_rotary_pos_emb

import sparsexpert
from sparsexpert.models.structure import Network
from sparsexpert.runtime import engine as engines
from sparsexpert.runtime import static_cache
from sparsexpert.runtime.batching import BatchedModel, can_capture
from sparsexpert.runtime.engine import Engine, Request
from sparsexpert.runtime.sampling import Sampling

pytestmark = needs_triton
GRAPHED = *tiny.CONFIGS, "granite", "olmo3", "ministral3"


def states(heads, tokens, size):
    return torch.randn(1, tokens, heads, size, device=DEVICE).transpose(1, 2)


def test_the_norm_and_the_rotation_are_llamas():
    from sparsexpert.kernels.gpu_decoding import rms_norm, rotate

    query, key, norm = states(2, 2, 12), states(1, 2, 12), LlamaRMSNorm(12, 0.1).to(DEVICE).requires_grad_(False)
    torch.testing.assert_close(rms_norm(norm.weight.normal_(), 0.1, query), norm(query))
    cos, sin = torch.randn(2, 1, 2, 12, device=DEVICE)
    torch.testing.assert_close(rotate(query, key, cos, sin), apply_rotary_pos_emb(query, key, cos, sin))


@pytest.mark.parametrize(("cached", "window", "cap"), [(600, 2**30, 0.0), (9, 4, 2.0)])
def test_attention_reads_and_extends_the_cache(cached, window, cap):
    from sparsexpert.kernels.gpu_decoding import attend

    query, key, value = states(2, 1, 12), states(1, 1, 12), states(1, 1, 12)
    cache = torch.randn(2, 2, 1, cached + 3, 12, device=DEVICE)
    expected, row = cache.clone(), torch.tensor([[cached, cached + 3, cache.data_ptr()]], device=DEVICE)
    expected[1, :, 0, cached] = torch.cat([key, value]).flatten(1)
    keys, values = expected[1, :, :, : cached + 1][:, :, -window:]
    scores = query @ keys.mT * 0.3
    plain = ((scores / cap).tanh() * cap if cap else scores).softmax(-1) @ values
    torch.testing.assert_close(attend(query, key, value, row, 1, 0.3, window, cap), plain.transpose(1, 2))
    assert torch.equal(cache, expected)


class NoHost(TorchDispatchMode):
    """Refuses what a capture would: reading a value, or copying one from the host."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func.overloadpacket.__name__ not in ("_local_scalar_dense", "nonzero", "equal", "lift_fresh")
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("family", GRAPHED)
def test_a_step_needs_nothing_of_the_host(family, monkeypatch):
    from sparsexpert.kernels import gpu_decoding
    from sparsexpert.runtime.cuda_graph import run_step

    monkeypatch.setattr(gpu_decoding, "launch", lambda *_, **__: None)
    network, inputs = tiny.network(family), torch.zeros(10, dtype=torch.long)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with NoHost():
        assert run_step(network, inputs).shape == (2, tiny.VOCABULARY)


def assert_answers_as(model, plain, monkeypatch, batch_size=3):
    """Requests come and go, their caches are moved as they grow, and a second turn takes one over."""
    monkeypatch.setattr(engines, "PREFILL_TOKENS", 8)
    monkeypatch.setattr(static_cache, "_ROOM", 2)
    prompts = [example.ids.tolist() for example in tiny.examples((1, 19, 3, 9, 2) * (batch_size // 3))]
    requests = [Request(ids, Sampling(9 - n % 5, 1.0, seed=(n,), logprobs=0)) for n, ids in enumerate(prompts)]
    engine = Engine(BatchedModel(model), [], batch_size, conversation=True)
    engine.waiting += requests
    while engine.waiting or engine.running:
        engine.step()
    kept = engine._kept[-1]
    prompts.append([*kept.tokens, 5, 6])
    requests.append(Request(prompts[-1], Sampling(3, logprobs=0)))
    engine.waiting.append(requests[-1])
    while engine.waiting or engine.running:
        engine.step()
    for ids, request in zip(prompts, requests, strict=True):
        logits = plain(torch.tensor([ids + request.answer[:-1]], device=DEVICE)).logits[0, len(ids) - 1 :]
        expected = logits.log_softmax(1)[range(len(logits)), request.answer].tolist()
        assert [token.logprob for token in request.tokens] == pytest.approx(expected, abs=2e-4)
    assert (engine._kept[-1].cache is kept.cache) == Network(model).family.packs  # a recurrent state is made anew
    assert isinstance(kept.cache, static_cache.StaticCache) == can_capture(Network(model))


@needs_gpu
@pytest.mark.parametrize("family", [*GRAPHED, "mixtral", "qwen3_5"])
def test_the_graph_gives_what_the_plain_forward_pass_does(family, monkeypatch):
    model = tiny.model(family).to(DEVICE)
    assert can_capture(Network(model)) == (family in GRAPHED)
    assert_answers_as(model, model, monkeypatch)


@needs_gpu
@pytest.mark.parametrize(("family", "bits"), [("llama", 4), ("gemma2", 8), ("mixtral", 4)])
def test_so_it_does_for_a_packed_model_and_more_sequences_than_the_kernel_takes(family, bits, tmp_path, monkeypatch):
    packed = sparsexpert.export(tiny.save(tmp_path / "base", family), tmp_path / "packed", bits=bits).out
    plain = tiny.stock(sparsexpert.export(packed, tmp_path / "plain", format="hf", dtype="float32").out).to(DEVICE)
    plain.set_attn_implementation("eager")
    assert_answers_as(sparsexpert.load(packed, dtype="float32"), plain, monkeypatch, 12)
