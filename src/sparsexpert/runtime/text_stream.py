"""Turning generated tokens into text as they come."""

from collections.abc import Sequence
from typing import Any

#: A character has at most this many bytes, and so is spread over at most this many tokens.
_LONGEST_CHARACTER = 4


class TextStream:
    """Gives out text once it is final: whole characters, which cannot be the beginning of a stop string."""

    def __init__(self, tokenizer: Any, stops: Sequence[str] = (), before: Sequence[int] = ()) -> None:
        """`before` are tokens that the text continues; some tokenizers drop a space that nothing precedes."""
        self._tokenizer, self._stops, self._held = tokenizer, stops, ""
        #: The last tokens, and how many characters of their text have been taken.
        self._ids = list(before[-2 * _LONGEST_CHARACTER :])
        self._taken = len(self._decoded(self._ids))
        #: A stop string was found. It is not given out, and nothing after it is.
        self.stopped = False

    def _decoded(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def add(self, token: int | None, last: bool = False) -> str:
        """Return the text that a token makes final. After the `last` one, which may be None, all of it is."""
        self._ids += [] if token is None else [token]
        text = self._decoded(self._ids)
        whole = text if last else text.rstrip("\ufffd")
        self._held, self._taken = self._held + whole[self._taken :], max(self._taken, len(whole))
        if whole == text and len(self._ids) > 16 * _LONGEST_CHARACTER:
            self._shorten(text)
        if found := [at for stop in self._stops if (at := self._held.find(stop)) >= 0]:
            self.stopped, end = True, min(found)
        else:
            end = len(self._held) if last else next(filter(self._may_stop_at, range(len(self._held))), len(self._held))
        final, self._held = self._held[:end], self._held[end:]
        return final

    def _shorten(self, text: str) -> None:
        """Forget earlier tokens, from a place at which a character begins, so that each step takes the same time."""
        for count in range(_LONGEST_CHARACTER, len(self._ids)):
            if (tail := self._decoded(self._ids[-count:])) and text.endswith(tail):
                self._ids, self._taken = self._ids[-count:], len(tail)
                return

    def _may_stop_at(self, start: int) -> bool:
        return any(stop.startswith(self._held[start:]) for stop in self._stops)
