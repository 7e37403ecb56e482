"""`adapt`: prune and fine-tune."""

from functools import partial
from pathlib import Path
from typing import Any

from sparsexpert import team
from sparsexpert.config import HALF, AdaptSettings, read_config, settle
from sparsexpert.models.families import refuse_mixture
from sparsexpert.models.loading import ModelSource
from sparsexpert.models.zeros import pattern_of
from sparsexpert.patterns import SPARSE_FROM
from sparsexpert.pruning.solver import refuse_fewer_zeros
from sparsexpert.results import DENSE_LORA, ExpertResult
from sparsexpert.shelf import Shelf
from sparsexpert.storage.adapter import SUBFOLDER, name_base
from sparsexpert.training.recipes import RECIPES, Job, Train, keeping_zeros, with_defaults
from sparsexpert.training.stops import unlearnt_stops
from sparsexpert.training.trainer import refuse_plugins
from sparsexpert.workflows.making import Built, Run
from sparsexpert.workflows.planning import planned


def _keeps_zeros(run: Run[AdaptSettings]) -> bool:
    """Say whether the base model is already as sparse as was asked, so that refit has only to tune it."""
    settings, wanted = run.settings, run.settings.sparsity
    if settings.recipe != "refit" or settings.searches or run.base_sparsity < SPARSE_FROM:
        return False
    if wanted and (wanted.group or wanted.width):
        return pattern_of(run.base()) == str(wanted)
    return wanted is None or abs(wanted.share - run.base_sparsity) <= 1e-3


@planned
@team.together()
def adapt(
    model: Any,
    data: Any = None,
    out: str | Path | None = None,
    *,
    eval_data: Any = None,
    tokenizer: Any = None,
    config: str | Path | None = None,
    **options: Any,
) -> ExpertResult:
    """Prune and fine-tune `model` on `data`, and write the expert folder `out`.

    `model` and `data` are as for `prune`. `options` are those of `AdaptSettings`.
    """
    asked = settle(AdaptSettings, read_config(config) | options)
    source = ModelSource(model, tokenizer)
    refuse_mixture(source.config, "`adapt`")
    refuse_plugins()
    width = source.config.get_text_config().hidden_size
    run = Run(source, data, out, eval_data, with_defaults(asked, width))
    keeps_zeros, prunes = _keeps_zeros(run), asked.recipe != "dense"
    if keeps_zeros:
        run.notes.append(f"{source.name} already has {run.base_sparsity:.1%} zeros; they were kept where they are.")
    elif run.base_sparsity >= SPARSE_FROM:
        run.notes.append(f"The zeros of {source.name} were not kept; --recipe refit without --sparsity keeps them.")
    if prunes and not keeps_zeros and not asked.searches:
        run.settings = run.settings.model_copy(update={"sparsity": asked.sparsity or HALF})
        refuse_fewer_zeros(run.base(), run.zeros, run.settings)
    new_tokens: list[int] = []

    def follow(settings: AdaptSettings, common: Shelf, own: Shelf) -> Built:
        steps = keeping_zeros if keeps_zeros and settings.recipe == "refit" else RECIPES[settings.recipe].steps
        network, adapter = run.take(), None if prunes else own.folder / SUBFOLDER
        job = Job(run.material.training, run.material.calibration, new_tokens, adapter)
        for number, step in enumerate(steps(settings)):
            dense = not number and isinstance(step, Train) and not step.loop  # the same at every sparsity
            network = job.run(network, step, (common if dense else own).within(f"{settings.recipe}-{number}"))
        if adapter and source.revision:
            team.leading(partial(name_base, adapter, source.name, source.revision))
        return Built(network, job.notes, job.log, adapter)

    def prepare(shelf: Shelf) -> None:
        new_tokens.extend(team.leading(lambda: unlearnt_stops(run.base(), run.material.training, run.material.encoder)))
        if new_tokens:
            run.notes.append(
                f"The model had not learnt to end a turn, so {source.tokenizer.decode(new_tokens)} was trained."
            )
        if asked.reference or asked.max_loss is not None:
            reference = with_defaults(asked.model_copy(update={"recipe": "dense"}), width)
            run.score_reference(DENSE_LORA, follow(reference, shelf, shelf).network)

    return run.finish("adapt", follow, prepare)
