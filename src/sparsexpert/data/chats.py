"""Rendering chats with a publisher's template, which has no markers for the assistant's words.

A trained text is always the generation prompt, exactly as a server would render it, followed by the whole answer. The
answer's own markup is read from a second rendering, in which placeholders stand for its text.
"""

import datetime
import hashlib
import itertools
import json
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

from jinja2 import TemplateError

from sparsexpert.data.prompts import PLAIN_TEMPLATE, PromptFormat
from sparsexpert.data.records import Chat, Message, ToolCall, split_reasoning
from sparsexpert.errors import SparsexpertError, first_line

#: Unicode's noncharacters, which no text holds. ESCAPE, inside a special token, marks it as the user's text.
ESCAPE, _PROBE, _TURN, _REASONING, _CONTENT = (chr(0xFDD0 + number) for number in range(5))
_TAG_OR_CHARACTER = re.compile(r"<[^<>]*>|.", re.DOTALL)
_OPEN_THINK, _CLOSE_THINK = re.compile(r"<think>\s*\Z"), "</think>"
_QUESTION = Chat((Message("user", _TURN),))
_PROBE_TOOL = {"name": "probe_tool", "description": "a", "parameters": {"type": "object", "properties": {}}}


def common_prefix[T](*sequences: Sequence[T]) -> list[T]:
    """Return the items with which all the sequences begin."""
    return [
        items[0] for items in itertools.takewhile(lambda items: len(set(items)) == 1, zip(*sequences, strict=False))
    ]


def _refusal(problem: str, hint: str = "leave those rows out") -> SparsexpertError:
    return SparsexpertError(f"The model's chat template {problem}; {hint}, or use a model with another template.")


@lru_cache(maxsize=8)
def _on_date(template: str, date: str) -> str:
    """Return a template in which each look at the clock gives `date`."""
    day = datetime.datetime.fromisoformat(date)
    return re.sub(r"""strftime_now\(\s*["']([^"']*)["']\s*\)""", lambda found: repr(day.strftime(found[1])), template)


def _call_id(given: str, number: int) -> str:
    """Mistral's templates take only nine letters or digits."""
    return given if len(given) == 9 else hashlib.sha256(f"{given}{number}".encode()).hexdigest()[:9]


def _as_dicts(messages: Sequence[Message], text_arguments: bool, null_content: bool) -> list[dict[str, Any]]:
    """Return OpenAI's messages, with each tool result tied to its call, and reasoning under each name in use."""
    turns, waiting = list[dict[str, Any]](), list[tuple[ToolCall, str]]()
    for message in messages:
        turn: dict[str, Any] = {"role": message.role, "content": message.content}
        if message.reasoning:
            turn |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), message.reasoning)
        if message.tool_calls:
            waiting = [(call, _call_id(call.id, 64 * len(turns) + n)) for n, call in enumerate(message.tool_calls)]
            turn["content"] = message.content or (None if null_content else "")
            turn["tool_calls"] = [
                {"id": key, "type": "function", "function": {"name": call.name, "arguments": arguments}}
                for call, key in waiting
                for arguments in [call.arguments if text_arguments else json.loads(call.arguments)]
            ]
        if message.role == "tool" and waiting:
            call, key = waiting.pop(next((n for n, (c, _) in enumerate(waiting) if c.id == message.tool_call_id), 0))
            turn |= {"tool_call_id": key, "name": message.name or call.name}
        turns.append(turn)
    return turns


def _placeholder(text: str, mark: str) -> str:
    """Keep the white space around the text, so that the template trims it as it would."""
    return text.replace(text.strip(), mark, 1) if text.strip() else text


class ChatTemplate:
    """A tokenizer's chat template, under one prompt format. Texts that it returns may hold ESCAPE."""

    def __init__(self, tokenizer: Any, prompt_format: PromptFormat) -> None:
        self._tokenizer = tokenizer
        self._date = prompt_format.date
        self._variables = {"enable_thinking": True, "thinking": True} if prompt_format.reasoning else {}
        specials = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        ordered = sorted((token for token in specials | {tokenizer.eos_token} if token[1:]), key=len, reverse=True)
        self._special_tokens = re.compile("|".join(map(re.escape, ordered)))
        self._cached_markup = lru_cache(256)(self._markup)
        self._cached_check = lru_cache(256)(self._check_turns)

    def escape(self, text: str) -> str:
        """Mark the special tokens in a user's text, so that they are tokenised as text."""
        return self._special_tokens.sub(lambda found: found[0][0] + ESCAPE + found[0][1:], text)

    def _escaped(self, message: Message) -> Message:
        calls = tuple(call._replace(arguments=self.escape(call.arguments)) for call in message.tool_calls)
        content, reasoning = self.escape(message.content), self.escape(message.reasoning)
        return message._replace(content=content, reasoning=reasoning, tool_calls=calls)

    def _render(self, chat: Chat, generation_prompt: bool) -> str:
        """Templates differ in how they take tool calls, so the first way in which the last call shows is used."""
        calls, error = [call for message in chat.messages for call in message.tool_calls], None
        tools = json.loads(chat.tools) if chat.tools else None
        source = self._tokenizer.get_chat_template(tools=tools) if self._tokenizer.chat_template else PLAIN_TEMPLATE
        for variant in itertools.product((False, True)[: 1 + bool(calls)], repeat=2):
            try:
                text = self._tokenizer.apply_chat_template(
                    _as_dicts(chat.messages, *variant),
                    tools=tools,
                    chat_template=_on_date(source, self._date),
                    tokenize=False,
                    add_generation_prompt=generation_prompt,
                    **self._variables,
                )
            except (TemplateError, TypeError, ValueError, LookupError, AttributeError) as problem:
                error = error or _refusal(f"rejects a chat ({first_line(problem)[:200]})", "fix that chat")
            else:
                if all(call.name in text for call in calls):
                    return text
        raise error or _refusal("does not show tool calls")

    @cached_property
    def shows_system(self) -> bool:
        """Whether the template has a place for a system message."""
        try:
            return _PROBE in self._render(Chat((Message("system", _PROBE), *_QUESTION.messages)), True)
        except SparsexpertError:
            return False

    def _check_turns(self, turns: tuple[tuple[str, int], ...], has_tools: bool) -> None:
        """Refuse a kind of chat, given by each turn's role and count of calls, whose prompt would lose a part."""
        messages = [
            Message(role, "" if calls else f"probe_{n}_text", tool_calls=(ToolCall(f"probe_{n}_call"),) * calls)
            for n, (role, calls) in enumerate(turns)
        ]
        tools = json.dumps([{"type": "function", "function": _PROBE_TOOL}]) * has_tools
        text = self._render(Chat(tuple(messages), tools), True)
        if has_tools and "probe_tool" not in text:
            raise _refusal("has no place for `tools`")
        if lost := [message.role for message in messages if message.content not in text]:
            raise _refusal(f"drops a {lost[0]} message")

    def _prepared(self, chat: Chat) -> Chat:
        """Escape a chat. Where the template has no place for a system message, that opens the first user turn."""
        messages = list(map(self._escaped, chat.messages))
        if [message.role for message in messages[:2]] == ["system", "user"] and not self.shows_system:
            messages[:2] = [Message("user", f"{messages[0].content}\n\n{messages[1].content}")]
        self._cached_check(tuple((message.role, len(message.tool_calls)) for message in messages), bool(chat.tools))
        return replace(chat, messages=tuple(messages))

    def prompt(self, chat: Chat) -> str:
        """Return the generation prompt that follows the chat's messages."""
        return self._render(self._prepared(chat), True)

    def _markup(self, context: Chat, answer: Message) -> tuple[str, bool]:
        """Return what must follow the generation prompt for an answer, and whether that prompt opens a think block.

        `context` ends with _TURN. Only what follows it is compared, since some templates render earlier turns one way
        in a prompt and another way in a finished chat.
        """
        whole = replace(context, messages=(*context.messages, answer))
        head, turn = (self._render(chat, chat is context).rpartition(_TURN)[2] for chat in (context, whole))
        shared = common_prefix(_TAG_OR_CHARACTER.findall(head), _TAG_OR_CHARACTER.findall(turn))
        rest, opened = turn[sum(map(len, shared)) :], bool(_OPEN_THINK.search(head))
        return f"\n{_CLOSE_THINK}\n\n{rest}" if opened and _CLOSE_THINK not in rest else rest, opened

    @cached_property
    def _plain_answer(self) -> tuple[str, str, str]:
        """The text before an answer, the text between it and its stop token, and that token."""
        self._cached_check((("user", 0),), False)
        prefix, shown, closing = self._markup(_QUESTION, Message("assistant", _CONTENT))[0].partition(_CONTENT)
        if not shown:
            raise _refusal("does not show the assistant's words", "fix it")
        stop = self._special_tokens.search(closing)
        return (prefix, closing[: stop.start()], stop[0]) if stop else (prefix, "", self._tokenizer.eos_token)

    @property
    def answer_prefix(self) -> str:
        """What stands between the generation prompt and an answer without reasoning."""
        return self._plain_answer[0]

    @property
    def answer_suffix(self) -> str:
        """What follows an answer's text, up to and with its stop token."""
        return "".join(self._plain_answer[1:])

    @property
    def stop_token(self) -> str:
        """The token that ends an answer without tool calls."""
        return self._plain_answer[2]

    def _closed(self, rest: str, answer: Message) -> str:
        """Cut an answer's markup after its stop token."""
        if not answer.tool_calls:
            before, _, closing = rest.partition(_CONTENT)
            return before + _CONTENT + closing[: max(0, closing.find(self.stop_token))] + self.stop_token
        end = max(rest.rfind(answer.tool_calls[-1].name), rest.rfind(_CONTENT))
        if (stop := rest.find(self.stop_token, end)) >= 0:
            return rest[:stop] + self.stop_token
        ends_with_special = any(found.end() == len(rest.rstrip()) for found in self._special_tokens.finditer(rest))
        return rest.rstrip() + self.stop_token * (not ends_with_special)

    def continuation(self, context: Chat, answer: Message) -> str:
        """Return what follows `prompt(context)`: the answer's reasoning, words and calls, and its stop token."""
        given, answer = answer, self._escaped(split_reasoning(answer))
        marked = answer._replace(
            content=_placeholder(answer.content, _CONTENT) if answer.content.strip() or answer.tool_calls else _CONTENT,
            reasoning=_placeholder(answer.reasoning, _REASONING),
        )
        *earlier, last = self._prepared(context).messages
        stubs = [m if m.role == "system" else m._replace(content="a" * bool(m.content), reasoning="") for m in earlier]
        rest, opened = self._cached_markup(replace(context, messages=(*stubs, last._replace(content=_TURN))), marked)
        at = len(self.answer_prefix) * rest.startswith(self.answer_prefix)
        if _CONTENT in marked.content and _CONTENT not in rest:  # some templates drop the words before a call
            rest = rest[:at] + _CONTENT + rest[at:]
        if answer.reasoning.strip() and _REASONING not in rest:
            inline = given.content.removesuffix(split_reasoning(given).content)
            block = re.sub(
                r"(?s)(<think>\s*).*?(\s*</think>)", rf"\1{_REASONING}\2", inline or "<think>\na\n</think>\n\n"
            )
            rest = _REASONING + rest if opened else rest[:at] + block + rest[at:]
        parts = {_REASONING: answer.reasoning.strip(), _CONTENT: answer.content.strip()}
        return self._closed(rest, answer).translate({ord(mark): text for mark, text in parts.items()})

    @cached_property
    def _around_reasoning(self) -> tuple[str, str]:
        before, _, after = self.continuation(_QUESTION, Message("assistant", _PROBE, ESCAPE)).partition(ESCAPE)
        return before.strip(), after.partition(_PROBE)[0].strip()

    def parse(self, generated: str) -> Message:
        """Split generated text, decoded with its special tokens, into reasoning and answer, without any markup."""
        opening, separator = self._around_reasoning
        reasoning, found, answer = generated.partition(separator or _CLOSE_THINK)
        if not found:
            reasoning, answer = "", generated.removeprefix(self.answer_prefix)
        answer, reasoning = (self._special_tokens.sub("", t) for t in (answer, reasoning.strip().removeprefix(opening)))
        return Message("assistant", answer.strip() if found else answer, reasoning.strip())
