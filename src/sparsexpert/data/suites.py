"""Loading a suite: for each task, test rows and training rows that share nothing with them."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any

from sparsexpert.data.batches import evenly
from sparsexpert.data.files import read_file
from sparsexpert.data.notes import Notes
from sparsexpert.data.publishers import SUITES, Published, Row, contract_rows
from sparsexpert.data.records import Document, Pair, Record, identity, seeded_hash
from sparsexpert.data.sources import Source
from sparsexpert.data.tasks import Task
from sparsexpert.errors import SparsexpertError, first_line

#: Where a publisher gives no test rows, one row in this many is one, whatever the seed.
_TEST_ONE_IN = 5
#: Names in the publishers' headers. CaseHOLD numbers its columns.
_COLUMNS = {"chq", "nlm question", "summary", "context", "citing_prompt", "label", "11"}

Split = tuple[list[Row], list[Row] | None]


@dataclass
class Suite:
    """The tasks of a suite, with their training rows."""

    tasks: list[Task] = field(default_factory=list)
    training: list[Source] = field(default_factory=list)
    #: Test text, for perplexity.
    documents: list[Record] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)


def _lowered(rows: Iterable[Any]) -> list[Row]:
    return [{key.strip().lower(): value for key, value in row.items()} for row in rows]


def _find(files: list[Path], patterns: tuple[str, ...]) -> Path | None:
    return next((file for pattern in patterns for file in files if PurePath(str(file).lower()).match(pattern)), None)


def _whole(file: Path) -> Any:
    return json.loads(file.read_bytes())


def _from_files(name: str, train: Path, test: Path | None) -> Split:
    if name.startswith("PubMedQA"):  # one file of items by id, and the ids of the official test items
        if test is None:
            raise SparsexpertError(f"{train} needs the publisher's test_ground_truth.json beside it.")
        items, ids = _whole(train), _whole(test)
        return _lowered(items[key] for key in items if key not in ids), _lowered(items[key] for key in ids)

    def rows(file: Path) -> list[Row]:
        if name.startswith("ContractNLI"):
            return list(contract_rows(_whole(file)))
        return _lowered(row for row, _ in read_file(file, _COLUMNS, Notes()))

    return rows(train), rows(test) if test else None


def _from_hub(task: Published) -> Split:
    assert task.hub
    train, test = (_lowered(row for row, _ in data.read()) if data else None for data in task.hub)
    return train or [], test


def _prompt_key(pair: Pair) -> bytes:
    return identity(Document(pair.prompt))


def _add(suite: Suite, name: str, task: Published, split: Split, window: int) -> None:
    train, test = split
    if test is None:
        held = [seeded_hash(_prompt_key(task.pair(row, 2048)), 0) % _TEST_ONE_IN == 0 for row in train]
        test = [row for row, chosen in zip(train, held, strict=True) if chosen]
    tested = [task.pair(row, window) for row in test]
    seen = set(map(_prompt_key, tested))
    pairs = [pair for pair in (task.pair(row, window) for row in train) if _prompt_key(pair) not in seen]
    if strange := {pair.completion for pair in pairs + tested if task.labels and pair.completion not in task.labels}:
        raise ValueError(f"the label {min(strange).strip()!r} is not known")
    if not pairs or not tested:
        raise ValueError("there are too few rows")
    suite.tasks.append(Task(name, task.kind, [*tested], task.labels, task.max_new_tokens, task.kind == "choice"))
    suite.training.append(Source(name, content=evenly(pairs, task.most)))
    if task.document and not suite.documents:
        suite.documents += [Document(task.document(row)) for row in test]


def _chosen(name: str, named: Sequence[str]) -> dict[str, Published]:
    wanted = set(map(str.casefold, named))
    if unknown := wanted - set(map(str.casefold, SUITES[name])):
        raise SparsexpertError(f"The {name} suite has no task {min(unknown)}; it has {', '.join(SUITES[name])}.")
    return {key: task for key, task in SUITES[name].items() if (key.casefold() in wanted if named else task.in_paper)}


def load_suite(name: str, folder: Path | None, window: int, named: Sequence[str] = ()) -> Suite:
    """Read the paper's tasks, or the `named` ones, from the publishers' files under `folder`, or else the Hub."""
    folder = folder and folder.expanduser()
    if folder and not folder.is_dir():
        raise SparsexpertError(f"--data-dir {folder} is not a folder.")
    suite, files = Suite(), sorted(folder.absolute().rglob("*.*")) if folder else []
    for title, task in _chosen(name, named).items():
        train, test = _find(files, task.train_files), _find(files, task.test_files)
        if not train and (folder or not task.hub):
            suite.notes.append(f"{title} is left out for every model: it needs {task.train_files[0]} in --data-dir.")
            continue
        try:
            _add(suite, title, task, _from_files(title, train, test) if train else _from_hub(task), window)
        except (LookupError, ValueError, TypeError, AttributeError, OSError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
            raise SparsexpertError(
                f"{title} in {train.parent if train else 'the Hub'} is not as published ({cause}); "
                "put the publisher's files in --data-dir."
            ) from None
        suite.files += filter(None, (train, test))
    if not suite.tasks:
        raise SparsexpertError(f"No task of the {name} suite was found. {' '.join(suite.notes)}")
    suite.documents = suite.documents or [record for task in suite.tasks for record in task.records]
    return suite
