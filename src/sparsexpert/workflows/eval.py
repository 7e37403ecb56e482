"""`eval`: several models on one text, task or suite."""

import json
from contextlib import nullcontext
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from sparsexpert.calibration.checking import check_network
from sparsexpert.data.corpus import read
from sparsexpert.data.prompts import PromptFormat, choose_format
from sparsexpert.data.sources import Source, as_sources
from sparsexpert.data.tasks import Task, answer_of, digest, own_task, prompt_of
from sparsexpert.data.tokens import Encoder, choose_window
from sparsexpert.errors import SparsexpertError
from sparsexpert.evaluation.answers import answer_task
from sparsexpert.evaluation.metrics import relative_performance
from sparsexpert.evaluation.perplexity import EVAL_TOKENS, Losses, protocol_of, scored_windows, window_losses
from sparsexpert.formats.manifest import read_manifest, read_seen, saved_format
from sparsexpert.hardware.devices import choose_device, choose_dtype
from sparsexpert.models.loading import ModelSource
from sparsexpert.models.locating import on_hub
from sparsexpert.models.structure import Network
from sparsexpert.models.zeros import sparsity
from sparsexpert.planning.demands import fits_whole
from sparsexpert.planning.footprint import Footprint
from sparsexpert.results import EvalResult, Relative, TaskScore
from sparsexpert.runs.data_splits import find_data, overlap_notes
from sparsexpert.runs.saved_columns import with_saved_columns
from sparsexpert.settings.base import validate
from sparsexpert.settings.commands import EvalSettings
from sparsexpert.storage.atomic import output_path, replace_file
from sparsexpert.storage.resuming import check_answers_file, resumable
from sparsexpert.storage.run_state import RunState


def _relative(sources: list[ModelSource], tasks: list[list[TaskScore]], notes: list[str]) -> list[Relative | None]:
    """Relate every model to the first that the dense recipe made."""
    options = [made.settings if made else {} for made in map(read_manifest, sources)]
    is_dense = [made.get("recipe") == "dense" and not (made.get("size") or made.get("bits")) for made in options]
    dense = is_dense.index(True) if any(is_dense) else None
    if dense is None or not tasks[0]:
        if tasks[0] and len(sources) > 1:
            notes.append("Relative performance needs a model from `adapt --recipe dense` among these.")
        return [None] * len(sources)
    return [relative_performance(scores, tasks[dense], sources[dense].name) for scores in tasks]


def _answer(network: Network, encoder: Encoder, task: Task) -> tuple[dict[str, Any], list[str], int]:
    score, answers = answer_task(network, encoder, task)
    return asdict(score), answers, encoder.cut_records


def eval(
    *models: Any, data: Any = None, tokenizer: Any = None, config: str | Path | None = None, **options: Any
) -> EvalResult:
    """Score each model on `data`: documents on every token, pairs and chats on their answers.

    With `task=` the answers are also chosen or generated; `suite=` takes the place of both. `options` are those of
    `EvalSettings`.
    """
    settings, data = validate(EvalSettings, options, config), as_sources(data)
    if not models or not (data or settings.suite):
        raise SparsexpertError("eval needs at least one model, and --data or --suite.")
    device, remote = choose_device(settings.device), list(map(on_hub, models))
    revisions = [settings.revision if own or not any(remote) else None for own in remote]
    sources = [ModelSource(model, tokenizer, revision) for model, revision in zip(models, revisions, strict=True)]
    positions = min(source.positions for source in sources)
    given = find_data(data or None, None, settings, positions, capped=False)
    out = settings.predictions and output_path(settings.predictions, "--predictions")
    if out:
        check_answers_file(out, settings, given.files, "--predictions")
    saved = list(map(saved_format, sources))
    expert = next((index for index, one in enumerate(saved) if one and one.describe()), 0)
    reading, scored = settings, [Source("test text", content=given.suite.documents)]
    if not settings.suite:
        reading, scored = with_saved_columns(settings, sources[expert], given.data)
    corpus = read(scored, reading, None if settings.task else settings.eval_tokens or EVAL_TOKENS)
    tasks = [own_task(settings.task, corpus.records)] if settings.task else given.suite.tasks
    tasks, notes = [task.as_asked(settings) for task in tasks], given.suite.notes + corpus.notes
    window = choose_window(settings.seq_len, None if tasks else corpus.records, positions)
    records, asked = tasks[0].records if settings.task else corpus.records, [r for t in tasks for r in t.records]
    formats, texts, first = [], [], saved[expert] or PromptFormat()
    for source, own in zip(sources, saved, strict=True):
        own = own or PromptFormat(first.system, first.template)
        own = replace(own, template=None) if settings.suite else own
        formats.append(choose_format(own, source.tokenizer, reading, asked or records))
        encoder = Encoder(source.tokenizer, window, formats[-1])
        texts.append(scored_windows(encoder.encode(records), settings.eval_tokens))
        notes += overlap_notes(source, read_seen(source), asked or records, corpus.sources)
        if encoder.cut_tokens and not tasks:
            notes.append(f"{encoder.cut_records:,} prompts lost their start; raise --seq-len.")
        if asked or encoder.stop_ids:
            notes += [f"{source.name} is prompted with {part}." for part in formats[-1].describe()]
    protocols = [protocol_of(examples, window) for examples in texts]
    if len(set(protocols)) > 1:
        notes.append("These models tokenise the data differently, so their perplexities cannot be compared.")
    dtype, scores, task_scores, predictions = choose_dtype(settings.dtype, device), [], [], list[dict[str, str]]()
    identity = {"model": [source.stamp() for source in sources], "data": digest(tasks)} if out else {}
    with resumable(out, settings, **identity) if out else nullcontext(RunState.temporary()) as state:
        for index, (source, prompts, text) in enumerate(zip(sources, formats, texts, strict=True)):
            sizes, found = Footprint(source.meta_model(), device, dtype, window), []
            network = source.load(device, dtype, not fits_whole(sizes, sizes.one_pass))
            check_network(network, replay=False)
            for task in tasks:
                encoder = Encoder(source.tokenizer, window, prompts)
                score, answers, cut = state.once(f"{index}: {task.name}", partial(_answer, network, encoder, task))
                found.append(TypeAdapter(TaskScore).validate_python(score))
                notes += [f"{task.name}: {cut:,} prompts lost their start; raise --seq-len."] * bool(cut)
                for record, answer in zip(task.records, answers, strict=True):
                    row = {"prompt": prompt_of(record), "answer": answer_of(record), "prediction": answer}
                    predictions.append({"model": source.name, "task": task.name} | row)
            losses = Losses(*state.once(f"{index}", partial(window_losses, network, text, f"Scoring {source.name}")))
            scores.append(losses.score(source.name, sparsity(network)))
            task_scores.append(found)
            del network
        if out:
            replace_file(out, (json.dumps(row, ensure_ascii=False) + "\n" for row in predictions), 0o600)
    relative = _relative(sources, task_scores, notes)
    return EvalResult(scores, protocols, list(dict.fromkeys(notes)), task_scores, relative)
