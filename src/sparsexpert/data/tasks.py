"""Tasks: records whose answers a model must choose or generate."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from sparsexpert.data.batches import evenly
from sparsexpert.data.records import Chat, Document, Message, Pair, Record, split_reasoning, texts
from sparsexpert.errors import SparsexpertError
from sparsexpert.settings.groups import TaskOptions

MOST_CLASSES = 200
#: Answers count as classes if each has this many rows on average, and none has more characters.
_ROWS_PER_CLASS, _LONGEST_CLASS = 5, 60


@dataclass(frozen=True)
class Task:
    """Records on which a model's answers are scored, and how."""

    name: str
    #: "classification", "choice" or "generation".
    kind: str
    records: list[Record]
    #: The classes of a classification.
    labels: tuple[str, ...] = ()
    max_new_tokens: int = 128
    per_character: bool = False

    def options(self, record: Record) -> tuple[str, ...]:
        """Return the answers that the model chooses among for a record."""
        return record.options if isinstance(record, Pair) and self.kind == "choice" else self.labels

    def truth(self, record: Record) -> int:
        """Return the index of the right answer in `options(record)`."""
        if self.kind == "choice":
            return self.options(record).index(texts(record)[-1])
        return list(map(_folded, self.labels)).index(_folded(answer_of(record)))

    def as_asked(self, settings: TaskOptions) -> Task:
        """Return the task with the user's row limit and scoring options applied."""
        return replace(
            self,
            records=evenly(self.records, settings.max_rows),
            max_new_tokens=settings.max_new_tokens or self.max_new_tokens,
            per_character=settings.per_character or self.per_character,
        )


def _folded(label: str) -> str:
    return label.strip().casefold()


def answer_of(record: Record) -> str:
    """Return the last answer of a pair or a chat, without its reasoning."""
    last = record.messages[record.answers[-1]] if isinstance(record, Chat) else Message("assistant", texts(record)[-1])
    return texts(Chat((split_reasoning(last)._replace(reasoning=""),)))[0]


def prompt_of(record: Record) -> str:
    """Return the text before the last answer."""
    return "\n\n".join(texts(record)[: record.answers[-1] if isinstance(record, Chat) else 1])


def own_task(kind: str, records: Sequence[Record], more: Sequence[Record] = ()) -> Task:
    """Return the task in a user's records. Classes are the answers found there and in `more`, as mostly spelt."""
    if any(isinstance(record, Document) for record in records):
        raise SparsexpertError("--task needs answers; name them with --prompt-column and --completion-column.")
    labels: dict[str, str] = {}
    if kind == "classification":
        answers = Counter(answer_of(record) for record in [*more, *records] if not isinstance(record, Document))
        for label, _ in answers.most_common():
            labels.setdefault(_folded(label), label)
        if not 2 <= len(labels) <= MOST_CLASSES:
            raise SparsexpertError(
                f"Classification takes 2 to {MOST_CLASSES} classes, and the answers have {len(labels):,}; "
                "check --completion-column, or use --task generation."
            )
    elif kind == "choice" and not all(isinstance(record, Pair) and record.options for record in records):
        raise SparsexpertError("--task choice needs options in every row; name them with --choices-column.")
    return Task(kind, kind, list(records), tuple(labels[key] for key in sorted(labels)))


def inferred_task(records: Sequence[Record], more: Sequence[Record]) -> Task | None:
    """Return the task that the records with answers suggest, if there are any. `more` rows help to tell classes."""
    answered = [record for record in records if not isinstance(record, Document)]
    if not answered:
        return None
    if all(isinstance(record, Pair) and record.options for record in answered):
        return own_task("choice", answered)
    answers = [_folded(answer_of(record)) for record in [*answered, *more] if not isinstance(record, Document)]
    few = 2 <= len(set(answers)) <= min(MOST_CLASSES, len(answers) // _ROWS_PER_CLASS)
    short = all(0 < len(answer) <= _LONGEST_CLASS for answer in answers)
    return own_task("classification" if few and short else "generation", answered, more)


def digest(tasks: Sequence[Task]) -> str:
    """Return a hash of the tasks and their records."""
    return hashlib.sha256(repr(list(tasks)).encode()).hexdigest()
