"""`compress`: a model file of a given size, without training."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from sparsexpert import distributed
from sparsexpert.calibration.checking import check_network
from sparsexpert.compression.allocation import chosen_matrices, refuse_fewer_zeros
from sparsexpert.experiments.bound_search import search_size
from sparsexpert.models.loading import ModelSource
from sparsexpert.models.zeros import Zeros
from sparsexpert.planning.demands import for_compress
from sparsexpert.planning.plans import plan_run, takes_dry_run
from sparsexpert.results import ExpertResult, Plan, Trial
from sparsexpert.runs.data_splits import find_data, load_splits, with_general_text
from sparsexpert.runs.publishing import publish_expert
from sparsexpert.runs.run import start_run
from sparsexpert.runs.scores import Scoreboard
from sparsexpert.runs.sizes import fit_of
from sparsexpert.settings.base import narrowed, validate
from sparsexpert.settings.commands import CompressSettings
from sparsexpert.settings.groups import SplitOptions
from sparsexpert.training.executor import run_recipe
from sparsexpert.training.launcher import check_launcher
from sparsexpert.training.recipes import compress_steps
from sparsexpert.training.trackers import reporting_to


@takes_dry_run
@distributed.process_group()
def compress(
    model: Any,
    data: Any = None,
    out: str | Path | None = None,
    *,
    eval_data: Any = None,
    tokenizer: Any = None,
    config: str | Path | None = None,
    **options: Any,
) -> ExpertResult | Plan:
    """Fit `model` into a size for the domain of `data`, and write the folder `out`.

    `model` and `data` are as for `prune`. `options` are those of `CompressSettings`.
    """
    settings = validate(CompressSettings, options, config)
    source = ModelSource(model, tokenizer, settings.revision)
    if settings.distill_tokens:
        check_launcher()
    meta = source.meta_model()
    matrices = chosen_matrices(meta, settings)
    inputs = find_data(data, eval_data, settings, source.positions, capped=True)
    run = start_run("compress", source, settings, out, inputs.files)
    fit_of(run, settings)  # before the data is read
    splits = load_splits(source, inputs, narrowed(SplitOptions, settings, validation=settings.validates))
    fit = fit_of(run, settings, splits.encoder.format)
    plan = plan_run(run, settings, splits, partial(for_compress, size=fit.step.size))
    if settings.dry_run:
        return replace(plan, output_bytes=fit.step.size)

    base, trials, offload = run.load(plan.streams), list[Trial](), plan.streams or not settings.distill_tokens
    check_network(base, replay=True)
    if settings.sparsity:
        refuse_fewer_zeros(Zeros.of(base).sparsity(matrices), settings.sparsity)
    with reporting_to(settings.report_to, run.out), run.resumable(settings, splits.fingerprint()) as state:
        splits = with_general_text(splits, base, settings, trains=False)
        scores = Scoreboard(run, splits, base, settings.seed, settings.searches)
        del base
        examples, step = splits.recipe_data(), fit.step
        if settings.searches:
            step, trials = search_size(run, settings, fit, examples, scores, state)
        outcome = run_recipe(run.load(offload), compress_steps(settings, step), examples, state)
        outcome.notes += fit.notes
        return distributed.broadcast_result(lambda: publish_expert(run, settings, outcome, scores, trials))
