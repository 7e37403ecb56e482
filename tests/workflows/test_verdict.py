"""The closing table's task score and agreement, and the verdict that rests on them."""

from dataclasses import replace
from pathlib import Path

import pytest
import tiny
import torch

import sparsexpert
from sparsexpert.cli import main
from sparsexpert.data.records import Document, Pair
from sparsexpert.data.tasks import inferred_task
from sparsexpert.evaluation.perplexity import window_losses
from sparsexpert.reports.verdicts import expert_verdict
from sparsexpert.results import Comparison, Estimate, ExpertResult, HeldOutTask, Protocol, Score


@pytest.mark.parametrize(
    ("answers", "kind"),
    [
        (["yes", "No", "no"] * 4, "classification"),
        (list("abcdefghijkl"), "generation"),
        (["a" * 99, "b"] * 6, "generation"),
    ],
)
def test_the_task_follows_from_the_answers(answers, kind):
    rows = [Pair(str(number), answer) for number, answer in enumerate(answers)]
    found = inferred_task([*rows[:2], Document("text")], rows[2:])
    assert (found.kind, found.records) == (kind, rows[:2]) and inferred_task([Document("text")], rows) is None


def test_agreement_counts_equal_likeliest_tokens():
    networks, examples = [tiny.network(), tiny.network()], tiny.examples((40, 30))
    networks[1].matrices[-1].weight.mul_(-1)
    tops = [torch.cat([n.model(e.ids[None].long()).logits[0, :-1].argmax(1) for e in examples]) for n in networks]
    first, second = (window_losses(network, examples) for network in networks)
    assert 0 < first.agreement(second) == pytest.approx(float((tops[0] == tops[1]).float().mean())) != 1


def test_the_task_score_is_what_eval_gives_and_export_prints_it(tuned, tmp_path, capsys):
    def rows(seed):
        return [
            {"prompt": text[:40], "completion": t} for t in ("law", "sea") for text in tiny.documents(t, 20, seed=seed)
        ]

    data, held = (tiny.write_rows(tmp_path / f"{seed}.jsonl", rows(seed)) for seed in (1, 2))
    result = sparsexpert.adapt(tuned, data, tmp_path / "expert", eval_data=held, lr=0.01, dtype="float32")
    task, scores = result.comparison.task, result.comparison.scores
    assert (task.kind, task.metric, scores[1].model) == ("classification", "accuracy", "the model before compression")
    assert task.relative.value == pytest.approx(scores[2].task.value / scores[1].task.value)
    assert (
        task.rows == 40
        and scores[2].task
        == sparsexpert.eval(result.out, data=held, task="classification", dtype="float32").tasks[0][0].main
    )
    arguments = ["export", result.out, "--bits=8", "--data", data, "--eval-data", held, "--out", tmp_path / "packed"]
    assert main(list(map(str, arguments))) == 0
    printed = " ".join(capsys.readouterr().out.split())
    for part in ("held-out rows", "likeliest next token", "In the data:", "kB of weights"):
        assert part in printed


@pytest.mark.parametrize(
    ("relative", "learnt", "words"),
    [
        (Estimate(0.9, 0.85, 0.95), True, "a clear loss"),
        (Estimate(0.98, 0.93, 1.03), True, "within noise"),
        (Estimate(1.0, 0.9, 1.1), False, "not clearly above the majority class"),
    ],
)
def test_the_verdict_says_what_the_interval_means(relative, learnt, words):
    comparison = Comparison([Score("base", 0, 10), Score("ours", 0.5, 11)], Protocol(32, 99, ""))
    comparison = replace(comparison, task=HeldOutTask("classification", "accuracy", 50, relative, learnt))
    assert words in " ".join(expert_verdict(ExpertResult(Path("ours"), 0.5, 1, comparison, bytes=10**6)))
