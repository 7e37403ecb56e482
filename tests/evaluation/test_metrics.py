import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rouge_score.rouge_scorer import RougeScorer
from scipy.stats import bootstrap
from sklearn.metrics import accuracy_score, f1_score

from sparsexpert.evaluation.metrics import choice_score, relative_performance, text_score


@settings(max_examples=15)
@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=1, max_size=30))
def test_accuracy_and_f1_are_scikit_learns(pairs):
    truth, chosen = zip(*pairs, strict=True)
    score = choice_score("t", truth, chosen)
    assert score.metrics["accuracy"].value == pytest.approx(accuracy_score(truth, chosen))
    assert score.metrics["macro-F1"].value == pytest.approx(f1_score(truth, chosen, average="macro"))
    assert score.majority == max(map(truth.count, truth)) / len(truth)


@settings(max_examples=15)
@given(st.text("abB1_ .-\n", max_size=40), st.text("abB1_ .-\n", max_size=40))
def test_rouge_is_rouge_scores(truth, written):
    ours, theirs = (
        text_score("t", [truth], [written]),
        RougeScorer(["rouge1", "rouge2", "rougeL"]).score(truth, written),
    )
    assert [ours.metrics[f"ROUGE-{kind}"].value for kind in "12L"] == [
        theirs[f"rouge{kind}"].fmeasure for kind in "12L"
    ]


def test_other_scripts_are_scored_too():
    assert text_score("t", ["病人发烧", "Привет мир"], ["病人咳嗽", " привет  МИР"]).rows == [0.5, 1]
    assert text_score("t", ["a b", "c"], [" A  b", "c."]).metrics["exact match"].value == 0.5


def test_intervals_are_scipys():
    right = np.random.default_rng(1).random(400) < 0.7
    ours = choice_score("t", [1] * 400, right.astype(int)).main
    theirs = bootstrap([right.astype(float)], np.mean, method="percentile", random_state=0).confidence_interval
    assert (ours.low, ours.high) == pytest.approx(theirs, abs=0.008)


def test_relative_performance_is_paired_and_leaves_out_what_was_not_learnt():
    truth = [0, 1] * 50
    learnt, guessed = choice_score("a", truth, truth), choice_score("b", truth, [0] * 100)
    found = relative_performance([choice_score("a", truth, truth[:60] + [0] * 40), guessed], [learnt, guessed], "dense")
    assert (found.every_task.value, found.learnt_tasks.value, found.left_out) == (0.9, 0.8, ["b"])
    assert relative_performance([learnt], [learnt], "dense", [choice_score("a", truth, [1, *truth[1:]])]).left_out == [
        "a"
    ]
    assert not relative_performance([learnt], [learnt], "dense", [guessed]).left_out
    same = relative_performance([guessed], [guessed], "dense")
    assert (same.every_task.low, same.every_task.high, same.learnt_tasks) == (1, 1, None)
