import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import PreTrainedTokenizerFast

from sparsexpert.errors import NotFiniteError
from sparsexpert.runtime import engine as engines
from sparsexpert.runtime.batching import BatchedModel
from sparsexpert.runtime.engine import Engine, Request
from sparsexpert.runtime.sampling import Sampling, choose_token, nucleus
from sparsexpert.runtime.text_stream import TextStream

LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 100.0,
    "original_max_position_embeddings": 12,
    "short_factor": [1.0] * 4,
    "long_factor": [3.0] * 4,
}


def finish(engine):
    while engine.waiting or engine.running:
        engine.step()


@pytest.mark.parametrize("family", [*tiny.CONFIGS, *tiny.MIXTURES, "long_rope"])
def test_each_request_in_a_batch_gets_what_the_plain_forward_pass_gives(family, monkeypatch):
    monkeypatch.setattr(engines, "PREFILL_TOKENS", 8)
    rope = {"rope_parameters": dict(LONG_ROPE), "original_max_position_embeddings": 12}
    model = tiny.model("phi3", **rope) if family == "long_rope" else tiny.model(family)
    prompts = [example.ids.tolist() for example in tiny.examples((1, 19, 3, 9, 2))]
    requests = [Request(ids, Sampling(9 - n, 1.0, seed=(n,), logprobs=0)) for n, ids in enumerate(prompts)]
    engine = Engine(BatchedModel(model), [], 3)
    engine.waiting += requests
    finish(engine)
    for number, (ids, request) in enumerate(zip(prompts, requests, strict=True)):
        assert (len(request.answer), request.finish) == (9 - number, "length")
        for place, token in enumerate(request.tokens):
            expected = model(torch.tensor([ids + request.answer[:place]])).logits[0, -1].log_softmax(0)[token.id]
            assert token.logprob == pytest.approx(float(expected), abs=1e-4)


def test_a_cancelled_request_frees_its_place_and_a_broken_model_is_refused():
    model = tiny.model()
    engine, requests = Engine(BatchedModel(model), [], 1), [Request([5], Sampling(50)) for _ in range(3)]
    engine.waiting += requests
    assert engine.step() == engine.step() == requests[:1]
    requests[0].cancel(), requests[1].cancel()
    assert engine.step() == requests[2:] and not requests[1].tokens
    model.model.norm.weight[0] = torch.nan
    finish(engine)
    with pytest.raises(NotFiniteError, match="float32"):
        _ = requests[2].answer


@given(st.integers(0, 99), st.floats(0, 0.999), st.sampled_from([3, 600, 2000]), st.sampled_from([0.1, 4]))
def test_the_nucleus_is_the_fewest_tokens_that_hold_enough(seed, top_p, size, spread):
    weights = np.exp(spread * np.random.default_rng(seed).normal(size=size))
    order = np.argsort(-weights)
    count = next(n for n in range(1, size + 1) if weights[order[:n]].sum() >= top_p * weights.sum())
    assert nucleus(weights, top_p).tolist() == order[:count].tolist()


def test_tokens_are_drawn_by_their_tempered_probability():
    logits, random = np.log(np.float32([0.2, 0.01, 0.7, 0.09])) / 2, np.random.default_rng(0)
    drawn = [choose_token(logits, Sampling(1, 0.5, 0.95), random).id for _ in range(4000)]
    np.testing.assert_allclose(np.bincount(drawn) / 4000, np.array([0.2, 0, 0.7, 0.09]) / 0.99, atol=0.02)
    assert 1 not in drawn


def test_without_a_nucleus_every_part_of_the_vocabulary_is_drawn_from():
    logits, random = np.full(600, -np.inf, np.float32), np.random.default_rng(0)
    logits[tokens := [0, 255, 256, 599]] = np.log(chances := [0.1, 0.3, 0.2, 0.4])
    counts = np.bincount([choose_token(logits, Sampling(1, 1.0), random).id for _ in range(4000)])
    np.testing.assert_allclose(counts[tokens] / 4000, chances, atol=0.02)
    assert counts[tokens].sum() == 4000


def byte_fallback():
    pieces = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b"]
    core = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, [], byte_fallback=True))
    core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    core.decoder = decoders.Sequence(steps)
    return PreTrainedTokenizerFast(tokenizer_object=core)


TOKENIZERS = [tiny.tokenizer(), byte_fallback()]
TEXTS = st.text("ab é語🙂", min_size=1, max_size=9)


@given(st.sampled_from(TOKENIZERS), TEXTS, st.integers(1, 30), TEXTS, st.lists(TEXTS, max_size=2))
def test_streamed_text_is_the_whole_text_up_to_the_first_stop_string(tokenizer, unit, repeats, tail, stops):
    text, before = unit * repeats + tail, tokenizer("é").input_ids
    ids, stream, found = tokenizer("é" + text).input_ids[len(before) :], TextStream(tokenizer, stops, before), ""
    for place, token in enumerate(ids, 1):
        found += "" if stream.stopped else stream.add(token, place == len(ids))
    hits = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
    assert found == (text[: min(hits)[1]] if hits else text) and stream.stopped == bool(hits)
