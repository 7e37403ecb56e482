"""Printing each kind of result."""

import json
import os
from collections.abc import Callable, Iterable
from dataclasses import asdict
from typing import Any

from sparsexpert import progress, results
from sparsexpert.cli.terminal import Bars, say, show_notes, show_table
from sparsexpert.errors import SparsexpertError
from sparsexpert.reports import tables, verdicts
from sparsexpert.schemes.patterns import SPARSE_FROM

BOUND_MISSED = 3
_SHOWN = 240


def _findings(found: Iterable[tables.Table], verdict: Iterable[str], result: Any) -> None:
    show_table(*found)
    say()
    show_notes(result.notes)
    say("\n".join(verdict), "bold")
    say(f"Report: {result.out / 'report.html'}")


def _verdict(result: results.ExpertResult | results.ExportResult) -> None:
    for sample in result.samples[:1]:
        for name, text in {
            "Held-out prompt": sample.prompt[-400:],
            "In the data": sample.expected[:400],
            **sample.outputs,
        }.items():
            say(f"\n{name}:", "bold")
            say(text.strip())
    say()
    show_notes(result.notes)
    if result.comparison:
        say("\n".join(verdicts.expert_verdict(result)))


def _expert(result: results.ExpertResult) -> None:
    _verdict(result)
    if overlaps := [f"{entry['mask_overlap']:.3%}" for entry in result.log if "mask_overlap" in entry]:
        say(f"Overlap of successive masks: {', '.join(overlaps)}.")
    say(f"Saved {result.out} with {verdicts.size_and_zeros(result)} in {result.seconds:.0f} s.", "bold")
    if result.report:
        say(f"Report: {result.report}")
    if result.sparsity > SPARSE_FROM and not result.bits:
        say("Zeros in a dense file save nothing by themselves; `sparsexpert export` packs them.", "dim")


def _data(result: results.DataResult) -> None:
    for source in result.sources:
        say(f"{source.name}: {source.records:,} rows, fingerprint {source.fingerprint}", "bold")
    say("Layout: " + "; ".join(f"{name} ({count:,} rows)" for name, count in result.layouts.items()))
    if counts := result.counts:
        windows = f"{counts.tokens:,} in {counts.windows:,} windows of up to {counts.window:,}"
        say(f"Tokens{', estimated from a sample' * counts.estimated}: {windows}; {counts.trained:,} are trained")
        say(f"Cut off: {counts.cut_tokens:,} prompt tokens, in {counts.cut_records:,} rows longer than the window")
    else:
        say(f"{result.characters:,} characters; pass --model to count tokens")
    for number, spans in enumerate(result.examples, 1):
        say(f"\nExample {number}", "bold")
        for span in spans:
            (label, style), text = ("trained", "green") if span.trained else ("context", "dim"), span.text
            if len(text) > 2 * _SHOWN:
                text = f"{text[:_SHOWN]} [... {len(text) - 2 * _SHOWN:,} more ...] {text[-_SHOWN:]}"
            say(f"  {label}: {text!r}", style)


def _inspection(found: results.Inspection) -> None:
    say(f"{found.model}: {found.family}, {found.parameters:,} parameters, {found.dtype}", "bold")
    say(f"Zeros: {found.zeros:,} of {found.prunable:,} block weights ({found.sparsity:.2%}), {found.pattern}")
    room = (
        ""
        if found.dtype.startswith("packed") or found.sparsity < SPARSE_FROM
        else "; zeros take as much room as other weights"
    )
    say(f"Weights on disk: {found.weight_bytes / 1e6:,.1f} MB{room}")
    show_table(tables.matrix_table(found))
    for number, step in enumerate(found.lineage, 1):
        say(f"{number}. {step}")


def _show(result: Any) -> None:
    if comparison := getattr(result, "comparison", None):
        show_table(tables.comparison_table(comparison))
    match result:
        case results.ExpertResult():
            return _expert(result)
        case results.CompareResult():
            return _findings(tables.compare_tables(result), verdicts.compare_verdict(result), result)
        case results.StudyResult():
            return _findings(tables.study_tables(result), verdicts.study_verdict(result), result)
        case results.AnalysisResult():
            return _findings(tables.analysis_tables(result), verdicts.analysis_verdict(result), result)
        case results.Inspection():
            _inspection(result)
        case results.DataResult():
            _data(result)
        case results.Plan():
            show_table(tables.plan_table(result))
        case results.EvalResult():
            show_table(*tables.eval_tables(result))
        case results.SpeedResult():
            show_table(tables.speed_table(result))
        case results.StoreResult():
            show_table(tables.store_table(result))
        case results.ExportResult():
            _verdict(result)
            size = f"{result.bytes / 1e6:,.1f} MB, {result.bytes / result.dense_bytes:.0%} of dense"
            return say(f"Saved {result.out} in {result.seconds:.0f} s: {size}.", "bold")
        case results.Generation():
            say(f"Saved {result.rows:,} answers in {result.out} in {result.seconds:.0f} s." if result.out else "")
    return show_notes(getattr(result, "notes", ()))


def _exit_status(result: results.ExpertResult, gap: float, reference: str) -> int:
    """Announce a collapse or a missed bound on standard error."""
    if result.collapsed:
        message = f"its perplexity is {gap + 1:,.1f} times that of {reference}. {verdicts.remedy(result)}"
        say(f"THE MODEL HAS COLLAPSED: {message}", "bold red", stderr=True)
    if result.bound_met is False:
        where = "It met the bound on the validation split, but on the test split" if result.trials else "error:"
        say(f"{where} the perplexity gap to {reference} is {gap:.1%}, over --max-loss.", "red", stderr=True)
    return BOUND_MISSED if result.bound_met is False and not result.trials else 0


def present(work: Callable[[], Any], as_json: bool) -> int:
    """Do the work with progress bars, print its result, and return the exit status. Only rank zero prints."""
    if os.environ.get("RANK", "0") != "0" and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        work()
        return 0
    with progress.showing(Bars()):
        result = work()
    if result is None:
        return 0
    print(json.dumps(asdict(result), default=str)) if as_json else _show(result)
    if isinstance(result, results.Plan) and result.refusal:
        raise SparsexpertError(result.refusal)
    if isinstance(result, results.ExpertResult) and result.comparison:
        return _exit_status(result, result.comparison.loss, result.comparison.scores[-2].model)
    return 0
