"""The packed model's file. docs/packed-format.md describes it."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsexpert.schemes.packed import Packed
from sparsexpert.schemes.scheme import stored_matrix
from sparsexpert.storage import packed_v1
from sparsexpert.storage.packed_bytes import FILE, FORMAT_VERSION, KEY, RawTensor, checksum, read_bytes, refusing_damage
from sparsexpert.storage.tensor_files import as_bytes, file_header, tensor_file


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


def _metadata(described: Any, crc: int) -> dict[str, str]:
    return {KEY: json.dumps({"format_version": FORMAT_VERSION, "matrices": described, "checksum": crc})}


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


def _raw(tensor: Tensor) -> RawTensor:
    return RawTensor(str(tensor.dtype).removeprefix("torch."), list(tensor.shape), np.asarray(as_bytes(tensor)))


def _tensor(raw: RawTensor) -> Tensor:
    dtype = getattr(torch, raw.dtype)
    return (
        torch.from_numpy(raw.data).view(dtype).view(raw.shape) if len(raw.data) else torch.empty(raw.shape, dtype=dtype)
    )


def write_packed(folder: Path, parts: Parts) -> None:
    """Write the packed file into `folder`. The header holds the checksum, so each tensor is read twice."""
    meta: dict[str, Tensor] = {}

    def look(name: str) -> tuple[str, RawTensor]:
        tensor = parts.tensors[name]()
        meta[name] = tensor.to("meta")
        return name, _raw(tensor)

    crc = checksum(map(look, sorted(parts.tensors)), parts.described)
    with tensor_file(folder / FILE, meta, _metadata(parts.described, crc)) as write:
        for name, read in parts.tensors.items():
            write(name, read())


def read_packed(folder: Path) -> Contents:
    """Read and check the whole file."""
    raw, header = read_bytes(folder)
    with refusing_damage(folder):
        tensors = {name: _tensor(raw.pop(name)) for name in list(raw)}
        return unflatten(tensors, header["matrices"], header["format_version"])
