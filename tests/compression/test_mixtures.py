"""Mixtures of experts, against what transformers' own routing computes."""

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM

import sparsexpert
from sparsexpert import SparsexpertError, domains
from sparsexpert.calibration import fisher, walk
from sparsexpert.calibration.statistics import calibration_budget
from sparsexpert.evaluation.perplexity import perplexity
from sparsexpert.registry import METHODS
from sparsexpert.storage.run_state import RunState

families = pytest.mark.parametrize("family", tiny.MIXTURES)


def own_routing(network, examples):
    """Return the first block's expert inputs, choices, weights and output gradients, and the mean loss."""
    calls = []

    def record(module, inputs, output):
        output.retain_grad()
        calls.append((*inputs, output))

    network.model.requires_grad_(True)
    with network.blocks[0].mixture.module.register_forward_hook(record):
        ids = torch.stack([example.ids for example in examples])
        loss = torch.nn.functional.cross_entropy(network.model(ids).logits[:, :-1].mT, ids[:, 1:], reduction="none")
        loss.sum().backward()
    network.model.requires_grad_(False)
    ((rows, chosen, weights, output),) = calls
    return rows.detach().double(), chosen, weights.detach(), output.grad.double(), loss.mean().item()


@families
@pytest.mark.parametrize("count", [3, 16], ids=["starved", "fed"])
def test_each_expert_has_the_statistics_of_its_own_tokens(family, count, monkeypatch):
    monkeypatch.setattr(walk, "pass_tokens", lambda device: 50)
    network, examples, state = tiny.network(family), tiny.examples([24] * count), RunState.temporary()
    rows, chosen, weights, gradients, loss = own_routing(network, examples)
    assert perplexity(network, examples) == pytest.approx(torch.tensor(loss).exp().item(), rel=1e-4)
    grams = tiny.hessians(network, examples)
    fisher.measure_fisher(network, examples, state)
    block, starved = network.blocks[0], []
    for index, (first, down) in enumerate(block.mlps):
        routed = (chosen == index).any(1)
        lacking = max(0, max(first.channels, down.channels) - int(routed.sum()))
        gate, up = (rows @ first.matrices[0].weight.double().T).chunk(2, 1)
        for group, x in ((first, rows), (down, torch.nn.functional.silu(gate) * up)):
            expected = x[routed].T @ x[routed] + x.T @ x * lacking / len(x)
            torch.testing.assert_close(grams[group].double(), expected, rtol=1e-3, atol=1e-3)
        expected = (gradients * (weights * (chosen == index)).sum(1, keepdim=True)).square().mean(0)
        expected = expected if routed.sum() >= first.channels else expected.mean().expand_as(expected)
        torch.testing.assert_close(state.tensor(block.name, down.name).double(), expected, rtol=1e-3, atol=1e-7)
        starved.append(bool(lacking))
    assert any(starved) if count == 3 else not all(starved)


@families
@pytest.mark.parametrize("method", METHODS)
def test_every_method_prunes_the_experts_and_leaves_the_router(family, method, notes, out, tmp_path):
    base = tiny.save(tmp_path / "base", family)
    result = sparsexpert.prune(base, notes, out, method=method, seq_len=16, dtype="float32", no_eval=method != "refit")
    before, after = (dict(sparsexpert.load(folder, dtype="float32").named_parameters()) for folder in (base, out))
    changed = {name.rsplit(".", 1)[-1] for name in before if ".experts." in name and (after[name] == 0).any()}
    assert changed == {"gate_up_proj", "down_proj"} and result.sparsity == tiny.zero_share(out) == 0.5
    assert torch.equal(before["model.layers.0.mlp.gate.weight"], after["model.layers.0.mlp.gate.weight"])


@families
def test_refit_stays_closest_even_where_an_expert_was_never_chosen(family):
    ids, errors = torch.stack([example.ids for example in tiny.examples(seed=1)]), {}
    for method in ("refit", "wanda", "magnitude"):
        network = tiny.network(family)
        router = network.blocks[0].module.mlp.gate
        with router.register_forward_hook(lambda _, __, routed: (*routed[:2], routed[2].clamp_min(1))):
            notes = tiny.prune(
                network,
                method,
                tiny.examples([32] * 48),
            )
        errors[method] = (network.model(ids).logits - tiny.model(family)(ids).logits).norm()
        assert any("experts.0.gate_up_proj" in note and "too few" in note for note in notes) == (method != "magnitude")
        unused, used = (int(pair[0].matrices[0].weight.count_nonzero()) for pair in network.blocks[0].mlps[:2])
        assert abs(unused - used) <= 1
    assert min(errors, key=errors.get) == "refit"


def test_the_default_budget_feeds_the_average_expert():
    with torch.device("meta"):
        network = tiny.Network(tiny.model("mixtral", intermediate_size=2048, num_local_experts=16))
    assert calibration_budget(network, None) == 8 * 2048 * 16 // 2


def test_stores_serve_mixtures_and_width_and_integer_groups_do_not(notes, out, tmp_path):
    base = tiny.save(tmp_path / "base", "mixtral")
    for refused in (
        lambda: sparsexpert.prune(base, notes, out, sparsity="width:25%"),
        lambda: sparsexpert.export(base, out, format="compressed-tensors"),
    ):
        with pytest.raises(SparsexpertError, match="mixtures of experts"):
            refused()
    domains.build(domains.add(tmp_path / "store", "health", notes, model=base).store, out, sparsity="2:4")
    assert sparsexpert.inspect(out).pattern == "2:4"


@pytest.mark.parametrize(
    ("family", "options"), [("gpt_oss", {"recipe": "efficientxpert"}), ("mixtral", {"size": "10bits"})]
)
def test_routed_experts_learn(family, options, notes, out, tmp_path):
    base = tiny.save(tmp_path / "base", family)
    result = sparsexpert.adapt(base, notes, out, seq_len=32, epochs=2, lr=1e-2, dtype="float32", **options)
    assert result.comparison.scores[-1].perplexity < 0.8 * result.comparison.scores[0].perplexity
    if "size" in options:  # and transformers runs them packed
        ids, plain = tiny.examples()[0].ids[None], sparsexpert.export(out, tmp_path / "plain", format="hf").out
        packed = AutoModelForCausalLM.from_pretrained(out, dtype="float32")
        torch.testing.assert_close(packed(ids).logits, tiny.stock(plain)(ids).logits, atol=1e-3, rtol=1e-3)
