"""Reading and checking the bytes of a packed file, without torch. docs/packed-format.md describes it."""

import json
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from sparsexpert.errors import SparsexpertError, first_line
from sparsexpert.schemes.streams import from_bfloat16
from sparsexpert.storage.tensor_files import TYPE_NAMES

FILE = "packed.safetensors"
FORMAT_VERSION = 2
#: The entry of the file's metadata that describes the matrices.
KEY = "sparsexpert"
_LINE = 64
#: safetensors allows no longer header.
_LONGEST_HEADER = 10**8


class RawTensor(NamedTuple):
    """A tensor as bytes, with torch's name for its type."""

    dtype: str
    shape: list[int]
    data: np.ndarray

    def as_float32(self) -> np.ndarray:
        """Return the numbers."""
        values = from_bfloat16(self.data) if self.dtype == "bfloat16" else self.data.view(self.dtype)
        return values.astype(np.float32).reshape(self.shape)


def checksum(tensors: Iterable[tuple[str, RawTensor]], described: Any) -> int:
    """Return the CRC-32 of the description and the tensors, which must come in the order of their names."""
    total = zlib.crc32(json.dumps(described, sort_keys=True).encode())
    for name, tensor in tensors:
        total = zlib.crc32(f"{name} torch.{tensor.dtype} {tensor.shape}".encode(), total)
        total = zlib.crc32(tensor.data.data, total)
    return total


@contextmanager
def refusing_damage(folder: Path) -> Iterator[None]:
    """Turn what a damaged file makes the enclosed code raise into a user's error."""
    try:
        yield
    except (SafetensorError, OSError, ValueError, LookupError, TypeError, AttributeError, RuntimeError) as error:
        raise SparsexpertError(f"{folder / FILE} is damaged ({first_line(error)}); copy or export it again.") from None


def read_header(folder: Path) -> bytes:
    """Return the file's JSON header, unchecked."""
    with (folder / FILE).open("rb") as stream:
        return stream.read(min(_LONGEST_HEADER, int.from_bytes(stream.read(8), "little")))


def _read_tensors(folder: Path, together: bool) -> dict[str, RawTensor]:
    """Tensors that are read `together` share one array, which on Linux lies on huge pages. Those stream faster."""
    entries, tensors = json.loads(header := read_header(folder)), {}
    del entries["__metadata__"]
    room = np.empty(((folder / FILE).stat().st_size + _LINE * (len(entries) + 1)) * together, np.uint8)
    with (folder / FILE).open("rb") as stream:
        for name, entry in entries.items():
            (start, end), room = entry["data_offsets"], room[-room.ctypes.data % _LINE :]
            data, room = np.split(room, [end - start]) if together else (np.empty(end - start, np.uint8), room)
            stream.seek(8 + len(header) + start)
            stream.readinto(data.data)
            tensors[name] = RawTensor(TYPE_NAMES[entry["dtype"]], entry["shape"], data)
    return tensors


def read_bytes(folder: Path) -> tuple[dict[str, RawTensor], dict[str, Any]]:
    """Return a file's tensors and our entry of its metadata. It is not mapped, so a later change cannot reach them."""
    with refusing_damage(folder):
        with safe_open(folder / FILE, "np", backend="pread") as opened:  # it checks the offsets, but has no bfloat16
            header = json.loads(opened.metadata()[KEY])
        if (version := header["format_version"]) not in (1, FORMAT_VERSION):
            raise SparsexpertError(f"{folder / FILE} has format version {version}; upgrade sparsexpert.")
        tensors = _read_tensors(folder, version == FORMAT_VERSION)  # version 1's are freed as they are converted
        if checksum(sorted(tensors.items()), header["matrices"]) != header["checksum"]:
            raise ValueError("its checksum differs")
    return tensors, header
