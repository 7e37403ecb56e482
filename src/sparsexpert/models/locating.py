"""Finding a model's folder, on the disk or on the Hub."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

lazy from huggingface_hub import snapshot_download, try_to_load_from_cache
lazy from huggingface_hub.utils import disable_progress_bars
lazy from transformers.utils import logging

from sparsexpert.errors import SparsexpertError, as_user_error

#: These are copied to an expert byte for byte.
TOKENIZER_FILES = (
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "tekken.json",
    "chat_template.*",
    "additional_chat_templates/*",
)
OTHER_FILES = ("*processor_config.json", "LICEN[CS]E*", "NOTICE*", "USE_POLICY*")
RUNTIME_FILE = "runtime.json"
_SMALL_FILES = [*TOKENIZER_FILES, *OTHER_FILES, "*config.json", "*.py", "README.md", "sparsexpert.json", RUNTIME_FILE]


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hold back transformers' bars and advice, which are not about anything the user did."""
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


def on_hub(model: object) -> bool:
    """Say whether a model is given by a name that is no folder."""
    return isinstance(model, str) and not os.path.isdir(os.path.expanduser(model))  # noqa: PTH111, PTH112


def locate(name: str, revision: str | None, files: Sequence[str] = _SMALL_FILES) -> tuple[Path, str | None]:
    """Return a model's folder and its Hub revision. Of a Hub model, only `files` are fetched here."""
    path = Path(name).expanduser()
    if not name.isprintable():
        raise SparsexpertError(f"The model's name {name!a} is not printable UTF-8; rename its folder.")
    if os.path.isdir(path):  # noqa: PTH112 (it answers, however long the name)
        if revision:
            raise SparsexpertError(f"--revision is for a model on the Hub, and {name} is a folder; leave it out.")
        return path, None
    if os.path.lexists(path) or name.count("/") > 1 or name.startswith((".", "/", "~")):
        raise SparsexpertError(f"The model {name} is not a folder; give a save_pretrained folder or a Hub id.")
    with as_user_error(
        f"The model {name}{f' at {revision}' * bool(revision)} is neither a folder nor reachable on the Hub",
        "check the name and your login",
    ):
        try:
            with disable_progress_bars():
                folder = Path(snapshot_download(name, revision=revision, allow_patterns=list(files)))
        except FileNotFoundError:  # offline; transformers caches a model without its card or licence
            if not isinstance(cached := try_to_load_from_cache(name, "config.json", revision=revision), str):
                raise
            folder = Path(cached).parent
        return folder, folder.name


def fetch(name: str, revision: str, pattern: str) -> None:
    """Download the files of a Hub model that match a pattern."""
    with (
        as_user_error(f"The weights of {name} cannot be fetched", "check the connection and the disk"),
        disable_progress_bars(),
    ):
        snapshot_download(name, revision=revision, allow_patterns=[pattern])
