"""`compare`: methods and recipes, by sparsities, ranks and seeds."""

import gc
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from sparsexpert import progress
from sparsexpert.calibration.checking import check_network
from sparsexpert.compression.allocation import chosen_matrices, refuse_fewer_zeros
from sparsexpert.data.sources import Source
from sparsexpert.data.tasks import digest
from sparsexpert.errors import SparsexpertError
from sparsexpert.evaluation.answers import Sampler
from sparsexpert.evaluation.perplexity import protocol_of
from sparsexpert.experiments.comparison import against_dense, comparison_rows, measure_row
from sparsexpert.hardware.devices import choose_device, choose_dtype
from sparsexpert.models.loading import ModelSource
from sparsexpert.models.zeros import sparsity
from sparsexpert.reports.pages import compare_page
from sparsexpert.results import CompareResult, Entry
from sparsexpert.runs.data_splits import find_data, load_splits
from sparsexpert.runs.sizes import checked_fit
from sparsexpert.settings.base import narrowed, validate
from sparsexpert.settings.commands import CompareSettings
from sparsexpert.settings.groups import SparsityOptions, SplitOptions
from sparsexpert.storage.atomic import check_space, output_path, replace_file, write_json
from sparsexpert.storage.resuming import STUDY_FOLDER, check_resumable, open_run_state
from sparsexpert.training.executor import RecipeData, discard_work
from sparsexpert.training.stops import unlearnt_stops


def compare(
    model: Any,
    data: Any = None,
    out: str | Path | None = None,
    *,
    eval_data: Any = None,
    tokenizer: Any = None,
    config: str | Path | None = None,
    **options: Any,
) -> CompareResult:
    """Make and score every combination; `out` receives compare.json and report.html, and no model.

    `options` are those of `CompareSettings`.
    """
    settings = validate(CompareSettings, options, config)
    source = ModelSource(model, tokenizer, settings.revision)
    folder, device, meta, seed = output_path(out), choose_device(settings.device), source.meta_model(), settings.seed[0]
    dtype, trains = choose_dtype(settings.dtype, device), bool(settings.recipe)
    plain = source.plain_dtype(dtype, settings.dtype is not None) if settings.size else dtype
    sized = {str(size): checked_fit(source, plain, size).step for size in settings.size}
    for pattern in settings.sparsity:
        chosen_matrices(meta, SparsityOptions(sparsity=pattern))
    rows = list(dict.fromkeys(comparison_rows(settings, meta.width, sized)))
    inputs = find_data(data, eval_data, settings, source.positions, capped=bool(settings.train_tokens or not trains))
    if settings.suite and not inputs.eval_data:
        inputs = replace(inputs, eval_data=[Source("test text", content=inputs.suite.documents)])
    check_resumable(folder, STUDY_FOLDER, settings.resume, settings.overwrite, [*inputs.files, *source.folders])
    check_space(folder, 3 * dtype.itemsize * meta.model.num_parameters())

    splits = load_splits(source, inputs, narrowed(SplitOptions, settings, seed=seed, trains=trains), settings)
    if not splits.test:
        raise SparsexpertError("There is too little data to hold any out; give more, or --eval-data.")
    base = source.load(device, dtype)
    check_network(base, replay=True)
    if any(row.sparsity and row.sparsity not in sized for row in rows):
        refuse_fewer_zeros(sparsity(base), min(settings.sparsity, key=lambda pattern: pattern.fraction))
    new_tokens = unlearnt_stops(base, splits.training, splits.encoder) if trains else []
    del base
    sampler, entries = Sampler(splits.encoder, [r for task in splits.tasks for r in task.records] or splits.held), []
    identity = {"model": source.fingerprint(), "dtype": str(dtype), "first seed": seed}
    identity |= {"data or window": splits.fingerprint()[:3], "task": digest(splits.tasks)}

    with open_run_state(folder, STUDY_FOLDER, identity, settings.resume) as state:
        for part in filter(Path.is_dir, state.folder.glob("*")):  # a step that was cut off starts again, to be timed
            if not state.within(part.name).has_result("cost"):
                state.within(part.name).clear()
        for index, row in enumerate(progress.track(rows, "Comparing")):
            gc.collect()  # the last model, which would count toward this one's memory
            drawn = splits.drawn(settings.train_tokens, splits.calib_tokens, None if row.seed == seed else row.seed)
            job = row, RecipeData(drawn.training, drawn.calibration, new_tokens, row.seed), splits, sampler, state
            entry = state.once(row.key, lambda: measure_row(source.load(device, dtype), *job))  # noqa: B023
            entries.append(TypeAdapter(Entry).validate_python(entry | {"name": row.name}))
            discard_work(
                state, row.steps, row.seed, [later.steps for later in rows[index + 1 :] if later.seed == row.seed]
            )
        samples = sampler.samples({entry.label: entry.outputs for entry in entries if entry.seed in (None, seed)})
        notes = list(dict.fromkeys(splits.notes + [note for entry in entries for note in entry.notes]))
        protocol = protocol_of(splits.test, splits.encoder.window)
        result = CompareResult(folder, source.name, protocol, against_dense(entries), samples, notes)
        write_json(folder / "compare.json", asdict(result) | {"out": folder.name})
        replace_file(folder / "report.html", compare_page(result))
    return result
