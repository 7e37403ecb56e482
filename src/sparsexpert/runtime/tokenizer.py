"""A tokenizer and its chat template, as transformers would run them, without importing that."""

import datetime
import json
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from jinja2 import TemplateError
from jinja2.ext import Extension
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError
from jinja2.utils import Namespace
from pydantic import BaseModel
from tokenizers import Tokenizer


class TokenizerConfig(BaseModel):
    """What transformers makes of a folder's tokenizer files."""

    #: Where its pipeline differs from tokenizer.json, as it does for SmolLM2. Entries of "model" are named "model.KEY".
    changes: dict[str, Any]
    special_tokens: dict[str, Any]
    special_ids: list[int]
    chat_template: str | dict[str, str] | None


def _entries(text: str | bytes) -> dict[str, Any]:
    entries = json.loads(text)
    return {f"model.{key}": value for key, value in entries.pop("model").items()} | entries


def tokenizer_config(tokenizer: Any, file: Path) -> TokenizerConfig:
    """Return the config of a transformers tokenizer that was loaded from beside `file`."""
    saved = _entries(Tokenizer.from_file(str(file)).to_str())
    resolved = _entries(tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
    return TokenizerConfig(
        changes={key: value for key, value in resolved.items() if saved.get(key) != value},
        special_tokens=tokenizer.special_tokens_map,
        special_ids=tokenizer.all_special_ids,
        chat_template=tokenizer.chat_template,
    )


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's words, and adds nothing to the text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _PublicNamespace(Namespace):
    """A template is untrusted, so it may not plant the special attributes that Python looks up."""

    def __setitem__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            raise SecurityError(f"a namespace cannot have the attribute {name}")
        super().__setitem__(name, value)


def _namespace(*arguments: Any, **named: Any) -> Namespace:
    namespace = _PublicNamespace()
    for name, value in dict(*arguments, **named).items():
        namespace[name] = value
    return namespace


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


@lru_cache(maxsize=8)
def _compiled(template: str) -> Any:
    extensions: list[Any] = [_GenerationTag, "jinja2.ext.loopcontrols"]
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        dict=lambda *arguments, **named: dict(*arguments, **named),
        namespace=_namespace,
        raise_exception=_raise,
        strftime_now=lambda pattern: datetime.datetime.now().strftime(pattern),
    )
    return environment.from_string(template)


class Encoding(NamedTuple):
    """A text's tokens, and the characters of each."""

    input_ids: list[int]
    offset_mapping: list[tuple[int, int]]


class StandaloneTokenizer:
    """The part of a transformers tokenizer that generation uses, under the same names."""

    def __init__(self, file: Path, config: TokenizerConfig) -> None:
        entries = json.loads(file.read_bytes())
        for key, value in config.changes.items():
            (entries["model"] if key.startswith("model.") else entries)[key.removeprefix("model.")] = value
        self._backend, self._special_tokens = Tokenizer.from_str(json.dumps(entries)), config.special_tokens
        self.chat_template, self.all_special_ids = config.chat_template, config.special_ids
        self.added_tokens_decoder = self._backend.get_added_tokens_decoder()
        self.eos_token = config.special_tokens.get("eos_token")
        self.eos_token_id: Any = self.eos_token and self._backend.token_to_id(self.eos_token)

    def __call__(
        self, text: str, add_special_tokens: bool = True, split_special_tokens: bool = False, **_: Any
    ) -> Encoding:
        """Tokenise a text."""
        self._backend.encode_special_tokens = split_special_tokens
        # Only the batched call lets other threads run meanwhile.
        (found,) = self._backend.encode_batch([text], add_special_tokens=add_special_tokens)
        return Encoding(found.ids, found.offsets)

    def decode(self, ids: list[int], skip_special_tokens: bool = False, **_: Any) -> str:
        """Return the text of tokens."""
        return self._backend.decode(ids, skip_special_tokens=skip_special_tokens)

    def convert_tokens_to_ids(self, tokens: list[str]) -> list[int | None]:
        """Return each token's id."""
        return list(map(self._backend.token_to_id, tokens))

    def get_chat_template(self, tools: Any = None) -> Any:
        """Return the template, or of several the one for a chat with these tools."""
        if not isinstance(templates := self.chat_template, dict):
            return templates
        return templates["tool_use" if tools is not None and "tool_use" in templates else "default"]

    def apply_chat_template(
        self, messages: list[dict[str, Any]], chat_template: str, tokenize: bool, **variables: Any
    ) -> str:
        """Render a chat as text."""
        assert not tokenize
        messages = [{key: value for key, value in message.items() if value is not None} for message in messages]
        return _compiled(chat_template).render(self._special_tokens | variables, messages=messages, documents=None)
