"""Reading and writing checkpoints, working a block at a time, and planning for it."""

import json
import shutil

import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import sparsexpert
from sparsexpert import SparsexpertError, domains
from sparsexpert.cli import main
from sparsexpert.models import saving
from sparsexpert.models.loading import ModelSource
from sparsexpert.models.offloading import Offloader
from sparsexpert.planning import demands, plans
from sparsexpert.registry import METHODS

EVERY_FAMILY = tiny.CONFIGS | tiny.MIXTURES
IDS = tiny.examples()[0].ids[None]


def logits(model):
    return model(IDS).logits


def parameters(network):
    return dict(network.each_parameter())


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_shards_are_read_and_written_as_transformers_does(family, tmp_path, monkeypatch):
    tiny.model(family).save_pretrained(tmp_path / "base", max_shard_size="30KB")
    tiny.tokenizer().save_pretrained(tmp_path / "base")
    expected = logits(AutoModelForCausalLM.from_pretrained(tmp_path / "base"))
    source = ModelSource(tmp_path / "base")
    offload = source.load(tiny.CPU, torch.float32, offload=True)
    with offload.offloaded():
        assert torch.equal(logits(offload.model), expected)
    assert torch.equal(logits(source.load(tiny.CPU, torch.float32).model), expected)
    monkeypatch.setattr(saving, "SHARD_BYTES", 50_000)
    live = {"model": tiny.model(family), "tokenizer": tiny.tokenizer()}
    for name, given in {"copy": {"model": tmp_path / "base"}, "live": live}.items():
        out = sparsexpert.export(out=tmp_path / name, format="hf", **given).out
        model, report = AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
        assert torch.equal(logits(model), expected) and not any(report.values())
        assert len(list(out.glob("model-*.safetensors"))) > 1
    names = [json.loads((tmp_path / n / saving.INDEX).read_text())["weight_map"].keys() for n in ("base", "copy")]
    assert names[0] == names[1]


@pytest.mark.parametrize(
    ("family", "old", "new"),
    [("gpt2", "transformer.", ""), ("opt", "model.", ""), ("gemma3", "language_model.", "language_model.model.")],
)
def test_the_names_in_published_checkpoints_are_understood(family, old, new, tmp_path):
    file = tiny.save(tmp_path, family) / "model.safetensors"
    save_file({name.replace(old, new): tensor.clone() for name, tensor in load_file(file).items()}, file)
    torch.testing.assert_close(logits(sparsexpert.load(tmp_path, dtype="float32")), logits(tiny.model(family)))


def test_a_head_that_was_saved_apart_stays_apart_whatever_the_config_says(base, tmp_path):
    file = shutil.copytree(base, tmp_path / "base") / "model.safetensors"
    head = torch.randn(tiny.VOCABULARY, 32)
    save_file({name: tensor.clone() for name, tensor in load_file(file).items()} | {"lm_head.weight": head}, file)
    model = sparsexpert.load(sparsexpert.export(file.parent, tmp_path / "copy", format="hf").out, dtype="float32")
    assert torch.equal(model.lm_head.weight, head) and not torch.equal(model.model.embed_tokens.weight, head)


@pytest.mark.parametrize(
    ("family", "method", "sparsity"),
    [(family, "refit", "0.5") for family in EVERY_FAMILY]
    + [("llama", method, "2:4") for method in METHODS]
    + [("gpt2", "refit", "width:25%")],
)
def test_a_block_at_a_time_gives_the_same_weights(family, method, sparsity):
    source, results = ModelSource(tiny.model(family), tiny.tokenizer()), []
    for offload in (False, True):
        network = source.load(tiny.CPU, torch.bfloat16, offload)
        notes = tiny.prune(network, method, tiny.examples(), sparsity=sparsity)
        results.append((notes, parameters(network)))
    assert results[0][0] == results[1][0]
    torch.testing.assert_close(results[0][1], results[1][1], rtol=0, atol=0)


def test_no_command_that_streams_holds_two_blocks(notes, tmp_path, monkeypatch):
    base, fill, most = tiny.save(tmp_path / "base", num_hidden_layers=4), Offloader.fill, []

    def counting(offloader, some):
        fill(offloader, some)
        most.append(sum(next(iter(block.values())).is_contiguous() for block in offloader._blocks))

    monkeypatch.setattr(Offloader, "fill", counting)
    sparse = sparsexpert.prune(base, notes, tmp_path / "a", stream=True, keep_general=0.1, dtype="bfloat16", seq_len=8)
    sparsexpert.prune(base, notes, tmp_path / "b", no_eval=True)
    domains.build(domains.add(tmp_path / "store", "health", notes, model=base).store, tmp_path / "c")
    packed = sparsexpert.export(sparse.out, tmp_path / "d", bits=4, data=notes, no_eval=True).out
    sparsexpert.export(packed, tmp_path / "e", format="hf")
    sparsexpert.export(sparse.out, tmp_path / "f", format="gguf")
    assert 0.5 <= sparsexpert.inspect(packed).sparsity < 0.51 and max(most) == 1


def test_a_model_that_does_not_fit_is_streamed_unasked_and_scores_the_same(base, notes, tmp_path, monkeypatch):
    whole = sparsexpert.prune(base, notes, tmp_path / "whole", seq_len=32)
    task = {"data": [{"prompt": "the dose", "completion": "of"}], "task": "generation", "max_new_tokens": 3}
    scored = sparsexpert.eval(whole.out, **task)
    monkeypatch.setattr(demands, "_COMFORTABLE", 0)
    streamed = sparsexpert.prune(base, notes, tmp_path / "streamed", seq_len=32)
    assert (whole.out / "model.safetensors").read_bytes() == (streamed.out / "model.safetensors").read_bytes()
    assert whole.comparison.loss == streamed.comparison.loss and whole.samples and not streamed.samples
    assert "a block at a time" in streamed.notes[0] and sparsexpert.eval(whole.out, **task) == scored


def test_a_dry_run_needs_no_weights_and_writes_nothing(notes, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(plans, "free_memory", lambda device: 40 * 10**9)
    monkeypatch.setattr(plans.psutil, "swap_memory", lambda: type("Swap", (), {"free": 0}))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: type("Usage", (), {"free": 10**12}))
    model, shape = tmp_path / "model", {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64}
    type(tiny.model().config)(**shape, num_hidden_layers=80, num_key_value_heads=8, dtype="bfloat16").save_pretrained(
        model
    )
    tiny.tokenizer().save_pretrained(model)
    options = {"dtype": "bfloat16", "device": "cpu", "dry_run": True}
    plan = sparsexpert.prune(model, notes, tmp_path / "out", **options)
    assert plan.streams and not plan.refusal and 10e9 < plan.memory < 40e9 and plan.disk > 2 * 137e9
    assert sparsexpert.prune(model, notes, tmp_path / "out", method="wanda", **options).memory < plan.memory / 2
    assert "torchrun" in sparsexpert.adapt(model, notes, tmp_path / "out", **options).refusal
    assert main(["export", str(model), "--out", str(tmp_path / "out"), "--dry-run"]) == 0
    assert "Needed, GB" in capsys.readouterr().out
    monkeypatch.setattr(plans, "free_memory", lambda device: 15 * 10**9)
    with pytest.raises(SparsexpertError, match=r"GB of memory.*--method wanda"):
        sparsexpert.prune(model, notes, tmp_path / "out", dtype="bfloat16", device="cpu")
    assert list(tmp_path.iterdir()) == [model]


def test_a_refusal_names_the_calibration_budget_when_that_is_the_cause(tmp_path, monkeypatch):
    base, text = tiny.save(tmp_path / "base", hidden_size=256), tiny.documents(count=6000)
    small, large = (
        sparsexpert.prune(base, text, tmp_path / "out", calib_tokens=n, no_eval=True, device="cpu", dry_run=True)
        for n in (1000, 10**6)
    )
    assert large.disk > small.disk
    monkeypatch.setattr(plans.psutil, "swap_memory", lambda: type("Swap", (), {"free": 0}))
    monkeypatch.setattr(plans, "free_memory", lambda device: 2 * 10**8)
    with pytest.raises(SparsexpertError, match="lower --calib-tokens"):
        sparsexpert.prune(base, text, tmp_path / "out", calib_tokens=10**6, device="cpu")
