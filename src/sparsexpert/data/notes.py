"""Telling the user what a source holds that is not used, in text that is safe to print."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from sparsexpert.errors import printable

_MOST_LISTED = 40


class Notes:
    """Collects what one source's readers leave out, under headings such as "unused columns" or "skipped rows"."""

    def __init__(self) -> None:
        self._entries: defaultdict[str, Counter[str]] = defaultdict(Counter)

    def name(self, heading: str, names: Iterable[str]) -> None:
        """List `names` under `heading`, each once."""
        for name in names:
            self._entries[heading][name] = 0

    def count(self, heading: str, reason: str, number: int = 1) -> None:
        """Add `number` to the count of `reason` under `heading`."""
        if number:
            self._entries[heading][reason] += number

    def update(self, other: Notes) -> None:
        """Add everything in `other`."""
        for heading, entries in other._entries.items():
            self._entries[heading].update(entries)

    def _parts(self) -> Iterator[str]:
        for heading, entries in self._entries.items():
            listed = [f"{count:,} {name}" if count else name for name, count in entries.items()]
            if len(listed) > _MOST_LISTED:
                listed[_MOST_LISTED:] = [f"and {len(listed) - _MOST_LISTED:,} more"]
            yield f"{heading}: {', '.join(listed)}"

    def lines(self, source: str) -> list[str]:
        """Return one line for each heading, starting with the name of the source."""
        return [printable(f"{source}: {part}") for part in self._parts()]

    def summary(self) -> str:
        """Return everything in brackets after a space, to go inside an error; no text if there is nothing."""
        return f" ({'; '.join(self._parts())})" if self._entries else ""
