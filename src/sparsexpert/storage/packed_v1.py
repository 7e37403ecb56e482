"""Reading the matrices of packed format version 1, which stored them by rows. docs/packed-format.md has the layout."""

import numpy as np
import torch
from torch import Tensor

from sparsexpert.schemes.packed import Packed, pack_plain
from sparsexpert.schemes.tile_kinds import GROUP_SIZE

_BITS = {"bfloat16": 16, "float16": 16, "int8": 8, "table4": 4}
_TAIL = 128


def convert(name: str, tensors: dict[str, Tensor], kind: str, rows: int, columns: int) -> Packed:
    """Take a matrix's parts out of `tensors`, check them, and return the same weights in tiles.

    The codes of a 4-bit table become int8 codes.
    """
    if kind not in _BITS or not all(type(size) is int and size > 0 for size in (rows, columns)):
        raise ValueError("its kind or shape is not valid")
    bits, groups = _BITS[kind], -(-columns // GROUP_SIZE)

    def take(part: str, dtype: torch.dtype, *shape: int) -> Tensor:
        tensor = tensors.pop(f"{name}.{part}", None)
        if tensor is None or (tensor.dtype, tensor.shape) != (dtype, shape):
            raise ValueError(f"the size or type of its {part} is wrong")
        return tensor

    kept, size = None, rows * groups * GROUP_SIZE * bits // 8
    if f"{name}.bitmap" in tensors:
        bitmap = take("bitmap", torch.uint8, rows, 8 * groups).numpy()
        counts = np.bitwise_count(bitmap.view(np.uint64)).astype(np.int64)
        kept = np.unpackbits(bitmap, bitorder="little").view(bool).reshape(rows, groups, GROUP_SIZE)
        if bits == 4:  # a group with an odd count ends in an unused half-byte
            kept = np.concatenate([kept, counts[..., None] % 2 == 1], -1)
        size = int(((counts * bits + 7) // 8).sum())
    codes = take("values", torch.uint8, size + _TAIL).numpy()[:size]
    if bits == 4:
        codes = take("table", torch.int8, 16).numpy()[np.stack([codes & 15, codes >> 4], 1).ravel()]
    codes = codes.view("<i2" if bits == 16 else "i1")
    if kept is not None:
        stream, codes = codes, np.zeros(kept.size, codes.dtype)
        codes[np.flatnonzero(kept)] = stream
    matrix = torch.from_numpy(codes).view(rows, groups, -1)[..., :GROUP_SIZE].flatten(1)[:, :columns]
    if bits == 16:
        return pack_plain(matrix.view(getattr(torch, kind)))
    return pack_plain(matrix, take("scales", torch.bfloat16, rows, groups))
