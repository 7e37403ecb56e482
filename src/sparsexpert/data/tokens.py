"""The one path from records to tokens, for calibration, training, scoring and generation alike."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

lazy import torch
lazy from torch import Tensor

from sparsexpert.data.chats import ESCAPE, ChatTemplate, common_prefix
from sparsexpert.data.prompts import PromptFormat
from sparsexpert.data.records import Chat, Document, Message, Pair, Record, split_reasoning
from sparsexpert.errors import SparsexpertError
lazy from sparsexpert.data.batches import Example

DOCUMENT_WINDOW = 512
ANSWER_WINDOW = 2048
#: At most 65,536 characters, ending where a word does if there is such a place.
_PIECE = re.compile(r".{1,65536}\Z|.{1,65535}\S(?= \w)|.{65536}", re.DOTALL)
#: A tokenizer takes about a hundred bytes for each character that it is given.
_PIECES_AT_ONCE = 8


def choose_window(seq_len: int | None, records: Sequence[Record] | None, positions: int) -> int:
    """Return the window: the user's, or a default that a model's huge context does not raise.

    Without `records`, it is the window for tasks.
    """
    if seq_len is not None and seq_len > positions:
        raise SparsexpertError(f"--seq-len {seq_len} is more than the model's {positions} positions; lower it.")
    documents = records is not None and all(isinstance(record, Document) for record in records)
    return seq_len or min(positions, DOCUMENT_WINDOW if documents else ANSWER_WINDOW)


def _document_pieces(documents: Sequence[str]) -> Iterator[str]:
    """Yield the documents, joined by a blank line, in pieces that can be tokenised apart."""
    for first in range(0, len(documents), 64):
        joined = "\n\n" * bool(first) + "\n\n".join(documents[first : first + 64])
        yield from (piece[0] for piece in _PIECE.finditer(joined))


class Encoder:
    """Turns records into windows of at most `window` tokens, under a prompt format.

    If the tokenizer opens a text with a start token, every window has exactly one.
    """

    def __init__(self, tokenizer: Any, window: int, prompt_format: PromptFormat | None = None) -> None:
        if tokenizer.eos_token_id is None:
            raise SparsexpertError("The tokenizer has no end token; set eos_token in its tokenizer_config.json.")
        self.tokenizer, self.window = tokenizer, window
        self.format = prompt_format or PromptFormat(chat=bool(tokenizer.chat_template))
        self.template = ChatTemplate(tokenizer, self.format)
        opening = tokenizer("a").input_ids[:1]
        self.start: list[int] = opening if opening[0] in tokenizer.all_special_ids else []
        self._room = window - len(self.start)
        #: The tokens that close the answers encoded so far.
        self.stop_ids: set[int] = set()
        #: How many pairs and chats were longer than the window, and how many of their tokens are in no window.
        self.cut_records = self.cut_tokens = 0

    def trained_format(self) -> PromptFormat:
        """Return the format of a model that was trained on the answers encoded so far."""
        if not self.stop_ids:
            return self.format
        prefix = self.template.answer_prefix if self.format.chat and not self.format.reasoning else ""
        stops = {*self.format.stop_tokens, *self.tokenizer.convert_ids_to_tokens(sorted(self.stop_ids))}
        return replace(self.format, answer_prefix=prefix, stop_tokens=tuple(sorted(stops)))

    def stops(self) -> set[int]:
        """Return the tokens at which generation ends."""
        tokens = [*self.format.stop_tokens, *([self.template.stop_token] if self.format.chat else [])]
        return {self.tokenizer.eos_token_id, *self.tokenizer.convert_tokens_to_ids(tokens)}

    def _tokens(self, text: str, literal: bool = False) -> list[int]:
        """Tokenise a text. A special token stays text if it holds ESCAPE, or if all is `literal`."""
        options = {"add_special_tokens": False, "verbose": False, "split_special_tokens": literal}
        if ESCAPE not in text:
            return self.tokenizer(text, **options).input_ids
        marks = {found.start() - number for number, found in enumerate(re.finditer(ESCAPE, text))}
        text, ids = text.replace(ESCAPE, ""), list[int]()
        encoded = self.tokenizer(text, return_offsets_mapping=True, **options)
        for token, (low, high) in zip(encoded.input_ids, encoded.offset_mapping, strict=True):
            ids += [token] if marks.isdisjoint(range(low + 1, high)) else self._after("", text[low:high], True)
        return ids

    def _after(self, before: str, text: str, literal: bool = False) -> list[int]:
        """Tokenise `text` where it follows `before`, with no token that spans both and no space put in front."""
        for anchor in filter(None, (before[-64:], "\n", chr(0xFDEF))):
            head, ids = self._tokens(anchor, literal), self._tokens(anchor + text, literal)
            if ids[: len(head)] == head:
                return ids[len(head) :]
        return self._tokens(text, literal)

    def _without_start(self, ids: list[int]) -> list[int]:
        return ids[1:] if ids[:1] == self.start else ids

    def _with_start(self, ids: Tensor) -> Tensor:
        return torch.cat([torch.tensor(self.start, dtype=torch.int32), ids])

    def _documents(self, documents: list[str]) -> list[Example]:
        pieces, parts = _document_pieces(documents), []
        while batch := [piece for _, piece in zip(range(_PIECES_AT_ONCE), pieces, strict=False)]:
            for ids in self.tokenizer(batch, add_special_tokens=False, verbose=False).input_ids:
                parts.append(torch.tensor(self._without_start(ids), dtype=torch.int32))
        windows = map(self._with_start, torch.cat(parts).split(self._room) if parts else ())
        return [Example.of_text(ids) for ids in windows if len(ids) > 1]

    def _answer_windows(self, ids: list[int], supervised: list[bool]) -> Iterator[Example]:
        """Cut from the end, so that an answer keeps the context nearest to it and no answer token is lost."""
        self.cut_records += len(ids) > self._room
        end = first = len(ids)
        while end > 1:
            if not supervised[end - 1]:
                end -= 1
                continue
            self.cut_tokens += max(0, first - end)
            first = max(0, end - self._room)
            flags = [False] * (len(self.start) + 1) + supervised[first + 1 : end]
            yield Example(self._with_start(torch.tensor(ids[first:end], dtype=torch.int32)), torch.tensor(flags))
            end = first + 1
        self.cut_tokens += first

    def _prompt_ids(self, text: str) -> list[int]:
        """Tokenise a prompt. An empty one becomes the end token, from which the first answer token is predicted."""
        return self._without_start(self._tokens(text)) or [self.tokenizer.eos_token_id]

    def _completion(self, text: str) -> list[int]:
        """Tokenise an answer that follows its prompt directly. An end token that the user appended is not doubled."""
        escaped = self.template.escape(text.removesuffix(self.tokenizer.eos_token))
        return [*self._tokens(escaped), self.tokenizer.eos_token_id]

    def _turns(self, record: Pair | Chat) -> Iterator[tuple[list[int], list[int]]]:
        """Yield the tokens of each trained answer's prompt, and of that answer."""
        if isinstance(record, Pair):
            yield self._prompt_ids(record.prompt), self._completion(record.completion)
            return
        for index in record.answers:
            context = replace(record, messages=record.messages[:index])
            prompt, answer = self.template.prompt(context), self.template.continuation(context, record.messages[index])
            yield self._prompt_ids(prompt), self._after(prompt, answer)

    def _answers(self, record: Pair | Chat) -> Iterator[Example]:
        """Yield windows. A chat stays one sequence for as long as each prompt extends the tokens before it."""
        ids, supervised = list[int](), list[bool]()
        for prompt, answer in self._turns(record):
            if prompt[: len(ids)] != ids:
                yield from self._answer_windows(ids, supervised)
                supervised = []
            ids = prompt + answer
            supervised += [False] * (len(prompt) - len(supervised)) + [True] * len(answer)
            self.stop_ids.add(answer[-1])
        yield from self._answer_windows(ids, supervised)

    def encode(self, records: Sequence[Record]) -> list[Example]:
        """Return windows. Documents are supervised on every token; pairs and chats on their answers and stop tokens."""
        examples = self._documents([record.text for record in records if isinstance(record, Document)])
        for record in map(self.format.applied, records):
            if not isinstance(record, Document):
                examples += self._answers(record)
        if not examples:
            raise SparsexpertError("The data holds no token to predict; give it longer texts.")
        return examples

    def _question(self, record: Record) -> tuple[str, Chat | None]:
        """Return the text before a record's last answer, and the messages that it renders if it is a chat."""
        record = self.format.applied(record)
        if not isinstance(record, Chat):
            return record.text if isinstance(record, Document) else record.prompt, None
        context = replace(record, messages=record.messages[: record.answers[-1]])
        return self.template.prompt(context), context

    @cached_property
    def _prefix_ids(self) -> list[int]:
        """The tokens of the answer prefix, as far as they do not depend on the answer."""
        question = Chat((Message("user", "a"),))
        prompt, answers = self.template.prompt(question), (Message("assistant", text) for text in ("a", "the", "0"))
        return common_prefix(*(self._after(prompt, self.template.continuation(question, a)) for a in answers))

    def _prefilled(self, record: Record, prefill: bool) -> list[int]:
        text, context = self._question(record)
        return self._prompt_ids(text) + (self._prefix_ids if context and prefill else [])

    def _fitted(self, ids: list[int], room: int) -> list[int]:
        if (most := self._room - room) < 1:
            raise SparsexpertError(f"An answer of {room} tokens leaves no room for a prompt; raise --seq-len.")
        self.cut_records += len(ids) > most
        return self.start + ids[-most:]

    def prompt(self, record: Record, room: int) -> list[int]:
        """Return the tokens before a record's last answer as training saw them, leaving `room` in the window."""
        return self._fitted(self._prefilled(record, not self.format.reasoning), room)

    def generation_prompt(self, chat: Chat, raw: bool = False) -> list[int]:
        """Return the tokens after which the model is to answer. A `raw` prompt is taken as it is."""
        record: Record = replace(chat, messages=(*chat.messages, Message("assistant", "")))
        if len(chat.messages) == 1 and not chat.tools:
            record = Document(chat.messages[0].content) if raw else Pair(chat.messages[0].content, "")
        if self.start and record in (Document(""), Pair("", "")) and not self._question(record)[0]:
            return self.start
        return self.start + self._prefilled(record, bool(self.format.answer_prefix))

    def options(self, record: Record, options: Sequence[str], closed: bool) -> tuple[list[int], list[list[int]]]:
        """Return a prompt, and each option's tokens as training would see them.

        With `closed`, the options keep their stop tokens if one is the beginning of another.
        """
        text, context = self._question(record)
        prompt = self._prompt_ids(text)
        if context is None:
            whole = list(map(self._completion, options))
            bare = [ids[:-1] for ids in whole]
        else:
            answers = [self.template.continuation(context, Message("assistant", option)) for option in options]
            whole = [self._after(text, answer) for answer in answers]
            ends = [len(self._after(text, answer.removesuffix(self.template.answer_suffix))) for answer in answers]
            shared = len(common_prefix(self._prefix_ids, *whole))
            prompt, bare = prompt + whole[0][:shared], [ids[shared:end] for ids, end in zip(whole, ends, strict=True)]
            whole = [ids[shared:] for ids in whole]
        nested = closed and any(a != b and b[: len(a)] == a for a in bare for b in bare)
        chosen = whole if nested and all(bare) else bare
        return self._fitted(prompt, max(map(len, chosen))), chosen

    def parse(self, ids: Sequence[int]) -> Message:
        """Return generated tokens as an answer, apart from its reasoning and from the template's markup."""
        if self.format.chat:
            return self.template.parse(self.tokenizer.decode(ids))
        return split_reasoning(Message("assistant", self.tokenizer.decode(ids, skip_special_tokens=True)))
