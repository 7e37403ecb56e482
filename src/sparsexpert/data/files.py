"""Reading a data file by its ending."""

import gzip
import zlib
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TextIO

from sparsexpert.data.columnar import arrow_file
from sparsexpert.data.csvfiles import csv_file
from sparsexpert.data.documents import DOCUMENTS, document
from sparsexpert.data.jsonfiles import json_file, json_lines
from sparsexpert.data.notes import Notes
from sparsexpert.data.rows import Rows, check_text
from sparsexpert.data.workbooks import WORKBOOKS, workbook
from sparsexpert.errors import SparsexpertError, printable

#: Plain text is read in documents of at most about this many characters, so that a huge file streams.
_DOCUMENT_CHARACTERS = 200_000
PLAIN_TEXT = (".txt", ".text", ".md", ".markdown", ".rst")


def _plain(stream: TextIO, name: str, *_: object) -> Rows:
    while text := stream.read(_DOCUMENT_CHARACTERS):
        check_text(text, name)
        yield (text + stream.readline(_DOCUMENT_CHARACTERS)).strip("\n"), name


_TEXT: dict[str, Callable[[TextIO, str, Collection[str], Notes], Rows]] = {
    **dict.fromkeys((".jsonl", ".ndjson"), json_lines),
    ".json": json_file,
    **dict.fromkeys((".csv", ".tsv"), csv_file),
    **dict.fromkeys(PLAIN_TEXT, _plain),
}
ENDINGS = (*_TEXT, *WORKBOOKS, ".parquet", ".arrow", ".feather", *DOCUMENTS)


def ending(file: Path) -> str:
    """Return the ending that says how to read a file, in lower case: for gzipped text, the one before `.gz`."""
    last = file.suffix.lower()
    inner = Path(file.stem).suffix.lower()
    return inner if last == ".gz" and inner in _TEXT else last


def read_file(file: Path, columns: Collection[str], notes: Notes, sheet: str | None = None) -> Rows:
    """Yield a file's rows, and add what is left out to `notes`.

    `columns` are the names, in lower case, by which to recognise a header.
    """
    kind = ending(file)
    try:
        if kind in _TEXT:
            opener = gzip.open if file.suffix.lower() == ".gz" else open
            with opener(file, "rt", encoding="utf-8-sig") as stream:  # type: ignore[operator]
                yield from _TEXT[kind](stream, printable(str(file)), columns, notes)
        elif kind in DOCUMENTS:
            yield from document(file, notes)
        else:
            yield from workbook(file, sheet, columns, notes) if kind in WORKBOOKS else arrow_file(file)
    except UnicodeDecodeError:
        raise SparsexpertError(f"{file} is not UTF-8 text; save it again as UTF-8.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise SparsexpertError(f"{file} cannot be read ({getattr(error, 'strerror', None) or error}).") from None
