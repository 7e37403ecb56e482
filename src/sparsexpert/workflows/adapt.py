"""`adapt`: fine-tune, and prune or fit a size."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from sparsexpert import distributed
from sparsexpert.calibration.checking import check_network
from sparsexpert.compression.allocation import chosen_matrices, refuse_fewer_zeros
from sparsexpert.data.batches import count_tokens
from sparsexpert.experiments.bound_search import search_sparsity
from sparsexpert.models.loading import ModelSource
from sparsexpert.models.structure import Network
from sparsexpert.models.zeros import Zeros, pattern_of
from sparsexpert.planning.demands import for_adapt
from sparsexpert.planning.plans import plan_run, takes_dry_run
from sparsexpert.results import DENSE_LORA, TUNED, ExpertResult, Plan, Trial
from sparsexpert.runs.data_splits import find_data, load_splits, with_general_text
from sparsexpert.runs.publishing import publish_expert
from sparsexpert.runs.replay import replay_fraction, with_replay
from sparsexpert.runs.run import start_run
from sparsexpert.runs.scores import Scoreboard
from sparsexpert.runs.sizes import Fit, fit_of
from sparsexpert.schemes.patterns import SPARSE_FROM, Pattern
from sparsexpert.settings.base import narrowed, validate
from sparsexpert.settings.commands import AdaptSettings
from sparsexpert.settings.groups import SplitOptions
from sparsexpert.training.executor import run_recipe
from sparsexpert.training.launcher import check_launcher
from sparsexpert.training.recipes import Step, Train, compress_steps, keeping_zeros, recipe_steps, with_defaults
from sparsexpert.training.stops import unlearnt_stops
from sparsexpert.training.trackers import reporting_to


def _keeps_zeros(settings: AdaptSettings, base: Network, present: float) -> bool:
    """Say whether the base model is already as sparse as was asked, so that refit has only to tune it."""
    if settings.recipe != "refit" or settings.searches or present < SPARSE_FROM:
        return False
    wanted = settings.sparsity
    return (
        wanted is None
        or pattern_of(base) == str(wanted)
        or (wanted == Pattern(wanted.fraction) and abs(wanted.fraction - present) <= 1e-3)
    )


def _steps(settings: AdaptSettings, keeps_zeros: bool, fit: Fit | None) -> list[Step]:
    tuning = keeping_zeros(settings) if keeps_zeros else recipe_steps(settings)
    return tuning + (compress_steps(settings, fit.step) if fit else [])


def _reference(settings: AdaptSettings, steps: list[Step], dense: list[Step]) -> tuple[str, list[Step]]:
    """Return the name and the steps of the tuned model to compare with: by default, one that is made on the way."""
    if settings.reference or settings.max_loss is not None or (steps[1:] and steps[:1] == dense):
        return DENSE_LORA, dense
    return TUNED, steps[:1] if steps[1:] and isinstance(steps[0], Train) else []


@takes_dry_run
@distributed.process_group()
def adapt(
    model: Any,
    data: Any = None,
    out: str | Path | None = None,
    *,
    eval_data: Any = None,
    tokenizer: Any = None,
    config: str | Path | None = None,
    **options: Any,
) -> ExpertResult | Plan:
    """Fine-tune `model` on `data`, prune it or fit it into a size, and write the expert folder `out`.

    `model` and `data` are as for `prune`. `options` are those of `AdaptSettings`.
    """
    asked = validate(AdaptSettings, options, config)
    source = ModelSource(model, tokenizer, asked.revision)
    check_launcher()
    meta = source.meta_model()
    settings, compresses = with_defaults(asked, meta.width), asked.prunes or asked.fits
    matrices = chosen_matrices(meta, asked) if compresses else meta.matrices
    inputs = find_data(data, eval_data, settings, source.positions, capped=bool(settings.train_tokens))
    run = start_run("adapt", source, settings, out, inputs.files)
    if settings.fits:
        fit_of(run, settings)  # before the data is read
    splits = load_splits(source, inputs, narrowed(SplitOptions, settings, validation=settings.validates, trains=True))
    fit = fit_of(run, settings, splits.encoder.format) if settings.fits else None
    size = fit.step.size if fit else None
    if size and settings.distill_tokens is None:
        settings = settings.model_copy(update={"distill_tokens": count_tokens(splits.distillation)})
    plan = plan_run(run, settings, splits, partial(for_adapt, size=size))
    if settings.dry_run:
        return replace(plan, output_bytes=size)

    base, trials, notes = run.load(plan.streams), list[Trial](), splits.notes
    check_network(base, compresses)
    present = Zeros.of(base).sparsity(matrices)
    if keeps_zeros := _keeps_zeros(settings, base, present):
        notes.append(f"{source.name} already has {present:.1%} zeros; they were kept where they are.")
    elif present >= SPARSE_FROM:
        notes.append(f"The zeros of {source.name} were not kept; --recipe refit without --sparsity keeps them.")
    if settings.prunes and not (keeps_zeros or settings.searches):
        refuse_fewer_zeros(present, settings.pattern)
        settings = settings.model_copy(update={"sparsity": settings.pattern})
    with reporting_to(settings.report_to, run.out), run.resumable(settings, splits.fingerprint()) as state:
        splits = with_general_text(splits, base, settings, trains=True)
        splits = with_replay(splits, base, source, replay_fraction(settings, source, splits), settings.seed)
        scores = Scoreboard(run, splits, base, settings.seed, settings.searches)
        if new_tokens := distributed.broadcast_result(partial(unlearnt_stops, base, splits.training, splits.encoder)):
            notes.append(f"The model could not end a turn, so {source.tokenizer.decode(new_tokens)} was trained.")
        del base
        examples = splits.recipe_data(new_tokens)
        dense = recipe_steps(with_defaults(asked.model_copy(update={"recipe": "dense"}), meta.width))
        name, reference = _reference(settings, _steps(settings, keeps_zeros, fit), dense)
        if reference and splits.test:
            scores.add(name, run_recipe(run.load(plan.streams), reference, examples, state).network)
        if settings.searches:
            settings, trials = search_sparsity(run, settings, examples, scores, state)
        outcome = run_recipe(run.load(plan.streams), _steps(settings, keeps_zeros, fit), examples, state)
        outcome.notes += fit.notes if fit else []
        return distributed.broadcast_result(lambda: publish_expert(run, settings, outcome, scores, trials))
