"""The recipes of `adapt`: orders of training and pruning. Recipes that begin with equal steps can share them."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from sparsexpert.compression.sizing import Compress
from sparsexpert.results import TRAINING, TRAINING_SPARSE
from sparsexpert.settings.base import narrowed
from sparsexpert.settings.commands import AdaptSettings, CallbackSettings, PruneSettings
from sparsexpert.settings.groups import SparsityOptions

DISTILLATION_RANK = 32


@dataclass(frozen=True)
class Schedule:
    """One run of LoRA training: AdamW, with a learning rate that falls linearly to zero."""

    epochs: int
    batch_size: int
    lr: float
    rank: int
    seed: int
    #: Train W + M ⊙ B·A, which keeps every zero of W.
    masked: bool = False

    @property
    def phase(self) -> str:
        """The name of the run in progress bars and reports."""
        return TRAINING_SPARSE if self.masked else TRAINING


@dataclass(frozen=True)
class Train:
    """A recipe step that trains LoRA adapters and merges them."""

    schedule: Schedule
    #: Run the EfficientXpert loop between the epochs.
    loop: CallbackSettings | None = None


@dataclass(frozen=True)
class Prune:
    """A recipe step that prunes with a method of `registry.METHODS`."""

    method: str
    settings: SparsityOptions


@dataclass(frozen=True)
class Teach:
    """A recipe step that keeps the model's predictions on the distillation text, for later steps to learn."""

    seed: int


@dataclass(frozen=True)
class Distill:
    """A recipe step that learns those predictions: in the scales of a packed model, or else in LoRA adapters."""

    seed: int
    #: The adapters keep every zero.
    masked: bool = False


Step = Train | Prune | Compress | Teach | Distill


def _schedule(settings: AdaptSettings) -> Schedule:
    assert settings.lr, "see with_defaults"
    return Schedule(settings.epochs, settings.batch_size, settings.lr, settings.rank, settings.seed)


def _prune(settings: PruneSettings) -> Prune:
    assert settings.method, "see with_defaults"
    return Prune(settings.method, narrowed(SparsityOptions, settings))


def dense(settings: AdaptSettings) -> list[Step]:
    """Train LoRA, and prune nothing."""
    return [Train(_schedule(settings))]


def lora_then_prune(settings: AdaptSettings) -> list[Step]:
    """Train LoRA on the dense model, and then prune."""
    return [*dense(settings), _prune(settings)]


def efficientxpert(settings: AdaptSettings) -> list[Step]:
    """Train LoRA with the EfficientXpert loop between the epochs."""
    return [Train(_schedule(settings), narrowed(CallbackSettings, settings))]


def keeping_zeros(settings: AdaptSettings) -> list[Step]:
    """Train masked LoRA on a model that is sparse already."""
    return [Train(replace(_schedule(settings), masked=True))]


def refit(settings: AdaptSettings) -> list[Step]:
    """Tune the dense model for two thirds of the epochs, prune while tracking it, and tune the rest under the mask."""
    whole, first = _schedule(settings), 2 * settings.epochs // 3
    rest = replace(
        whole, epochs=whole.epochs - first, seed=(whole.seed + first) % 2**32, masked=not settings.pattern.width
    )
    return [*([Train(replace(whole, epochs=first))] if first else []), _prune(settings), Train(rest)]


@dataclass(frozen=True)
class Recipe:
    """A recipe's steps, and its default method and learning rate."""

    steps: Callable[[AdaptSettings], list[Step]]
    method: str | None = None
    #: The default learning rate times the model's width.
    rate: float = 0.5


RECIPES = {
    "refit": Recipe(refit, "refit"),
    "efficientxpert": Recipe(efficientxpert, rate=1.0),
    "lora-then-prune": Recipe(lora_then_prune, "wanda"),
    "dense": Recipe(dense),
}


def with_defaults(settings: AdaptSettings, width: int) -> AdaptSettings:
    """Fill in what the user left to the recipe."""
    recipe = RECIPES[settings.recipe]
    defaults = {"method": recipe.method, "lr": float(f"{recipe.rate / width:.2g}")}
    return settings.model_copy(update={name: getattr(settings, name) or value for name, value in defaults.items()})


def _distilled(settings: PruneSettings, *steps: Prune | Compress) -> list[Step]:
    """Return the steps, with distillation from the model before them after each, if that was asked for."""
    if not settings.distill_tokens:
        return list(steps)
    found: list[Step] = [Teach(settings.seed)]
    for step in steps:
        found += [step, Distill(settings.seed, isinstance(step, Prune) and not settings.pattern.width)]
    return found


def recipe_steps(settings: PruneSettings) -> list[Step]:
    """Return the steps of `adapt`'s recipe, or of `prune`."""
    if isinstance(settings, AdaptSettings):
        return RECIPES[settings.recipe].steps(settings) if settings.prunes else dense(settings)
    return _distilled(settings, _prune(settings))


def compress_steps(settings: PruneSettings, step: Compress) -> list[Step]:
    """Return the steps of `compress`, or those that follow the recipe in `adapt --size`."""
    prunes = settings.sparsity and not isinstance(settings, AdaptSettings)
    return _distilled(settings, *([_prune(settings)] if prunes else []), step)
