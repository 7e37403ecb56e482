"""The closing table: models side by side on the held-out data."""

import math
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from sparsexpert import distributed
from sparsexpert.data.batches import Example, spread
from sparsexpert.errors import SparsexpertError
from sparsexpert.evaluation.answers import Sampler, answer_task, question
from sparsexpert.evaluation.metrics import relative_performance
from sparsexpert.evaluation.perplexity import Losses, fingerprint, perplexity, protocol_of, window_losses
from sparsexpert.formats.manifest import read_held_out, read_manifest
from sparsexpert.models.loading import ModelSource
from sparsexpert.models.structure import Network
from sparsexpert.models.zeros import sparsity
from sparsexpert.results import Comparison, HeldOutTask, Sample, Score, TaskScore
from sparsexpert.runs.data_splits import DataSplits, general_text
from sparsexpert.runs.run import Run

GENERAL_SCORE_TOKENS, EARLIER_SCORE_TOKENS = 2048, 4096
_STREAMED = "The model was read a block at a time, so it has no samples, and no score on a task or on general text."


class _Row(NamedTuple):
    score: Score
    losses: Losses
    samples: list[str]
    task: TaskScore | None


class Scoreboard:
    """Scores models on the test split, the base model first. Without a test split it does nothing."""

    def __init__(self, run: Run, splits: DataSplits, base: Network, seed: int = 0, searches: bool = False) -> None:
        """If `base` is whole in memory, there are also samples, and scores on a task and on text that it generates."""
        self._run, self.splits, self.offloads = run, splits, bool(base.offloader)
        self._searches, generates = searches, bool(splits.test) and not self.offloads
        self._general: list[Example] = distributed.broadcast_result(
            lambda: general_text(base, splits.encoder, GENERAL_SCORE_TOKENS, seed) if generates else []
        )
        self._sampler = Sampler(splits.encoder, splits.held if generates else [])
        self._rows: list[_Row] = []
        self.notes = [_STREAMED] * bool(splits.test and not generates)
        domains, own = read_held_out(run.source), ", ".join(item.name for item in splits.sources)
        kept = spread(splits.test, EARLIER_SCORE_TOKENS)
        self._earlier = {
            name: windows for name, windows in domains.items() if fingerprint(windows) != fingerprint(kept)
        }
        while own in self._earlier:  # other data of the same name
            own += "'"
        #: What a later run on the result will score as earlier domains.
        self.held_out = self._earlier | ({own: kept} if kept else {})
        if (
            splits.test
            and not domains
            and (manifest := read_manifest(run.source))
            and manifest.data not in ([], splits.sources)
        ):
            self.notes.append(
                f"{run.source.name} has no held-out data in a .run folder, so its earlier domain has no score."
            )
        self._task = splits.tasks[0] if generates and splits.tasks else None
        try:
            for record in self._task.records if self._task and self._task.kind != "generation" else ():
                question(splits.encoder, splits.tasks[0], record)
        except SparsexpertError as error:  # nobody asked for the task, so it must not stop the run
            self._task = None
            self.notes.append(f"The held-out answers have no task score. {error}")
        self.add(run.source.name, base)

    def _measure(self, name: str, network: Network) -> _Row:
        general = perplexity(network, self._general) if self._general else None
        losses = window_losses(network, self.splits.test)
        task = answer_task(network, self.splits.encoder, self._task)[0] if self._task else None
        score = replace(losses.score(name, sparsity(network), general), task=task.main if task else None)
        score = replace(score, earlier={name: perplexity(network, windows) for name, windows in self._earlier.items()})
        return _Row(score, losses, self._sampler.generate(network), task)

    def validate(self, network: Network) -> float:
        """Return the perplexity on the validation split. Rank zero scores, and the others wait for it."""
        return distributed.broadcast_result(lambda: perplexity(network, self.splits.validation))

    def add(self, name: str, network: Network) -> None:
        """Add the row of a dense model. A search measures against the last one's validation perplexity, `reference`."""
        self._rows += [distributed.broadcast_result(lambda: self._measure(name, network))] if self.splits.test else []
        self.reference = self.validate(network) if self._searches else math.nan

    def add_saved(self, folder: Path) -> None:
        """Add the row of the files in `folder`."""
        if self.splits.test:
            saved = ModelSource(folder, self._run.source.tokenizer).load(
                self._run.device, self._run.dtype, self.offloads
            )
            self._rows.append(self._measure(self._run.out.resolve().name, saved))

    def comparison(self) -> Comparison | None:
        """Return the rows, with the gap between the last two."""
        if not self._rows:
            return None
        (reference, ours), task = self._rows[-2:], None
        if self._task and ours.task and reference.task:
            found = relative_performance([ours.task], [reference.task], reference.score.model)
            metric, rows = next(iter(ours.task.metrics)), len(ours.task.rows)
            task = HeldOutTask(self._task.kind, metric, rows, found.every_task, not found.left_out)
        general = protocol_of(self._general, len(self._general[0])) if self._general else None
        protocol = protocol_of(self.splits.test, self.splits.encoder.window)
        gap, agreement = ours.losses.gap(reference.losses), ours.losses.agreement(reference.losses)
        return Comparison([row.score for row in self._rows], protocol, general, gap, agreement, task)

    def samples(self) -> list[Sample]:
        """Return what each model generated."""
        outputs: dict[str, list[str]] = {}
        for score, _, texts, _ in self._rows:
            outputs[score.model + " (saved)" * (score.model in outputs)] = texts
        return self._sampler.samples(outputs)
