"""The conclusion of each report, in a few sentences."""

from statistics import fmean

from sparsexpert.reports.tables import course_name, interval, mean_of_last_quarter
from sparsexpert.results import (
    BASE,
    COLLAPSE,
    DENSE_LORA,
    DISTILLING,
    AnalysisResult,
    CompareResult,
    ExpertResult,
    ExportResult,
    HeldOutTask,
    StudyResult,
)
from sparsexpert.schemes.patterns import SPARSE_FROM
from sparsexpert.schemes.sizes import format_bytes


def _against(value: float, reference: float) -> str:
    change = value / reference - 1
    return f"{abs(change):.1%} {'worse' if change > 0 else 'better'}"


def size_and_zeros(result: ExpertResult | ExportResult) -> str:
    """Return the size of a model's weight files, and its fraction of zeros."""
    return f"{format_bytes(result.bytes or 0)} of weights and {result.sparsity:.1%} zeros"


def remedy(result: ExpertResult | ExportResult) -> str:
    """Return what to do about a collapse."""
    if isinstance(result, ExportResult):
        return "Raise --bits."
    return "Raise --size." if result.bits else "Lower --sparsity."


def _task_verdict(task: HeldOutTask, reference: str) -> str:
    rows = f"{task.rows:,} held-out rows"
    if not (task.learnt and task.relative):
        floor = "zero" if task.kind == "generation" else "the majority class"
        return f"On {rows} the {task.metric} of {reference} is not clearly above {floor}, so the task shows little."
    kept = task.relative
    meaning = "a clear loss" if kept.high < 1 else "a clear gain" if kept.low > 1 else "within noise"
    return (
        f"On {rows} it has {kept.value:.0%} of the {task.metric} of {reference} "
        f"(95% interval {kept.low:.0%} to {kept.high:.0%}), which is {meaning}."
    )


def expert_verdict(result: ExpertResult | ExportResult) -> list[str]:
    """Return sentences on whether a model is fit to ship: its size, task score, perplexity and general ability."""
    if not (comparison := result.comparison):
        return [f"The model has {size_and_zeros(result)}. It was not scored, so nothing is known of its quality."]
    (base, reference, ours), gap = (comparison.scores[index] for index in (0, -2, -1)), comparison.gap
    lines = [f"Do not ship this model: it has collapsed. {remedy(result)}"] * (comparison.loss + 1 >= COLLAPSE)
    lines += [
        f"With {size_and_zeros(result)}, perplexity on held-out data is {ours.perplexity:,.2f}: "
        f"{_against(ours.perplexity, reference.perplexity)} than the {reference.perplexity:,.2f} of {reference.model}.",
        f"The 95% interval of that gap is {gap.low:+.1%} to {gap.high:+.1%}."
        if gap
        else f"That rests on {comparison.protocol.tokens:,} tokens, in too few windows for an interval.",
    ]
    if isinstance(result, ExpertResult) and result.bound_met is not None:
        lines.append(f"The gap is {'within' if result.bound_met else 'over'} --max-loss.")
    if comparison.task:
        lines.append(_task_verdict(comparison.task, reference.model))
    if comparison.agreement is not None:
        lines.append(f"Its likeliest next token is that of {reference.model} {comparison.agreement:.0%} of the time.")
    tuned = isinstance(result, ExpertResult) and set(result.phases) - {DISTILLING}
    if tuned and reference is base and result.sparsity > SPARSE_FROM:
        lines.append("The base model is untuned, which hides what pruning cost; --reference shows that.")
    if ours.general and base.general:
        lines.append(f"On general text from {base.model} it is {_against(ours.general, base.general)} than that model.")
    return lines


def compare_verdict(result: CompareResult) -> list[str]:
    """Return sentences that name the best entry at each sparsity."""
    lines = []
    for sparsity in dict.fromkeys(entry.sparsity for entry in result.entries if entry.sparsity):
        runs: dict[str, list] = {}
        for entry in (entry for entry in result.entries if entry.sparsity == sparsity):
            runs.setdefault(entry.label, []).append(entry)
        best = min(runs.values(), key=lambda entries: fmean(entry.score.perplexity for entry in entries))
        gap, reference = fmean(entry.loss for entry in best), DENSE_LORA if best[0].rank else f"the {BASE}"
        claim = "is" if best[0].bytes else "has the lowest perplexity at that sparsity:"
        line = f"{best[0].label} {claim} {_against(1 + gap, 1)} than {reference}."
        lines.append(line + " It has collapsed." * (1 + gap >= COLLAPSE))
        tested = [
            entry for entries in runs.values() for entry in entries if entry.relative and entry.relative.learnt_tasks
        ]
        if tested:
            top = max(tested, key=lambda entry: entry.relative.learnt_tasks.value)
            kept = interval(top.relative.learnt_tasks)
            lines.append(
                f"On the tasks, {top.label} keeps the most of {top.relative.reference}'s score, in percent: {kept}."
            )
    return lines or ["No sparse model was asked for."]


def study_verdict(result: StudyResult) -> list[str]:
    """Return a sentence for each sparsity, on the method that ends with the lowest perplexity."""
    lines = []
    for sparsity in dict.fromkeys(course.sparsity for course in result.courses):
        best = min((c for c in result.courses if c.sparsity == sparsity), key=lambda course: course.perplexity.mean)
        lines.append(
            f"At {sparsity}, {course_name(best)} ends with the lowest mean perplexity: {best.perplexity.mean:,.2f}, "
            f"against {fmean(result.dense.values()):,.2f} dense. Its mean backward transfer is "
            f"{best.backward_transfer.mean:,.2f}."
        )
    return lines


def analysis_verdict(result: AnalysisResult) -> list[str]:
    """Return sentences on the closest adapters and masks, and on the highest entropy."""
    lines = []
    for kind, pick, words in [
        ("Grassmann distance", min, "The closest adapters are {}, at a mean distance of {:.3f}; chance gives {:.3f}."),
        (
            "projection energy",
            max,
            "{} lies most in the base weights' leading directions: {:.1%}; chance gives {:.1%}.",
        ),
        ("mask overlap", max, "The masks most alike are {}, with {:.1%} in common; chance gives {:.1%}."),
    ]:
        if found := [measure for measure in result.measures if measure.kind == kind]:
            measure = pick(found, key=lambda measure: measure.mean)
            lines.append(words.format(" and ".join(measure.subjects), measure.mean, measure.chance))
    if result.entropy:
        name = max(result.entropy, key=lambda name: mean_of_last_quarter(result.entropy[name]))
        lines.append(
            f"{name} ends its training with the highest entropy: {mean_of_last_quarter(result.entropy[name]):.3f}."
        )
    return lines
