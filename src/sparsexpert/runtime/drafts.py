"""Prompt lookup: guessing the next tokens from where the last ones stood earlier in the sequence."""

from collections import defaultdict

#: Matches are told apart up to this length, among this many of the latest places of their last token.
_LONGEST_MATCH, _PLACES = 8, 32
_LONGEST_DRAFT = 8
#: For each length of match, how often its next token is expected to be right, and how many tokens that belief is worth.
_PRIOR, _PRIOR_WEIGHT = (0.0, 0.15, 0.35, 0.5, 0.6, 0.7, 0.75, 0.8, 0.9), 6


class PromptLookup:
    """Drafts for one sequence, as long as the success of its earlier guesses makes worthwhile."""

    def __init__(self, tokens: list[int]) -> None:
        """`tokens` is the sequence's own list, which grows."""
        self._tokens, self._indexed = tokens, 0
        self._places: defaultdict[int, list[int]] = defaultdict(list)
        self._hits, self._tries = [rate * _PRIOR_WEIGHT for rate in _PRIOR], [_PRIOR_WEIGHT] * len(_PRIOR)
        #: The place of the last guess, its tokens whether drafted or not, and the length of its match.
        self._guess: tuple[int, list[int], int] = 0, [], 0

    def _matched(self, place: int) -> int:
        """Return how many tokens up to `place` equal the last ones."""
        tokens, count = self._tokens, 1
        while count < _LONGEST_MATCH and count <= place and tokens[place - count] == tokens[-1 - count]:
            count += 1
        return count

    def _score_last_guess(self) -> None:
        first, guess, matched = self._guess
        for length, (guessed, real) in enumerate(zip(guess, self._tokens[first:], strict=False), matched):
            self._tries[min(length, _LONGEST_MATCH)] += 1
            if guessed != real:
                return
            self._hits[min(length, _LONGEST_MATCH)] += 1

    def draft(self, least_chance: float, most: int) -> list[int]:
        """Return at most `most` tokens, each of which has at least this chance of being accepted."""
        tokens = self._tokens
        self._score_last_guess()
        for place in range(self._indexed, len(tokens) - 1):
            self._places[tokens[place]].append(place)
        self._indexed, guess = len(tokens) - 1, list[int]()
        matched, place = max(((self._matched(at), at) for at in self._places[tokens[-1]][-_PLACES:]), default=(0, 0))
        if matched:
            guess = (tokens[place + 1 : place + 1 + _LONGEST_DRAFT] * _LONGEST_DRAFT)[:_LONGEST_DRAFT]
        self._guess, chance = (len(tokens), guess, matched), 1.0
        for count in range(min(most, len(guess))):
            length = min(matched + count, _LONGEST_MATCH)
            if (chance := chance * self._hits[length] / self._tries[length]) < least_chance:
                return guess[:count]
        return guess[:most]
