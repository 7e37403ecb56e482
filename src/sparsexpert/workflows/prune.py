"""`prune`: a sparse model without training."""

from pathlib import Path
from typing import Any

from sparsexpert import team
from sparsexpert.config import HALF, PruneSettings, read_config, settle
from sparsexpert.methods import METHODS
from sparsexpert.models.loading import ModelSource
from sparsexpert.pruning.pruner import prune_network, survey
from sparsexpert.pruning.solver import refuse_fewer_zeros
from sparsexpert.results import ExpertResult
from sparsexpert.shelf import Shelf
from sparsexpert.workflows.making import Built, Run
from sparsexpert.workflows.planning import planned


@planned
@team.together()
def prune(
    model: Any,
    data: Any = None,
    out: str | Path | None = None,
    *,
    eval_data: Any = None,
    tokenizer: Any = None,
    config: str | Path | None = None,
    **options: Any,
) -> ExpertResult:
    """Prune `model` for the domain of `data`, and write the expert folder `out`.

    `model` is a Hub id, a folder, or a live model with its `tokenizer`; a live model is copied, not changed. `data` is
    a path, a list of paths, a list of rows or a `datasets.Dataset`. `options` are those of `PruneSettings`.
    """
    settings = settle(PruneSettings, read_config(config) | options)
    if not settings.searches:
        settings = settings.model_copy(update={"sparsity": settings.sparsity or HALF})
    run, method = Run(ModelSource(model, tokenizer), data, out, eval_data, settings), METHODS[settings.method]
    if not settings.searches:
        refuse_fewer_zeros(run.base(), run.zeros, settings)

    def build(settings: PruneSettings, common: Shelf, own: Shelf) -> Built:
        network, examples = run.take(), run.material.calibration
        known = survey(network, method, examples, settings, common)
        return Built(network, prune_network(network, method, examples, settings, own, known))

    return run.finish("prune", build)
