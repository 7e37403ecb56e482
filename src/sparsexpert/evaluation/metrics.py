"""Task scores, with percentile bootstrap intervals over rows."""

import re
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from sparsexpert.results import Estimate, Relative, TaskScore

RESAMPLES = 1000
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+")


def resampled(statistic: Callable[[np.ndarray], float], rows: int, seed: int = 0) -> np.ndarray:
    """Return a statistic of row indices: on the rows as they are, and then on each resample."""
    generator = np.random.default_rng(seed)
    return np.array(
        [statistic(np.arange(rows)), *(statistic(generator.integers(rows, size=rows)) for _ in range(RESAMPLES))]
    )


def estimate(values: np.ndarray) -> Estimate:
    """Return the value and the 95% percentile interval of what `resampled` gives."""
    return Estimate(float(values[0]), *map(float, np.nanpercentile(values[1:], [2.5, 97.5])))


def _means(values: Sequence[float] | np.ndarray, seed: int = 0) -> np.ndarray:
    array = np.asarray(values, dtype=float)
    return resampled(lambda picks: array[picks].mean(), len(array), seed)


def _macro_f1(truth: np.ndarray, given: np.ndarray) -> float:
    """Average over the classes that occur, as an answer or as a prediction."""
    occurrences = np.bincount(np.concatenate([truth, given]))
    hits = np.bincount(truth[truth == given], minlength=len(occurrences))
    return float((2 * hits[occurrences > 0] / occurrences[occurrences > 0]).mean())


def choice_score(task: str, truth: Sequence[int], given: Sequence[int]) -> TaskScore:
    """Return accuracy and macro-F1, given the indices of the right and the chosen options."""
    right, chosen = np.asarray(truth), np.asarray(given)
    f1 = resampled(lambda picks: _macro_f1(right[picks], chosen[picks]), len(right))
    metrics = {"accuracy": estimate(_means(right == chosen)), "macro-F1": estimate(f1)}
    return TaskScore(
        task, metrics, (right == chosen).astype(float).tolist(), float(np.bincount(right).max() / len(right))
    )


class _Words:
    """rouge-score's own words on ASCII text. Its tokenizer drops all other letters, which would score them zero."""

    @staticmethod
    def tokenize(text: str) -> list[str]:
        return _WORD.findall(text.lower())


def text_score(task: str, truth: Sequence[str], given: Sequence[str]) -> TaskScore:
    """Return ROUGE F-measures without stemming, and exact match up to letter case and white space."""
    from rouge_score.rouge_scorer import RougeScorer  # slow to import

    scorer = RougeScorer(["rougeL", "rouge1", "rouge2"], tokenizer=_Words())
    pairs = list(zip(truth, given, strict=True))
    scores = [scorer.score(*pair) for pair in pairs]
    rows = {f"ROUGE-{kind}": [float(score[f"rouge{kind}"].fmeasure) for score in scores] for kind in "L12"}
    rows["exact match"] = [float(a.casefold().split() == b.casefold().split()) for a, b in pairs]
    return TaskScore(task, {name: estimate(_means(values)) for name, values in rows.items()}, rows["ROUGE-L"])


def _mean_ratio(ratios: Mapping[str, np.ndarray], names: Sequence[str]) -> Estimate | None:
    return estimate(np.mean([ratios[name] for name in names], 0)) if names else None


def relative_performance(
    scores: Sequence[TaskScore], reference: Sequence[TaskScore], name: str, base: Sequence[TaskScore] = ()
) -> Relative:
    """Return the mean ratio of task scores, resampled on the same rows. A task whose reference is 0 has none.

    If the reference was tuned from a `base` model, it has learnt only the tasks on which it is clearly above that.
    """
    ratios = {}
    for seed, (ours, theirs) in enumerate(zip(scores, reference, strict=True)):
        if theirs.main.value:
            below = _means(theirs.rows, seed)
            ratios[ours.task] = _means(ours.rows, seed) / np.where(below > 0, below, np.nan)
    gains = {a.task: estimate(_means(a.rows) - _means(b.rows)).low for a, b in zip(reference, base, strict=False)}
    left_out = [s.task for s in reference if s.main.low <= (s.majority or 0) or gains.get(s.task, 1) <= 0]
    learnt = [task for task in ratios if task not in left_out]
    return Relative(name, _mean_ratio(ratios, list(ratios)), _mean_ratio(ratios, learnt), left_out)
