"""Groups of options that several commands share."""

from pathlib import Path
from typing import Literal, Self

from pydantic import model_validator

from sparsexpert.registry import FORMATS
from sparsexpert.schemes.patterns import Pattern
from sparsexpert.settings.base import (
    HALF,
    PLACEHOLDER,
    SIZE_HELP,
    SYSTEM_HELP,
    Count,
    FileSize,
    FormatName,
    Fraction,
    Many,
    Positive,
    Settings,
    Sparsity,
    option,
    template_columns,
)


class Hardware(Settings):
    """The device and the type to compute in."""

    device: str | None = option(
        None, "cpu, cuda, cuda:N or mps. Default: the best.", pattern=r"^(cpu|mps|cuda(:\d+)?)$"
    )
    dtype: Literal["float32", "bfloat16", "float16"] | None = option(None, "Default: the fast type of the device.")


class ModelOptions(Hardware):
    """For commands that are given a model."""

    revision: str | None = option(None, "The branch, tag or commit of a model on the Hub. Default: main.")


class OverwriteOption(Settings):
    """For commands that write an output."""

    overwrite: bool = option(False, "Replace an earlier output.")


class ResumeOption(Settings):
    """For commands that keep a run state."""

    resume: bool = option(False, "Resume an interrupted run, if there is one; finished work is kept.")


class DryRunOption(ResumeOption):
    """For commands that estimate their memory and disk first."""

    dry_run: bool = option(False, "Print the memory and the disk that the run needs, and write nothing.")


class HubOptions(Settings):
    """For commands that write a model."""

    push_to_hub: str | None = option(
        None, "Upload the output folder to this repository of the Hub, as USER/NAME.", pattern=r"^[\w.-]+/[\w.-]+$"
    )
    public: bool = option(False, "With --push-to-hub: the repository is public. Otherwise it is private.")

    @model_validator(mode="after")
    def _public_needs_a_repository(self) -> Self:
        if self.public and not self.push_to_hub:
            raise ValueError("--public needs --push-to-hub")
        return self


class Columns(Settings):
    """How a row's columns become a record."""

    text_column: str | None = option(None, "The column that holds documents.")
    prompt_column: str | None = option(None, "The column that holds prompts.")
    completion_column: str | None = option(None, "The column that holds their answers.")
    template: str | None = option(None, "Text with {column} in it: the prompt if there are answers, else a document.")
    choices_column: Many[str] = option((), "The column that lists a question's options, or one for each; repeatable.")
    answer_format: Literal["text", "letter", "from-0", "from-1"] | None = option(
        None, "How answers name their option. Default: its text, its letter, or its place from 0."
    )

    system: str | None = option(None, SYSTEM_HELP)

    @property
    def columns(self) -> list[str]:
        """Every column that the user has named."""
        named = [self.text_column, self.prompt_column, self.completion_column, *self.choices_column]
        return list(filter(None, [*named, *template_columns(self.template or "")]))

    @model_validator(mode="after")
    def _one_layout(self) -> Self:
        if self.text_column and (self.prompt_column or self.completion_column or self.template or self.choices_column):
            raise ValueError("give either --text-column, or --prompt-column and --completion-column")
        if self.template is not None and (self.prompt_column or not any(PLACEHOLDER.findall(self.template))):
            raise ValueError("--template takes the place of --prompt-column, and needs a {column} in it")
        if self.answer_format and not self.choices_column:
            raise ValueError("--answer-format needs --choices-column")
        return self


class SeedOption(ModelOptions):
    """For commands that make random choices."""

    seed: int = option(0, "Seeds every random choice.", ge=0, lt=2**32)


class DataOptions(Columns, SeedOption):
    """How data is read and cut into windows."""

    seq_len: int | None = option(None, "Tokens in a window. Default: 512 for documents, else 2048.", ge=4)


class EvalOptions(DataOptions):
    """How much data is scored."""

    eval_tokens: Count | None = option(None, "Tokens to score. Default: 8,192, and more where few of them are answers.")


class SuiteOptions(Settings):
    """A built-in suite of tasks, in place of the user's data."""

    suite: Literal["health", "legal"] | None = option(
        None, "The tasks of the EfficientXpert paper, in place of --data."
    )
    suite_task: Many[str] = option((), "Take only this task of the suite; repeatable. Default: those of the paper.")
    data_dir: Path | None = option(None, "A folder with the suite's files from their publishers. Default: the Hub.")

    @model_validator(mode="after")
    def _folder_needs_suite(self) -> Self:
        if (self.data_dir or self.suite_task) and not self.suite:
            raise ValueError(
                f"{'--data-dir' if self.data_dir else '--suite-task'} needs --suite; your own files go in --data"
            )
        return self


class TaskOptions(SuiteOptions, EvalOptions):
    """How answers are scored."""

    task: Literal["classification", "choice", "generation"] | None = option(None, "Score the data's answers too.")
    max_rows: Count | None = option(None, "Score only this many evenly spaced rows of each task.")
    max_new_tokens: Count | None = option(None, "The longest answer to generate. Default: 128, or the suite's own.")
    per_character: bool = option(False, "Compare options by likelihood per character, so that long ones can win.")

    @model_validator(mode="after")
    def _task_fits(self) -> Self:
        if self.suite and (self.task or self.columns):
            raise ValueError("--suite brings its own tasks and columns; leave out --task and the column options")
        if (self.task == "choice") != bool(self.choices_column) and self.task:
            raise ValueError("--task choice and --choices-column go together")
        if (self.max_rows or self.max_new_tokens or self.per_character) and not (self.task or self.suite):
            raise ValueError("--max-rows, --max-new-tokens and --per-character need --task or --suite")
        return self


class CalibrationOptions(DataOptions):
    """How much data calibrates."""

    calib_tokens: Count | None = option(None, "Calibration budget. Default: 16,384, and more for wider models.")


class SparsityOptions(Settings):
    """Which matrices are pruned, and to what pattern."""

    sparsity: Sparsity | None = option(None, "0.5, 50%, 2:4 (keep 2 of 4) or width:25% (MLP channels). Default: 0.5.")
    uniform: bool = option(False, "Give each matrix the same sparsity; only refit does otherwise.")
    comparison_group: Literal["row", "matrix"] | None = option(
        None, "Where magnitude, wanda, foresight and copal compare scores. Default: the method's own."
    )
    only: Many[str] = option((), "Prune only matrices whose names contain this, such as mlp; repeatable.")

    @property
    def pattern(self) -> Pattern:
        """The sparsity asked for, or the default."""
        return self.sparsity or HALF


class SizeOptions(SparsityOptions):
    """The size and the format of a file that a model is fitted into."""

    size: FileSize | None = option(None, SIZE_HELP)
    format: FormatName | None = option(
        None,
        "With a size: packed (the default), gguf for llama.cpp and Ollama, or compressed-tensors for vLLM.",
    )
    bits: Count | None = option(None, "For compressed-tensors, in place of a size: 4 or 8 for every block's matrices.")

    @property
    def fits(self) -> bool:
        """Whether the model is quantised to fit a file."""
        return bool(self.size or self.bits)

    @model_validator(mode="after")
    def _format_suits(self) -> Self:
        if self.bits and (
            self.size or self.format != "compressed-tensors" or self.bits not in FORMATS[self.format].bits
        ):
            raise ValueError(
                "--bits is 4 or 8 with --format compressed-tensors; otherwise give only a --size, such as 4bits"
            )
        if self.format and not (self.fits and (FORMATS[self.format].layout or FORMATS[self.format].stores_codes)):
            raise ValueError(
                "--format is packed, gguf or compressed-tensors, and needs a --size; `export` converts a model"
            )
        if self.format and FORMATS[self.format].layout and self.sparsity and not self.sparsity.width:
            raise ValueError(f"zeros save nothing in {self.format}; use --sparsity width:25%, or --format packed")
        return self


class SplitOptions(EvalOptions, CalibrationOptions):
    """What decides how data is split and how much of it is taken. Commands narrow their settings to these."""

    no_eval: bool = False
    keep_general: float = 0.0
    max_loss: float | None = None
    #: Hold out a second split, on which to choose a sparsity, a size or a checkpoint.
    validation: bool = False
    #: None is half an epoch, if there is such a split.
    distill_tokens: int | None = 0
    trains: bool = False
    train_tokens: int | None = None


class LoopOptions(Settings):
    """The EfficientXpert loop."""

    foresight: bool = option(True, "efficientxpert: score by ForeSight; without it, by Wanda.")
    averaging: float = option(0.5, "efficientxpert: weight of the earlier scores; 0 turns it off.", ge=0, lt=1)
    pbs: bool = option(True, "efficientxpert: apply Partial Brain Surgeon.")
    kappa: float = option(1.0, "efficientxpert: how firmly the surgeon holds kept weights.", ge=0, allow_inf_nan=False)


class Training(Settings):
    """The schedule of LoRA training."""

    epochs: Count = option(3, "Passes over the training data.")
    train_tokens: Count | None = option(None, "Cap one epoch at about this many tokens.")
    batch_size: Count = option(8, "Examples in a step; it is split and accumulated as memory requires.")
    lr: Positive | None = option(None, "Peak learning rate. Default: 0.5 / hidden size; twice that for efficientxpert.")


class SamplingOptions(SeedOption):
    """How text is generated."""

    max_new_tokens: Count = option(256, "The longest answer to generate.")
    temperature: float = option(0.0, "0 takes the likeliest token; above it, tokens are drawn.", ge=0, le=100)
    top_p: Fraction = option(
        1.0, "Draw only from the likeliest tokens that together have this probability.", gt=0, le=1
    )

    @model_validator(mode="after")
    def _temperature_is_usable(self) -> Self:
        if 0 < self.temperature < 1e-5:
            raise ValueError(f"--temperature {self.temperature} is too small to divide by; use 0, or 0.00001 or more")
        if self.top_p < 1 and not self.temperature:
            raise ValueError("--top-p narrows the tokens that are drawn, so it needs a --temperature above 0")
        return self
