"""Results as tables of plain text, for the terminal and the model card alike."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from sparsexpert.results import (
    AnalysisResult,
    CompareResult,
    Comparison,
    Course,
    Estimate,
    EvalResult,
    Inspection,
    Measure,
    Plan,
    Protocol,
    Relative,
    Score,
    SpeedResult,
    Spread,
    StoreResult,
    StudyResult,
    TaskScore,
    grouped,
)
from sparsexpert.schemes.sizes import format_bytes


@dataclass(frozen=True)
class Table:
    """Column headings, rows of cells and a caption."""

    columns: list[str]
    rows: list[list[str]]
    caption: str = ""


def _protocol(protocol: Protocol) -> str:
    return f"{protocol.tokens:,} tokens in windows of up to {protocol.window:,}, fingerprint {protocol.fingerprint}"


def _cells(score: Score) -> list[str]:
    spread = f" ({score.interval.low:,.2f} to {score.interval.high:,.2f})" if score.interval else ""
    return [score.model, f"{score.sparsity:.1%}", f"{score.perplexity:,.2f}{spread}"]


def _intervals(scores: Sequence[Score]) -> str:
    if any(score.interval for score in scores):
        return "In brackets: 95% bootstrap intervals over the windows."
    return "There is no interval, which takes five windows."


def comparison_table(comparison: Comparison) -> Table:
    """Return the closing table of a run: each model's zeros and perplexities."""
    columns, rows = ["Model", "Zeros", "Domain perplexity"], [_cells(score) for score in comparison.scores]
    caption = (
        f"Lower is better. Domain: held-out data, {_protocol(comparison.protocol)}. {_intervals(comparison.scores)}"
    )
    if gap := comparison.gap:
        caption += f" Gap to {comparison.scores[-2].model}: {gap.value:+.1%} ({gap.low:+.1%} to {gap.high:+.1%})."
    if task := comparison.task:
        columns.append(f"{task.metric}, %")
        for row, score in zip(rows, comparison.scores, strict=True):
            row.append(interval(score.task))
        caption += f" {task.metric}: higher is better; {task.kind} on {task.rows:,} held-out rows."
    if comparison.agreement is not None:
        caption += f" The last two models agree on the likeliest token at {comparison.agreement:.1%} of those tokens."
    for name in comparison.scores[0].earlier:
        columns.append(f"Earlier perplexity, on {name}")
        for row, score in zip(rows, comparison.scores, strict=True):
            row.append(f"{score.earlier[name]:,.2f}")
    if comparison.general_protocol:
        source = comparison.scores[0].model
        columns.append(f"General perplexity, on text from {source}")
        for row, score in zip(rows, comparison.scores, strict=True):
            row.append(f"{score.general:,.2f}")
        caption += f" General: text that {source} generated, {_protocol(comparison.general_protocol)}."
    return Table(columns, rows, caption)


def interval(estimate: Estimate | None) -> str:
    """Return an estimate in percent, as "value (low to high)"; no text for None."""
    return f"{100 * estimate.value:.1f} ({100 * estimate.low:.1f} to {100 * estimate.high:.1f})" if estimate else ""


def _task_tables(
    names: Sequence[str], tasks: Sequence[list[TaskScore]], relative: Sequence[Relative | None]
) -> list[Table]:
    found = []
    for scores in zip(*tasks, strict=True):
        rows = [[name, *map(interval, score.metrics.values())] for name, score in zip(names, scores, strict=True)]
        majority = f" The majority class scores {100 * scores[0].majority:.1f}." if scores[0].majority else ""
        caption = f"Percent, with 95% bootstrap intervals over {len(scores[0].rows):,} rows.{majority}"
        found.append(Table([scores[0].task, *scores[0].metrics], rows, caption))
    if related := [(name, one) for name, one in zip(names, relative, strict=True) if one]:
        references = " or ".join(sorted({one.reference for _, one in related}))
        caption = f"Mean over tasks of accuracy or ROUGE-L, in percent of the score of {references}."
        columns = ["Relative performance", "All tasks"]
        if left_out := sorted({task for _, one in related for task in one.left_out}):
            caption += f" On {', '.join(left_out)} the reference is not clearly above the majority class, zero,"
            caption += " or the base model that it was tuned from."
            columns.append("Learnt tasks only")
        rows = [[name, interval(one.every_task), interval(one.learnt_tasks)][: len(columns)] for name, one in related]
        found.append(Table(columns, rows, caption))
    return found


def eval_tables(result: EvalResult) -> list[Table]:
    """Return the perplexities of `eval`, and then its task scores."""
    caption = f"Scored on {'; '.join(map(_protocol, dict.fromkeys(result.protocols)))}. {_intervals(result.scores)}"
    first = Table(["Model", "Zeros", "Perplexity"], [_cells(score) for score in result.scores], caption)
    return [first, *_task_tables([score.model for score in result.scores], result.tasks, result.relative)]


def compare_tables(result: CompareResult) -> list[Table]:
    """Return the perplexities and costs of `compare`, and then its task scores."""
    entries = result.entries
    seeded = len({entry.seed for entry in entries[1:]}) > 1
    names = [entry.label + f", seed {entry.seed}" * (seeded and entry.seed is not None) for entry in entries]
    rows = [
        [
            name,
            *_cells(e.score)[1:],
            *([f"{e.loss:+.1%}", f"{e.seconds:,.0f}", f"{e.peak_bytes / 2**20:,.0f}"] if e.seconds else [""] * 3),
        ]
        for name, e in zip(names, entries, strict=True)
    ]
    caption = (
        f"Held-out data, {_protocol(result.protocol)}. {_intervals([entries[0].score])} "
        "The perplexity gap is to the dense LoRA of the same rank and seed, or without "
        "training to the base model. Time and memory include shared steps, and not the scoring."
    )
    first = Table(["Model", "Zeros", "Perplexity", "Gap", "Seconds", "Peak MiB"], rows, caption)
    return [first, *_task_tables(names, [entry.tasks for entry in entries], [entry.relative for entry in entries])]


def measure_table(measures: Sequence[Measure]) -> Table:
    """Return measures of one kind, by type of matrix."""
    types = list(dict.fromkeys(name for measure in measures for name in measure.by_type))
    rows = [
        [
            " and ".join(m.subjects),
            *("" if v is None else f"{v:.3f}" for v in (m.mean, m.chance, *map(m.by_type.get, types))),
        ]
        for m in measures
    ]
    return Table([measures[0].kind, "Mean", "Chance", *types], rows)


def mean_of_last_quarter(values: Sequence[float]) -> float:
    """Return the mean of the last quarter of `values`."""
    return fmean(values[3 * len(values) // 4 :])


def entropy_table(result: AnalysisResult) -> Table:
    """Return each expert's mean training entropy."""
    rows = [
        [name, f"{fmean(values):.3f}", f"{mean_of_last_quarter(values):.3f}"] for name, values in result.entropy.items()
    ]
    return Table(["Training entropy", "Mean", "Last quarter"], rows, "Nats, over supervised tokens.")


def analysis_tables(result: AnalysisResult) -> list[Table]:
    """Return a table for each kind of measure, and one of training entropy if there is any."""
    kinds = dict.fromkeys(measure.kind for measure in result.measures)
    found = [measure_table([measure for measure in result.measures if measure.kind == kind]) for kind in kinds]
    return [*found, entropy_table(result)] if result.entropy else found


def speed_table(result: SpeedResult) -> Table:
    """Return each model's size and speeds, with their ratios to the first model's."""
    first = result.models[0]
    rows = [
        [
            one.model,
            f"{one.bytes / 1e6:,.1f}",
            f"{one.prefill:,.0f} ({one.prefill / first.prefill:.2f}x)",
            f"{one.decoding:,.1f} ({one.decoding / first.decoding:.2f}x)",
        ]
        for one in result.models
    ]
    caption = f"One prompt of {result.prompt_tokens:,} tokens, then {result.new_tokens:,} more; {result.hardware}."
    return Table(["Model", "Weights, MB", "Prefill, tokens/s", "Decoding, tokens/s"], rows, caption)


def matrix_table(inspection: Inspection) -> Table:
    """Return sparsity by kind of matrix, over the blocks."""
    _, kinds = grouped(inspection.matrices)
    rows = [[kind, *(f"{measure(values):.1%}" for measure in (fmean, min, max))] for kind, values in kinds.items()]
    return Table(["Matrix", "Mean zeros", "Least", "Most"], rows)


def store_table(result: StoreResult) -> Table:
    """Return the domains in a store."""
    rows = [[d.name, f"{d.tokens:,}", str(d.window), ", ".join(item.name for item in d.data)] for d in result.domains]
    kept = "only their running sum" if result.sum_only else "each domain apart"
    caption = f"{result.store}: {result.method} statistics for {result.model}, {kept}, {result.bytes / 1e6:,.1f} MB."
    return Table(["Domain", "Tokens", "Window", "Data"], rows, caption)


def course_name(course: Course) -> str:
    """Return a method's name in a study, with its mode if it is a baseline."""
    return course.method if course.mode == "accumulated" else f"{course.method}, {course.mode}"


def _triple(spread: Spread) -> str:
    return f"{spread.mean:,.2f} / {spread.maximum:,.2f} / {spread.deviation:,.2f}"


def study_tables(result: StudyResult) -> list[Table]:
    """Return, for each sparsity, the first order stage by stage and the summary over all orders."""
    names, tables = list(result.dense), []
    for sparsity in dict.fromkeys(course.sparsity for course in result.courses):
        rows, summary = [["dense", "", *(f"{value:,.2f}" for value in result.dense.values()), ""]], []
        for course in (course for course in result.courses if course.sparsity == sparsity):
            for stage in course.stages[: len(names)]:
                scores = [f"{stage.perplexity[name]:,.2f}" if name in stage.order else "" for name in names]
                label, moved = (course_name(course), "") if stage.moved is None else ("", f"{stage.moved:.1%}")
                rows.append([label, stage.order[-1], *scores, moved])
            spreads = _triple(course.backward_transfer), _triple(course.perplexity)
            summary.append([course_name(course), *spreads, f"{course.moved:.1%}"])
        caption = "Perplexity in the first order; study.json has all."
        tables.append(Table([f"At {sparsity}", "After", *names, "Mask moved"], rows, caption))
        caption = "Mean / maximum / standard deviation over all orders. Lower is better."
        tables.append(Table([f"At {sparsity}", "Backward transfer", "Last perplexity", "Mask moved"], summary, caption))
    return tables


def bits_table(bits: Mapping[str, float], zeros: Mapping[str, float]) -> Table:
    """Return the bits and the zeros of each type of matrix."""
    sparsity = {kind: f"{fmean(values):.1%}" for kind, values in grouped(zeros)[1].items()}
    rows = [
        [kind, *(f"{pick(values):.2f}" for pick in (fmean, min, max)), sparsity.get(kind, "")]
        for kind, values in grouped(bits)[1].items()
    ]
    return Table(["Matrix", "Bits a weight", "Least", "Most", "Zeros"], rows, "Over the layers, with scales included.")


def plan_table(plan: Plan) -> Table:
    """Return a dry run's memory and disk, needed and free."""
    sizes = {f"Memory on {plan.device}": (plan.memory, plan.free_memory), "Disk": (plan.disk, plan.free_disk)}
    how = "The model is read a block at a time." if plan.streams else "The whole model is held in memory at times."
    rows = [[name, *(f"{size / 1e9:,.2f}" for size in pair)] for name, pair in sizes.items()]
    how += f" The weight file will take at most {format_bytes(plan.output_bytes)}." if plan.output_bytes else ""
    return Table(["", "Needed, GB", "Free, GB"], rows, f"These are estimates. {how} Nothing was written.")
