"""The HTML report of each command: the verdict, and then the evidence."""

from collections.abc import Mapping, Sequence
from statistics import fmean

from sparsexpert.reports import tables, verdicts
from sparsexpert.reports.page import Page, Section, render
from sparsexpert.reports.plots import Panel, Series, line_figure, study_figures
from sparsexpert.results import BASE, AnalysisResult, CompareResult, ExpertResult, StudyResult, grouped
from sparsexpert.schemes.patterns import SPARSE_FROM

Log = Sequence[Mapping[str, float]]
_MOST_POINTS = 50


def _layer_means(values: Mapping[str, float], scale: float = 100) -> list[tuple[float, float]]:
    return [(layer, scale * fmean(group)) for layer, group in sorted(grouped(values)[0].items())]


def _smoothed(values: Sequence[float], start: float = 0) -> list[tuple[float, float]]:
    size = 1 + len(values) // _MOST_POINTS
    return [(start + first, fmean(values[first : first + size])) for first in range(0, len(values), size)]


def _curves(logs: Mapping[str, Log]) -> Section:
    panels = []
    for kind, label in (("loss", "Cross-entropy loss"), ("entropy", "Entropy")):
        series = {
            name: _smoothed([e[kind] for e in log if kind in e], log[0]["step"]) for name, log in logs.items() if log
        }
        panels.append(Panel("Step", label, series))
    return Section("Training", line_figure(panels))


def _by_type(values: Mapping[str, float], scale: float) -> Series:
    """Return a line over the layers for each type of matrix that blocks have."""
    lines = {
        kind: _layer_means({name: value for name, value in values.items() if name.endswith(f".{kind}")}, scale)
        for kind in grouped(values)[1]
    }
    return {kind: line for kind, line in lines.items() if line}


def expert_page(result: ExpertResult, matrices: Mapping[str, float]) -> str:
    """Return the HTML report of `prune`, `compress` or `adapt`. `matrices` has each matrix's sparsity."""
    quality = Section("Quality")
    if result.comparison:
        trials = sorted((t.bytes / 1e6 if t.bytes else 100 * t.sparsity, 100 * t.loss) for t in result.trials)
        gaps = Panel("Size, MB" if result.bits else "Zeros, %", "Perplexity gap, %", {"trials": trials})
        quality = Section(
            "Quality", line_figure([gaps] * (len(trials) > 2)), [tables.comparison_table(result.comparison)]
        )
    phases = {f"{n + 1}. {name}": [e for e in result.log if e["phase"] == n] for n, name in enumerate(result.phases)}
    zeros = Panel("Layer", "Zeros, %", _by_type(matrices, 100) if result.sparsity > SPARSE_FROM else {})
    layers = line_figure([Panel("Layer", "Bits a weight", _by_type(result.bits, 1)), zeros])
    sections = [
        quality,
        Section("Bits and zeros by layer", layers, [tables.bits_table(result.bits, matrices)])
        if result.bits
        else Section("Sparsity by layer", layers),
        _curves(phases),
        Section("Sample outputs", samples=result.samples),
    ]
    alarm = result.collapsed or result.bound_met is False
    return render(Page(result.out.resolve().name, verdicts.expert_verdict(result), sections, result.notes, alarm))


def compare_page(result: CompareResult) -> str:
    """Return the HTML report of `compare`."""

    def against_sparsity(values: Mapping[int, float]) -> Series:
        """Average over seeds. An N:M pattern is a line of its own."""
        found: dict[str, dict[float, list[float]]] = {}
        for index, value in values.items():
            entry = result.entries[index]
            name = entry.label if ":" in (entry.sparsity or "") else entry.series
            found.setdefault(name, {}).setdefault(round(100 * entry.score.sparsity, 1), []).append(value)
        return {name: [(x, fmean(ys)) for x, ys in sorted(points.items())] for name, points in found.items()}

    entries = {index: entry for index, entry in enumerate(result.entries) if not entry.bytes}
    by_size = sorted((entry.bytes / 1e6, entry.score.perplexity) for entry in result.entries if entry.bytes)
    sized = {"compress": by_size, BASE: [(size, result.entries[0].score.perplexity) for size, _ in by_size]}
    entries = entries if len(entries) > 1 or not by_size else {}
    kept = {i: 100 * e.relative.every_task.value for i, e in entries.items() if e.relative and e.relative.every_task}
    panels = [
        Panel("Zeros, %", "Held-out perplexity", against_sparsity({i: e.score.perplexity for i, e in entries.items()})),
        Panel("Zeros, %", "Relative performance, %", against_sparsity(kept)),
        Panel("Size, MB", "Held-out perplexity", sized),
    ]
    first = {entry.label: entry for entry in result.entries if entry.seed == result.entries[-1].seed}
    layers = {name: _layer_means(entry.matrices) for name, entry in first.items() if entry.sparsity}
    sections = [
        Section(
            f"Quality against {'size' if by_size else 'sparsity'}", line_figure(panels), tables.compare_tables(result)
        ),
        Section("Sparsity by layer", line_figure([Panel("Layer", "Zeros, %: mean over matrices", layers)])),
        _curves({name: entry.log for name, entry in first.items()}),
        Section("Sample outputs", samples=result.samples),
    ]
    return render(Page(f"A comparison on {result.model}", verdicts.compare_verdict(result), sections, result.notes))


def study_page(result: StudyResult) -> str:
    """Return the HTML report of `domains study`."""
    figures, found = study_figures(result), tables.study_tables(result)
    sections = [
        Section("Quality against sparsity", [figures["transfer"]], found[1::2]),
        Section("Stage by stage", [figures["stages"]], found[::2]),
    ]
    return render(Page(f"Continual pruning of {result.model}", verdicts.study_verdict(result), sections, result.notes))


def analysis_page(result: AnalysisResult) -> str:
    """Return the HTML report of `analyze`."""
    sections = []
    for kind in dict.fromkeys(measure.kind for measure in result.measures):
        measures = [measure for measure in result.measures if measure.kind == kind]
        title = kind[0].upper() + kind[1:]
        lines: Series = {" and ".join(m.subjects): _layer_means(m.matrices, 1) for m in measures}
        sections.append(Section(title, line_figure([Panel("Layer", title, lines)]), [tables.measure_table(measures)]))
    if result.entropy:
        curves = {name: _smoothed(values) for name, values in result.entropy.items()}
        figure = line_figure([Panel("Step", "Entropy", curves)])
        sections.append(Section("Training entropy", figure, [tables.entropy_table(result)]))
    return render(Page("Adapters and masks", verdicts.analysis_verdict(result), sections, result.notes))
