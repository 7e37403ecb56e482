"""What one forward pass tells of a model, and what is refused."""

import pytest
import tiny
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import sparsexpert
from sparsexpert import SparsexpertError
from sparsexpert.calibration.checking import check_network
from sparsexpert.data.batches import pack_sequences
from sparsexpert.forward.loss import summed_loss
from sparsexpert.forward.sequence_packing import sequence_packing
from sparsexpert.models.building import auto_class
from sparsexpert.models.observation import observe
from sparsexpert.models.specs import Logits
from sparsexpert.models.structure import Network

LLAMA = "q_proj k_proj v_proj", "o_proj", "gate_proj up_proj", "down_proj"


@pytest.mark.parametrize(
    ("family", "groups", "scale"),
    [
        *[(family, LLAMA, 1) for family in ("llama", "smollm3", "mistral", "qwen2", "qwen3", "ministral3")],
        *[(family, LLAMA, 0) for family in ("gemma2", "gemma3", "olmo2")],
        ("granite", LLAMA, 0.4),
        ("phi3", ("qkv_proj", "o_proj", "gate_up_proj", "down_proj"), 1),
        ("gpt2", ("c_attn", "c_proj", "c_fc", "c_proj"), 1),
        ("gpt_neox", ("query_key_value", "dense", "dense_h_to_4h", "dense_4h_to_h"), 1),
        ("opt", ("q_proj k_proj v_proj", "out_proj", "fc1", "fc2"), 1),
        ("opt_post_norm", ("q_proj k_proj v_proj", "out_proj", "fc1", "fc2"), 0),
    ],
)
def test_groups_roles_and_residual_writers(family, groups, scale):
    """Domain stores hold their statistics under these names and roles."""
    for block in tiny.network(family).spec.blocks:
        assert tuple(" ".join(name.split(".")[-1] for name in group.names) for group in block.groups) == groups
        assert [group.role for group in block.groups] == ["attention_in", "attention_out", "mlp_in", "mlp_out"]
        assert [group.residual_scale for group in block.groups] == [0, scale, 0, scale] and block.groups[1].owner


def test_real_shapes_need_no_weights():
    state = torch.get_rng_state()
    spec = observe(AutoConfig.for_model("gemma4_text", num_kv_shared_layers=6, final_logit_softcapping=30.0))
    assert spec.logits == Logits(262144, 1, 30) and spec.tables == ("model.embed_tokens_per_layer",)
    assert [index for index, block in enumerate(spec.blocks) if block.shares_state] == [22, 23]
    assert len(spec.blocks[-1].groups[0].names) == 1 and torch.equal(state, torch.get_rng_state())


def built(kind, **changes):
    config = AutoConfig.for_model(kind, **tiny.CONFIGS["gpt_neox"][1], vocab_size=tiny.VOCABULARY, **changes)
    return AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.parametrize(("kind", "changes"), [("phi", {}), ("cohere", {"logit_scale": 4.0, "eos_token_id": 0})])
def test_a_head_with_a_bias_or_a_scale_has_the_models_own_gradient(kind, changes):
    network, (example,) = Network(model := built(kind, **changes)), tiny.examples([9])
    for parameter in model.lm_head.parameters():
        parameter.data.normal_(std=0.3)
    weight, ids = network.matrices[0].module.weight, example.ids[None]
    with sequence_packing(network):
        ours = summed_loss(network, pack_sequences([example], tiny.CPU))[0]
    theirs = 8 * model(ids, labels=ids).loss
    torch.testing.assert_close(*((loss, *torch.autograd.grad(loss, weight)) for loss in (ours, theirs)))


def test_what_would_be_silently_wrong_is_refused(notes, out):
    with pytest.raises(SparsexpertError, match="tokens see later ones"):
        sparsexpert.prune(built("bert"), notes, out, tokenizer=tiny.tokenizer())
    with pytest.raises(SparsexpertError, match="not causal language models"):
        auto_class(AutoConfig.for_model("t5"))
    network = tiny.network("lfm2")
    network.model.register_forward_hook(lambda _, __, output: type(output)(logits=2 * output.logits))
    with pytest.raises(SparsexpertError, match="our loss does not give its own predictions"):
        check_network(network, replay=False)
    assert not out.exists()


def test_what_stays_dense_is_named(notes, out):
    found = sparsexpert.prune(tiny.model("qwen4"), notes, out, tokenizer=tiny.tokenizer(), method="wanda", no_eval=True)
    (note,) = (note for note in found.notes if "left dense" in note)
    assert all(name in note for name in ("conv1d", "in_proj_a", "indexer")) and "out_proj" not in note


def test_observing_leaves_no_hook_on_an_activation_that_models_share():
    config = AutoConfig.for_model("xlm", vocab_size=64, emb_dim=32, n_layers=2, n_heads=4, causal=True)
    observe(config)
    model = AutoModelForCausalLM.from_config(config)
    assert not any(module._forward_hooks for module in model.modules())
