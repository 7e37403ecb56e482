"""An Ollama Modelfile that prompts a model as it was trained."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from sparsexpert.data.prompts import PromptFormat, untrained_format
from sparsexpert.data.records import Chat, Message
from sparsexpert.data.tokens import Encoder
from sparsexpert.errors import SparsexpertError
from sparsexpert.formats.embedded_template import embedded_template
from sparsexpert.formats.gguf import About, column_groups, context_length, fixed_bytes, write_gguf
from sparsexpert.formats.manifest import read_manifest
from sparsexpert.formats.writers import SaveRequest, save_other_files
from sparsexpert.models.loading import GGUF_FILE, ModelSource
from sparsexpert.runtime.generator import stop_tokens
from sparsexpert.schemes.block_types import GGUF_TYPES
from sparsexpert.schemes.blocks import BlockLayout
from sparsexpert.storage.atomic import write_json

Render = Callable[[Sequence[tuple[str, str]]], str]
_MARK = "\ue000"
#: Training adds stop tokens and an answer prefix to the header, in at most this many bytes.
_TRAINED_FORMAT = 512


def _literal(text: str) -> str:
    """Write text so that neither Go's templates nor the Modelfile's quotes act on it."""
    return re.sub(r'[{"]', lambda match: f"{{{{ printf `%c` {ord(match[0])} }}}}", text)


def chat_template(render: Render, start: str, answer_prefix: str, around_prompt: tuple[str, str]) -> str:
    """Translate a chat template into Go's, given what renders messages up to the assistant's next turn.

    `start` is the start token, which Ollama adds by itself. `around_prompt` is put around each user message.
    """

    def pieces(*roles: str) -> list[str]:
        found = render([(role, _MARK) for role in roles]).removeprefix(start).split(_MARK)
        if len(found) != len(roles) + 1:
            raise SparsexpertError("The chat template does not show each message once, so Ollama cannot follow it.")
        return list(map(_literal, found))

    opening, asking, answered, generation = pieces("user", "assistant", "user")
    before_system, after_system, _ = pieces("system", "user")
    system = (
        "{{ if $.System }}" + before_system + "{{ $.System }}" + after_system + "{{ else }}" + opening + "{{ end }}"
    )
    user = "{{ .Content }}".join(map(_literal, around_prompt))
    longer = render([("system", _MARK), ("user", _MARK * 2), ("assistant", "a"), ("user", "a")])
    if longer.find(_MARK) == longer.find(_MARK * 2):  # Mistral puts the system prompt before the last user message
        is_last = "{{ if and $.System (eq (len (slice $.Messages $i)) 1) }}"
        system, user = opening, is_last + "{{ $.System }}" + after_system + "{{ end }}" + user
    turns = (
        '{{ if eq .Role "user" }}' + user + '{{ else if eq .Role "assistant" }}' + asking + "{{ .Content }}" + answered
    )
    return (
        system + "{{ range $i, $_ := .Messages }}" + turns + "{{ end }}{{ end }}" + generation + _literal(answer_prefix)
    )


def plain_template(before: str = "", after: str = "") -> str:
    """Return a template that puts the prompt between two texts."""
    return f"{_literal(before)}{{{{ .Prompt }}}}{_literal(after)}"


def modelfile(weights: str, template: str, system: str | None, stops: Sequence[str], context: int) -> str:
    """Return a Modelfile. Its quotes have no escapes, so a system prompt that would end them goes into the template."""
    quotable = bool(system and '"""' not in system and not system.endswith('"'))
    if system and not quotable:
        default = json.dumps(system, ensure_ascii=False)[1:-1].replace('\\"', "\\x22")
        template = (
            '{{ $system := or .System "' + default + '" }}' + re.sub(r"\$\.System(?= }}| \()", "$system", template)
        )
    lines = [f"FROM ./{weights}", f'TEMPLATE """{template}"""', *[f'SYSTEM """{system}"""'] * quotable]
    lines += [f"PARAMETER num_ctx {min(context, 4096)}"]
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if stop.isprintable() and '"' not in stop]
    return "\n".join(lines) + "\n"


def _encoder(source: ModelSource, prompts: PromptFormat | None) -> Encoder:
    """An expert of version 0.1.0 has no saved format, but one without a chat template names its --template."""
    manifest, chat = read_manifest(source), bool(source.tokenizer.chat_template)
    settings = manifest.settings if manifest and not chat else {}
    template = settings.get("completion_column") and settings.get("template")
    return Encoder(source.tokenizer, 4, prompts or replace(untrained_format(), chat=chat, template=template))


def _about(source: ModelSource, encoder: Encoder) -> About:
    return About(source.name, source.tokenizer, stop_tokens(source, encoder), embedded_template(encoder))


def _modelfile(source: ModelSource, encoder: Encoder) -> str:
    prompts, tokenizer = encoder.format, source.tokenizer
    template = plain_template(*prompts.around_prompt)
    if prompts.chat:
        template = chat_template(
            lambda turns: encoder.template.prompt(Chat(tuple(Message(role, text) for role, text in turns))),
            tokenizer.decode(encoder.start),
            prompts.answer_prefix if prompts.answer_prefix.strip() else "",
            prompts.around_prompt,
        )
    stops = tokenizer.convert_ids_to_tokens(stop_tokens(source, encoder))
    return modelfile(GGUF_FILE, template, prompts.system, stops, context_length(source.config))


def gguf_layout(source: ModelSource, dtype: torch.dtype, bits: int | None, prompts: PromptFormat | None) -> BlockLayout:
    """Return llama.cpp's types, or refuse a model whose Modelfile could not be written."""
    _modelfile(source, encoder := _encoder(source, prompts))
    fixed = fixed_bytes(source.meta_model(), _about(source, encoder)) + _TRAINED_FORMAT
    return BlockLayout(
        "gguf", tuple(GGUF_TYPES), fixed, vocabulary=True, fused=False, groups=column_groups(source.meta_model())
    )


def write_gguf_folder(request: SaveRequest) -> list[str]:
    """Write a GGUF file and its Modelfile, with the config and the tokenizer by which our own commands read it."""
    source, encoder = request.source, _encoder(request.source, request.prompt_format)
    (request.folder / "Modelfile").write_text(_modelfile(source, encoder), encoding="utf-8", newline="\n")
    save_other_files(request)
    if (network := request.network).model.config is not network.config:  # the file has no other tower
        tied = len(network.vocabulary_matrices) == 1 + len(network.table_matrices)
        text = json.loads(network.config.to_json_string()) | {"tie_word_embeddings": tied}
        write_json(request.folder / "config.json", text | {"model_type": network.config.model_type})
    return write_gguf(
        request.folder / GGUF_FILE, request.network, _about(source, encoder), request.bits, request.packed
    )
