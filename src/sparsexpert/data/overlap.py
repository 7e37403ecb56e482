"""Finding held-out rows that a model was trained on, from hashes of the training data."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from sparsexpert.data.records import Chat, Document, Record, text_hash, texts

#: Winnowing keeps the least hash among this many neighbouring n-grams of this many bytes.
_SPAN = 32
_BYTE_HASHES = np.random.RandomState(0).randint(2**32, size=256, dtype=np.uint32)
#: A document counts as seen if this fraction of its n-grams was.
_SEEN = 0.8


def prompt_hashes(record: Record) -> list[bytes]:
    """Return a hash of the text before each trained answer, system prompt aside, or of a document's text."""
    parts = texts(record)
    if not isinstance(record, Chat):
        return [text_hash(parts[0])]
    first = int(record.messages[0].role == "system")
    return [text_hash(*parts[first:index]) for index in record.answers]


def _winnowed(text: str) -> np.ndarray:
    """Return hashes such that a text's are among those of any text that holds it. Under 63 bytes there are none."""
    hashes = _BYTE_HASHES[np.frombuffer(" ".join(text.split()).encode(), np.uint8)]
    steps = [1 << power for power in range(_SPAN.bit_length() - 1)]
    for step in steps:
        hashes = hashes[:-step] * np.uint32(pow(0x9E3779B1, step, 2**32)) + hashes[step:]
    for step in steps:
        hashes = np.minimum(hashes[:-step], hashes[step:])
    return _distinct(hashes)


def _distinct(values: np.ndarray) -> np.ndarray:
    """Drop repeats of the value before."""
    return np.concatenate([values[:1], values[1:][values[1:] != values[:-1]]])


def _row_hashes(record: Record) -> bytes:
    return b"".join(key[:8] for key in prompt_hashes(record))


def _among(values: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    return ordered.searchsorted(values, "right") > ordered.searchsorted(values)


@dataclass(frozen=True, eq=False)
class SeenData:
    """Sorted hashes of the prompts and documents that a model learnt from, and of the documents' n-grams."""

    rows: np.ndarray
    ngrams: np.ndarray

    @classmethod
    def of(cls, records: Iterable[Record], *earlier: SeenData) -> SeenData:
        """Return the hashes of `records`, together with `earlier` ones."""
        keys, ngrams = bytearray(), [np.empty(0, np.uint32), *(seen.ngrams for seen in earlier)]
        for record in records:
            keys += _row_hashes(record)
            if isinstance(record, Document):
                ngrams.append(_winnowed(record.text))
        rows = [np.frombuffer(keys, "<u8"), *(seen.rows for seen in earlier)]
        return cls(*(_distinct(np.sort(np.concatenate(parts))) for parts in (rows, ngrams)))

    def __contains__(self, record: Record) -> bool:
        if _among(np.frombuffer(_row_hashes(record)[-8:], "<u8"), self.rows).any():
            return True
        ngrams = _winnowed(record.text) if isinstance(record, Document) else self.ngrams[:0]
        return bool(len(ngrams) and _among(ngrams, self.ngrams).mean() >= _SEEN)
