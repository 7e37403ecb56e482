"""Generating text from prompts and conversations."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from sparsexpert import progress
from sparsexpert.data.prompts import PromptFormat
from sparsexpert.data.records import Chat, Message, texts
from sparsexpert.data.tokens import Encoder
from sparsexpert.errors import SparsexpertError
from sparsexpert.models.folders import token_ids
from sparsexpert.results import Generation
from sparsexpert.runtime.engine import Engine, Request
from sparsexpert.runtime.sampling import Sampling
from sparsexpert.runtime.sources import Source, open_for_engine
from sparsexpert.runtime.text_stream import TextStream
from sparsexpert.settings.base import is_unicode
from sparsexpert.settings.commands import GenerateSettings

Listener = Callable[[str], None]
#: The rows of a file that are answered together, and the most tokens that their caches may come to hold.
_BATCH_SIZE, _CACHED_TOKENS = 64, 2**15


def stop_tokens(source: Source, encoder: Encoder) -> list[int]:
    """Return the tokens that end an answer: the model's own, and those of the prompt format."""
    return token_ids(source.tokenizer.eos_token_id, source.stop_ids, sorted(encoder.stops()))


class Generator:
    """Generates answers. A prompt that extends the last prompt and answer reuses their KV cache."""

    def __init__(self, source: Source, settings: GenerateSettings, prompt_format: PromptFormat) -> None:
        self._settings, self._tokenizer, self._positions = settings, source.tokenizer, source.positions
        self._encoder = Encoder(source.tokenizer, source.positions, prompt_format)
        self._model, self._stops = open_for_engine(source, settings), stop_tokens(source, self._encoder)
        self._engine = Engine(self._model, self._stops, 1, conversation=True)
        self._turns = 0

    def encode(self, chat: Chat, place: str = "The prompt") -> list[int]:
        """Return the prompt's tokens as training saw them, or refuse one that is too long. `place` names it."""
        if not all(map(is_unicode, texts(chat))):
            raise SparsexpertError(f"{place} is not UTF-8; set your terminal's encoding, or convert the text.")
        ids = self._encoder.generation_prompt(chat, self._settings.raw)
        room = self._positions - self._settings.max_new_tokens
        if len(ids) > room:
            raise SparsexpertError(
                f"{place} has {len(ids):,} tokens, and with --max-new-tokens that is over the model's "
                f"{self._positions:,} positions; shorten one."
            )
        return ids

    def _sampling(self, number: int) -> Sampling:
        settings = self._settings
        return Sampling(settings.max_new_tokens, settings.temperature, settings.top_p, (settings.seed, number))

    def generate(self, ids: list[int], listener: Listener | None = None) -> Generation:
        """Return the answer to a prompt's tokens. `listener` receives its text piece by piece."""
        request, text, started = (
            Request(ids, self._sampling(self._turns)),
            TextStream(self._tokenizer),
            time.perf_counter(),
        )
        self._engine.waiting.append(request)
        self._turns, pieces = self._turns + 1, list[str]()
        try:
            while not request.finish:
                self._engine.step()
                for token in [*request.answer[len(pieces) :], *[None] * bool(request.finish)]:
                    pieces.append(text.add(token, token is None))
                    if listener and pieces[-1]:
                        listener(pieces[-1])
        finally:
            request.cancel()
        return Generation("".join(pieces), len(request.tokens), time.perf_counter() - started)

    def generate_batch(self, prompts: Sequence[list[int]], first: int) -> list[tuple[dict[str, str], int]]:
        """Answer prompts together, and return the columns of each answer with its count of tokens.

        Each draws from a random state of its own, by its number, which counts from `first`.
        """
        requests = [Request(ids, self._sampling(number)) for number, ids in enumerate(prompts, first)]
        longest = max(map(len, prompts), default=0) + self._settings.max_new_tokens
        engine = Engine(self._model, self._stops, max(1, min(_BATCH_SIZE, _CACHED_TOKENS // longest)))
        engine.waiting += requests
        with progress.task("Generating", len(requests)) as advance:
            while engine.waiting or engine.running:
                for _ in (request for request in engine.step() if request.finish):
                    advance()
        return [(self._columns(request.answer), len(request.answer)) for request in requests]

    def _columns(self, ids: list[int]) -> dict[str, str]:
        if not self._encoder.format.reasoning:
            return {"completion": self._tokenizer.decode(ids, skip_special_tokens=True)}
        answer = self._encoder.parse(ids)
        return {"reasoning": answer.reasoning, "completion": answer.content}

    def set_date(self, date: str) -> None:
        """Tell the chat template another day."""
        self._encoder = Encoder(self._tokenizer, self._positions, replace(self._encoder.format, date=date))


class Conversation:
    """A chat with a model. `messages` holds the (role, text) turns so far."""

    def __init__(self, generator: Generator, system: str | None = None) -> None:
        self._generator = generator
        self.messages: list[tuple[str, str]] = [("system", system)] if system else []

    def reply(self, text: str, on_text: Listener | None = None) -> str:
        """Add the user's turn, and return the model's. `on_text` receives it piece by piece."""
        messages = [*self.messages, ("user", text)]
        chat = Chat(tuple(Message(*turn) for turn in messages))
        answer = self._generator.generate(self._generator.encode(chat, "The conversation"), on_text).text
        self.messages = [*messages, ("assistant", answer)]
        return answer
