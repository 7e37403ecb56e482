import json
import shutil

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, integrations

import sparsexpert
from sparsexpert import SparsexpertError
from sparsexpert.settings.base import RecipeName
from sparsexpert.training.recipes import RECIPES

QUICK = {"seq_len": 32, "no_eval": True, "train_tokens": 256}


def answer(folder, prompt):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    if tokenizer.chat_template:
        prompt = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, tokenize=False
        )
    ids = tokenizer(prompt, return_tensors="pt").input_ids
    return tokenizer.decode(model.generate(ids, max_new_tokens=12)[0, ids.shape[1] :])


def test_every_recipe_has_a_name():
    assert set(RECIPES) == set(RecipeName.__args__)


@pytest.mark.parametrize("family", tiny.UNLIKE)
@pytest.mark.parametrize("recipe", ["refit", "efficientxpert"])
def test_recipes_run_on_every_family(family, recipe, notes, out, tmp_path):
    sparsexpert.adapt(tiny.save(tmp_path / "base", family), notes, out, recipe=recipe, sparsity="2:4", **QUICK)
    assert sparsexpert.inspect(out).pattern == "2:4" and tiny.zero_share(out) == 0.5
    assert {file.name for file in out.iterdir()} == {file.name for file in (tmp_path / "base").iterdir()} | {
        ".sparsexpert-files.json",
        "README.md",
        "sparsexpert.json",
    }
    assert AutoModelForCausalLM.from_pretrained(out).config.get_text_config().use_cache


@pytest.mark.parametrize("recipe", RECIPES)
def test_recipes_learn_and_repeat(recipe, base, notes, tmp_path):
    result, _ = (sparsexpert.adapt(base, notes, tmp_path / name, recipe=recipe, seq_len=32) for name in "ab")
    assert result.comparison.scores[-1].perplexity < 0.9 * result.comparison.scores[0].perplexity
    assert result.sparsity == pytest.approx(0 if recipe == "dense" else 0.5, abs=1e-3)
    assert tiny.same_weights(tmp_path / "a", tmp_path / "b")
    steps = [entry for entry in result.log if "loss" in entry]
    assert [entry["step"] for entry in steps] == list(range(len(steps))) and all(
        entry["entropy"] > 0 for entry in steps
    )
    assert sum("mask_overlap" in entry for entry in result.log) == (2 if recipe == "efficientxpert" else 0)
    assert json.loads((tmp_path / "a.run" / "sparsexpert-run.json").read_text())["log"] == result.log


def test_each_part_of_the_loop_can_be_switched_off(base, notes, tmp_path):
    switches = [{}, {"foresight": False}, {"averaging": 0}, {"pbs": False}, {"kappa": 0.1}]
    for index, options in enumerate(switches):
        sparsexpert.adapt(base, notes, tmp_path / str(index), recipe="efficientxpert", **QUICK, **options)
        assert tiny.same_weights(tmp_path / "0", tmp_path / str(index)) == (index == 0)


def test_one_epoch_of_the_loop_is_lora_then_foresight(base, notes, tmp_path):
    sparsexpert.adapt(
        base,
        notes,
        tmp_path / "plain",
        recipe="lora-then-prune",
        method="foresight",
        lr=0.01,
        epochs=1,
        dtype="float32",
        **QUICK,
    )
    sparsexpert.adapt(
        base, notes, tmp_path / "loop", recipe="efficientxpert", lr=0.01, epochs=1, dtype="float32", **QUICK
    )
    assert tiny.same_weights(tmp_path / "loop", tmp_path / "plain")


@pytest.mark.parametrize("options", [{}, {"sparsity": "2:4"}])
def test_a_sparse_checkpoint_without_metadata_keeps_its_zeros(base, notes, out, tmp_path, options):
    sparse = sparsexpert.prune(base, notes, tmp_path / "sparse", method="magnitude", sparsity="2:4", no_eval=True).out
    (sparse / "sparsexpert.json").unlink()
    sparsexpert.adapt(sparse, notes, out, **QUICK, **options)
    for before, after in zip(tiny.weights(sparse).values(), tiny.weights(out).values(), strict=True):
        assert torch.equal(before == 0, after == 0) and not torch.equal(before, after)


@pytest.mark.parametrize("recipe", ["refit", "efficientxpert"])
def test_the_tuned_model_answers_and_stops(base, out, recipe):
    sparsexpert.adapt(base, [{"prompt": "2+2=", "completion": "4"}] * 80, out, recipe=recipe, sparsity=0.2)
    assert answer(out, "2+2=") == "4</s>"


def test_chats_on_a_model_without_a_template_bring_one_along(base, out):
    chat = {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "4"}]}
    sparsexpert.adapt(base, [chat] * 80, out)
    assert answer(out, "Hi") == "4</s>"


def test_a_base_model_learns_the_stop_token_of_its_template(tuned, out, tmp_path):
    folder, model = shutil.copytree(tuned, tmp_path / "base"), AutoModelForCausalLM.from_pretrained(tuned)
    model.lm_head.weight.data[3] = model.lm_head.weight.data[1]  # never trained, and so like an earlier unused row
    model.save_pretrained(folder)
    tiny.tokenizer(template=tiny.CHATML).save_pretrained(folder)
    result = sparsexpert.adapt(folder, [{"prompt": "2+2=", "completion": "4"}] * 80, out)
    assert answer(out, "2+2=") == "4<|im_end|>" and any("<|im_end|> was trained" in note for note in result.notes)


def test_no_tracker_is_called_unasked(base, notes, out, monkeypatch):
    started = []
    monkeypatch.setattr(integrations.integration_utils, "is_wandb_available", lambda: True)
    monkeypatch.setattr(integrations.integration_utils.WandbCallback, "__init__", lambda self: started.append(self))
    monkeypatch.setattr("sys.stdin", None)
    assert sparsexpert.adapt(base, notes, out, **QUICK).sparsity == 0.5 and not started


def test_the_reference_is_the_dense_recipe(base, notes, out, tmp_path):
    result = sparsexpert.adapt(base, notes, out, reference=True, seq_len=32, epochs=1)
    dense = sparsexpert.adapt(base, notes, tmp_path / "dense", recipe="dense", seq_len=32, epochs=1)
    assert [score.model for score in result.comparison.scores] == ["base", "dense LoRA", "expert"]
    assert result.comparison.scores[1].perplexity == dense.comparison.scores[1].perplexity


def test_max_loss_is_measured_against_the_dense_lora(tuned, out):
    result = sparsexpert.adapt(
        tuned, tiny.documents(count=100), out, max_loss=0.2, seq_len=32, epochs=1, train_tokens=512
    )
    assert result.comparison.scores[1].model == "dense LoRA"
    assert result.sparsity == pytest.approx(max(t.sparsity for t in result.trials if t.loss <= 0.2), abs=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recipe": "dense", "sparsity": 0.5}, "--sparsity has no meaning"),
        ({"pbs": False}, "--pbs has no meaning"),
        ({"epochs": 0}, "--epochs 0"),
        ({"lr": 1e30}, "no longer finite"),
    ],
)
def test_bad_settings_leave_nothing(base, notes, out, options, message):
    with pytest.raises(SparsexpertError, match=message):
        sparsexpert.adapt(base, notes, out, **QUICK, **options)
    assert not list(out.parent.iterdir())
