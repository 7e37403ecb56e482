"""The options of each command."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from sparsexpert.registry import FORMATS, METHODS
from sparsexpert.settings.base import (
    HALF,
    SYSTEM_HELP,
    Count,
    FileSize,
    FormatName,
    Fraction,
    Many,
    MethodName,
    RecipeName,
    Settings,
    Sparsity,
    Tokens,
    flag,
    option,
)
from sparsexpert.settings.groups import (
    CalibrationOptions,
    Columns,
    DataOptions,
    DryRunOption,
    EvalOptions,
    Hardware,
    HubOptions,
    LoopOptions,
    ModelOptions,
    OverwriteOption,
    ResumeOption,
    SamplingOptions,
    SizeOptions,
    SparsityOptions,
    SuiteOptions,
    TaskOptions,
    Training,
)


def _refuse_width(settings: Any) -> Any:
    patterns = settings.sparsity if isinstance(settings.sparsity, tuple) else [settings.sparsity]
    if any(pattern and pattern.width for pattern in patterns):
        raise ValueError("The EfficientXpert loop and studies follow masks, so they take no width: sparsity")
    return settings


class PreviewSettings(DataOptions):
    """The options of `data`."""


class EvalSettings(ResumeOption, OverwriteOption, TaskOptions):
    """The options of `eval`."""

    predictions: Path | None = option(None, "Save every answer in this JSON Lines file.")

    @model_validator(mode="after")
    def _predictions_need_a_task(self) -> Self:
        if self.resume and not self.predictions:
            raise ValueError("--resume needs --predictions, beside which finished work is kept")
        if self.predictions and not (self.task or self.suite):
            raise ValueError("--predictions needs --task or --suite")
        return self


class PruneSettings(
    HubOptions, DryRunOption, OverwriteOption, SuiteOptions, EvalOptions, CalibrationOptions, SparsityOptions
):
    """The options of `prune`."""

    method: MethodName = option("refit", "How weights are chosen.")
    keep_general: Fraction = option(0.0, "Fraction of calibration on general text that the model generates.", lt=1)
    max_loss: Fraction | None = option(
        None, "Allowed perplexity gap on held-out data, such as 10%. Alone, it finds the highest sparsity.", gt=0
    )
    distill_tokens: Tokens = option(0, "Tokens of distillation from the dense model, after the solve.")
    no_eval: bool = option(False, "Hold nothing out for the closing comparison, and skip it.")
    stream: bool = option(False, "Never hold the whole model on one device, even if it would fit.")
    report_to: Many[str] = option(
        (), "Log training to a tracker that transformers knows, such as tensorboard or wandb."
    )

    @property
    def searches(self) -> bool:
        """Whether the run searches for the highest sparsity within --max-loss."""
        return self.max_loss is not None and self.sparsity is None

    @property
    def validates(self) -> bool:
        """Whether a second split is held out, on which to choose a sparsity, a size or a checkpoint."""
        return self.searches or self.distill_tokens != 0

    @model_validator(mode="after")
    def _bound_needs_scores(self) -> Self:
        if self.max_loss is not None and self.no_eval:
            raise ValueError("--max-loss needs held-out scores; drop --no-eval")
        return self

    @model_validator(mode="after")
    def _trackers_need_training(self) -> Self:
        if self.report_to and not (self.distill_tokens or hasattr(self, "recipe")):
            raise ValueError("--report-to logs training, so here it needs --distill-tokens")
        return self

    @model_validator(mode="after")
    def _options_suit_the_method(self) -> Self:
        method = METHODS.get(self.method or getattr(self, "recipe", ""))
        if self.sparsity and self.sparsity.width and not (method and method.narrows):
            raise ValueError(f"--sparsity {self.sparsity} needs --method refit")
        if self.comparison_group and self.method and not METHODS[self.method].ranks:
            raise ValueError(f"--comparison-group has no meaning with --method {self.method}; leave it out")
        return self


def _needs_sparsity(settings: Any) -> Any:
    """Refuse options of pruning in a run that fits a size and does not prune."""
    fields = type(settings).model_fields
    for name in ("method", *SparsityOptions.model_fields) if settings.sparsity is None else ():
        if name in fields and getattr(settings, name) != fields[name].default:
            raise ValueError(f"{flag(name)} says how to prune, so with a size it needs --sparsity")
    return settings


class CompressSettings(PruneSettings, SizeOptions):
    """The options of `compress`."""

    sparsity: Sparsity | None = option(None, "Prune to this first, and keep those zeros. Default: the solver chooses.")
    max_loss: Fraction | None = option(
        None, "Allowed perplexity gap on held-out data, such as 10%. Alone, it finds the smallest size.", gt=0
    )

    _prunes_if_asked = model_validator(mode="after")(_needs_sparsity)

    @property
    def searches(self) -> bool:
        """Whether the run searches for the smallest size within --max-loss."""
        return not (self.size or self.bits)

    @property
    def fits(self) -> bool:
        """It always does."""
        return True

    @model_validator(mode="after")
    def _has_a_target(self) -> Self:
        if self.searches and self.max_loss is None:
            raise ValueError("--size is needed, such as --size 20%; or --max-loss, to find the size")
        return self


class CallbackSettings(LoopOptions, SparsityOptions):
    """The options of `EfficientXpertCallback`."""

    calib_tokens: Count | None = option(None, "Calibration budget. Default: 16,384, and more for wider models.")

    _whole_channels = model_validator(mode="after")(_refuse_width)


class AdaptSettings(LoopOptions, Training, PruneSettings, SizeOptions):
    """The options of `adapt`."""

    recipe: RecipeName = option("refit", "How pruning and training are combined.")
    method: MethodName | None = option(  # type: ignore[assignment]
        None, "How weights are chosen. Default: refit for the refit recipe, wanda for lora-then-prune."
    )
    rank: Count = option(8, "LoRA rank; alpha is twice this.")
    replay: Fraction | None = option(
        None,
        "Fraction of tokens that MODEL generates, to keep its earlier domains. Default: 0.25 for a tuned expert.",
        lt=1,
    )
    reference: bool = option(False, "Also train the dense LoRA, and put it in the closing table.")
    distill_tokens: Tokens | None = option(  # type: ignore[assignment]
        None, "With --size: tokens of distillation from the tuned model. Default: half an epoch."
    )

    @property
    def searches(self) -> bool:
        """Whether the run searches for the highest sparsity within --max-loss."""
        return super().searches and not self.fits

    @property
    def validates(self) -> bool:
        """Whether a second split is held out, on which to choose a sparsity or a checkpoint."""
        return super().validates if self.fits else self.searches

    @property
    def prunes(self) -> bool:
        """Whether the recipe prunes. With a size, the default one does so only if a sparsity is named."""
        return self.recipe != "dense" and not (self.fits and self.recipe == "refit" and self.sparsity is None)

    @model_validator(mode="after")
    def _options_suit_the_recipe(self) -> Self:
        idle = set() if self.recipe == "efficientxpert" else set(LoopOptions.model_fields)
        if self.recipe == "efficientxpert":
            idle |= {"method"}
        if self.recipe == "refit" and self.method is None:
            idle |= {"comparison_group"}
        if self.recipe == "dense":
            idle |= {"method", *SparsityOptions.model_fields, *(() if self.fits else ("max_loss", "reference"))}
        given = sorted(name for name in idle if getattr(self, name) != type(self).model_fields[name].default)
        if given:
            raise ValueError(f"{flag(given[0])} has no meaning with --recipe {self.recipe}; leave it out")
        if self.reference and self.no_eval:
            raise ValueError("--reference needs held-out scores; drop --no-eval")
        if self.distill_tokens and not self.fits:
            raise ValueError(
                "in `adapt`, --distill-tokens needs --size; without one, the pruned model trains on the data"
            )
        if self.prunes and not self.sparsity and self.format and FORMATS[self.format].layout:
            raise ValueError(f"--recipe {self.recipe} makes zeros, which save nothing in {self.format}; leave it out")
        return self if self.prunes else _needs_sparsity(self)


class AddSettings(DryRunOption, CalibrationOptions):
    """The options of `domains add`."""

    method: MethodName | None = option(None, "Fixed when the store is made. Default: refit.")
    sum_only: bool = option(False, "Make a store that keeps only the running sum: it does not grow, or forget.")


class BuildSettings(HubOptions, DryRunOption, OverwriteOption, ModelOptions, SizeOptions):
    """The options of `domains build`."""

    domain: Many[str] = option((), "A domain to build from, as NAME or NAME=WEIGHT; repeatable. Default: all, equally.")

    @model_validator(mode="after")
    def _one_target(self) -> Self:
        if self.fits and self.sparsity and self.sparsity.width:
            raise ValueError(f"a store describes the whole width, so --size cannot follow --sparsity {self.sparsity}")
        return _needs_sparsity(self) if self.fits else self


class StudySettings(ResumeOption, OverwriteOption, EvalOptions, CalibrationOptions):
    """The options of `domains study`."""

    method: Many[MethodName] = option(
        ("refit", "copal", "sparsegpt", "wanda", "magnitude"), "Repeatable. Default: all but foresight.", min_length=1
    )
    sparsity: Many[Sparsity] = option((HALF,), "0.5, 50% or 2:4; repeatable. Default: 0.5.", min_length=1)
    baselines: Literal["restarted", "continued", "both"] = option(
        "both", "Whether baselines start each stage from the dense weights or from the last pruned ones."
    )
    one_order: bool = option(False, "Run only the order in which the data sets are given.")

    _whole_channels = model_validator(mode="after")(_refuse_width)


class CompareSettings(ResumeOption, OverwriteOption, Training, TaskOptions, CalibrationOptions):
    """The options of `compare`."""

    method: Many[MethodName] = option(
        (),
        "An untrained method; repeatable. Default, without --recipe or --size: refit, sparsegpt and wanda.",
    )
    recipe: Many[RecipeName] = option((), "A recipe to train with; repeatable. The dense LoRA is always added.")
    sparsity: Many[Sparsity] = option((HALF,), "0.5, 50% or 2:4; repeatable. Default: 0.5.", min_length=1)
    size: Many[FileSize] = option((), "A size to `compress` to, such as 55MB or 2.5bits; repeatable.")
    rank: Many[Count] = option((8,), "LoRA rank; repeatable. Default: 8.", min_length=1)
    seed: Many[Annotated[int, Field(ge=0, lt=2**32)]] = option(  # type: ignore[assignment]
        (0,), "Repeatable. The first also chooses the held-out rows. Default: 0.", min_length=1
    )
    ablate: Many[Literal["pbs", "foresight", "averaging"]] = option(
        (), "Also run efficientxpert without this part; repeatable."
    )

    @model_validator(mode="after")
    def _training_needs_a_recipe(self) -> Self:
        if self.ablate and "efficientxpert" not in self.recipe:
            raise ValueError("--ablate needs --recipe efficientxpert")
        given = sorted(self.model_fields_set & {"rank", *Training.model_fields})
        if given and not self.recipe:
            raise ValueError(f"{flag(given[0])} needs a --recipe, since methods do not train")
        return self


class AnalyzeSettings(OverwriteOption):
    """The options of `analyze`."""

    side: Literal["output", "input"] = option("output", "Which subspace of an update to compare: B's or A's.")
    top: Count | None = option(None, "Leading directions of the base weights. Default: the adapter's rank.")
    no_base: bool = option(False, "Compare adapters only with each other, and load no base model.")


class ExportSettings(HubOptions, DryRunOption, OverwriteOption, EvalOptions, CalibrationOptions):
    """The options of `export`."""

    format: FormatName = option("packed", "packed is for our runtime, and hf unpacks it.")
    bits: int | None = option(
        None, "packed: 16, 8 or 4. gguf: 16 (F16) or 8 (Q8_0). compressed-tensors: 8 or 4. Default: the first."
    )
    no_eval: bool = option(False, "Hold nothing of --data out, and skip the closing comparison.")

    @property
    def bit_width(self) -> int:
        """The bits that were asked for, or the format's default."""
        return self.bits or (*FORMATS[self.format].bits, 16)[0]

    @model_validator(mode="after")
    def _bits_suit_the_format(self) -> Self:
        offered = FORMATS[self.format].bits
        if self.bits is not None and self.bits not in offered:
            raise ValueError(
                f"--format {self.format} takes --bits {' or '.join(map(str, offered)) or 'from --dtype alone'}"
            )
        return self


class GenerateSettings(ResumeOption, OverwriteOption, SamplingOptions, Columns):
    """The options of `generate`."""

    raw: bool = option(False, "Continue the prompt as it is, without the model's prompt format.")
    max_rows: Count | None = option(None, "With --data: answer only the first rows.")

    @model_validator(mode="after")
    def _raw_has_no_system(self) -> Self:
        if self.raw and self.system:
            raise ValueError("--raw leaves out the chat template, so it takes no --system")
        return self


class ChatSettings(SamplingOptions):
    """The options of `chat`."""

    system: str | None = option(None, SYSTEM_HELP)


class ServeSettings(ModelOptions):
    """The options of `serve`."""

    host: str = option("127.0.0.1", "The address to listen on. Any but loopback needs --api-key.", min_length=1)
    port: Tokens = option(8000, "The port to listen on; 0 takes a free one.", le=65535)
    api_key: str | None = option(None, "The key that clients must send. Default: $SPARSEXPERT_API_KEY.", repr=False)
    name: str | None = option(None, "The name that clients give as `model`. Default: the folder's, or the Hub id.")
    system: str | None = option(None, SYSTEM_HELP.replace("rows", "requests"))
    batch_size: Count = option(8, "Answers that are generated together.")
    max_queue: Tokens = option(64, "Answers that may wait for a place in the batch; more get 429.")
    seq_len: Count | None = option(
        None, "The most tokens of a prompt and its answer. Default: the model's, up to 8,192."
    )


class SpeedSettings(ModelOptions):
    """The options of `speed`."""

    prompt_tokens: Count = option(512, "Tokens to prefill.")
    max_new_tokens: Count = option(32, "Tokens to decode after them.")
    repeats: Count = option(3, "Rounds, of which the median counts.")
    against: str | None = option(None, "The model to time beside it. Default: the packed model, unpacked.")
    alone: bool = option(False, "Time no other model.")

    @model_validator(mode="after")
    def _alone_or_against(self) -> Self:
        if self.alone and self.against:
            raise ValueError("give either --alone or --against")
        return self


class InspectSettings(Settings):
    """The options of `inspect`."""

    revision: str | None = ModelOptions.model_fields["revision"]  # type: ignore[assignment]


class DemoSettings(ResumeOption, OverwriteOption, Hardware):
    """The options of `demo`."""
