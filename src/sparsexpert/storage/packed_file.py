"""The packed model's file. docs/packed-format.md describes it."""

import json
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from sparsexpert.errors import SparsexpertError, first_line
from sparsexpert.schemes.packed import Packed
from sparsexpert.schemes.scheme import stored_matrix
from sparsexpert.storage import packed_v1
from sparsexpert.storage.tensor_files import as_bytes, file_header, tensor_file

FILE = "packed.safetensors"
FORMAT_VERSION = 2
_LINE = 64
_KEY = "sparsexpert"


@dataclass(frozen=True)
class Contents:
    """The tensors of a packed file."""

    #: By module name, each as (out, in).
    matrices: dict[str, Any]
    #: The rest of the state dict.
    tensors: dict[str, Tensor]


@dataclass(frozen=True)
class Parts:
    """A file's contents, to be read a tensor at a time."""

    tensors: dict[str, Callable[[], Tensor]]
    described: Any

    def nbytes(self) -> int:
        """Return the size of the file, or up to eight bytes more."""
        meta = {name: read().to("meta") for name, read in self.tensors.items()}
        return header_bytes(meta, self.described) + sum(tensor.nbytes for tensor in meta.values())

    def matrix(self, name: str) -> Any:
        """Read one matrix, which is `Packed` or `Blocks`."""
        return stored_matrix(self.described[name], self.tensors[f"{name}.values"]())

    def bits(self) -> dict[str, float]:
        """Return the bits that each matrix takes for a weight."""
        return {
            name: 8 * self.tensors[f"{name}.values"]().nbytes / (shape["rows"] * shape["columns"])
            for name, shape in self.described.items()
        }


def _metadata(described: Any, checksum: int) -> dict[str, str]:
    return {_KEY: json.dumps({"format_version": FORMAT_VERSION, "matrices": described, "checksum": checksum})}


def header_bytes(meta: dict[str, Tensor], described: Any) -> int:
    """Return the most bytes that precede tensors of these shapes and types in a file."""
    return len(file_header(meta, _metadata(described, 2**32))[0])


def flatten(contents: Contents) -> tuple[dict[str, Tensor], Any]:
    """Return the tensors of a file, and its description of the matrices."""
    tensors = contents.tensors | {f"{name}.values": matrix.values for name, matrix in contents.matrices.items()}
    return tensors, {name: matrix.description for name, matrix in contents.matrices.items()}


def unflatten(tensors: dict[str, Tensor], described: Any, version: int = FORMAT_VERSION) -> Contents:
    """Undo `flatten`. The parts of packed matrices are taken out of `tensors`."""
    matrices: dict[str, Packed] = {}
    for name, shape in described.items():
        try:
            if version == 1:
                matrices[name] = packed_v1.convert(name, tensors, **shape)
            else:
                matrices[name] = Packed(**shape, values=tensors.pop(f"{name}.values"))
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
    return Contents(matrices, tensors)


def _checksum(tensors: Iterable[tuple[str, Tensor]], described: Any) -> int:
    """Return the CRC-32 of the description and the tensors, which must come in the order of their names."""
    total = zlib.crc32(json.dumps(described, sort_keys=True).encode())
    for name, tensor in tensors:
        total = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), total)
        total = zlib.crc32(as_bytes(tensor), total)
    return total


def write_packed(folder: Path, parts: Parts) -> None:
    """Write the packed file into `folder`. The header holds the checksum, so each tensor is read twice."""
    meta: dict[str, Tensor] = {}

    def look(name: str) -> tuple[str, Tensor]:
        tensor = parts.tensors[name]()
        meta[name] = tensor.to("meta")
        return name, tensor

    checksum = _checksum(map(look, sorted(parts.tensors)), parts.described)
    with tensor_file(folder / FILE, meta, _metadata(parts.described, checksum)) as write:
        for name, read in parts.tensors.items():
            write(name, read())


def _read_together(opened: Any, size: int) -> dict[str, Tensor]:
    """Read all tensors into one NumPy array, which on Linux lies on huge pages. Those stream faster."""
    names, tensors, at = opened.keys(), {}, 0
    room = np.empty(size + _LINE * (len(names) + 1), np.uint8)
    for name in names:
        tensor = opened.get_tensor(name)
        at += -(room.ctypes.data + at) % _LINE
        place = torch.from_numpy(room[at : at + tensor.nbytes])
        tensors[name] = place.view(tensor.dtype).view(tensor.shape).copy_(tensor)
        at += tensor.nbytes
    return tensors


def read_packed(folder: Path) -> Contents:
    """Read and check the whole file. It is not mapped, so a later change to it cannot reach a running model."""
    file = folder / FILE
    try:
        with safe_open(file, "pt", backend="pread") as opened:
            header = json.loads(opened.metadata()[_KEY])
            if (version := header["format_version"]) not in (1, FORMAT_VERSION):
                raise SparsexpertError(f"{file} has format version {version}; upgrade sparsexpert.")
            if version == 1:  # apart, so that each is freed once it is converted
                tensors = {name: opened.get_tensor(name) for name in opened.keys()}  # noqa: SIM118
            else:
                tensors = _read_together(opened, file.stat().st_size)
        if _checksum(sorted(tensors.items()), header["matrices"]) != header["checksum"]:
            raise ValueError("its checksum differs")
        return unflatten(tensors, header["matrices"], version)
    except (SafetensorError, OSError, ValueError, LookupError, TypeError, AttributeError, RuntimeError) as error:
        raise SparsexpertError(f"{file} is damaged ({first_line(error)}); copy or export it again.") from None
