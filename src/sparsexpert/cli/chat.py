"""`sparsexpert chat`."""

import json
import sys
from collections.abc import Iterator
from typing import Any

from sparsexpert.cli.terminal import say, stream
from sparsexpert.errors import SparsexpertError

_QUOTES = '"""'


def _read_line(prompt: str) -> str:
    if sys.stdin.isatty():
        print(prompt, end="", file=sys.stderr, flush=True)
    return sys.stdin.readline()


def _turns() -> Iterator[str]:
    """Yield each line of standard input. One that opens with three quotes goes on until a line ends with them."""
    while text := _read_line("> "):
        if text.lstrip().startswith(_QUOTES):
            text = text.lstrip().removeprefix(_QUOTES)
            while not text.rstrip().endswith(_QUOTES) and (line := _read_line(". ")):
                text += line
            text = text.rstrip().removesuffix(_QUOTES)
        if text.strip():
            yield text.strip()


def converse(conversation: Any, as_json: bool) -> int:
    """Answer each turn of standard input, and return the exit status."""
    initial = list(conversation.messages)
    for text in _turns():
        if text == "/new":
            conversation.messages = list(initial)
            continue
        try:
            conversation.reply(text, None if as_json else stream)
        except SparsexpertError as error:
            if not sys.stdin.isatty():
                raise
            print(f"error: {error} /new starts again.", file=sys.stderr)
        if not as_json:
            say()
    if as_json:
        print(json.dumps({"messages": [{"role": role, "content": text} for role, text in conversation.messages]}))
    return 0
