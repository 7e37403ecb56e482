"""`export`: a model as a folder in another format."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from sparsexpert.calibration.checking import check_network
from sparsexpert.calibration.fisher import FISHER_FRACTION
from sparsexpert.calibration.statistics import Statistics, with_fisher
from sparsexpert.compression.allocation import Allocation
from sparsexpert.compression.pipeline import Compressor, packed_parts
from sparsexpert.compression.type_allocation import allocate_types
from sparsexpert.data.prompts import PromptFormat, choose_format
from sparsexpert.data.sources import as_sources
from sparsexpert.errors import SparsexpertError
from sparsexpert.evaluation.perplexity import fingerprint
from sparsexpert.formats.manifest import Manifest, read_held_out, read_manifest, read_seen, saved_format
from sparsexpert.formats.writers import SaveRequest
from sparsexpert.methods.block_rounding import BLOCKS
from sparsexpert.methods.quantisation import quantisation_method
from sparsexpert.models.loading import ModelSource
from sparsexpert.models.zeros import Zeros
from sparsexpert.planning.demands import for_export
from sparsexpert.planning.plans import plan_run, takes_dry_run
from sparsexpert.registry import FORMATS, Need, resolve
from sparsexpert.results import ExportResult, Plan
from sparsexpert.runs.data_splits import DataInputs, load_splits
from sparsexpert.runs.hub import push
from sparsexpert.runs.publishing import describe, manifest_of, staged_expert, weight_bytes, write_run
from sparsexpert.runs.run import start_run
from sparsexpert.runs.scores import Scoreboard
from sparsexpert.runs.sizes import checked_fit
from sparsexpert.schemes.patterns import SPARSE_FROM
from sparsexpert.settings.base import narrowed, validate
from sparsexpert.settings.commands import ExportSettings
from sparsexpert.settings.groups import Columns, SplitOptions


def _carried_over(
    ours: Manifest, earlier: Manifest | None, settings: ExportSettings, prompts: PromptFormat | None
) -> Manifest:
    """Keep the record of how the model was made. Its earlier scores hold only as long as no weight was rounded."""
    changes: dict[str, Any] = {"export": ours.settings, "lineage": ours.lineage, "prompt_format": prompts, "bits": {}}
    if earlier:
        same = FORMATS[settings.format].lossless and settings.bits in (None, 16) and not settings.dtype
        changes |= {"comparison": earlier.comparison if same else ours.comparison, "data": earlier.data + ours.data}
    return (earlier or ours).model_copy(update=changes)


@takes_dry_run
def export(
    model: Any,
    out: str | Path,
    *,
    data: Any = None,
    eval_data: Any = None,
    tokenizer: Any = None,
    config: str | Path | None = None,
    **options: Any,
) -> ExportResult | Plan:
    """Write `model` to the folder `out` in another format. `options` are those of `ExportSettings`.

    `data` lets 8- and 4-bit formats compensate for their rounding, and some of it is held out to show the result.
    """
    settings = validate(ExportSettings, options, config)
    source = ModelSource(model, tokenizer, settings.revision)
    inputs = DataInputs(as_sources(data), as_sources(eval_data))
    form, bits = FORMATS[settings.format], settings.bit_width
    has_data, meta = bool(inputs.data or inputs.eval_data), source.meta_model()
    if has_data and (not form.stores_codes or bits == 16):
        raise SparsexpertError(
            "--data serves only packed and compressed-tensors at 8 or 4 bits; for calibrated GGUF, use `compress`."
        )
    if form.checker:
        resolve(form.checker)(source)
    run = start_run("export", source, settings, out, inputs.files)
    splits = load_splits(source, inputs, narrowed(SplitOptions, settings)) if has_data else None
    if not splits:  # nothing is computed, so each tensor is held exactly
        exact = source.config_dtype if settings.dry_run else source.stored_dtype
        run = replace(run, device=torch.device("cpu"), dtype=run.saved_dtype or exact)
    step = (
        checked_fit(source, run.plain_dtype(not settings.dry_run), None, settings.format, bits).step
        if form.layout and form.stores_codes
        else None
    )
    examples = splits.calibration if splits else []
    plan = plan_run(run, settings, splits, for_export)
    if settings.dry_run:
        return plan

    network, prompts, packed, notes = run.load(offload=True), saved_format(source), None, splits.notes if splits else []
    if splits:
        check_network(network, replay=True)
    zeros = Zeros.of(network)
    if settings.system is not None:
        prompts = choose_format(prompts, source.tokenizer, Columns(system=settings.system))
    with run.resumable(settings, fingerprint(examples)) as state, staged_expert(run) as folder:
        scores = Scoreboard(run, splits, run.load(plan.streams), settings.seed) if splits else None
        if form.stores_codes:
            allocation, method = Allocation.of_bits(network, bits, run.dtype), quantisation_method(bits, has_data)
            if step and step.layout:
                allocation = allocate_types(network, step.layout, step.size, {})
                method = BLOCKS if has_data else replace(BLOCKS, needs=Need.NOTHING)
            statistics = Statistics(examples)
            if Need.FISHER in method.needs:
                statistics = with_fisher(network, examples, FISHER_FRACTION, state)
            notes += Compressor(network, method, allocation, statistics).run(state)
            packed = packed_parts(network, state)
        notes += resolve(form.writer)(SaveRequest(folder, network, source, run.saved_dtype, prompts, (), bits, packed))
        del network
        if scores:
            scores.add_saved(folder)
            notes += scores.notes
        comparison = scores.comparison() if scores else None
        size, samples = weight_bytes(folder), scores.samples() if scores else []
        manifest = manifest_of(run, settings, zeros, splits.sources if splits else [], comparison)
        describe(folder, _carried_over(manifest, read_manifest(source), settings, prompts), source)
    if bits == 4 and not has_data:
        notes.append("The weights were rounded without data, which loses far more at 4 bits; pass --data.")
    if form.layout and zeros.sparsity() > SPARSE_FROM:
        notes.append(f"In {settings.format}, zeros are weights like any other; --sparsity width:25% helps there.")
    dense = meta.model.num_parameters() * source.stored_dtype.itemsize
    result = ExportResult(
        run.out, settings.format, zeros.sparsity(), size, dense, run.seconds, comparison, notes, samples
    )
    if seen := splits.seen if splits else read_seen(source):
        write_run(run.out, result, seen, scores.held_out if scores else read_held_out(source))
    return replace(result, notes=notes + push(run.out, settings))
