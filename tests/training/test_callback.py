import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
import torch
from peft import LoraConfig, get_peft_model
from transformers import Trainer, TrainingArguments

from sparsexpert import EfficientXpertCallback, SparsexpertError
from sparsexpert.methods.surgeon import partial_brain_surgeon
from sparsexpert.models.structure import Network
from sparsexpert.training.adapters import adapters_of, attach


def test_the_trl_example_gives_a_sparse_model(base, notes, out, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    runpy.run_path(Path(__file__).parents[2] / "examples" / "own_trainer.py")["main"](str(base), str(notes), str(out))
    assert tiny.zero_share(out) == 0.5


def trainer_for(model, folder, **arguments):
    rows = [
        {"input_ids": e.ids, "labels": e.ids, "attention_mask": (torch.arange(24) < 20).long()} for e in tiny.examples()
    ]
    arguments = TrainingArguments(
        folder, num_train_epochs=2, save_strategy="no", use_cpu=True, report_to="none", **arguments
    )
    return Trainer(model, arguments, train_dataset=rows, callbacks=[EfficientXpertCallback(sparsity="2:4")])


def test_a_plain_trainer_with_adapters_on_some_matrices(tmp_path):
    model = get_peft_model(tiny.model(), LoraConfig(target_modules=["q_proj", "down_proj"]))
    trainer = trainer_for(model, tmp_path)
    trainer.train()
    assert tiny.zero_share(Network(model.merge_and_unload())) == 0.5 and not list(tmp_path.iterdir())
    assert 0.5 < trainer.state.log_history[-1]["mask_overlap"] < 1


@pytest.mark.parametrize("config", [None, LoraConfig(target_modules=["q_proj"], use_dora=True)])
def test_models_without_plain_lora_are_refused(config, tmp_path):
    model = get_peft_model(tiny.model(), config) if config else tiny.model().requires_grad_(True)
    with pytest.raises(SparsexpertError, match="LoRA adapter"):
        trainer_for(model, tmp_path).train()


@pytest.mark.parametrize("copies, later", [(1, 1), (100, 25)])
def test_the_loop_follows_the_published_steps(copies, later, tmp_path):
    """Follow the first block's v, whose input never changes, through two epochs' ends and the last selection."""
    model, ids = attach(tiny.network(), 4), tiny.examples([200])[0].ids
    network = Network(model)
    adapter = adapters_of(network)["model.layers.0.self_attn.v_proj"]
    squares = network.blocks[0].module.input_layernorm(network.body.embed_tokens(ids)).square().sum(0)
    callback, state = (
        EfficientXpertCallback([ids] * copies, foresight=False),
        SimpleNamespace(global_step=0, epoch=0, log_history=[]),
    )
    args = SimpleNamespace(output_dir=tmp_path, load_best_model_at_end=False, world_size=1)
    callback.on_train_begin(args, state, None, model=model, train_dataloader=None)
    average, embedded = None, []
    network.body.embed_tokens.register_forward_pre_hook(lambda _, given: embedded.append(given[0].numel()))
    for state.global_step in (1, 2, 3):
        adapter.b.data.normal_(std=0.3)
        a = adapter.a.detach() * adapter.scale
        merged = adapter.matrix.weight + adapter.b.detach() @ a
        score, final = merged.abs() * squares.sqrt(), state.global_step == 3
        average = score if average is None or final else (score + average) / 2
        mask = average > average.median(1, keepdim=True).values
        if final:
            callback.on_train_end(args, state, None)
        else:
            merged += partial_brain_surgeon(merged, a, mask, squares) @ a
            optimizer = SimpleNamespace(state={adapter.a: "stale"})
            callback.on_epoch_begin(args, state, None, optimizer=optimizer)
            assert not optimizer.state
        torch.testing.assert_close(adapter.matrix.weight, merged * mask)
        assert not adapter.b.any()
    assert sum(embedded) == (copies + 2 * later) * len(ids)
