"""`data`: how sources will be read."""

from itertools import groupby
from pathlib import Path
from typing import Any

from sparsexpert.data.batches import Example, count_targets, count_tokens, evenly
from sparsexpert.data.corpus import read
from sparsexpert.data.prompts import PromptFormat, choose_format
from sparsexpert.data.records import Chat, Document, Record, texts
from sparsexpert.data.sources import as_sources
from sparsexpert.data.tasks import prompt_of
from sparsexpert.data.tokens import Encoder, choose_window
from sparsexpert.errors import SparsexpertError
from sparsexpert.results import DataResult, Span, TokenCounts
from sparsexpert.settings.base import validate
from sparsexpert.settings.commands import PreviewSettings

_EXAMPLES = 3
#: Beyond about this many tokens, the counts come from a sample.
_SAMPLE_TOKENS = 250_000


def _token_spans(example: Example, tokenizer: Any) -> list[Span]:
    runs = groupby(zip(example.ids.tolist(), example.supervised.tolist(), strict=True), key=lambda token: token[1])
    return [Span(tokenizer.decode([token for token, _ in run]), trained) for trained, run in runs]


def _record_spans(record: Record) -> list[Span]:
    if isinstance(record, Document):
        return [Span(record.text, True)]
    answer = texts(record)[record.answers[-1] if isinstance(record, Chat) else 1]
    return [Span(prompt_of(record), False), Span(answer, True)]


def preview(
    data: Any, *, model: Any = None, tokenizer: Any = None, config: str | Path | None = None, **options: Any
) -> DataResult:
    """Read `data` as a run would, and say what was found. With a `model`, count tokens and show the trained ones."""
    settings = validate(PreviewSettings, options, config)
    sources = as_sources(data)
    if model is not None:
        from sparsexpert.formats.manifest import saved_format
        from sparsexpert.models.loading import ModelSource  # transformers is slow to import
        from sparsexpert.runs.saved_columns import with_saved_columns

        source = ModelSource(model, tokenizer, settings.revision)
        settings, sources = with_saved_columns(settings, source, sources)
    corpus = read(sources, settings, _SAMPLE_TOKENS)
    records, counts = corpus.records, None
    if not records:
        raise SparsexpertError("No data was given; name a file or a folder.")
    if model is None:
        shown = PromptFormat(settings.system, chat=bool(settings.system))
        examples = [_record_spans(shown.applied(record)) for record in evenly(records, _EXAMPLES)]
    else:
        prompt_format = choose_format(saved_format(source), source.tokenizer, settings, records)
        encoder = Encoder(source.tokenizer, choose_window(settings.seq_len, records, source.positions), prompt_format)
        windows = encoder.encode(records)
        scale = corpus.characters / sum(len(text) for record in records for text in texts(record))
        found = len(windows), count_tokens(windows), count_targets(windows), encoder.cut_records, encoder.cut_tokens
        counts = TokenCounts(encoder.window, scale > 1, *(round(scale * count) for count in found))
        examples = [_token_spans(window, source.tokenizer) for window in evenly(windows, _EXAMPLES)]
    return DataResult(corpus.sources, dict(corpus.layouts), corpus.characters, counts, examples, corpus.notes)
