"""Continuous batching: requests join and leave the batch between steps."""

from collections.abc import Collection

import numpy as np

from sparsexpert.errors import NotFiniteError
from sparsexpert.runtime.batching import BatchedModel
from sparsexpert.runtime.context import Context
from sparsexpert.runtime.sampling import Sampling, Token, choose_token

#: A step prefills about this many tokens, so that a long prompt does not hold up the other answers.
PREFILL_TOKENS = 512
#: Why a request ended: a stop token, its limit of tokens, logits that were not finite, or `Request.cancel`.
STOP, LENGTH, NOT_FINITE, CANCELLED = "stop", "length", "not finite", "cancelled"


class Request:
    """One answer in the making, with its own cache and random state."""

    def __init__(self, prompt: list[int], sampling: Sampling, earlier: Context | None = None) -> None:
        """A prompt that extends what an `earlier` context has cached takes that cache over."""
        self.context, self.sampling = Context(list(prompt)), sampling
        if earlier and earlier.cached < len(prompt) and prompt[: earlier.cached] == earlier.tokens[: earlier.cached]:
            self.context.cache, self.context.cached = earlier.cache, earlier.cached
        #: What has been generated, with the stop token if there was one.
        self.tokens: list[Token] = []
        self.finish: str | None = None
        self._random = np.random.default_rng(sampling.seed)

    def cancel(self) -> None:
        """Give up the request's place at the next step. Any thread may call this."""
        self.finish = self.finish or CANCELLED

    def take(self, logits: np.ndarray, stops: Collection[int]) -> None:
        """Add the next token."""
        if not np.isfinite(logits.max()):
            self.finish = NOT_FINITE
            return
        self.tokens.append(token := choose_token(logits, self.sampling, self._random))
        self.context.tokens.append(token.id)
        if token.id in stops or len(self.tokens) == self.sampling.max_new_tokens:
            self.finish = STOP if token.id in stops else LENGTH

    @property
    def answer(self) -> list[int]:
        """The generated tokens without the stop token."""
        if self.finish == NOT_FINITE:
            raise NotFiniteError("The model's logits are not finite; check its weights, or try --dtype float32.")
        return [token.id for token in self.tokens[: len(self.tokens) - (self.finish == STOP)]]


class Engine:
    """Answers up to `batch_size` requests at a time, in the order in which they were added."""

    def __init__(self, model: BatchedModel, stops: Collection[int], batch_size: int) -> None:
        self._model, self._stops, self._batch_size = model, frozenset(stops), batch_size
        self.waiting: list[Request] = []
        self.running: list[Request] = []

    def step(self) -> list[Request]:
        """Prefill some tokens, and decode one for each request that is past its prompt. Returns those that moved on."""
        self.running = [request for request in self.running if not request.finish]
        waiting, free = (
            [request for request in self.waiting if not request.finish],
            self._batch_size - len(self.running),
        )
        self.running, self.waiting = self.running + waiting[:free], waiting[free:]
        moved, budget = [request for request in self.running if request.tokens], PREFILL_TOKENS
        for request, logits in zip(moved, self._model.decode([request.context for request in moved]), strict=True):
            request.take(logits, self._stops)
        for request in (request for request in self.running if not (request.tokens or request.finish) and budget > 0):
            # Always in the same chunks, so that the other requests cannot change how this one is rounded.
            budget -= min(PREFILL_TOKENS, len(request.context.tokens) - request.context.cached)
            logits = self._model.prefill(request.context, PREFILL_TOKENS)
            if request.context.cached == len(request.context.tokens):
                request.take(logits, self._stops)
                moved.append(request)
        self.running = [request for request in self.running if not request.finish]
        return moved
