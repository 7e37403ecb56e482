"""The loss against soft targets, the trained scales, and `--distill-tokens` and `adapt --size` as a whole."""

import math
from contextlib import suppress
from unittest.mock import patch

import pytest
import tiny
import torch

import sparsexpert
from sparsexpert import SparsexpertError
from sparsexpert.data.batches import Example, count_tokens, pack_sequences
from sparsexpert.evaluation.perplexity import perplexity
from sparsexpert.forward import loss
from sparsexpert.forward.sequence_packing import sequence_packing
from sparsexpert.models.loading import ModelSource
from sparsexpert.schemes.tiles import Axis
from sparsexpert.storage import run_state
from sparsexpert.storage.packed_bytes import FILE
from sparsexpert.storage.run_state import RunState
from sparsexpert.training import distillation, teacher
from sparsexpert.training.scales import TrainedAxis
from sparsexpert.training.step import TrainingStep

QUICK = {"seq_len": 32, "calib_tokens": 1024, "dtype": "float32"}
TEXT = tiny.documents(count=200)


@pytest.mark.parametrize(("family", "top"), [("llama", 5), ("gemma2", 5), ("llama", 10**6)])
def test_the_loss_and_its_gradient_are_those_of_the_kl_divergence(family, top, monkeypatch):
    """Over the teacher's top tokens and one class for the others, which with all tokens is the whole divergence."""
    monkeypatch.setattr(teacher, "TOP_K", top)
    monkeypatch.setitem(loss._AT_ONCE, "cpu", (10 * tiny.VOCABULARY, 3 * tiny.VOCABULARY))
    network, plain = tiny.network(family), tiny.examples((9, 14))
    plain[1] = Example(plain[1].ids, torch.arange(14) > 6)

    def probabilities():
        rows = [network.model(e.ids[None].long()).logits[0, :-1][e.supervised[1:]] for e in plain]
        return torch.cat(rows).double().softmax(-1)

    wanted, ids = probabilities().topk(min(top, tiny.VOCABULARY))
    batch = pack_sequences(teacher.with_soft_targets(network, plain, RunState.temporary()), tiny.CPU)
    weight = network.matrices[-1].layer.weight.mul_(-3).requires_grad_()
    found = probabilities().gather(1, ids)
    rest = (1 - wanted.sum(1)) * (1 - found.sum(1)).log() if top < tiny.VOCABULARY else torch.zeros(1)
    expected = -(wanted * found.log()).sum() - rest.sum()
    with sequence_packing(network):
        ours = loss.summed_loss(network, batch)[0]
    gradients = [torch.autograd.grad(total, weight)[0] for total in (ours, expected)]
    assert ours.item() == pytest.approx(expected.item(), rel=1e-3)
    assert (gradients[0] - gradients[1]).norm() < 0.01 * gradients[1].norm()


@pytest.mark.parametrize("span", [0, 20, 255])
def test_trained_scales_start_as_they_were_and_are_saved_as_they_are_trained(span):
    axis = Axis(torch.zeros(50).byte(), torch.linspace(0, span, 50).byte())
    trained = TrainedAxis(axis, tiny.CPU)
    assert torch.equal(trained(), torch.ones(50))
    torch.testing.assert_close(trained.trained().scales, axis.scales, rtol=1e-6, atol=0)
    trained.change.data.uniform_(-0.15, 0.15)
    torch.testing.assert_close(trained.trained().scales, axis.scales * trained(), rtol=1e-5, atol=0)
    torch.testing.assert_close(torch.autograd.grad(trained().sum(), trained.change)[0], trained())
    assert (trained().log() - trained.change).abs().max() < (0.005 if span < 255 else 0.151)


def test_the_teacher_continues_documents_and_answers_prompts_anew(tuned):
    network, (document, pair) = ModelSource(tuned).load(tiny.CPU, torch.float32), tiny.examples((32, 20))
    given, state = [document, Example(pair.ids, torch.arange(20) >= 12)], RunState.temporary()
    found = teacher.topped_up(network, given, 600, [], 0, state)
    assert found[:2] == given and 570 < count_tokens(found[2:]) < 700
    answers = [e for e in found[2:] if torch.equal(e.ids[:12], pair.ids[:12].int())]
    assert len({tuple(e.ids.tolist()) for e in answers}) > 5 and not any(e.supervised[:12].any() for e in answers)
    assert teacher.topped_up(network, given, 0, [], 0, state) == given


@pytest.mark.parametrize("sparsity", ["2:4", "width:50%"])
def test_distillation_lowers_the_loss_of_pruning_and_keeps_the_pattern(tuned, tmp_path, sparsity):
    plain, distilled = (
        sparsexpert.prune(tuned, TEXT, tmp_path / str(tokens), sparsity=sparsity, distill_tokens=tokens, **QUICK)
        for tokens in (0, 16384)
    )
    assert tiny.kl(distilled.out, tuned) < 0.9 * tiny.kl(plain.out, tuned)
    assert distilled.sparsity == plain.sparsity and distilled.phases == ["Distilling"]
    assert sparsexpert.inspect(distilled.out).pattern == sparsexpert.inspect(plain.out).pattern
    assert any("the teacher generated" in note for note in distilled.notes)


def test_a_distillation_that_does_harm_is_undone(tuned, out, monkeypatch):
    monkeypatch.setattr(distillation, "_LORA_RATE", 30.0)
    monkeypatch.setattr(distillation, "_HIGHEST_RATE", 1.0)
    result = sparsexpert.prune(tuned, TEXT, out, method="sparsegpt", sparsity=0.1, distill_tokens=2048, **QUICK)
    assert result.log[-1]["validation_loss"] > result.log[0]["initial_validation_loss"] + 0.1
    assert abs(result.comparison.loss) < 0.02 and any("from before it were kept" in note for note in result.notes)


def test_the_packed_file_is_the_model_that_was_validated_and_resumes_to_the_same_bytes(tuned, out, tmp_path):
    options = QUICK | {"size": "20kB", "distill_tokens": 6144}
    with patch.object(TrainingStep, "evaluate", autospec=True, side_effect=TrainingStep.evaluate) as evaluate:
        result = sparsexpert.compress(tuned, TEXT, out, **options)
    best = min(entry.get("validation_loss", math.inf) for entry in result.log)
    assert best < result.log[0]["initial_validation_loss"] - 1e-3 and 19_600 < result.bytes <= 20_000
    saved = ModelSource(out).load(tiny.CPU, torch.float32)
    assert math.log(perplexity(saved, evaluate.call_args.args[1])) == pytest.approx(best, abs=1e-5)

    steps, step = iter(range(7)), TrainingStep.__call__

    def interrupted(*arguments):
        if next(steps, None) is None:
            raise KeyboardInterrupt
        return step(*arguments)

    with (
        patch.object(run_state, "SECONDS_BETWEEN_SAVES", 0),
        patch.object(TrainingStep, "__call__", interrupted),
        suppress(KeyboardInterrupt),
    ):
        sparsexpert.compress(tuned, TEXT, tmp_path / "resumed", **options)
    assert not (tmp_path / "resumed").exists()
    with patch.object(teacher, "_top_entries", side_effect=AssertionError):
        resumed = sparsexpert.compress(tuned, TEXT, tmp_path / "resumed", resume=True, **options)
    assert (resumed.out / FILE).read_bytes() == (out / FILE).read_bytes()


@pytest.mark.parametrize(("family", "more"), [("llama", {}), ("gpt2", {"sparsity": "2:4", "size": "155kB"})])
def test_adapt_ends_in_a_packed_file_of_the_size(family, more, out):
    rows = [{"prompt": text[:30], "completion": text[30:50]} for text in TEXT[:60]]
    options = QUICK | {"size": "34kB", "epochs": 1 + bool(more), "tokenizer": tiny.tokenizer(), "seq_len": 64} | more
    promised = sparsexpert.adapt(tiny.model(family), rows, out, dry_run=True, **options).output_bytes
    result = sparsexpert.adapt(tiny.model(family), rows, out, **options)
    assert 0.97 * promised < result.bytes == (out / FILE).stat().st_size <= promised
    assert result.phases == ["Training", *["Training the sparse model"] * bool(more), "Distilling"]
    assert result.comparison.scores[1].model == ("the model before compression" if more else "dense LoRA")
    assert (result.sparsity >= 0.5) == bool(more) and result.comparison.task.kind == "generation"
    assert sparsexpert.generate(out, prompt="the", max_new_tokens=3).tokens


@pytest.mark.parametrize(
    ("verb", "options", "message"),
    [
        ("adapt", {"distill_tokens": 99}, "needs --size"),
        ("adapt", {"size": "1kB"}, "cannot be reached"),
        ("adapt", {"size": "1MB", "only": "mlp"}, "needs --sparsity"),
        ("prune", {"distill_tokens": -1}, "--distill-tokens -1"),
        ("prune", {"distill_tokens": 10**13}, "lower --distill-tokens"),
        ("prune", {"distill_tokens": 99, "stream": True}, "start it with torchrun"),
    ],
)
def test_options_that_cannot_work_are_refused(base, notes, out, verb, options, message):
    with pytest.raises(SparsexpertError, match=message):
        getattr(sparsexpert, verb)(base, notes, out, **options)
