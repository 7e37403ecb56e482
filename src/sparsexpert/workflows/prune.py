"""`prune`: a sparse model without training."""

from pathlib import Path
from typing import Any

from sparsexpert import distributed
from sparsexpert.calibration.checking import check_network
from sparsexpert.compression.allocation import chosen_matrices, refuse_fewer_zeros
from sparsexpert.experiments.bound_search import search_sparsity
from sparsexpert.models.loading import ModelSource
from sparsexpert.models.zeros import Zeros
from sparsexpert.planning.demands import for_prune
from sparsexpert.planning.plans import plan_run, takes_dry_run
from sparsexpert.results import ExpertResult, Plan, Trial
from sparsexpert.runs.data_splits import find_data, load_splits, with_general_text
from sparsexpert.runs.publishing import publish_expert
from sparsexpert.runs.run import start_run
from sparsexpert.runs.scores import Scoreboard
from sparsexpert.settings.base import narrowed, validate
from sparsexpert.settings.commands import PruneSettings
from sparsexpert.settings.groups import SplitOptions
from sparsexpert.training.executor import run_recipe
from sparsexpert.training.launcher import check_launcher
from sparsexpert.training.recipes import recipe_steps
from sparsexpert.training.trackers import reporting_to


@takes_dry_run
@distributed.process_group()
def prune(
    model: Any,
    data: Any = None,
    out: str | Path | None = None,
    *,
    eval_data: Any = None,
    tokenizer: Any = None,
    config: str | Path | None = None,
    **options: Any,
) -> ExpertResult | Plan:
    """Prune `model` for the domain of `data`, and write the expert folder `out`.

    `model` is a Hub id, a folder, or a live model with its `tokenizer`; a live model is copied, not changed. `data` is
    a path, a list of paths, a list of rows or a `datasets.Dataset`. `options` are those of `PruneSettings`.
    """
    settings = validate(PruneSettings, options, config)
    source = ModelSource(model, tokenizer, settings.revision)
    if settings.distill_tokens:
        check_launcher()
    matrices = chosen_matrices(source.meta_model(), settings)
    inputs = find_data(data, eval_data, settings, source.positions, capped=True)
    run = start_run("prune", source, settings, out, inputs.files)
    splits = load_splits(source, inputs, narrowed(SplitOptions, settings, validation=settings.validates))
    plan = plan_run(run, settings, splits, for_prune)
    if settings.dry_run:
        return plan

    base, trials, offload = run.load(plan.streams), list[Trial](), plan.streams or not settings.distill_tokens
    check_network(base, replay=True)
    if not settings.searches:
        refuse_fewer_zeros(Zeros.of(base).sparsity(matrices), settings.pattern)
        settings = settings.model_copy(update={"sparsity": settings.pattern})
    with reporting_to(settings.report_to, run.out), run.resumable(settings, splits.fingerprint()) as state:
        splits = with_general_text(splits, base, settings, trains=False)
        scores = Scoreboard(run, splits, base, settings.seed, settings.searches)
        del base
        examples = splits.recipe_data()
        if settings.searches:
            settings, trials = search_sparsity(run, settings, examples, scores, state)
        outcome = run_recipe(run.load(offload), recipe_steps(settings), examples, state)
        return distributed.broadcast_result(lambda: publish_expert(run, settings, outcome, scores, trials))
