"""Every method on every family, and the walk against each model's own forward pass."""

import pytest
import tiny
import torch

from sparsexpert.calibration import fisher, hessians, walk
from sparsexpert.data.batches import Example
from sparsexpert.evaluation.perplexity import perplexity
from sparsexpert.forward import sequence_packing
from sparsexpert.models.families import FAMILIES
from sparsexpert.registry import METHODS
from sparsexpert.storage.run_state import RunState

LENGTHS = (9, 9, 20, 3, 14)
families = pytest.mark.parametrize("family", tiny.CONFIGS)


def own_activations(network, examples):
    """Return each matrix's input, output and output gradient, and each block's output, by stock transformers."""
    seen = {}

    def record(name):
        def hook(module, inputs, output):
            if output.requires_grad:
                output.retain_grad()
            seen.setdefault(name, []).append((inputs[0], output))

        return hook

    parts = [(m.name, m.module) for m in network.matrices] + [(b.index, b.module) for b in network.blocks]
    handles = [module.register_forward_hook(record(name)) for name, module in parts]
    network.model.requires_grad_(True)
    for example in examples:
        logits = network.model(example.ids[None]).logits[0]
        torch.nn.functional.cross_entropy(logits[:-1], example.ids[1:], reduction="sum").backward()
    network.model.requires_grad_(False)
    for handle in handles:
        handle.remove()
    return {
        name: [
            torch.cat([t.detach().flatten(0, -2) for t in ts]).double()
            for ts in zip(*[(x, y, y.grad) for x, y in calls], strict=True)
        ]
        for name, calls in seen.items()
    }


def close(ours, expected):
    torch.testing.assert_close(ours.double(), expected, rtol=1e-3, atol=1e-4 * max(float(expected.abs().max()), 1e-3))


def test_the_suite_covers_every_record():
    assert {kind for kind, _ in (tiny.CONFIGS | tiny.MIXTURES | tiny.CURRENT).values()} >= set(FAMILIES)


@families
@pytest.mark.parametrize("short", [512, 0], ids=["products", "kernel"])
def test_packed_loss_equals_the_models_own(family, short, monkeypatch):
    monkeypatch.setattr(sequence_packing, "_SHORT", short)
    network, examples = tiny.network(family), tiny.examples(LENGTHS)
    examples[2] = Example(examples[2].ids, torch.arange(20) > 15)
    losses = [
        torch.nn.functional.cross_entropy(
            network.model(e.ids[None]).logits[0, :-1].double(), e.ids[1:], reduction="none"
        )[e.supervised[1:]]
        for e in examples
    ]
    assert perplexity(network, examples) == pytest.approx(torch.cat(losses).mean().exp().item(), rel=1e-4)


@families
@pytest.mark.parametrize("tokens", [1, 1024], ids=["alone", "packed"])
@pytest.mark.parametrize("read_only", [False, True])
def test_the_walk_sees_what_the_model_computes(family, tokens, read_only, monkeypatch):
    monkeypatch.setattr(walk, "pass_tokens", lambda device: tokens)
    network, examples = tiny.network(family), tiny.examples(LENGTHS)
    own = own_activations(network, examples)
    grams = tiny.hessians(network, examples, read_only)
    assert len(grams) == 8
    for group, hessian in grams.items():
        for matrix in group.matrices:
            close(hessian, own[matrix.name][0].T @ own[matrix.name][0])


@families
def test_the_fisher_is_the_gradients_second_moment(family, monkeypatch):
    monkeypatch.setattr(walk, "pass_tokens", lambda device: 25)
    network, examples, state = tiny.network(family), tiny.examples(LENGTHS), RunState.temporary()
    own = own_activations(network, examples)
    fisher.measure_fisher(network, examples, state)
    for name, ours in [(m.name, state.tensor(b.name, m.name)) for b in network.blocks for m in b.matrices]:
        expected = own[name][2].T @ own[name][2] / sum(LENGTHS)
        close(ours, expected if ours.ndim == 2 else expected.diagonal())


@families
@pytest.mark.parametrize("use_cache", [True, False])
def test_tracking_aims_at_the_dense_model(family, use_cache, monkeypatch):
    monkeypatch.setattr(hessians, "can_cache", lambda *_: use_cache)
    network, examples, dense_passages, found = tiny.network(family), tiny.examples(LENGTHS), [], {}
    dense, originals = own_activations(network, examples), tiny.weights(network)

    def visit(block, batches):
        dense_passages[:] = dense_passages or [batch.fork() for batch in batches]
        for stage in hessians.track_dense(block, batches, dense_passages):
            found.update(stage)
            for matrix in next(iter(stage)).matrices:
                matrix.weight[:, ::3] = 0

    walk.walk(network, examples, "", visit)
    sparse = own_activations(network, examples)
    for block in network.blocks:
        for group in block.groups:
            for name in (matrix.name for matrix in group.matrices):
                x = sparse[name][0]
                error = (dense[name][0] - x) @ originals[name].double().T
                if (
                    group.writes_residual
                ):  # the stream before an addition: the block's input, or its output less the addend
                    before = [
                        r[block.index][0] if group.role == "attention_out" else r[block.index][1] - r[name][1]
                        for r in (dense, sparse)
                    ]
                    error += before[0] - before[1]
                close(found[group].inputs.hessian, x.T @ x)
                torch.testing.assert_close(found[group].drift[name].sum(0).double(), error.T @ x, rtol=1e-3, atol=2e-3)


@families
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("sparsity", ["0.37", "2:4"])
def test_every_method_gives_the_exact_sparsity(family, method, sparsity):
    network, examples = tiny.network(family), tiny.examples()
    before = {name: value.clone() for name, value in network.model.state_dict().items()}
    tiny.prune(network, method, examples, sparsity=sparsity)
    weights = tiny.weights(network)
    if sparsity == "2:4":
        assert all(((weight.unflatten(1, (-1, 4)) != 0).sum(-1) == 2).all() for weight in weights.values())
    else:
        total = sum(weight.numel() for weight in weights.values())
        assert sum(int((weight == 0).sum()) for weight in weights.values()) == round(0.37 * total)
    changed = {name for name, value in network.model.state_dict().items() if not torch.equal(value, before[name])}
    assert changed == {f"{name}.weight" for name in weights}
    assert network.model(examples[0].ids[None]).logits.isfinite().all()


@families
def test_refit_stays_closest_to_the_dense_model(family):
    examples, errors = tiny.examples([32] * 48), {}
    ids = torch.stack([example.ids for example in tiny.examples(seed=1)])
    dense = tiny.model(family)(ids).logits
    for method in ("refit", "sparsegpt", "wanda"):
        network = tiny.network(family)
        tiny.prune(
            network,
            method,
            examples,
        )
        errors[method] = (network.model(ids).logits - dense).norm()
    assert min(errors, key=errors.get) == "refit"


def test_foresight_within_rows_is_wanda_except_for_q_and_k():
    masks = {}
    for key, method, group in (("wanda", "wanda", None), ("row", "foresight", None), ("matrix", "foresight", "matrix")):
        network = tiny.network()
        tiny.prune(network, method, tiny.examples(), comparison_group=group)
        masks[key] = [matrix.weight != 0 for matrix in network.blocks[0].matrices]
    assert [torch.equal(*pair) for pair in zip(masks["wanda"], masks["row"], strict=True)] == [False] * 2 + [True] * 5
    assert not torch.equal(masks["row"][4], masks["matrix"][4])


@pytest.mark.parametrize("uniform", [False, True])
def test_refit_allocates_sparsity_unless_uniform(uniform):
    network = tiny.network()
    tiny.prune(network, "refit", tiny.examples(), uniform=uniform)
    assert ({(weight == 0).float().mean().item() for weight in tiny.weights(network).values()} == {0.5}) == uniform
