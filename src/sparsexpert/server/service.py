"""From a request's body to pieces of text: prompts, limits, and the answers in the making."""

import asyncio
import copy
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from sparsexpert import progress
from sparsexpert.data.prompts import PromptFormat, untrained_format
from sparsexpert.data.records import Chat, Message
from sparsexpert.data.tokens import Encoder, choose_window
from sparsexpert.errors import SparsexpertError
from sparsexpert.runtime.engine import CANCELLED, LENGTH, STOP, Engine, Request
from sparsexpert.runtime.generator import stop_tokens
from sparsexpert.runtime.sampling import Sampling, Token
from sparsexpert.runtime.sources import Source, open_for_engine
from sparsexpert.runtime.text_stream import TextStream
from sparsexpert.server.requests import ApiError, Body, ChatBody, CompletionBody
from sparsexpert.server.worker import Worker
from sparsexpert.settings.commands import ServeSettings

_SEQ_LEN = 8192
#: A body may have this many bytes for each token of the limit, and at least a MiB.
_BYTES_PER_TOKEN = 32


class Piece(NamedTuple):
    """What one token adds to one answer."""

    choice: int
    text: str
    #: None for a stop token.
    token: Token | None
    finish: str | None


class Answers:
    """The answers to one body. Only the event loop's thread uses it."""

    def __init__(self, release: Callable[[], None], prompt_tokens: int) -> None:
        self._release, self._pieces = release, asyncio.Queue[Piece | ApiError | None]()
        self._open: dict[int, tuple[Request, TextStream]] = {}
        self.prompt_tokens, self.completion_tokens, self.count = prompt_tokens, 0, 0

    def start(self, worker: Worker, request: Request, text: TextStream) -> None:
        """Add an answer."""
        receive = partial(self._receive, self.count)
        self._open[self.count], self.count = (request, text), self.count + 1
        worker.submit(request, partial(_call_in, asyncio.get_running_loop(), receive))

    def _close(self, choice: int) -> None:
        self._open.pop(choice)[0].cancel()
        self._release()
        if not self._open:
            self._pieces.put_nowait(None)

    def cancel(self) -> None:
        """Free the places of the answers that are not finished."""
        for choice in list(self._open):
            self._close(choice)

    def _receive(self, choice: int, count: int, finish: str | None) -> None:
        if choice not in self._open:
            return
        if finish not in (None, STOP, LENGTH, CANCELLED):
            progress.note(
                message := f"The model failed to run ({finish}); try a smaller --batch-size, or --dtype float32."
            )
            self._pieces.put_nowait(ApiError(500, message))
            self.cancel()
            return
        request, stream = self._open[choice]
        token = None if finish == STOP else request.tokens[count - 1]
        text = stream.add(token.id if token else None, bool(finish))
        finish, self.completion_tokens = STOP if stream.stopped else finish, self.completion_tokens + 1
        self._pieces.put_nowait(Piece(choice, text, token, finish))
        if finish:
            self._close(choice)

    async def pieces(self) -> AsyncIterator[Piece]:
        """Yield the pieces of all the answers as they come."""
        while piece := await self._pieces.get():
            if isinstance(piece, ApiError):
                raise piece
            yield piece


def _call_in(loop: asyncio.AbstractEventLoop, function: Callable[..., None], *arguments: object) -> None:
    with suppress(RuntimeError):  # the server has stopped
        loop.call_soon_threadsafe(function, *arguments)


class Service:
    """A model that answers request bodies."""

    def __init__(self, source: Source, settings: ServeSettings, prompt_format: PromptFormat, dated: bool) -> None:
        """If `dated`, the chat template is told the day of each request."""
        self.name, self.tokenizer, self._dated = settings.name or source.name, source.tokenizer, dated
        self.seq_len = choose_window(settings.seq_len or min(source.positions, _SEQ_LEN), None, source.positions)
        self.most_bytes = max(2**20, _BYTES_PER_TOKEN * self.seq_len)
        self._capacity, self._taken = settings.batch_size + settings.max_queue, 0
        self._vocabulary = source.vocabulary
        # A long prompt takes a while to tokenise, so a thread does that, with a tokenizer of its own.
        self._encoder, self._encoding = (
            Encoder(copy.deepcopy(source.tokenizer), self.seq_len, prompt_format),
            ThreadPoolExecutor(1),
        )
        stops = stop_tokens(source, self._encoder)
        self._worker = Worker(Engine(open_for_engine(source, settings), stops, settings.batch_size))

    def close(self) -> None:
        """End the threads."""
        self._encoding.shutdown(cancel_futures=True)
        self._worker.close()

    def check_name(self, name: str) -> None:
        """Refuse the name of another model."""
        if name != self.name:
            raise ApiError(404, f"This server has only the model {self.name!r}.", "model_not_found", "model")

    def _is_raw(self, body: Body) -> bool:
        """A completion's prompt is continued as it is, unless the expert was made for prompts of a certain form."""
        own = self._encoder.format
        return isinstance(body, CompletionBody) and (body.raw or not (own.stop_tokens or own.system or own.template))

    def _encode(self, body: Body, prompt: Chat | str | list[int]) -> list[int]:
        param, encoder = "prompt" if isinstance(body, CompletionBody) else "messages", self._encoder
        if self._dated and (today := untrained_format().date) != encoder.format.date:
            encoder = self._encoder = Encoder(encoder.tokenizer, self.seq_len, replace(encoder.format, date=today))
        if isinstance(prompt, list):
            if not prompt or min(prompt) < 0 or max(prompt) >= self._vocabulary:
                raise ApiError(400, f"A prompt needs token ids below {self._vocabulary}.", "invalid_value", param)
            ids = prompt
        else:
            chat = Chat((Message("user", prompt),)) if isinstance(prompt, str) else prompt
            if len(chat.messages) > 1 and not encoder.format.chat:
                raise ApiError(400, "This model has no chat template; send one user message.", "invalid_value", param)
            try:
                ids = encoder.generation_prompt(chat, self._is_raw(body))
            except SparsexpertError as error:
                raise ApiError(400, str(error), "invalid_value", param) from None
        if len(ids) + (body.max_tokens or 1) > self.seq_len:
            message = (
                f"The prompt has {len(ids):,} tokens, and with the answer's that is over the limit of {self.seq_len:,}."
            )
            raise ApiError(400, message, "context_length_exceeded", param)
        return ids

    def _release(self) -> None:
        self._taken -= 1

    async def start(self, body: ChatBody | CompletionBody) -> Answers:
        """Begin the answers to a body, or refuse it. The caller must cancel them if it stops listening."""
        self.check_name(body.model)
        given: list[Chat | str | list[int]] = [body.chat] if isinstance(body, ChatBody) else [*body.prompt]
        if (count := len(given) * body.n) > self._capacity:
            raise ApiError(400, f"One request may ask for at most {self._capacity} answers.", "invalid_value", "n")
        if self._taken + count > self._capacity:
            raise ApiError(429, "The server's queue is full; try again shortly.", "rate_limit_exceeded")
        self._taken += count
        try:
            prompts = await asyncio.wrap_future(self._encoding.submit(lambda: [self._encode(body, p) for p in given]))
        except BaseException:
            self._taken -= count
            raise
        logprobs = (body.top_logprobs if body.logprobs else None) if isinstance(body, ChatBody) else body.logprobs
        answers = Answers(self._release, sum(map(len, prompts)))
        for prompt, ids in zip(given, prompts, strict=True):
            before = ids if isinstance(prompt, list) or self._is_raw(body) else ()
            for number in range(body.n):
                seed = None if body.seed is None else (body.seed % 2**64, number)
                sampling = Sampling(
                    body.max_tokens or self.seq_len - len(ids), body.temperature, body.top_p, seed, logprobs
                )
                answers.start(self._worker, Request(ids, sampling), TextStream(self.tokenizer, body.stop, before))
        return answers
