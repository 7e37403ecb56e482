"""Answers in OpenAI's shapes, whole or as chunks of a stream."""

import itertools
import time
import uuid
from collections import Counter
from collections.abc import Sequence
from typing import Any

from sparsexpert.runtime.sampling import Token
from sparsexpert.server.requests import ChatBody, CompletionBody
from sparsexpert.server.service import Answers, Piece

Json = dict[str, Any]


class Responder:
    """Formats the answers to one body."""

    def __init__(self, body: ChatBody | CompletionBody, answers: Answers, tokenizer: Any) -> None:
        self._body, self._answers, self._tokenizer, self._is_chat = body, answers, tokenizer, isinstance(body, ChatBody)
        self._head = {
            "id": f"{'chatcmpl' if self._is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": "chat.completion" + ".chunk" * body.stream if self._is_chat else "text_completion",
            "created": int(time.time()),
            "model": body.model,
        }
        self._has_logprobs = body.logprobs if self._is_chat else body.logprobs is not None
        #: For each choice, the characters in the tokens that have been reported.
        self._offsets = Counter[int]()
        self._anchor = tokenizer("a", add_special_tokens=False).input_ids

    def _text(self, token: int) -> str:
        """Return a token's text with its leading space, which some tokenizers drop at the start of a text."""
        return self._tokenizer.decode([*self._anchor, token], clean_up_tokenization_spaces=False).lstrip()[1:]

    def _entry(self, token: int, logprob: float | None) -> Json:
        text = self._text(token)
        return {"token": text, "logprob": logprob, "bytes": None if "\ufffd" in text else list(text.encode())}

    def _logprobs(self, choice: int, tokens: Sequence[Token]) -> Json:
        if self._is_chat:
            tops = ([self._entry(*other) for other in token.likeliest] for token in tokens)
            content = [
                self._entry(t.id, t.logprob) | {"top_logprobs": top} for t, top in zip(tokens, tops, strict=True)
            ]
            return {"content": content, "refusal": None}
        texts = [self._text(token.id) for token in tokens]
        *offsets, self._offsets[choice] = itertools.accumulate(map(len, texts), initial=self._offsets[choice])
        return {
            "tokens": texts,
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [{self._text(i): p for i, p in (*t.likeliest, (t.id, t.logprob))} for t in tokens],
            "text_offset": offsets,
        }

    def _choice(self, pieces: Sequence[Piece], is_first: bool = True) -> Json:
        index, text, tokens = pieces[0].choice, "".join(p.text for p in pieces), [p.token for p in pieces if p.token]
        content: Json = {"text": text}
        if self._is_chat:
            message = {"content": text} | ({"role": "assistant", "refusal": None} if is_first else {})
            content = {"delta" if self._body.stream else "message": message}
        logprobs = self._logprobs(index, tokens) if self._has_logprobs else None
        return {"index": index, **content, "logprobs": logprobs, "finish_reason": pieces[-1].finish}

    def whole(self, pieces: Sequence[Piece]) -> Json:
        """Return the response, or without pieces the last chunk of a stream, which has only the usage."""
        groups = itertools.groupby(sorted(pieces, key=lambda piece: piece.choice), lambda piece: piece.choice)
        counts = {"prompt_tokens": self._answers.prompt_tokens, "completion_tokens": self._answers.completion_tokens}
        choices = [self._choice(list(own)) for _, own in groups]
        return self._head | {"choices": choices, "usage": counts | {"total_tokens": sum(counts.values())}}

    def chunk(self, piece: Piece, is_first: bool) -> Json:
        """Return one chunk of a stream. The first of each choice has the role."""
        usage = {"usage": None} if self._body.stream_options.include_usage else {}
        return self._head | {"choices": [self._choice([piece], is_first)], **usage}
