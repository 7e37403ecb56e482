"""From a user's data to the examples of one run: what it learns from, and what it is scored on."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from sparsexpert import distributed
from sparsexpert.calibration.statistics import calibration_budget
from sparsexpert.data.batches import Example, count_targets, count_tokens, evenly, resample, spread
from sparsexpert.data.corpus import read
from sparsexpert.data.overlap import SeenData, prompt_hashes
from sparsexpert.data.prompts import PromptFormat, choose_format
from sparsexpert.data.records import Record, identity
from sparsexpert.data.sources import Source, as_sources, files_of
from sparsexpert.data.splits import hold_out
from sparsexpert.data.suites import Suite, load_suite
from sparsexpert.data.tasks import Task, inferred_task, own_task
from sparsexpert.data.tokens import Encoder, choose_window
from sparsexpert.errors import SparsexpertError
from sparsexpert.evaluation.perplexity import EVAL_TOKENS, fingerprint, scored_windows
from sparsexpert.formats.manifest import read_manifest, read_seen, saved_format
from sparsexpert.models.loading import ModelSource
from sparsexpert.models.structure import Network
from sparsexpert.results import DataSource
from sparsexpert.runs.saved_columns import with_saved_columns
from sparsexpert.runtime.generation import generate_general_text
from sparsexpert.settings.commands import PruneSettings
from sparsexpert.settings.groups import SplitOptions, TaskOptions
from sparsexpert.training.executor import RecipeData

#: A generated answer may be this many times as long as all but the longest twentieth of the data's.
_ANSWER_ROOM = 1.5


@dataclass(frozen=True)
class DataInputs:
    """The data of a run, found but not yet read."""

    data: list[Source]
    eval_data: list[Source] = field(default_factory=list)
    suite: Suite = field(default_factory=Suite)

    @property
    def files(self) -> list[Path]:
        """Every file that will be read."""
        return files_of(*self.data, *self.eval_data) + self.suite.files


def find_data(data: Any, eval_data: Any, settings: Any, positions: int, capped: bool) -> DataInputs:
    """Locate the user's data or the suite's. Where tokens are `capped`, a suite's tasks share them equally."""
    given = DataInputs(as_sources(data), as_sources(eval_data))
    if not settings.suite:
        return given
    if given.data:
        raise SparsexpertError("--suite takes the place of --data; give one.")
    suite = load_suite(
        settings.suite, settings.data_dir, choose_window(settings.seq_len, None, positions), settings.suite_task
    )
    return DataInputs(
        [replace(source, weight=1 if capped else None) for source in suite.training], given.eval_data, suite
    )


@dataclass(frozen=True)
class DataSplits:
    """A run's tokenised data: the training, calibration, test and validation splits, and where they came from."""

    encoder: Encoder
    training: list[Example]
    calibration: list[Example]
    #: Held out: for the closing comparison, and for choosing a sparsity, a size or a checkpoint.
    test: list[Example]
    validation: list[Example]
    #: The records behind `test`.
    held: list[Record]
    tasks: list[Task]
    sources: list[DataSource]
    notes: list[str]
    #: The examples that `training` was drawn from, with the weight of each source if the user gave any.
    pools: list[tuple[list[Example], float | None]]
    #: Hashes of what the model will have learnt from, in this run and earlier ones.
    seen: SeenData
    #: The calibration budget.
    calib_tokens: int
    #: What a teacher is run on, and the tokens by which all the data falls short of what was asked for.
    distillation: list[Example] = field(default_factory=list)
    shortfall: int = 0

    def fingerprint(self) -> list[str]:
        """Return a hash of each split's tokens."""
        return list(map(fingerprint, (self.training, self.calibration, self.test, self.validation, self.distillation)))

    @property
    def longest(self) -> int:
        """The most tokens in an example that is learnt from."""
        return max(map(len, self.training + self.calibration + self.distillation))

    def recipe_data(self, new_tokens: Sequence[int] = ()) -> RecipeData:
        """Return what the steps of a recipe learn from."""
        teacher = self.distillation, self.shortfall, self.encoder.stops() if self.shortfall else ()
        return RecipeData(self.training, self.calibration, new_tokens, None, *teacher, self.validation)

    def with_distillation(self, tokens: int) -> DataSplits:
        """Take up to `tokens` tokens of evenly spaced examples for a teacher."""
        if not tokens:
            return self
        shortfall = max(0, tokens - count_tokens(self._draw(None, None)))
        return replace(self, distillation=self._draw(tokens, None), shortfall=shortfall)

    def _draw(self, tokens: int | None, shuffle: int | None) -> list[Example]:
        """Without a cap every example is taken, and weighted sources that are too small are repeated."""
        weights, drawn = sum(weight or 0 for _, weight in self.pools), []
        whole = max(count_tokens(pool) * (weights / weight if weight else 1) for pool, weight in self.pools)
        total = min(tokens or whole, whole)
        for pool, weight in self.pools:
            pool = pool if shuffle is None else random.Random(shuffle).sample(pool, len(pool))
            drawn += resample(pool, total * weight / weights) if weight else spread(pool, round(total))
        return drawn

    def drawn(self, train_tokens: int | None, calib_tokens: int, shuffle: int | None = None) -> DataSplits:
        """Take evenly spaced examples from the pools, or with `shuffle` a random choice of them."""
        return replace(self, training=self._draw(train_tokens, shuffle), calibration=self._draw(calib_tokens, shuffle))


def _set_aside(pools: Sequence[list[Record]], seed: int) -> tuple[list[list[Record]], list[Record]]:
    """Hold rows out of each source, and take their prompts out of the other sources."""
    parts = [hold_out(pool, seed) for pool in pools]
    keys = [{prompt_hashes(record)[-1] for record in held} for _, held in parts]
    rests = []
    for own, (rest, _) in zip(keys, parts, strict=True):
        others = set().union(*(other for other in keys if other is not own))
        rests.append([record for record in rest if not others or others.isdisjoint(prompt_hashes(record))] or rest)
    return rests, list({identity(record): record for _, held in parts for record in held}.values())


def _usage_notes(encoder: Encoder, settings: SplitOptions, saved: PromptFormat | None) -> list[str]:
    notes = []
    if encoder.cut_tokens:
        notes.append(
            f"{encoder.cut_records:,} rows are longer than the window of {encoder.window:,} tokens, so "
            f"{encoder.cut_tokens:,} tokens at the start of their prompts were cut; raise --seq-len to keep them."
        )
    if settings.system and not encoder.stop_ids:
        notes.append("--system applies to pairs and chats, and this data has only documents.")
    inherited = [part for part in encoder.format.describe() if saved and part in saved.describe()]
    return notes + [f"Prompts have {part}, which is saved with the model." for part in inherited if encoder.stop_ids]


def _closing_tasks(test: list[Record], others: list[Record], windows: list[Example]) -> list[Task]:
    """Return the task in the held-out rows, if they have answers, on no more rows than there are scored `windows`."""
    if not (task := inferred_task(test, others)):
        return []
    lengths = sorted(count_targets([window]) for window in windows)
    longest = math.ceil(_ANSWER_ROOM * lengths[len(lengths) * 19 // 20])
    return [replace(task, records=evenly(task.records, len(windows)), max_new_tokens=longest)]


def load_splits(
    source: ModelSource, given: DataInputs, settings: SplitOptions, testing: TaskOptions | None = None
) -> DataSplits:
    """Read, split and tokenise. Held-out rows with answers make a task: the one in `testing`, or else by their look."""
    if not given.data:
        raise SparsexpertError("No data was given; pass --data with a file or a folder.")
    if given.eval_data and settings.no_eval:
        raise SparsexpertError("--eval-data and --no-eval contradict each other; give one.")
    calib_tokens = calibration_budget(source.meta_model(), settings.calib_tokens)
    train_tokens = settings.train_tokens if settings.trains else calib_tokens
    settings, data = with_saved_columns(settings, source, given.data)
    own = read(given.eval_data, settings, None if testing and testing.task else settings.eval_tokens or EVAL_TOKENS)
    wanted, weighted = (
        train_tokens and max(train_tokens, calib_tokens, settings.distill_tokens or 0),
        any(item.weight for item in data),
    )
    groups, unseen = [[item] for item in data] if weighted else [data], set(map(identity, own.records))
    observe = (lambda record: unseen.discard(identity(record))) if unseen else None
    corpora = [read(group, settings, wanted, observe) for group in groups]
    pools, test, validation = [corpus.records for corpus in corpora], list[Record](), list[Record]()
    notes = given.suite.notes + [note for corpus in (*corpora, own) for note in corpus.notes]
    if not given.eval_data and not settings.no_eval:
        pools, test = _set_aside(pools, settings.seed)
        if not test:
            notes.append("There is too little data to hold any out, so nothing was scored.")
    if settings.validation:
        pools, validation = _set_aside(pools, settings.seed + 1)
    records = [record for pool in pools for record in pool]
    seen, earlier = SeenData.of(records), read_seen(source)
    if given.eval_data:
        test = [record for record in own.records if identity(record) in unseen and record not in seen]
        if not test:
            raise SparsexpertError("Every row of --eval-data is also in --data; give rows that are held out.")
        if repeated := len(own.records) - len(test):
            notes.append(
                f"{repeated:,} rows of --eval-data are also in --data, by prompt or text, and were not scored."
            )
    elif repeated := sum(record in seen for record in test):
        notes.append(f"The prompt or text of {repeated:,} of {len(test):,} held-out rows is in other rows too.")
    if settings.max_loss is not None and (not test or (settings.validation and not validation)):
        raise SparsexpertError("--max-loss needs enough data to hold some out; give more records.")
    sources = [item for corpus in corpora for item in corpus.sources]
    notes += overlap_notes(source, earlier, test, own.sources or sources)

    saved = saved_format(source)
    prompt_format = choose_format(saved, source.tokenizer, settings, records + test + validation)
    encoder = Encoder(source.tokenizer, choose_window(settings.seq_len, records, source.positions), prompt_format)
    weights = [group[0].weight or 1 if weighted else None for group in groups]
    encoded = list(zip(map(encoder.encode, pools), weights, strict=True))
    held = [scored_windows(encoder.encode(part), settings.eval_tokens) if part else [] for part in (test, validation)]
    notes += _usage_notes(encoder, settings, saved)
    tasks = [own_task(testing.task, test, records)] if testing and testing.task and test else []
    tasks = (
        [task.as_asked(testing) for task in tasks or given.suite.tasks]
        if testing
        else _closing_tasks(test, records, held[0])
    )
    seen = SeenData.of((), seen, earlier) if earlier else seen
    splits = DataSplits(encoder, [], [], held[0], held[1], test, tasks, sources, notes, encoded, seen, calib_tokens)
    splits = splits.drawn(train_tokens, round(calib_tokens * (1 - settings.keep_general)))
    if settings.distill_tokens is None:
        return splits.with_distillation(math.ceil(count_tokens(splits.training) / 2) * settings.validation)
    return splits.with_distillation(math.ceil(settings.distill_tokens * (1 - settings.keep_general)))


def overlap_notes(
    source: ModelSource, seen: SeenData | None, records: Sequence[Record], data: Sequence[DataSource]
) -> list[str]:
    """Say how much of what an expert is scored on it has learnt from, or that this cannot be told."""
    manifest, verdict = read_manifest(source), "so its score is not a held-out score."
    learnt = manifest.earlier_data + manifest.data if manifest and records else []
    if count := sum(record in seen for record in records) if seen else 0:
        return [f"{source.name} was made from {count:,} of the {len(records):,} rows scored, {verdict}"]
    if not learnt or seen:
        return []
    if {item.fingerprint for item in learnt} & {item.fingerprint for item in data}:
        return [f"{source.name} was made from this data, {verdict}"]
    names = ", ".join(dict.fromkeys(item.name for item in learnt))
    return [f"{source.name} was made from {names}; it has no hashes in a .run folder, so overlap was not checked."]


def general_text(network: Network, encoder: Encoder, tokens: int, seed: int) -> list[Example]:
    """Return about `tokens` tokens that the network generates unprompted, as examples."""
    return generate_general_text(network, encoder.start, encoder.tokenizer.eos_token_id, tokens, encoder.window, seed)


def with_general_text(splits: DataSplits, network: Network, settings: PruneSettings, trains: bool) -> DataSplits:
    """Add text that the dense model generates, as the `--keep-general` fraction of calibration and trained tokens."""
    if not settings.keep_general:
        return splits
    ratio = settings.keep_general / (1 - settings.keep_general)
    calibration = round(ratio * count_tokens(splits.calibration))
    training = round(ratio * count_targets(splits.training)) if trains else 0
    distillation = round(ratio * (count_tokens(splits.distillation) + splits.shortfall))
    text = distributed.broadcast_result(
        lambda: general_text(network, splits.encoder, max(calibration, training, distillation), settings.seed + 1)
    )
    return replace(
        splits,
        calibration=splits.calibration + spread(text, calibration),
        training=splits.training + spread(text, training),
        distillation=splits.distillation + (spread(text, distillation) if distillation else []),
    )
