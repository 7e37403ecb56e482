"""What `--data` names: files, folders, globs, Hub data sets and Python objects, each with an optional weight."""

import glob
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from sparsexpert.data.columnar import HubData, arrow_rows
from sparsexpert.data.files import ENDINGS, ending, read_file
from sparsexpert.data.folders import files_under
from sparsexpert.data.notes import Notes
from sparsexpert.data.rows import Rows
from sparsexpert.data.workbooks import WORKBOOKS
from sparsexpert.errors import SparsexpertError, printable

_FILE_NAME = re.compile(r"[!-~]*/[!-~]*|.*\S\.[A-Za-z]{2,8}([:=]\S+)?")
IN_MEMORY = "rows from Python"


@dataclass(frozen=True)
class Source:
    """One `--data` argument."""

    #: It gives away no absolute path.
    name: str
    files: tuple[Path, ...] = ()
    #: Where there are no files: a Hub data set, or rows in memory.
    content: Any = None
    #: A workbook's sheet.
    part: str | None = None
    weight: float | None = None
    #: What its folders hold beside `files`.
    skipped: Notes = field(default_factory=Notes, compare=False, repr=False)

    def repeatable(self) -> Source:
        """Return a source whose rows can be read more than once."""
        return replace(self, content=list(self.content)) if isinstance(self.content, Iterator) else self

    def rows(self, columns: Collection[str] = (), notes: Notes | None = None) -> Rows:
        """Yield each row with its place, and add the files, sheets and rows that are skipped to `notes`.

        `columns` are the names, in lower case, by which to recognise a header.
        """
        notes = notes or Notes()
        notes.update(self.skipped)
        for file in self.files:
            row = None
            for row in read_file(file, columns, notes, self.part):
                yield row
            notes.count("skipped files", "with no rows", row is None)
        if isinstance(self.content, HubData):
            yield from self.content.read()
        elif features := getattr(self.content, "features", None):
            yield from arrow_rows(self.content, features.to_dict(), "The data")
        elif self.content is not None:
            yield from ((item, f"The data, row {number}") for number, item in enumerate(self.content, 1))


def _exists(text: str) -> bool:
    return os.path.exists(Path(text).expanduser())  # noqa: PTH110 (it answers, whatever the text)


def _located(given: str | os.PathLike[str]) -> Source:
    """Read PATH[:SHEET or SPLIT][=WEIGHT], or a Hub id. A name that exists on disk is taken as it is."""
    text, part, weight = os.fspath(given), None, None
    if not _exists(text) and (match := re.fullmatch(r"(.+)=(-?\d*\.?\d+)", text)):
        text, weight = match[1], float(match[2])
        if weight <= 0:
            raise SparsexpertError(f"--data {given}: a weight must be above zero.")
    if not _exists(text) and (match := re.fullmatch(r"(.+):([^/\\]+)", text)) and _exists(match[1]):
        text, part = match[1], match[2]
    path = Path(text).expanduser()
    if part and ending(path) not in WORKBOOKS and not (path / "dataset_dict.json").is_file():
        raise SparsexpertError(f"{text} has no sheets or splits; leave out :{part}.")
    found = [path] if _exists(text) else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    if not found:
        hub = HubData.parse(path.as_posix())
        if hub is None or ending(Path(hub.id)) in ENDINGS or _exists(hub.id.partition("/")[0]):
            raise SparsexpertError(f"The data {text} does not exist; give a file, a folder, a glob or a Hub id.")
        return Source(str(hub), content=hub, weight=weight)
    skipped = Notes()
    files = [file for entry in found for file in (files_under(entry, part, skipped) if entry.is_dir() else [entry])]
    unreadable = [file for file in files if ending(file) not in ENDINGS]
    if unreadable or not files:
        what = f"{unreadable[0]} is not a kind of file that can be read" if files else f"{text} holds no data files"
        raise SparsexpertError(f"{what}{skipped.summary()}; use {', '.join(ENDINGS)}.")
    name = printable(path.absolute().name + (f":{part}" if part else ""))
    return Source(name, tuple(dict.fromkeys(files)), part=part, weight=weight, skipped=skipped)


def _names_a_source(item: Any) -> bool:
    if not isinstance(item, str):
        return isinstance(item, os.PathLike | Source)
    if "\n" in item or len(item) > 255:
        return False
    return _exists(re.sub(r"=[\d.]+$", "", item)) or bool(_FILE_NAME.fullmatch(item))


def as_sources(data: Any) -> list[Source]:
    """Read the `data` argument: one path, a list of paths, or one collection of rows (texts, dicts or chats)."""
    if data is None or isinstance(data, Source):
        return [data] if data else []
    if isinstance(data, str | os.PathLike):
        return [_located(data)]
    if isinstance(data, Mapping) or hasattr(data, "iloc") or not isinstance(data, Iterable):
        raise SparsexpertError("data must be a path, a list of paths, a list of rows, or one split of a data set.")
    if isinstance(data, list | tuple) and data and _names_a_source(data[0]):
        return [source for item in data for source in as_sources(item)]
    return [Source(IN_MEMORY, content=data)]


def files_of(*sources: Source) -> list[Path]:
    """Return the files of all `sources`."""
    return [file for source in sources for file in source.files]
