"""runtime.json: what transformers resolves from a packed folder, so that a model can start without importing it."""

import zlib
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, PositiveInt

from sparsexpert.data.prompts import PromptFormat
from sparsexpert.data.records import Chat, Message, ToolCall
from sparsexpert.data.tokens import Encoder
from sparsexpert.errors import SparsexpertError
from sparsexpert.models.locating import RUNTIME_FILE, TOKENIZER_FILES
from sparsexpert.runtime.decoder_config import MATRICES, DecoderConfig, decoder_config
from sparsexpert.runtime.tokenizer import StandaloneTokenizer, TokenizerConfig, tokenizer_config
from sparsexpert.storage.packed_bytes import read_header
lazy from sparsexpert.models.loading import ModelSource
lazy from sparsexpert.models.structure import Network

TOKENIZER_FILE = "tokenizer.json"
_TEXT = " It isn't 1234.5 mg , é語🙂\n\n  ok ."
_QUESTION, _CALL = Message("user", _TEXT), Message("assistant", "", tool_calls=(ToolCall("dose", '{"of": "é"}'),))
_CHATS = (
    Chat((_QUESTION,)),
    Chat((Message("system", "a"), _QUESTION, Message("assistant", "b", "c"), _QUESTION)),
    Chat((_QUESTION, _CALL, Message("tool", "5")), '[{"type": "function", "function": {"name": "dose"}}]'),
)


class RuntimeFile(BaseModel):
    """All of it follows from the folder's other files, so it can be deleted."""

    format_version: Literal[1] = 1
    #: Of those files. If one has changed, this file is passed over.
    checksum: int
    positions: PositiveInt
    vocabulary: PositiveInt
    stop_ids: list[int]
    decoder: DecoderConfig
    tokenizer: TokenizerConfig


def checksum(folder: Path) -> int:
    """Return the CRC-32 of the configs, the tokenizer's files and the packed file's header."""
    patterns, total = ("config.json", "generation_config.json", *TOKENIZER_FILES), zlib.crc32(read_header(folder))
    for file in sorted(file for pattern in patterns for file in folder.glob(pattern) if file.is_file()):
        total = zlib.crc32(file.read_bytes(), zlib.crc32(file.name.encode(), total))
    return total


def _behaviour(tokenizer: Any) -> list[Any]:
    """Return what a tokenizer makes of a text and of some chats."""
    ids = tokenizer(_TEXT).input_ids
    found: list[Any] = [ids, tokenizer.decode(ids, skip_special_tokens=True)]
    for chat in _CHATS:
        try:
            found.append(Encoder(tokenizer, 2**20, PromptFormat(chat=True)).generation_prompt(chat))
        except SparsexpertError, ValueError, LookupError:
            found.append(None)
    return found


def write_runtime_file(folder: Path, network: Network) -> None:
    """Write the file, if the `Decoder` runs the folder's model and its tokenizer works alike without transformers."""
    decoder, file = decoder_config(network.model), folder / TOKENIZER_FILE
    if not (decoder and file.is_file() and len(network.matrices) == len(MATRICES) * len(decoder.blocks)):
        return
    if not hasattr((source := ModelSource(folder)).tokenizer, "backend_tokenizer"):
        return
    tokenizer = tokenizer_config(source.tokenizer, file)
    if _behaviour(StandaloneTokenizer(file, tokenizer)) == _behaviour(source.tokenizer):
        content = RuntimeFile(
            checksum=checksum(folder),
            positions=source.positions,
            vocabulary=source.vocabulary,
            stop_ids=source.stop_ids,
            decoder=decoder,
            tokenizer=tokenizer,
        )
        (folder / RUNTIME_FILE).write_text(content.model_dump_json(), encoding="utf-8")
