"""Writing safetensors files a tensor at a time, which the library cannot do."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

lazy import torch
lazy from torch import Tensor

#: torch's name for each type of safetensors.
TYPE_NAMES = {
    "F64": "float64",
    "F32": "float32",
    "BF16": "bfloat16",
    "F16": "float16",
    "I64": "int64",
    "I32": "int32",
    "I16": "int16",
    "I8": "int8",
    "U8": "uint8",
    "BOOL": "bool",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
}
_TYPES = {f"torch.{name}": code for code, name in TYPE_NAMES.items()}


def as_bytes(tensor: Tensor) -> memoryview:
    """Return a tensor's raw bytes, in row-major order."""
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data


def file_header(meta: Mapping[str, Tensor], metadata: Mapping[str, str]) -> tuple[bytes, dict[str, Any]]:
    """Return what precedes the tensors in a file, and each tensor's entry in that."""
    places: dict[str, Any] = {}
    end = 0
    for name, like in sorted(meta.items(), key=lambda item: (-item[1].element_size(), item[0])):
        start, end = end, end + like.numel() * like.element_size()
        places[name] = {"dtype": _TYPES[str(like.dtype)], "shape": list(like.shape), "data_offsets": [start, end]}
    header = json.dumps({"__metadata__": dict(metadata), **places}, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    return len(header).to_bytes(8, "little") + header, places


@contextmanager
def tensor_file(
    file: Path, meta: Mapping[str, Tensor], metadata: Mapping[str, str]
) -> Iterator[Callable[[str, Tensor], None]]:
    """Yield a function that writes one tensor. Each of `meta`, which holds only shapes and types, must be written."""
    header, places = file_header(meta, metadata)
    with file.open("wb") as stream:
        stream.write(header)

        def write(name: str, tensor: Tensor) -> None:
            assert (tensor.shape, tensor.dtype) == (meta[name].shape, meta[name].dtype), name
            stream.seek(len(header) + places.pop(name)["data_offsets"][0])
            stream.write(as_bytes(tensor))

        yield write
    assert not places, f"not written: {list(places)}"
