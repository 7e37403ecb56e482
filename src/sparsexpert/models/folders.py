"""A model's folder, on the disk or from the Hub, as far as it can be read without transformers."""

import json
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sparsexpert.errors import as_user_error
from sparsexpert.models.locating import fetch


def token_ids(*settings: Any) -> list[int]:
    """Return the distinct ids, in order, of settings that are each an id, a list of ids or None."""
    listed = (token for setting in settings for token in (setting if isinstance(setting, list) else [setting]))
    return [token for token in dict.fromkeys(listed) if token is not None]


class ModelFolder:
    """The files of a model. One that is in memory has no `folder`."""

    def __init__(self, given: str, folder: Path | None, revision: str | None) -> None:
        self.folder, self.revision = folder, revision
        self.name = given if revision or folder is None else folder.resolve().name
        #: The Hub id and revision of the weights in `folder`.
        self._hub = (given, revision) if revision else None

    def read_json(self, name: str) -> dict[str, Any]:
        """Return a JSON file from beside the weights, or nothing if there is none."""
        if self.folder is None or not (self.folder / name).is_file():
            return {}
        with as_user_error(f"{name} of {self.name} cannot be read", "fix or remove it"):
            return dict(json.loads((self.folder / name).read_bytes()))

    def fetch(self, files: Sequence[str | Path], pattern: str) -> None:
        """Download a Hub model's files that match `pattern`, unless all of `files` are there."""
        assert self.folder is not None
        if self._hub and not all((self.folder / file).exists() for file in files):
            fetch(*self._hub, pattern)

    def weight_files(self) -> list[Path]:
        """Return the weight files."""
        raise NotImplementedError

    def weight_bytes(self) -> int:
        """Return the size of the weight files."""
        return sum(file.stat().st_size for file in self.weight_files())

    def _checksum(self, *more: Path) -> str:
        assert self.folder is not None
        total = 0
        for file in (self.folder / "config.json", *self.weight_files(), *more):
            with (
                as_user_error(f"{file.name} of {self.name} cannot be read", "fetch or copy it again"),
                file.open("rb") as f,
            ):
                while chunk := f.read(2**20):
                    total = zlib.crc32(chunk, total)
        return f"{total:08x}"

    def stamp(self) -> str:
        """Return a checksum of the config and the weight files."""
        return self._checksum()
