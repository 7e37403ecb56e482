import copy
import io
import json

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM, DynamicCache

import sparsexpert
from sparsexpert import SparsexpertError
from sparsexpert.cli import main
from sparsexpert.runtime import decoder
from sparsexpert.runtime.generation import continue_prompts
from sparsexpert.schemes.packed import Packed

PROMPT = tiny.examples((12,))[0].ids[None]
FUSED = {"llama", "smollm3", "qwen3", "qwen2_whole"}


def packed(folder, family="llama", bits=16, template=None, **changes):
    base = tiny.save(folder / "base", family, template, **changes)
    sparse = sparsexpert.prune(base, ["a b"], folder / "sparse", method="magnitude", no_eval=True, dtype="bfloat16")
    return sparse.out, sparsexpert.export(sparse.out, folder / "packed", bits=bits).out


def scores(model, ids=PROMPT, tokens=70, **options):
    output = model.generate(
        ids, max_new_tokens=tokens, eos_token_id=None, output_logits=True, return_dict_in_generate=True, **options
    )
    return torch.stack(output.logits)


@pytest.fixture
def fused_steps(monkeypatch):
    calls, forward = [], decoder.forward
    monkeypatch.setattr(decoder, "forward", lambda *arguments: calls.append(None) or forward(*arguments))
    return calls


@pytest.mark.parametrize(
    ("family", "bits"),
    [(name, 16) for name in (*tiny.CONFIGS, "qwen2_whole")] + list(zip(tiny.UNLIKE, (4, 8) * 3, strict=True)),
)
def test_a_packed_model_generates_what_the_unpacked_one_does(tmp_path, family, bits, fused_steps, monkeypatch):
    changes = {"use_sliding_window": False} if family == "qwen2_whole" else {}
    sparse, folder = packed(tmp_path, family.removesuffix("_whole"), bits, **changes)
    plain = sparsexpert.export(folder, tmp_path / "plain", format="hf", dtype="float32").out
    for before, after in zip(tiny.weights(sparse).values(), tiny.weights(plain).values(), strict=True):
        assert not after[before == 0].any() and (bits == 4 or after[before != 0].all())
    monkeypatch.delattr(Packed, "unpack")  # the runtime never makes a dense matrix
    model = sparsexpert.load(folder, dtype="float32")
    tokens = 70 if bits == 16 and family in FUSED else 8  # the fused decoder's cache grows after 64
    ours, expected = (scores(one, tokens=tokens) for one in (model, AutoModelForCausalLM.from_pretrained(plain)))
    torch.testing.assert_close(ours, expected, atol=2e-4 if bits > 4 else 0.03, rtol=1e-4)  # int8 activations
    assert len(fused_steps) == (tokens - 1) * (family in FUSED)


@pytest.mark.parametrize("family", ["mistral", "qwen2"])
def test_a_plain_cache_respects_the_sliding_window(tmp_path, family, fused_steps):
    sparse, folder = packed(tmp_path, family)
    models = sparsexpert.load(folder, dtype="float32"), AutoModelForCausalLM.from_pretrained(sparse, dtype="float32")
    ours, stock = (scores(model, PROMPT[:, :2], past_key_values=DynamicCache()) for model in models)
    torch.testing.assert_close(ours, stock, atol=2e-4, rtol=1e-4)
    assert len(fused_steps) == 69


def test_sixteen_bits_are_lossless_and_refuse_what_they_cannot_hold(tmp_path, base):
    sparse, folder = packed(tmp_path, tie_word_embeddings=False)
    plain = sparsexpert.export(folder, tmp_path / "plain", format="hf").out
    before, after = (AutoModelForCausalLM.from_pretrained(path).state_dict() for path in (sparse, plain))
    torch.testing.assert_close(after, before, atol=0, rtol=0)
    assert (plain / "tokenizer.json").read_bytes() == (sparse / "tokenizer.json").read_bytes()
    found = sparsexpert.inspect(folder)
    assert (found.sparsity, found.dtype, len(found.lineage)) == (0.5, "packed bfloat16", 2)
    first, second = sparsexpert.eval(sparse, folder, data=tiny.documents()).scores
    assert first.perplexity == second.perplexity
    with pytest.raises(SparsexpertError, match="--dtype bfloat16"):
        sparsexpert.export(base, tmp_path / "refused")
    assert sparsexpert.export(base, tmp_path / "rounded", dtype="bfloat16").sparsity == 0
    with pytest.raises(SparsexpertError, match="--format hf"):
        sparsexpert.load(folder).save_pretrained(tmp_path / "no")


@torch.no_grad()
def test_batches_padding_beams_copies_and_changed_caches(tmp_path, fused_steps):
    sparse, folder = packed(tmp_path, hidden_size=72, attention_bias=True, mlp_bias=True)
    ours, plain = copy.deepcopy(sparsexpert.load(folder, dtype="float32")), sparsexpert.load(sparse, dtype="float32")
    present = (torch.arange(12) > 2).long()[None]
    for ids, options in [(PROMPT.view(3, 4), {}), (PROMPT, {"attention_mask": present}), (PROMPT, {"num_beams": 2})]:
        torch.testing.assert_close(scores(ours, ids, **options), scores(plain, ids, **options), atol=2e-4, rtol=1e-4)
    assert not fused_steps

    def cropped(model):
        cache = model(PROMPT, use_cache=True)[1]
        model(PROMPT[:, :1], None, None, cache)
        cache.crop(-4)
        model(PROMPT[:, 2:4], None, None, cache)
        model(PROMPT[:, 5:6], None, None, cache)
        return model(PROMPT[:, 6:7], None, None, copy.deepcopy(cache)).logits

    torch.testing.assert_close(cropped(ours), cropped(plain), atol=2e-4, rtol=1e-4)
    narrow = sparsexpert.load(folder, dtype="bfloat16")
    torch.testing.assert_close(cropped(narrow).float(), cropped(plain), atol=0.15, rtol=0)
    assert len(fused_steps) == 6


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    return packed(tmp_path_factory.mktemp("talker"), template=tiny.CHATML)[1]


def test_generate_streams_and_answers_files(talker, tmp_path):
    options, pieces = {"max_new_tokens": 9, "dtype": "float32"}, []
    one = sparsexpert.generate(talker, "the dose", on_text=pieces.append, **options)
    assert "".join(pieces) == one.text != sparsexpert.generate(talker, "the dose", raw=True, **options).text
    chat = [{"role": "user", "content": "the dose"}]
    rows = [
        {"prompt": "the dose"},
        {"question": "a longer question"},
        {},
        {"messages": chat},
        {"question": "the dose", "answer": "x"},
    ]
    assert sparsexpert.generate(talker, data=iter(rows), out=tmp_path / "a.jsonl", **options).rows == 5
    answers = [json.loads(line)["completion"] for line in (tmp_path / "a.jsonl").read_bytes().splitlines()]
    assert [answer == one.text for answer in answers] == [True, False, False, True, True]
    assert sparsexpert.generate(talker, "the dose", temperature=2, top_p=1e-6, **options).text == one.text
    drawn = [sparsexpert.generate(talker, "a", temperature=1, seed=seed, **options).text for seed in (1, 1, 2)]
    assert drawn[0] == drawn[1] != drawn[2]
    with pytest.raises(SparsexpertError, match=r"row 2 has .* positions"):
        sparsexpert.generate(talker, data=["a", "@" * 2000], out=tmp_path / "b.jsonl")
    assert [file.name for file in tmp_path.iterdir()] == ["a.jsonl"]
    first = sparsexpert.generate(talker, data=["a", "@" * 2000], out=tmp_path / "b.jsonl", max_rows=1, **options)
    assert first.rows == 1 and "--max-rows" in first.notes[0]


def test_a_conversation_reuses_its_cache(tmp_path, base, monkeypatch, capsys):
    turns = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "#@#%", strict=True)]
    sparsexpert.adapt(base, [{"messages": turns}] * 200, tmp_path / "expert", sparsity=0.2, dtype="bfloat16")
    folder = sparsexpert.export(tmp_path / "expert", tmp_path / "packed").out
    conversation = sparsexpert.chat(folder)
    first, cache = conversation.reply("#"), conversation._generator._engine._kept[0].cache
    assert (first, conversation.reply("#")) == ("@", "%") and conversation._generator._engine._kept[0].cache is cache
    monkeypatch.setattr("sys.stdin", io.StringIO('#\n"""\n#\n"""\n/new\n#\n'))
    capsys.readouterr()
    assert main(["chat", str(folder)]) == 0 and capsys.readouterr().out == "@\n%\n@\n"
    with pytest.raises(SparsexpertError, match="no chat template"):
        sparsexpert.chat(base)


def test_speed_times_the_dense_model_too(talker, capsys):
    assert main(["speed", str(talker), "--prompt-tokens", "16", "--max-new-tokens", "4", "--json"]) == 0
    dense, ours = json.loads(capsys.readouterr().out)["models"]
    assert (
        dense["model"] == "dense, in transformers" and ours["bytes"] == (talker / "packed.safetensors").stat().st_size
    )
    assert min(one[kind] for one in (dense, ours) for kind in ("prefill", "decoding")) > 0


def test_generating_never_multiplies_the_head_row_by_row():
    model = tiny.model()
    with torch.profiler.profile(record_shapes=True) as profile:
        continue_prompts(model, [[5, 6, 7], [8, 9, 10]], 2, [0])
    with_head = {
        event.name for event in profile.events() if [32, tiny.VOCABULARY] in (s[-2:] for s in event.input_shapes)
    }
    assert "aten::mm" in with_head and "aten::bmm" not in with_head and not model.lm_head.weight.requires_grad
