"""GGUF files in the real llama.cpp."""

import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
import tiny
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaTokenizer

import sparsexpert
from sparsexpert import SparsexpertError

TEXT = "The  patient's dose: 1234 mg,\n\nfièvre 病 " + " ".join(tiny.documents(count=12))
SCALED = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


def llama_cpp(tool, folder, *arguments, text=True):
    if not shutil.which(f"llama-{tool}") and not os.environ.get("CI"):
        pytest.skip("needs llama.cpp on the PATH")
    (folder / "text").write_text(TEXT, encoding="utf-8")
    command = [f"llama-{tool}", "-m", folder / "model.gguf", *["-f", folder / "text"] * text, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stderr[-2000:]
    return done


def assert_same_tokens(base, out):
    ids = AutoTokenizer.from_pretrained(base)(TEXT).input_ids
    assert json.loads(llama_cpp("tokenize", out, "--ids").stdout) == ids
    return ids


@pytest.mark.parametrize(
    ("family", "bits", "changes"),
    [
        ("llama", 16, {}),
        ("llama", 8, {"rope_parameters": SCALED, "attention_bias": True}),
        ("mistral", 16, {"sliding_window": None}),
        ("qwen2", 8, {"use_sliding_window": False}),
        ("qwen3", 16, {"head_dim": 32}),
    ],
)
def test_tokens_and_perplexity_agree(tmp_path, out, family, bits, changes):
    base = tiny.save(tmp_path / "base", family, hidden_size=64, **changes)
    sparsexpert.export(base, out, format="gguf", bits=bits)
    assert_same_perplexity(AutoModelForCausalLM.from_pretrained(base), assert_same_tokens(base, out), out)
    torch.testing.assert_close(
        tiny.weights(sparsexpert.export(out, tmp_path / "back", format="hf").out), tiny.weights(base), atol=3e-3, rtol=0
    )


FOUR = {"num_hidden_layers": 4, "layer_types": ["sliding_attention"] * 3 + ["full_attention"]}
GEMMA3 = {"num_hidden_layers": 6, "layer_types": ["sliding_attention"] * 5 + ["full_attention"]}
GEMMA3 |= {"query_pre_attn_scalar": 12, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
LONG = {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
LONG |= {"short_factor": [1.0, 3.0], "long_factor": [2.0, 9.0]}
LLAMA4 = {"num_hidden_layers": 4, "no_rope_layer_interval": 4, "attention_chunk_size": 8192, "floor_scale": 8192}
OSS = {"head_dim": 16, "rope_parameters": tiny.YARN}  # llama.cpp always rounds where YaRN's ramp begins and ends
ARCHITECTURES = [
    ("gemma3", GEMMA3),
    ("phi3", {"sliding_window": None, "rope_parameters": LONG, "original_max_position_embeddings": 512}),
    ("gpt_neox", {}),
    ("gpt2", {"scale_attn_by_inverse_layer_idx": False}),
    ("qwen3_5_vl", {}),
    ("qwen3_5_moe", {}),
    ("gemma4_vl", {}),
    ("gemma4_moe", {}),
    ("lfm2", {}),
    ("lfm2_moe", {}),
    ("granite", {}),
    ("granite_hybrid", {}),
    ("granite_hybrid", {"num_local_experts": 0, "position_embedding_type": "rope"}),
    ("olmo3", FOUR | {"rope_scaling": tiny.YARN | {"rope_theta": 5e5}}),
    ("ministral3_vl", {}),
    ("llama4", LLAMA4 | {"rope_parameters": SCALED}),
    ("gpt_oss", OSS),
    ("nemotron_h", {}),
    ("nemotron_h_moe", {}),
]


def assert_same_logits(model, out, tolerance):
    prompt, folder = TEXT[40:160], out.with_name("logits")
    llama_cpp(
        "debug", out, "-p", prompt, "-c", 256, "-t", 1, "--save-logits", "--logits-output-dir", folder, text=False
    )
    theirs = torch.from_numpy(np.fromfile(folder / "llamacpp-model.bin", np.float32)).log_softmax(0)
    ours = model(input_ids=torch.tensor([tiny.tokenizer()(prompt).input_ids])).logits[0, -1].log_softmax(0)
    assert (ours - theirs).std() < tolerance * ours.std()


@pytest.mark.parametrize(("family", "changes"), ARCHITECTURES, ids=[family for family, _ in ARCHITECTURES])
def test_llama_cpp_computes_each_architecture_and_we_read_it_back(tmp_path, out, family, changes):
    base = tiny.save(tmp_path / "base", family, **changes)
    sparsexpert.export(base, out, format="gguf")
    assert_same_logits(model := tiny.stock(base), out, 0.02)
    ids = tiny.examples()[0].ids[None]
    back, own = (one(input_ids=ids).logits.detach() for one in (sparsexpert.load(out, dtype="float32"), model))
    assert (back - own).norm(dim=2).median() < 0.01 * own.norm(dim=2).median()


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3_5", {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "linear_num_value_heads": 8}),
        ("gpt_oss", OSS | {"intermediate_size": 32}),
        ("gemma4", {}),
    ],
)
def test_quantised_columns_experts_and_embeddings_find_their_places(tmp_path, notes, out, family, changes):
    base = tiny.save(tmp_path / "base", family, **changes)
    result = sparsexpert.compress(
        base, notes, out, size="13bits", format="gguf", seq_len=16, calib_tokens=256, no_eval=True
    )
    assert result.bytes <= tiny.model(family, **changes).num_parameters() * 13 / 8 and tiny.kl(out, base) < 0.05
    assert_same_logits(sparsexpert.load(out, dtype="float32").requires_grad_(False), out, 0.15)


def assert_same_perplexity(model, ids, out):
    rows = torch.tensor(ids).unfold(0, 64, 64)
    log_p = model(rows).logits[:, 32:-1].log_softmax(-1)  # it scores second halves
    ours = float((-log_p.gather(2, rows[:, 33:, None]).mean()).exp().detach())
    # llama.cpp logs from a thread of its own, and now and then exits before the last line is out.
    runs = (llama_cpp("perplexity", out, "-c", 64, "-b", 64, "-t", 1) for _ in range(30))
    found = next(filter(None, (re.search(r"PPL = ([\d.]+)", run.stdout + run.stderr) for run in runs)))
    assert float(found[1]) == pytest.approx(ours, rel=0.01)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Its MLP's output has a width that 256 divides, and its other matrices do not."""
    model = tiny.model(hidden_size=64, intermediate_size=512, vocab_size=tiny.VOCABULARY)
    for block, scale in zip(model.model.layers, (0.1, 0.02), strict=True):
        block.mlp.down_proj.weight *= scale
    model.save_pretrained(folder := tmp_path_factory.mktemp("wide") / "base")
    tiny.tokenizer(template=tiny.CHATML).save_pretrained(folder)
    return folder


def test_a_size_is_met_with_llama_cpps_types_and_scored_from_the_file(wide, notes, out):
    result = sparsexpert.compress(wide, notes, out, size="175kB", format="gguf")
    assert 172_000 < result.bytes == (out / "model.gguf").stat().st_size <= 175_000
    kinds = set(sparsexpert.inspect(out).dtype.removeprefix("gguf ").split(", "))
    assert len(kinds) > 3 and kinds & {"Q2_K", "Q3_K", "IQ4_XS", "Q4_K"} and result.comparison.loss < 0.05
    assert_same_perplexity(sparsexpert.load(out, dtype="float32"), assert_same_tokens(wide, out), out)
    assert "ollama create" in (out / "README.md").read_text()


def test_a_size_out_of_reach_names_the_ways_to_it(wide, notes, out):
    with pytest.raises(SparsexpertError, match=r"in gguf; the least .* --format packed reaches it") as refusal:
        sparsexpert.compress(wide, notes, out, size="120kB", format="gguf")
    pattern, size = re.search(r"--sparsity (\S+) it is (\w+\.?\w*)", str(refusal.value)).groups()
    assert (
        sparsexpert.compress(wide, notes, out, size=size, sparsity=pattern, format="gguf", no_eval=True).bytes
        <= 120_000
    )
    for options in ({"size": "1MB", "sparsity": 0.5}, {"bits": 4}, {}, {"size": "1MB", "recipe": "efficientxpert"}):
        with pytest.raises(SparsexpertError, match=r"save nothing|--size"):
            sparsexpert.adapt(wide, notes, out, format="gguf", **options)


def test_a_store_builds_one_and_adapt_trains_its_scales(wide, notes, out, tmp_path):
    sparsexpert.domains.add(tmp_path / "store", "health", notes, model=wide)
    assert sparsexpert.domains.build(tmp_path / "store", out, size="200kB", format="gguf").bytes <= 200_000
    assert tiny.kl(out, wide) < 0.02
    pairs = [{"prompt": text[:40], "completion": text[40:60]} for text in tiny.documents(count=60)]
    result = sparsexpert.adapt(wide, pairs, out, size="170kB", format="gguf", epochs=1, overwrite=True)
    assert result.bytes <= 170_000 and len(result.phases) == 2 and result.comparison.loss < 0.05


def test_a_sentencepiece_vocabulary(tmp_path, out):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.Metaspace()
    core.train_from_iterator(tiny.documents(), trainers.BpeTrainer(vocab_size=100, show_progress=False))
    learnt = json.loads(core.to_str())["model"]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *learnt["vocab"]]
    tiny.model(vocab_size=len(tokens)).save_pretrained(tmp_path / "base")
    vocabulary = {token: index for index, token in enumerate(tokens)}
    LlamaTokenizer(vocabulary, list(map(tuple, learnt["merges"])), add_bos_token=True).save_pretrained(
        tmp_path / "base"
    )
    sparsexpert.export(tmp_path / "base", out, format="gguf")
    assert assert_same_tokens(tmp_path / "base", out)[0] == 1


def test_the_modelfile_has_the_training_template_and_stops(tmp_path, base, out):
    sparsexpert.export(tiny.save(tmp_path / "chat", template=tiny.CHATML), out, format="gguf")
    text = (out / "Modelfile").read_text()
    assert "{{ if $.System }}<|im_start|>system\n{{ $.System }}<|im_end|>\n<|im_start|>user\n{{ else }}" in text
    assert '"assistant" }}<|im_end|>\n<|im_start|>assistant\n{{ .Content }}<|im_end|>\n<|im_start|>user\n' in text
    assert text.endswith('PARAMETER stop "</s>"\nPARAMETER stop "<|im_end|>"\n')
    columns = {"template": r'{{"""{q}\nA:', "completion_column": "a", "epochs": 1}
    sparsexpert.adapt(base, [{"q": "2+2", "a": "4"}], tmp_path / "plain", **columns)
    sparsexpert.export(tmp_path / "plain", out, format="gguf", overwrite=True)
    quoted = "{{ printf `%c` 123 }}" + 3 * "{{ printf `%c` 34 }}"
    assert f'TEMPLATE """{quoted}{{{{ .Prompt }}}}\nA:"""' in (out / "Modelfile").read_text()


def test_what_llama_cpp_would_get_wrong_is_refused(tmp_path, out):
    yarn = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 2.0}
    for base in (
        tiny.save(tmp_path / "a", "opt"),
        tiny.save(tmp_path / "c", "gpt2"),
        tiny.save(tmp_path / "b", rope_parameters=yarn),
    ):
        with pytest.raises(SparsexpertError, match="--format packed"):
            sparsexpert.export(base, out, format="gguf")
    assert not out.exists()
