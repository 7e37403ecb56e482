"""`generate`: the answer to one prompt, or to every row of a file."""

import hashlib
import itertools
import json
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from sparsexpert import progress
from sparsexpert.data.layouts import column_names, parse_prompts
from sparsexpert.data.notes import Notes
from sparsexpert.data.records import Chat, Message
from sparsexpert.data.sources import as_sources, files_of
from sparsexpert.errors import SparsexpertError
from sparsexpert.formats.manifest import generation_format
from sparsexpert.results import Generation
from sparsexpert.runs.saved_columns import with_saved_columns
from sparsexpert.runtime.generator import Generator, Listener
from sparsexpert.runtime.sources import Source, open_source
from sparsexpert.settings.base import validate
from sparsexpert.settings.commands import GenerateSettings
from sparsexpert.storage.atomic import output_path, replace_file
from sparsexpert.storage.resuming import check_answers_file, resumable
from sparsexpert.storage.run_state import RunState

_ROWS_AT_ONCE = 512


def _output_row(row: Any, chat: Chat, answer: dict[str, str]) -> str:
    """Return a line with the row's own columns and the answer. A column that has one of our names gets a prefix."""
    ours = {"prompt": chat.messages[-1].content if chat.messages else ""} | answer
    given = dict(row) if isinstance(row, Mapping) else {}
    for clash in [name for name in ours if name in given and (name != "prompt" or given[name] != ours[name])]:
        name = f"input_{clash}"
        while name in given:
            name = f"input_{name}"
        given[name] = given.pop(clash)
    return json.dumps(given | ours, ensure_ascii=False, default=str) + "\n"


def _answer_file(source: Source, data: Any, out: Path, settings: GenerateSettings) -> Generation:
    sources, started, tokens = [item.repeatable() for item in as_sources(data)], time.perf_counter(), 0
    check_answers_file(out, settings, files_of(*sources), "--out")
    if not settings.raw:
        settings, sources = with_saved_columns(settings, source, sources)
    prompt_format = generation_format(source, settings)
    generator = Generator(source, settings, prompt_format)

    skipped = [Notes() for _ in sources]

    def prompts(notes: Sequence[Notes]) -> Iterator[tuple[Any, Chat, list[int]]]:
        rows = (item.rows(column_names(settings), own) for item, own in zip(sources, notes, strict=True))
        found = (
            (row, chat, generator.encode(chat, place) if chat.messages else [])
            for row, place in itertools.chain.from_iterable(rows)
            for chat in parse_prompts(row, place, settings)
        )
        return itertools.islice(found, settings.max_rows)

    count, blank, seen = 0, 0, hashlib.sha256()
    for _, chat, ids in prompts(skipped):  # a bad row is found before any is answered
        count, blank = count + 1, blank + (not ids)
        seen.update(repr(chat).encode())
    if count == blank:
        raise SparsexpertError("The data holds no prompt; name its column with --prompt-column.")

    def lines(state: RunState) -> Iterator[str]:
        nonlocal tokens
        generator.set_date(state.once("date", lambda: prompt_format.date))
        waiting = prompts([Notes() for _ in sources])
        for first in progress.track(range(0, count, _ROWS_AT_ONCE), "Answering"):
            rows = list(itertools.islice(waiting, _ROWS_AT_ONCE))
            answers = iter(
                state.once(f"rows-{first}", partial(generator.generate_batch, [ids for *_, ids in rows if ids], first))
            )
            for row, chat, ids in rows:
                answer, length = next(answers) if ids else ({"completion": ""}, 0)
                tokens += length
                yield _output_row(row, chat, answer)

    with resumable(out, settings, model=source.stamp(), data=seen.hexdigest()) as state:
        replace_file(out, lines(state), 0o600)
    notes = [line for item, own in zip(sources, skipped, strict=True) for line in own.lines(item.name)]
    notes += [f"{blank:,} rows have no prompt, and got an empty completion."] * bool(blank)
    notes += [f"No row after the first {count:,} was read, as --max-rows asks."] * (count == settings.max_rows)
    return Generation("", tokens, time.perf_counter() - started, count, out, notes)


def generate(
    model: Any,
    prompt: str | None = None,
    *,
    data: Any = None,
    out: str | Path | None = None,
    on_text: Listener | None = None,
    tokenizer: Any = None,
    config: str | Path | None = None,
    **options: Any,
) -> Generation:
    """Answer `prompt`, handing `on_text` each piece as it comes; or answer every row of `data` into the file `out`.

    `options` are those of `GenerateSettings`.
    """
    settings = validate(GenerateSettings, options, config)
    if (prompt is None) == (data is None) or (data is None) != (out is None):
        raise SparsexpertError("Give either --prompt, or --data and --out FILE.jsonl.")
    if out is not None:
        return _answer_file(open_source(model, tokenizer, settings), data, output_path(out), settings)
    if settings.max_rows:
        raise SparsexpertError("--max-rows counts the rows of --data; leave it out.")
    if not isinstance(prompt, str):
        raise SparsexpertError('The prompt must be a text; for messages, pass data=[{"messages": ...}] and out=.')
    source = open_source(model, tokenizer, settings)
    generator = Generator(source, settings, generation_format(source, settings))
    return generator.generate(generator.encode(Chat((Message("user", prompt),))), on_text)
