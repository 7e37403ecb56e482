import json
import math
import shutil
import subprocess
import sys

import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file

import sparsexpert
from sparsexpert import SparsexpertError
from sparsexpert.experiments.bound_search import search

QUICK = {"seq_len": 32, "no_eval": True}


@pytest.mark.parametrize("family", tiny.UNLIKE)
def test_sparsity_is_exact_after_saving_and_loading(family, notes, out, tmp_path):
    model = tiny.save(tmp_path / "base", family)
    result = sparsexpert.prune(model, notes, out, sparsity="50%", seq_len=16, dtype="float16", keep_general=0.2)
    assert tiny.zero_share(out) == result.sparsity == sparsexpert.inspect(out).sparsity == 0.5
    assert [score.sparsity for score in result.comparison.scores] == [pytest.approx(0, abs=1e-3), 0.5]


def test_the_folder_stands_alone(base, notes, out, tmp_path):
    model = shutil.copytree(base, tmp_path / "base")
    (model / "tokenizer.json").write_text(json.dumps(json.loads((model / "tokenizer.json").read_text()), indent=7))
    (model / "README.md").write_text("---\nlicense: mit\n---\n")
    (model / "generation_config.json").write_text('{"do_sample": false, "temperature": 0.9}')
    before = {file.name: file.read_bytes() for file in model.iterdir()}
    sparsexpert.prune(model, notes, out, method="wanda", sparsity="2:4", seq_len=16)
    assert {file.name: file.read_bytes() for file in model.iterdir()} == before
    for name in ("tokenizer.json", "tokenizer_config.json"):
        assert (out / name).read_bytes() == before[name]
    assert json.loads((out / "generation_config.json").read_text())["temperature"] == 0.9
    assert 'license: "mit"' in (out / "README.md").read_text()
    for file in out.iterdir():
        assert str(tmp_path.parent).encode() not in file.read_bytes()
        assert not any(text.encode() in file.read_bytes() for text in tiny.documents())
    shutil.rmtree(model)
    moved = out.rename(tmp_path / "moved")
    assert sparsexpert.inspect(moved).pattern == "2:4"
    script = (
        "import sys; sys.modules['sparsexpert'] = None; from transformers import pipeline;"
        "print(pipeline('text-generation', sys.argv[1])('the dose', max_new_tokens=2)[0]['generated_text'])"
    )
    assert subprocess.check_output([sys.executable, "-c", script, moved], text=True).startswith("the dose")


def test_reported_scores_are_those_of_the_saved_weights(notes, out, tmp_path):
    tiny.model().bfloat16().save_pretrained(tmp_path / "base")
    tiny.tokenizer().save_pretrained(tmp_path / "base")
    held = tiny.documents(seed=1)
    result = sparsexpert.prune(tmp_path / "base", notes, out, eval_data=held + tiny.documents()[:3], seq_len=16)
    again = sparsexpert.eval(tmp_path / "base", out, data=held, seq_len=16)
    assert [score.perplexity for score in result.comparison.scores] == [score.perplexity for score in again.scores]
    assert again.protocols == [result.comparison.protocol] * 2
    assert "3 rows of --eval-data are also in --data" in result.notes[0]
    assert sparsexpert.inspect(out).dtype == "bfloat16"
    assert "not a held-out score" in sparsexpert.eval(out, data=notes).notes[0]


def test_one_seed_gives_one_result(base, notes, tmp_path):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        sparsexpert.prune(base, notes, tmp_path / name, seed=seed, keep_general="25%", **QUICK)
    assert tiny.same_weights(tmp_path / "a", tmp_path / "b") and not tiny.same_weights(tmp_path / "a", tmp_path / "c")


def test_a_live_model_is_copied(out):
    model = tiny.model()
    sparsexpert.prune(model, tiny.documents(), out, tokenizer=tiny.tokenizer(), only="mlp", **QUICK)
    assert tiny.same_weights(tiny.Network(model), tiny.network())
    fractions = sparsexpert.inspect(out).matrices
    assert all((fraction > 0) == ("mlp" in name) for name, fraction in fractions.items())
    assert sparsexpert.load(out).generate(torch.tensor([[5]]), min_new_tokens=3, max_new_tokens=3).shape == (1, 4)


def test_a_huge_context_and_a_huge_record_leave_the_defaults(out, tmp_path):
    model = tiny.save(tmp_path / "base", max_position_embeddings=131072)
    result = sparsexpert.prune(model, [" ".join(tiny.documents(count=4000))], out, method="wanda")
    settings = json.loads((out / "sparsexpert.json").read_text())["settings"]
    assert (settings["seq_len"], settings["calib_tokens"]) == (512, 16384) and result.comparison.protocol.tokens <= 8500


@pytest.mark.parametrize("method", ["refit", "sparsegpt"])
@pytest.mark.parametrize(
    "rows", [["a b c d e", "f g h i j", "k l m n o"], ["the dose. "] * 200], ids=["few", "repeated"]
)
def test_scant_data_finishes_and_says_that_damping_rose(method, rows, out, tmp_path):
    model = tiny.save(tmp_path / "base", max_position_embeddings=2048)
    result = sparsexpert.prune(model, rows, out, method=method, seq_len=2048)
    assert result.sparsity == 0.5 and any("damping was raised" in note for note in result.notes)
    assert all(weight.isfinite().all() for weight in tiny.weights(out).values())


def edit_config(**changes):
    def edit(model):
        (model / "config.json").write_text(json.dumps(json.loads((model / "config.json").read_text()) | changes))

    return edit


def drop_tensor(model):
    tensors = load_file(model / "model.safetensors")
    save_file({k: v.clone() for k, v in tensors.items() if "1.mlp.up" not in k}, model / "model.safetensors")


@pytest.mark.parametrize(
    ("damage", "options", "message"),
    [
        (edit_config(model_type="vit"), {}, "'vit' are not causal language models"),
        (edit_config(model_type="unheard_of"), {}, "config .* cannot be read"),
        (edit_config(quantization_config={"quant_method": "gptq"}), {}, "quantised"),
        (drop_tensor, {}, "lacks the tensors model.layers.1.mlp.up"),
        (lambda model: (model / "model.safetensors").write_bytes(b"cut"), {}, "weights .* cannot be read"),
        (lambda model: (model / "model.safetensors").rename(model / "pytorch_model.bin"), {}, "no safetensors"),
        (lambda model: (model / "tokenizer.json").unlink(), {}, "no tokenizer"),
        (lambda model: (model / "sparsexpert.json").write_text('{"format_version": 99}'), {}, "version 99"),
        (None, {"only": "experts"}, "matches no matrix"),
        (None, {"sparsity": "2:5"}, "does not fit"),
        (None, {"sparsity": 1e-9}, "removes no weight"),
        (None, {"device": "cuda:99"}, "not available"),
        (None, {"comparison_group": "row"}, "no meaning with --method refit"),
        (None, {"sparsty": 0.5}, "try --sparsity"),
        (None, {"eval_data": tiny.documents()}, "Every row"),
    ],
)
def test_what_cannot_work_is_refused_with_nothing_written(base, notes, out, tmp_path, damage, options, message):
    model = shutil.copytree(base, tmp_path / "base")
    if damage:
        damage(model)
    with pytest.raises(SparsexpertError, match=message):
        sparsexpert.prune(model, notes, out, **options)
    assert list(tmp_path.iterdir()) == [model]


def test_outputs_and_inputs_are_safe(base, notes, out, tmp_path, monkeypatch):
    def prune(model=base, data=notes, to=out, **options):
        return sparsexpert.prune(model, data, to, method="magnitude", **QUICK, **options)

    prune()
    (tmp_path / "mine").mkdir()
    kept = shutil.copy(notes, tmp_path / "mine")
    for arguments, message in [
        ({}, "pass --overwrite"),
        ({"model": out, "overwrite": True}, "would replace the input"),
        ({"data": kept, "to": tmp_path / "mine", "overwrite": True}, "would replace the input"),
        ({"to": tmp_path / "mine", "overwrite": True}, "is not such an output"),
        ({"to": f"{kept}/below"}, "cannot be written"),
        ({"model": out, "to": tmp_path / "less", "sparsity": 0.3}, "already has 50.0% zeros"),
    ]:
        with pytest.raises(SparsexpertError, match=message):
            prune(**arguments)
    assert prune(sparsity=0.75, overwrite=True).sparsity == tiny.zero_share(out) == 0.75

    def full_disk(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("sparsexpert.models.saving.tensor_file", full_disk)
    with pytest.raises(SparsexpertError, match="No space left"):
        prune(overwrite=True)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: type("Usage", (), {"free": 1000}))
    with pytest.raises(SparsexpertError, match="make room"):
        prune(overwrite=True)
    assert tiny.zero_share(out) == 0.75
    assert sorted(entry.name for entry in tmp_path.iterdir()) == ["expert", "expert.resume", "expert.run", "mine"]


@pytest.mark.parametrize("bound", [0.001, 0.1, 2.0, 1e9])
@pytest.mark.parametrize("curve", [lambda s: math.expm1(0.002 * math.exp(9 * s) * s), lambda s: 99.0 * (s > 0.2)])
def test_the_search_finds_the_highest_percentage(bound, curve):
    trials = search(curve, bound)
    best = max(percent for percent in range(1, 96) if curve(percent / 100) <= bound)
    assert [trial.sparsity for trial in trials if trial.loss <= bound][-1] == best / 100 and len(trials) <= 12


def test_the_search_says_when_nothing_is_within_the_bound():
    with pytest.raises(SparsexpertError, match="Even 1%"):
        search(lambda fraction: 1.0, 0.1)


def test_max_loss_chooses_on_one_split_and_reports_on_another(tuned, out):
    result = sparsexpert.prune(tuned, tiny.documents(count=150), out, method="wanda", max_loss="10%", seq_len=32)
    losses = {round(100 * trial.sparsity): trial.loss for trial in result.trials}
    chosen = round(100 * result.sparsity)
    assert losses[chosen] <= 0.1 < losses[chosen + 1]
    assert result.comparison.loss != pytest.approx(losses[chosen], rel=1e-3)
    assert tiny.zero_share(out) == pytest.approx(chosen / 100, abs=1e-4)


def test_keep_general_holds_more_general_ability(tuned, tmp_path):
    data = tiny.documents("law", count=100)
    general = [
        sparsexpert.prune(tuned, data, tmp_path / str(fraction), sparsity=0.8, keep_general=fraction, seq_len=32)
        .comparison.scores[-1]
        .general
        for fraction in (0, 0.5)
    ]
    assert general[1] < general[0]
