"""Today's families and their multimodal wrappers, against stock transformers and through every command."""

import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

import sparsexpert
from sparsexpert.calibration import fisher, hessians, walk
from sparsexpert.calibration.checking import check_network
from sparsexpert.evaluation.options import option_likelihoods
from sparsexpert.evaluation.perplexity import window_losses
from sparsexpert.models.observation import observe
from sparsexpert.models.structure import Network, by_parameter
from sparsexpert.models.width import mlp_channels
from sparsexpert.runtime.batching import BatchedModel
from sparsexpert.runtime.context import Context
from sparsexpert.runtime.layers import PackedLinear
from sparsexpert.storage.run_state import RunState

LENGTHS = (9, 9, 20, 3, 17)
families = pytest.mark.parametrize("family", tiny.CURRENT)
with_wrappers = pytest.mark.parametrize("family", [*tiny.CURRENT, *tiny.WRAPPERS])
QUICK = {"seq_len": 16, "calib_tokens": 256, "dtype": "float32", "no_eval": True}


def own_log_p(model, ids):
    return model(input_ids=ids[None]).logits[0, :-1].double().log_softmax(-1).gather(1, ids[1:, None])[:, 0]


def close(ours, expected):
    torch.testing.assert_close(ours.double(), expected, rtol=2e-3, atol=2e-4 * max(float(expected.abs().max()), 1e-3))


@with_wrappers
def test_nothing_passes_between_examples_options_or_sequences(family):
    network, examples = tiny.network(family), tiny.examples(LENGTHS)
    model = network.model
    check_network(network, replay=True)
    own = [-float(own_log_p(model, example.ids).sum()) for example in examples]
    assert window_losses(network, examples).sums == pytest.approx(own, rel=1e-4)
    prompt, options = examples[0].ids.tolist(), [[5, 6, 7], [8], [9, 10]]
    own = [float(own_log_p(model, torch.tensor(prompt + option))[len(prompt) - 1 :].sum()) for option in options]
    assert option_likelihoods(network, [(prompt, options)] * 2)[1].tolist() == pytest.approx(own, rel=1e-4)
    batched, contexts = BatchedModel(model), [Context(example.ids.tolist()) for example in examples[1:3]]
    for context in contexts:
        batched.prefill(context, 512)
        context.tokens.append(7)
    for context, logits in zip(contexts, batched.decode(contexts), strict=True):
        close(torch.from_numpy(logits), model(input_ids=torch.tensor([context.tokens])).logits[0, -1].double())


def own_statistics(network, examples):
    """Return the input and the output gradient of each linear map and per-layer embedding, from one whole pass each."""
    seen, model = {}, network.model.requires_grad_(True)

    def record(module, inputs, output):
        seen.setdefault(module, []).append([inputs[0].detach().clone()])
        output.register_hook(seen[module][-1].append)

    modules = {m.module for m in (*network.matrices, *network.table_matrices) if not m.is_routed}
    hooks = [module.register_forward_hook(record) for module in modules]
    for example in examples:
        (-own_log_p(model, example.ids).sum()).backward()
    model.requires_grad_(False)
    for hook in hooks:
        hook.remove()
    return {
        module: [
            torch.cat([t.flatten(0, -2) for t in ts]).double() if ts[0].is_floating_point() else None
            for ts in zip(*calls, strict=True)
        ]
        for module, calls in seen.items()
    }


@families
def test_hessians_and_fisher_matrices_are_those_of_whole_passes(family):
    network, examples, state = tiny.network(family), tiny.examples(LENGTHS), RunState.temporary()
    own = own_statistics(network, examples)
    for group, hessian in tiny.hessians(network, examples).items():
        for x, _ in (own[matrix.module] for matrix in group.matrices if not matrix.is_routed):
            close(hessian, x.T @ x)
    fisher.measure_fisher(network, examples, state, vocabulary=True)
    found = [(m, own[m.module][1], b.name) for b in network.blocks for m in b.matrices if not m.is_routed]
    found += [(m, m.view(own[m.module][1]) * m.module.embed_scale, fisher.VOCABULARY) for m in network.table_matrices]
    for matrix, gradient, entry in found:
        ours, expected = state.tensor(entry, matrix.name), gradient.T @ gradient / sum(LENGTHS)
        close(ours, expected if ours.ndim == 2 else expected.diagonal())


@pytest.mark.parametrize("family", ["granite", "gemma4", "nemotron_h_moe"])
def test_tracking_keeps_the_dense_stream_dense(family):
    """Granite scales what it adds to the stream, Gemma 4 shares keys, and Nemotron has maps after its experts."""
    network, examples, dense, found = tiny.network(family), tiny.examples([12] * 3), [], {}
    before, weights = own_statistics(network, examples), tiny.weights(network)
    outputs, ids = [], torch.stack([example.ids for example in examples])
    with network.blocks[-1].module.register_forward_hook(lambda _, __, output: outputs.append(output.flatten(0, 1))):
        network.model(ids)

    def visit(block, batches):
        dense[:] = dense or [batch.fork() for batch in batches]
        for stage in hessians.track_dense(block, batches, dense):
            found.update(stage)
            for matrix in (m for group in stage for m in group.matrices if group is not network.blocks[-1].groups[-1]):
                matrix.weight[:, ::3] = 0

    walk.walk(network, examples, "", visit)
    close(dense[0].hidden.flatten(0, 1), outputs[0].double())
    after = own_statistics(network, examples)
    for group in (group for group in found if not (group.is_routed or group.writes_residual)):
        if group.role == "attention_in":
            x, name = after[group.matrices[0].module][0], group.name
            close(
                found[group].drift[name].sum(0),
                weights[name].double() @ (before[group.matrices[0].module][0] - x).T @ x,
            )
    if family == "granite":
        with network.blocks[-1].module.register_forward_hook(lambda _, __, out: outputs.append(out.flatten(0, 1))):
            network.model(ids)
        last = network.blocks[-1].groups[-1]
        close(
            found[last].drift[last.name].sum(0),
            (outputs[0] - outputs[1]).double().T / 0.4 @ after[last.matrices[0].module][0],
        )


def changed(base, out):
    before, after = (tiny.stock(folder).state_dict() for folder in (base, out))
    return {name for name in before if not torch.equal(before[name], after[name])}


@with_wrappers
def test_adapt_prunes_and_trains_the_matrices_and_nothing_else(family, notes, out, tmp_path):
    base = tiny.save(tmp_path / "base", family)
    result = sparsexpert.adapt(base, notes, out, epochs=2, train_tokens=128, **QUICK)
    assert result.sparsity == tiny.zero_share(out) == 0.5
    assert changed(base, out) == set(by_parameter(tiny.network(family).matrices))
    assert load_file(out / "model.safetensors").keys() == load_file(base / "model.safetensors").keys()
    assert any("outside the language model" in note for note in result.notes) == (family in tiny.WRAPPERS)


@with_wrappers
def test_a_size_is_met_and_the_packed_runtime_runs_it(family, notes, out, tmp_path):
    base = tiny.save(tmp_path / "base", family)
    size = (base / "model.safetensors").stat().st_size * 2
    if family in tiny.WRAPPERS:
        sparsexpert.domains.add(tmp_path / "store", "health", notes, model=base, seq_len=16, calib_tokens=256)
        result = sparsexpert.domains.build(tmp_path / "store", out, size=f"{size}B", dtype="float32")
    else:
        result = sparsexpert.compress(base, notes, out, size=f"{size}B", **QUICK)
    plain = tiny.stock(sparsexpert.export(out, tmp_path / "plain", format="hf").out)
    ids = tiny.examples()[0].ids[None]
    expected, dense = (model(input_ids=ids).logits.double() for model in (plain, tiny.model(family)))
    packed = sparsexpert.load(out, dtype="float32")
    assert (packed(input_ids=ids).logits - expected).abs().max() < 0.01 * expected.abs().max()  # int8 activations
    for module in packed.modules():
        if isinstance(module, PackedLinear):
            module.operand.few = 0
    close(packed(input_ids=ids).logits, expected)
    assert result.bytes <= size and (expected - dense).norm(dim=2).median() < 0.5 * dense.norm(dim=2).median()
    assert set(result.bits) == {
        m.name for network in [Network(plain)] for m in (*network.matrices, *network.vocabulary_matrices)
    }


@pytest.mark.parametrize(
    ("family", "changes"),
    [("lfm2", {}), ("granite_hybrid", {"num_local_experts": 0}), ("nemotron_h_vl", {})],
    ids=["block_ff_dim", "shared_intermediate_size", "llm_config"],
)
def test_a_new_width_is_saved_where_transformers_reads_it(family, changes, notes, out, tmp_path):
    base = tiny.save(tmp_path / "base", family, **changes)
    sparsexpert.prune(base, notes, out, sparsity="width:50%", **QUICK)
    assert mlp_channels(Network(tiny.stock(out))) == mlp_channels(tiny.network(family, **changes)) // 2


def test_an_embedding_in_two_parts_is_saved_in_the_same_two(notes, out, tmp_path):
    tensors = load_file(file := tiny.save(tmp_path / "base", "olmo3_vl") / "model.safetensors")
    names = [f"model.transformer.wte.{part}" for part in ("embedding", "new_embedding")]
    rows = torch.cat([tensors[name] for name in names]).tensor_split([-8])
    save_file(tensors | {name: part.clone() for name, part in zip(names, rows, strict=True)}, file)
    sparsexpert.prune(file.parent, notes, out, method="wanda", **QUICK)
    torch.testing.assert_close([load_file(out / file.name)[name] for name in names], rows)


def test_experts_and_chunks_beyond_any_memory_are_observed():
    sizes = {"n_routed_experts": 2**14, "moe_intermediate_size": 2**20, "chunk_size": 2**32}
    assert observe(AutoConfig.for_model(**tiny.entries("nemotron_h_moe", **sizes))).blocks[-1].experts
