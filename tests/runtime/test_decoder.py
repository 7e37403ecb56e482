"""The decoder that needs no torch: against transformers, and with drafts, shared prefixes and its own tokenizer."""

import ctypes
import json
import shutil
import subprocess
import sys
from contextlib import nullcontext
from unittest.mock import patch

import numpy as np
import pytest
import templates
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

import sparsexpert
from sparsexpert import SparsexpertError
from sparsexpert.data.prompts import PromptFormat
from sparsexpert.data.records import Chat, Message, ToolCall
from sparsexpert.data.tokens import Encoder
from sparsexpert.kernels.decoding import attention_function
from sparsexpert.models.loading import ModelSource
from sparsexpert.runtime import decoder as decoders
from sparsexpert.runtime.context import Context
from sparsexpert.runtime.decoder import Decoder
from sparsexpert.runtime.drafts import PromptLookup
from sparsexpert.runtime.engine import Engine, Request
from sparsexpert.runtime.sampling import Sampling
from sparsexpert.runtime.sources import StandaloneSource, open_for_engine, open_source
from sparsexpert.runtime.tokenizer import StandaloneTokenizer, tokenizer_config
from sparsexpert.settings.groups import ModelOptions

OPTIONS = ModelOptions(device="cpu", dtype="float32")
LLAMA3 = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 16}
MODELS = {
    **{family: (family, {}) for family in ("smollm3", "mistral", "qwen2", "qwen3")},
    "llama3": ("llama", {"rope_parameters": LLAMA3 | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}}),
    "yarn": ("llama", {"rope_parameters": tiny.YARN, "attention_bias": True, "mlp_bias": True}),
}


def packed(folder, family="llama", bits=16, **changes):
    base = tiny.save(folder / "base", family, tiny.CHATML, **changes)
    return sparsexpert.export(base, folder / "packed", bits=bits, dtype="bfloat16").out


def opened(folder, options=OPTIONS):
    source = open_source(folder, None, options)
    assert isinstance(source, StandaloneSource)
    return open_for_engine(source, options)


def answered(model, requests, batch_size=3, engine=None):
    engine = engine or Engine(model, [], batch_size)
    engine.waiting += requests
    while engine.waiting or engine.running:
        engine.step()
    return [request.tokens for request in requests]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return packed(tmp_path_factory.mktemp("tiles"), bits=4)


@pytest.fixture(scope="module")
def model(folder):
    return opened(folder, ModelOptions(device="cpu"))


@pytest.mark.parametrize("name", MODELS)
def test_each_request_gets_what_transformers_gives_in_float64(tmp_path, name):
    family, changes = MODELS[name]
    model = opened(packed(tmp_path, family, **changes))
    stock = tiny.stock(tmp_path / "base").bfloat16().double()
    stock.model.rotary_emb = type(stock.model.rotary_emb)(stock.config)
    prompts = [example.ids.tolist() for example in tiny.examples((1, 150, 9, 2))]
    requests = [Request(ids, Sampling(70, 1.0, seed=(0,), logprobs=0)) for ids in prompts]  # caches grow after 64
    for ids, request, tokens in zip(prompts, requests, answered(model, requests), strict=True):
        logprobs = stock(torch.tensor([ids + request.answer])).logits[0, len(ids) - 1 : -1].log_softmax(1)
        expected = logprobs[range(70), request.answer].tolist()
        assert [token.logprob for token in tokens] == pytest.approx(expected, abs=2e-4)


@pytest.mark.parametrize(("size", "dtype"), [(12, torch.float32), (64, torch.bfloat16)])
@pytest.mark.parametrize("count", [1, 8, 21])
def test_attention_equals_the_plain_one(size, dtype, count):
    query, cache, out = 3 * torch.randn(size), torch.randn(2, count, size).to(dtype), torch.empty(size)
    scores = torch.empty(count + 8)
    addresses = query.data_ptr(), cache[0].data_ptr(), cache[1].data_ptr(), count, scores.data_ptr(), out.data_ptr()
    ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 6)(attention_function(size, dtype.itemsize))(*addresses)
    keys, values = cache.double()
    torch.testing.assert_close(out.double(), (keys @ query.double() * np.log(2)).softmax(0) @ values, atol=2e-5, rtol=0)


@settings(max_examples=15)
@given(st.lists(st.integers(1, 70), min_size=1, max_size=3), st.sampled_from([1, 2]))
def test_logits_do_not_depend_on_the_tokens_that_share_a_pass(model, chunks, parts):
    ids = tiny.examples((sum(chunks),))[0].ids.tolist()
    alone, together = Context(ids), Context(ids)
    expected = [model.prefill(alone, 1) for _ in ids]
    with patch.object(decoders, "threads", lambda: nullcontext(parts)):
        for chunk in chunks:
            assert np.array_equal(model.prefill(together, chunk), expected[together.cached - 1])
        assert np.array_equal(model.verify([Context(ids[:1])], [ids[1:]])[0], expected)


@pytest.mark.parametrize("temperature", [0.0, 0.05])
def test_drafts_save_passes_and_change_no_answer(model, temperature):
    def run():
        request = Request([7, 8, 9] * 3, Sampling(150, temperature, seed=(0,), logprobs=2))
        with patch.object(Decoder, "verify", autospec=True, side_effect=Decoder.verify) as passes:
            return answered(model, [request], 1), passes.call_count

    with_drafts, fewer = run()
    with patch.object(PromptLookup, "draft", lambda *_: []):
        plain, passes = run()
    assert with_drafts == plain and len(plain[0]) == 150 and fewer < passes


def test_lookup_follows_the_longest_match_and_gives_up_where_it_fails():
    tokens = [1, 2, 3, 4, 5, 6, 7, 9, 4, 8, 1, 2, 3, 4]
    assert PromptLookup(tokens).draft(0.4, 9) == [5, 6] and PromptLookup(tokens).draft(0.4, 1) == [5]
    lookup, drafted = PromptLookup(tokens), []
    for new in range(100, 120):
        drafted.append(lookup.draft(0.4, 9))
        tokens += [new, 1, 2, 3, 4]
    assert drafted[0] and not drafted[-1]


def test_a_shared_prefix_is_prefilled_once_and_changes_no_answer(model):
    def requests():
        return [Request([*range(10, 60), last, 5], Sampling(4, logprobs=2)) for last in range(100, 106)]

    expected, engine = [answered(model, [request])[0] for request in requests()], Engine(model, [], 2)
    with patch.object(Decoder, "hidden_states", autospec=True, side_effect=Decoder.hidden_states) as passes:
        assert [
            *answered(model, requests()[:5], engine=engine),
            *answered(model, requests()[5:], engine=engine),
        ] == expected
    assert sorted(len(one.args[1]) for one in passes.call_args_list)[-2:] == [2, 52] and len(engine._kept) <= 2


WITHOUT_TORCH = """
import io, json, sys, threading, urllib.request
from sparsexpert.cli import main
from sparsexpert.settings.commands import ServeSettings
from sparsexpert.workflows.serve import open_server

model, rows, out = sys.argv[1:]
common, sys.stdin = [model, "--max-new-tokens=6", "--device=cpu"], io.StringIO("the dose\\n")
assert main(["generate", *common, "--prompt=the dose"]) == main(["chat", *common]) == 0
with open_server(model, None, ServeSettings(port=0, device="cpu")) as (server, run, url):
    (thread := threading.Thread(target=run)).start()
    body = {"model": "packed", "messages": [{"role": "user", "content": "the dose"}], "max_tokens": 6, "temperature": 0}
    request = urllib.request.Request(f"{url}/v1/chat/completions", json.dumps(body).encode())
    answer = json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"]
    server.should_exit = True
    thread.join()
assert main(["speed", *common, "--alone", "--prompt-tokens=8"]) == 0
assert main(["generate", *common, "--data", rows, "--out", out]) == 0
print(json.dumps([answer, sorted({"torch", "transformers", "multiprocessing.resource_tracker"} & set(sys.modules))]))
"""


def test_the_commands_import_neither_torch_nor_transformers_and_answer_as_with_them(folder, tmp_path):
    rows, out = tiny.write_rows(tmp_path / "rows.jsonl", ["the dose"]), tmp_path / "out.jsonl"
    expected = sparsexpert.generate(
        folder, "the dose", tokenizer=AutoTokenizer.from_pretrained(folder), max_new_tokens=6, device="cpu"
    )
    done = subprocess.run([sys.executable, "-c", WITHOUT_TORCH, folder, rows, out], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout.splitlines()[-1]) == [expected.text, []]
    assert json.loads(out.read_bytes())["completion"] == expected.text


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("config.json", "1e-06", "0.5"),
        ("generation_config.json", '"eos_token_id": 0', '"eos_token_id": 9'),
        ("chat_template.jinja", "assistant", "expert"),
        ("runtime.json", '"format_version":1', '"format_version":2'),
        ("runtime.json", "{", ""),
    ],
)
def test_after_an_edit_the_folders_own_files_count(folder, tmp_path, name, old, new):
    file = shutil.copytree(folder, tmp_path / "copy") / name
    file.write_text(file.read_text().replace(old, new))
    source = open_source(file.parent, None, OPTIONS)
    assert isinstance(source, ModelSource)
    assert open_for_engine(source, OPTIONS).config.epsilon == (0.5 if name == "config.json" else 1e-6)


@pytest.mark.parametrize("change", [{"heads": 8}, {"key_heads": 1}, {"frequencies": [1.0]}, {"has_head_norms": True}])
def test_constants_that_do_not_fit_the_weights_never_reach_a_kernel(folder, tmp_path, change):
    file = shutil.copytree(folder, tmp_path / "copy") / "runtime.json"
    content = json.loads(file.read_bytes())
    file.write_text(json.dumps(content | {"decoder": content["decoder"] | change}))
    with pytest.raises(SparsexpertError, match="export it again"):
        opened(file.parent)


def standalone(tokenizer, folder):
    tokenizer.backend_tokenizer.save(str(file := folder / "tokenizer.json"))
    return StandaloneTokenizer(file, tokenizer_config(tokenizer, file))


def test_every_published_template_gives_the_tokens_that_transformers_gives(tmp_path):
    question, tools = Message("user", "a </s> é<|im_end|>"), '[{"type": "function", "function": {"name": "é<"}}]'
    called = Message("assistant", "", tool_calls=(ToolCall("é<", '{"a": "é"}'),)), Message("tool", "5")
    chats = (
        Chat((Message("system", "s"), question, Message("assistant", "b", "c"), question)),
        Chat((question, *called), tools),
    )

    def prompt(encoder, chat):
        try:
            return encoder.generation_prompt(chat)
        except SparsexpertError as error:
            return str(error)

    for name in templates.NAMES[::3]:
        theirs = templates.tokenizer(name)
        encoders = [Encoder(one, 9999, PromptFormat(chat=True)) for one in (theirs, standalone(theirs, tmp_path))]
        for chat in chats:
            assert prompt(encoders[0], chat) == prompt(encoders[1], chat), name


def test_the_pipeline_is_the_one_that_transformers_builds_and_not_the_files(tmp_path):
    tiny.tokenizer().save_pretrained(tmp_path)
    file, config = tmp_path / "tokenizer.json", tmp_path / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_bytes()) | {"normalizer": {"type": "Lowercase"}}))
    config.write_text(json.dumps(json.loads(config.read_bytes()) | {"tokenizer_class": "GPT2Tokenizer"}))
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    ours = StandaloneTokenizer(file, tokenizer_config(theirs, file))
    assert ours("The Dose").input_ids == theirs("The Dose").input_ids != theirs("the dose").input_ids
