"""`chat`: a conversation."""

from pathlib import Path
from typing import Any

from sparsexpert.errors import SparsexpertError
from sparsexpert.formats.manifest import generation_format
from sparsexpert.runtime.generator import Conversation, Generator
from sparsexpert.runtime.sources import open_source
from sparsexpert.settings.base import narrowed, validate
from sparsexpert.settings.commands import ChatSettings, GenerateSettings


def chat(model: Any, *, tokenizer: Any = None, config: str | Path | None = None, **options: Any) -> Conversation:
    """Open a conversation; call its `reply` with each turn. `options` are those of `ChatSettings`."""
    settings = validate(ChatSettings, options, config)
    source = open_source(model, tokenizer, settings)
    if not source.tokenizer.chat_template:
        raise SparsexpertError(f"{source.name} has no chat template; use `generate`, or adapt it on chats.")
    generating = narrowed(GenerateSettings, settings)
    prompt_format = generation_format(source, generating)
    return Conversation(Generator(source, generating, prompt_format), prompt_format.system)
