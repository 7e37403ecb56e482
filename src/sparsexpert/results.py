"""What the verbs return. Each result is plain data, and `--json` prints it as it is."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

#: A perplexity this many times the reference's is reported as a collapse.
COLLAPSE = 3.0
BASE, DENSE_LORA = "base model", "dense LoRA"
#: The tuned model after a recipe's first step, if that is not the whole of the dense recipe.
TUNED = "the model before compression"
#: The names of the phases of training.
TRAINING, TRAINING_SPARSE, DISTILLING = "Training", "Training the sparse model", "Distilling"


def grouped(values: Mapping[str, float]) -> tuple[dict[int, list[float]], dict[str, list[float]]]:
    """Group values that are keyed by matrix name: by layer, and by type of matrix."""
    layers: dict[int, list[float]] = {}
    types: dict[str, list[float]] = {}
    for name, value in values.items():
        if match := re.search(r"(?:^|\.)(\d+)\.(.+)", name):
            layers.setdefault(int(match[1]), []).append(value)
        types.setdefault(match[2] if match else name, []).append(value)
    return layers, types


@dataclass(frozen=True)
class DataSource:
    """One source of data: its name, its count of records and a hash of their text."""

    name: str
    records: int
    fingerprint: str


@dataclass(frozen=True)
class Protocol:
    """What a perplexity was measured on. Only scores under one protocol can be compared."""

    window: int
    #: How many tokens were predicted.
    tokens: int
    #: A digest of the token windows.
    fingerprint: str


@dataclass(frozen=True)
class Estimate:
    """A score with its 95% bootstrap interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Score:
    """A model's fraction of zeros, and its perplexity on held-out data."""

    model: str
    sparsity: float
    perplexity: float
    #: Perplexity on text that the first model of the comparison generated unprompted.
    general: float | None = None
    #: The perplexity with its interval over the scored windows, if there are at least five.
    interval: Estimate | None = None
    #: In a closing table, the score of the comparison's `task`.
    task: Estimate | None = None
    #: In a closing table, the perplexity on held-out data of each domain that the first model was made for earlier.
    earlier: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class HeldOutTask:
    """The task that a closing table found in the held-out rows."""

    #: "classification", "choice" or "generation".
    kind: str
    #: "accuracy" or "ROUGE-L".
    metric: str
    rows: int
    #: The last model's score over the reference's, resampled on the same rows. None if the reference scores zero.
    relative: Estimate | None
    #: The reference is clearly above the majority class, or above zero.
    learnt: bool


@dataclass(frozen=True)
class Comparison:
    """Models side by side. After `prune` or `adapt`: the base model first, the saved one last."""

    scores: list[Score]
    protocol: Protocol
    general_protocol: Protocol | None = None
    #: `loss` with its interval, from resampling both models on the same windows.
    gap: Estimate | None = None
    #: The fraction of the scored tokens at which the last model's likeliest token is the reference's.
    agreement: float | None = None
    task: HeldOutTask | None = None

    @property
    def loss(self) -> float:
        """The perplexity gap: the last model's perplexity above the one before it (the reference), as a fraction."""
        return self.scores[-1].perplexity / self.scores[-2].perplexity - 1


@dataclass(frozen=True)
class Trial:
    """One step of the search for the highest sparsity, or the smallest size, within `--max-loss`."""

    sparsity: float
    #: The perplexity gap on the validation split, as a fraction.
    loss: float
    #: The size that was tried, in a search for one. `sparsity` is then the zeros that the solver chose.
    bytes: int | None = None


@dataclass(frozen=True)
class Sample:
    """A held-out prompt, what followed it in the data, and what each model generated."""

    prompt: str
    expected: str
    outputs: dict[str, str]


@dataclass(frozen=True)
class ExpertResult:
    """The result of `prune`, `compress`, `adapt`, `demo` or `domains build`."""

    out: Path
    #: The fraction of zeros in the blocks' matrices.
    sparsity: float
    seconds: float
    comparison: Comparison | None = None
    #: Whether the perplexity gap is within `--max-loss`, if that was given.
    bound_met: bool | None = None
    trials: list[Trial] = field(default_factory=list)
    #: Cross-entropy loss, entropy and mask overlap by training step.
    log: list[dict[str, float]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    report: Path | None = None
    #: The size of the weight files.
    bytes: int | None = None
    #: Of a model that was fitted to a size: each matrix's bits for a weight.
    bits: dict[str, float] = field(default_factory=dict)
    #: The name of each run of training. An entry of `log` has its index as "phase".
    phases: list[str] = field(default_factory=list)
    collapsed: bool = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "collapsed", self.comparison is not None and self.comparison.loss + 1 >= COLLAPSE)


@dataclass(frozen=True)
class Plan:
    """What a dry run returns: estimates in bytes. Memory is that of one process on its device."""

    device: str
    #: The whole model is never in the memory of one device.
    streams: bool
    memory: int
    free_memory: int
    disk: int
    free_disk: int
    #: Why the run would be refused, and what to change.
    refusal: str | None
    #: With a size: the most that the weight file will take.
    output_bytes: int | None = None


@dataclass(frozen=True)
class TaskScore:
    """A model's scores on one task."""

    task: str
    #: Accuracy and macro-F1, or ROUGE-L, -1, -2 and exact match. The first is the task's main score.
    metrics: dict[str, Estimate]
    #: The main score of each row.
    rows: list[float]
    #: The accuracy of always giving the commonest answer.
    majority: float | None = None

    @property
    def main(self) -> Estimate:
        """The first metric: accuracy or ROUGE-L."""
        return next(iter(self.metrics.values()))


@dataclass(frozen=True)
class Relative:
    """The mean over tasks of a model's main score divided by the reference's."""

    reference: str
    every_task: Estimate | None
    #: Without the tasks in `left_out`, on which the reference is not clearly above the majority class or its base.
    learnt_tasks: Estimate | None
    left_out: list[str]


@dataclass(frozen=True)
class EvalResult:
    """The result of `eval`. Each list but `notes` has one entry for each model."""

    scores: list[Score]
    protocols: list[Protocol]
    notes: list[str]
    tasks: list[list[TaskScore]]
    relative: list[Relative | None]


@dataclass(frozen=True)
class Entry:
    """One row of `compare`. Time and memory are those of making the model alone, shared steps included."""

    name: str
    #: The sparsity or the size, as asked for; none for a dense model.
    sparsity: str | None
    rank: int | None
    seed: int | None
    score: Score
    tasks: list[TaskScore]
    seconds: float
    peak_bytes: int
    matrices: dict[str, float]
    log: list[dict[str, float]]
    outputs: list[str]
    notes: list[str]
    #: The perplexity gap, as a fraction: to the dense LoRA for a recipe, else to the base model.
    loss: float = 0.0
    relative: Relative | None = None
    #: The packed file's size, in a row of `--size`.
    bytes: int | None = None

    @property
    def series(self) -> str:
        """The name with the LoRA rank, which entries of different sparsity have in common."""
        return f"{self.name}, rank {self.rank}" if self.rank else self.name

    @property
    def label(self) -> str:
        """The name with the LoRA rank and the sparsity."""
        return f"{self.series} at {self.sparsity}" if self.sparsity else self.series


@dataclass(frozen=True)
class CompareResult:
    """The result of `compare`. The first entry is the base model."""

    out: Path
    model: str
    protocol: Protocol
    entries: list[Entry]
    samples: list[Sample]
    notes: list[str]


@dataclass(frozen=True)
class Measure:
    """One quantity for each matrix."""

    #: "Grassmann distance", "distance to base", "projection energy" or "mask overlap".
    kind: str
    subjects: list[str]
    matrices: dict[str, float]
    mean: float
    by_layer: dict[int, float]
    by_type: dict[str, float]
    #: What unrelated subspaces or masks would give.
    chance: float


@dataclass(frozen=True)
class AnalysisResult:
    """The result of `analyze`."""

    out: Path
    measures: list[Measure]
    #: For each expert that was trained, the mean entropy of its predictions at each step.
    entropy: dict[str, list[float]]
    notes: list[str]


@dataclass(frozen=True)
class Span:
    """A stretch of an example's text, which is either trained on or only context."""

    text: str
    trained: bool


@dataclass(frozen=True)
class TokenCounts:
    """The windows and tokens in some data. With `estimated`, they are scaled up from a sample of the rows."""

    window: int
    estimated: bool
    windows: int
    tokens: int
    trained: int
    #: Pairs and chats that are longer than the window, and their prompt tokens that are in no window.
    cut_records: int
    cut_tokens: int


@dataclass(frozen=True)
class DataResult:
    """The result of `preview`, the `data` command."""

    sources: list[DataSource]
    #: How many rows were read in each layout.
    layouts: dict[str, int]
    characters: int
    #: Present if a model was given.
    counts: TokenCounts | None
    examples: list[list[Span]]
    notes: list[str]


@dataclass(frozen=True)
class Inspection:
    """The result of `inspect`."""

    model: str
    family: str
    dtype: str
    parameters: int
    #: The weights of the blocks' matrices, and how many of them are zero.
    prunable: int
    zeros: int
    sparsity: float
    #: "dense", "unstructured", or the N:M that every pruned matrix follows.
    pattern: str
    weight_bytes: int
    matrices: dict[str, float]
    #: The runs that made this model, oldest first.
    lineage: list[str]


@dataclass(frozen=True)
class Domain:
    """A domain in a store: its calibration tokens, their window and their sources."""

    name: str
    tokens: int
    window: int
    data: list[DataSource]


@dataclass(frozen=True)
class StoreResult:
    """A domain store, as `domains add`, `list` or `remove` leaves it."""

    store: Path
    model: str
    method: str
    sum_only: bool
    domains: list[Domain]
    bytes: int
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Spread:
    """Summary statistics of some values."""

    mean: float
    maximum: float
    #: The population standard deviation.
    deviation: float


@dataclass(frozen=True)
class Stage:
    """The model after the last data set of `order`."""

    order: list[str]
    #: Its perplexity on each data set seen so far.
    perplexity: dict[str, float]
    #: The fraction of the weights that were kept before this stage and are pruned after it, or the other way round.
    moved: float | None


@dataclass(frozen=True)
class Course:
    """One method at one sparsity, through every order."""

    method: str
    #: "accumulated", "restarted" or "continued".
    mode: str
    sparsity: str
    stages: list[Stage]
    backward_transfer: Spread
    #: Over all orders and data sets, after the last stage.
    perplexity: Spread
    #: Each data set's perplexity after the last stage, averaged over the orders.
    final: dict[str, float]
    moved: float


@dataclass(frozen=True)
class StudyResult:
    """The result of `domains study`. `dense` and `protocols` are keyed by data set."""

    out: Path
    model: str
    dense: dict[str, float]
    protocols: dict[str, Protocol]
    courses: list[Course]
    notes: list[str]


@dataclass(frozen=True)
class ExportResult:
    """The result of `export`."""

    out: Path
    format: str
    sparsity: float
    #: Of the weights written, and of the same weights in a dense file of their own type.
    bytes: int
    dense_bytes: int
    seconds: float
    comparison: Comparison | None
    notes: list[str]
    samples: list[Sample] = field(default_factory=list)


@dataclass(frozen=True)
class Generation:
    """The result of `generate`."""

    #: The answer to a single prompt; the answers to rows are in `out`.
    text: str
    tokens: int
    seconds: float
    rows: int = 1
    out: Path | None = None
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Speed:
    """One model's size and speed."""

    model: str
    bytes: int
    #: Tokens a second.
    prefill: float
    decoding: float


@dataclass(frozen=True)
class SpeedResult:
    """The result of `speed`."""

    #: The model asked about comes last.
    models: list[Speed]
    prompt_tokens: int
    new_tokens: int
    hardware: str
    notes: list[str]
