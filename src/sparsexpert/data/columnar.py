"""Rows from Parquet, Arrow and the Hub, with class labels under their names."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sparsexpert.data.rows import Rows
from sparsexpert.errors import SparsexpertError, first_line, printable

#: The Hub's own Parquet copy of a data set. Data sets that need a script to load can be read from there.
PARQUET_BRANCH = "refs/convert/parquet"
#: Every row of a source is read once, so a larger split must be sliced.
MOST_HUB_BYTES = 5 * 10**9
_ROWS_AT_ONCE = 64
#: Arrow gives every tool and every call here the fields of all the others, as nulls.
_CHAT_COLUMNS = ("messages", "conversations", "prompt", "completion", "chosen", "tools", "functions")
_HUB_ID = re.compile(
    r"(?P<id>\w[\w.-]*/[\w.-]+)(@(?P<revision>[\w./-]+))?(:(?P<config>[\w.-]*))?(:(?P<split>[\w.-]+))?"
    r"(?P<rows>\[(-?\d+%?)?:(-?\d+%?)?\])?"
)


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def arrow_rows(rows: Iterable[Any], features: Mapping[str, Any], name: str) -> Rows:
    """Yield rows that were stored as Arrow, each with its place, and with class labels under their names.

    `features` is the datasets library's description of the columns; a class of -1 means no label.
    """
    labels = {key: kind["names"] for key, kind in features.items() if isinstance(kind, dict) and "names" in kind}
    for number, row in enumerate(rows, 1):
        named = {key: names[row[key]] if row[key] in range(len(names)) else None for key, names in labels.items()}
        chats = {key: _without_nulls(row[key]) for key in _CHAT_COLUMNS if key in row}
        yield row | named | chats, f"{name}, row {number}"


def arrow_file(file: Path) -> Rows:
    """Yield the rows of a Parquet, Arrow or Feather file."""
    import pyarrow
    from pyarrow import ipc, parquet

    try:
        with file.open("rb") as source:
            magic = source.read(6)
            source.seek(0)
            if magic.startswith(b"PAR1"):
                table = parquet.ParquetFile(source, buffer_size=2**20, pre_buffer=False)
                schema, batches = table.schema_arrow, table.iter_batches(_ROWS_AT_ONCE, use_threads=False)
            elif magic == b"ARROW1":
                table = ipc.open_file(source)
                schema, batches = table.schema, map(table.get_batch, range(table.num_record_batches))
            else:
                batches = ipc.open_stream(source)
                schema = batches.schema
            described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
            rows = (
                row
                for batch in batches
                for first in range(0, len(batch), _ROWS_AT_ONCE)
                for row in batch.slice(first, _ROWS_AT_ONCE).to_pylist()
            )
            yield from arrow_rows(rows, described.get("info", {}).get("features", {}), printable(str(file)))
    except (pyarrow.ArrowException, ValueError) as error:
        raise SparsexpertError(f"{file} is not whole Parquet or Arrow ({first_line(error)}); copy it again.") from None


@dataclass(frozen=True)
class HubData:
    """owner/name[@revision][:config][:split][[first:last]]"""

    id: str
    config: str | None = None
    split: str = "train"
    rows: str = ""
    revision: str | None = None

    @classmethod
    def parse(cls, text: str) -> HubData | None:
        """Return the data set that `text` names, or None if it is not a Hub id."""
        if not (match := _HUB_ID.fullmatch(text)):
            return None
        config, split = match["config"] or None, match["split"]
        if split is None and config in ("train", "validation", "test"):
            config, split = None, config
        return cls(match["id"], config, split or "train", match["rows"] or "", match["revision"])

    def __str__(self) -> str:
        return ":".join(filter(None, (self.id, self.config, self.split))) + self.rows

    def _open(self) -> tuple[Iterator[Any], Any]:
        from datasets import load_dataset

        where = {"data_dir" if self.revision == PARQUET_BRANCH else "name": self.config, "revision": self.revision}
        if "%" in self.rows or "-" in self.rows:  # these count from the end, so the split is downloaded
            data = load_dataset(self.id, split=self.split + self.rows, **where)
            return iter(data), data.features
        data = load_dataset(self.id, split=self.split, streaming=True, **where)
        first, last = (int(bound) if bound else None for bound in (self.rows or "[:]")[1:-1].split(":"))
        size = getattr((data.info.splits or {}).get(self.split), "num_bytes", 0) or 0
        if last is None and size > MOST_HUB_BYTES:
            raise SparsexpertError(f"{self} holds {size / 1e9:,.0f} GB; take a slice, as in {self}[:100000].")
        return itertools.islice(data, first, last), data.features

    def read(self) -> Rows:
        """Yield the rows, streamed from the Hub."""
        try:
            rows, features = self._open()
            yield from arrow_rows(rows, features.to_dict() if features else {}, str(self))
        except SparsexpertError:
            raise
        except Exception as error:
            hint = "check the name, the config, the split and your login"
            if "scripts are no longer supported" in str(error):
                hint = f"read its Parquet copy, as in {self.id}@{PARQUET_BRANCH}:CONFIG:SPLIT"
            raise SparsexpertError(
                f"The data {self} is no file, and cannot be read from the Hub ({first_line(error)[:200]}); {hint}."
            ) from None
