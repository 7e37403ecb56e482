"""Continuous batching: requests join and leave the batch between steps."""

from collections.abc import Collection, Sequence
from typing import Protocol, runtime_checkable

import numpy as np

from sparsexpert.data.chats import common_prefix
from sparsexpert.errors import NotFiniteError
from sparsexpert.runtime.context import Context
from sparsexpert.runtime.drafts import PromptLookup
from sparsexpert.runtime.sampling import Sampling, Token, choose_token

#: A step prefills about this many tokens, so that a long prompt does not hold up the other answers.
PREFILL_TOKENS = 512
#: Why a request ended: a stop token, its limit of tokens, logits that were not finite, or `Request.cancel`.
STOP, LENGTH, NOT_FINITE, CANCELLED = "stop", "length", "not finite", "cancelled"
#: The caches of finished requests are kept up to this many tokens in all, and the latest one always.
_KEPT_TOKENS = 8192
#: About what one more token adds to the time of a pass of one.
_TOKEN_COST = 1 / 3


class Model(Protocol):
    """What an engine runs."""

    def prefill(self, context: Context, most: int) -> np.ndarray:
        """Add about `most` more tokens to the cache, and return the logits after the last of them."""

    def decode(self, contexts: Sequence[Context]) -> list[np.ndarray]:
        """Return the logits after each sequence's last token, which alone is not yet in its cache."""


@runtime_checkable
class BatchInvariant(Model, Protocol):
    """A model whose logits do not depend on which tokens share a pass. Drafts and shared prefixes change no answer."""

    def verify(self, contexts: Sequence[Context], drafts: Sequence[Sequence[int]]) -> list[np.ndarray]:
        """Return the logits after each sequence's last token, and after each token of its draft."""

    def copy_prefix(self, source: Context, target: Context, count: int) -> None:
        """Give `target` a cache that holds the first `count` tokens of `source`."""


class Request:
    """One answer in the making, with its own cache and random state."""

    def __init__(self, prompt: list[int], sampling: Sampling) -> None:
        self.context, self.sampling = Context(list(prompt)), sampling
        self.lookup = PromptLookup(self.context.tokens)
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

    def __init__(self, model: Model, stops: Collection[int], batch_size: int, conversation: bool = False) -> None:
        """In a `conversation`, any model keeps its cache for a prompt that extends the last prompt and answer."""
        self._model, self._stops, self._batch_size = model, frozenset(stops), batch_size
        self._invariant, self._conversation = model if isinstance(model, BatchInvariant) else None, conversation
        #: The contexts of finished requests, the latest last.
        self._kept: list[Context] = []
        self.waiting: list[Request] = []
        self.running: list[Request] = []

    def _trim_kept(self, most: int) -> None:
        while len(self._kept) > most or (self._kept[1:] and sum(c.cached for c in self._kept) > _KEPT_TOKENS):
            del self._kept[0]

    def release_finished(self) -> None:
        """Take the requests that have ended out of the batch, and their caches from them."""
        for request in [request for request in self.running if request.finish]:
            context = request.context
            if context.cached and (self._invariant or (self._conversation and request.finish in (STOP, LENGTH))):
                self._kept.append(Context(context.tokens, context.cache, context.cached))
            context.cache = None
            self.running.remove(request)
        self._trim_kept(self._batch_size)

    def _reuse_prefix(self, context: Context) -> None:
        """Begin a cache with the longest prefix that another has. The last token is always run, for its logits."""
        others = [request.context for request in self.running if self._invariant and request.context is not context]
        shared = {
            other: len(common_prefix(context.tokens[:-1], other.tokens[: other.cached]))
            for other in self._kept + others
        }
        if any(shared.values()):
            best = max(shared, key=shared.__getitem__)
            if best in self._kept and shared[best] == best.cached:
                context.cache, context.cached = best.cache, best.cached
                self._kept.remove(best)
            elif self._invariant:
                self._invariant.copy_prefix(best, context, shared[best])
        self._trim_kept(self._batch_size - len(self.running))

    def _decode(self, requests: list[Request]) -> None:
        contexts = [request.context for request in requests]
        if not self._invariant:
            for request, logits in zip(requests, self._model.decode(contexts), strict=True):
                request.take(logits, self._stops)
            return
        # A drafted token pays if its chance is above its cost over a decoded one's, which falls as the batch grows.
        least = 1.2 * _TOKEN_COST * len(requests) / (1 + _TOKEN_COST * (len(requests) - 1))
        drafts = [r.lookup.draft(least, r.sampling.max_new_tokens - len(r.tokens) - 1) for r in requests]
        for request, draft, rows in zip(requests, drafts, self._invariant.verify(contexts, drafts), strict=True):
            request.take(rows[0], self._stops)
            for token, logits in zip(draft, rows[1:], strict=True):
                if request.finish or request.tokens[-1].id != token:
                    break
                request.context.cached += 1
                request.take(logits, self._stops)

    def step(self) -> list[Request]:
        """Prefill some tokens, and decode for each request that is past its prompt. Returns those that got tokens."""
        self.release_finished()
        waiting, free = (
            [request for request in self.waiting if not request.finish],
            self._batch_size - len(self.running),
        )
        self.running, self.waiting = self.running + waiting[:free], waiting[free:]
        moved, budget = [request for request in self.running if request.tokens], PREFILL_TOKENS
        self._decode(moved)
        for request in (request for request in self.running if not (request.tokens or request.finish) and budget > 0):
            if not request.context.cached:
                self._reuse_prefix(request.context)
            # Always in the same chunks, so that the other requests cannot change how this one is rounded.
            budget -= min(PREFILL_TOKENS, len(request.context.tokens) - request.context.cached)
            logits = self._model.prefill(request.context, PREFILL_TOKENS)
            if request.context.cached == len(request.context.tokens):
                request.take(logits, self._stops)
                moved.append(request)
        self.release_finished()
        return moved
