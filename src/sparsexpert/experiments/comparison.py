"""The rows of a comparison. Each is a recipe, and steps that rows begin with are run once."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from sparsexpert.compression.sizing import Compress
from sparsexpert.evaluation.answers import Sampler, answer_task
from sparsexpert.evaluation.metrics import relative_performance
from sparsexpert.evaluation.perplexity import window_losses
from sparsexpert.models.structure import Network
from sparsexpert.models.zeros import Zeros
from sparsexpert.results import BASE, DENSE_LORA, Entry
from sparsexpert.runs.data_splits import DataSplits
from sparsexpert.settings.base import narrowed, validate
from sparsexpert.settings.commands import AdaptSettings, CompareSettings, PruneSettings
from sparsexpert.settings.groups import SparsityOptions, Training
from sparsexpert.storage.run_state import RunState
from sparsexpert.training.executor import RecipeData, run_recipe, steps_key
from sparsexpert.training.recipes import Prune, Step, recipe_steps, with_defaults


@dataclass(frozen=True)
class Row:
    """One model to make and score."""

    name: str
    steps: tuple[Step, ...] = ()
    sparsity: str | None = None
    rank: int | None = None
    seed: int | None = None

    @property
    def key(self) -> str:
        """The name of its result in the run state."""
        return steps_key(self.steps, self.seed)


_METHODS = ("refit", "sparsegpt", "wanda")
_PARTS = {"pbs": "PBS", "foresight": "ForeSight", "averaging": "averaging"}


def comparison_rows(settings: CompareSettings, width: int, sized: Mapping[str, Compress]) -> Iterator[Row]:
    """Yield every model, with those that share steps next to each other. `sized` has the step for each --size."""
    yield Row(BASE)
    training = dict(narrowed(Training, settings))
    for seed in settings.seed:
        yield from (Row("compress", (step,), size, None, seed) for size, step in sized.items())
        usual = () if settings.recipe or (sized and "sparsity" not in settings.model_fields_set) else _METHODS
        for method, pattern in itertools.product(settings.method or usual, settings.sparsity):
            name = f"{method}, untrained" if settings.recipe else method
            checked = validate(PruneSettings, {"method": method, "sparsity": pattern})
            yield Row(name, (Prune(method, narrowed(SparsityOptions, checked)),), str(pattern), None, seed)
        for rank, recipe in itertools.product(settings.rank, ["dense", *settings.recipe] if settings.recipe else []):
            parts = settings.ablate if recipe == "efficientxpert" else ()
            for part, target in itertools.product([None, *parts], [None] if recipe == "dense" else settings.sparsity):
                options = training | {"recipe": recipe, "rank": rank, "seed": seed, "sparsity": target}
                resolved = with_defaults(validate(AdaptSettings, options | ({part: 0} if part else {})), width)
                name = DENSE_LORA if recipe == "dense" else recipe + (f" without {_PARTS[part]}" if part else "")
                yield Row(name, tuple(recipe_steps(resolved)), str(target) if target else None, rank, seed)


def against_dense(entries: list[Entry]) -> list[Entry]:
    """Relate each entry to the dense LoRA of its rank and seed, or else to the base model."""
    dense = {(entry.rank, entry.seed): entry for entry in entries if entry.name == DENSE_LORA}

    def related(entry: Entry) -> Entry:
        reference = dense.get((entry.rank, entry.seed), entries[0])
        base = () if reference is entries[0] else entries[0].tasks
        relative = relative_performance(entry.tasks, reference.tasks, reference.name, base) if entry.tasks else None
        return replace(entry, loss=entry.score.perplexity / reference.score.perplexity - 1, relative=relative)

    return [entries[0], *map(related, entries[1:])]


def measure_row(
    network: Network, row: Row, data: RecipeData, splits: DataSplits, sampler: Sampler, state: RunState
) -> Any:
    """Make a row's model from `network`, and return its `Entry` as JSON."""
    outcome = run_recipe(network, row.steps, data, state)
    zeros, losses = Zeros.of(network := outcome.network), window_losses(network, splits.test)
    score = losses.score(row.name, zeros.sparsity())
    tasks = [answer_task(network, splits.encoder, task)[0] for task in splits.tasks]
    made = outcome.cost.seconds, outcome.cost.peak_bytes, zeros.by_matrix, outcome.log
    outputs = sampler.generate(network)
    entry = Entry(row.name, row.sparsity, row.rank, row.seed, score, tasks, *made, outputs, outcome.notes)
    return asdict(replace(entry, bytes=outcome.packed.nbytes() if outcome.packed else None))
