"""Threaded products with a packed matrix. The kernels are compiled on first use, and cached on disk."""

from typing import Any

import numba
import numpy as np
import torch
from numba import njit, prange
from numba.core.registry import cpu_target
from torch import Tensor

from sparsexpert.kernels.bitmap import KINDS, WORD, Packed
from sparsexpert.kernels.operands import BaseOperand
from sparsexpert.kernels.vectors import dot_row, path_of, shuffles, unpack_row

_SHUFFLES = {bits: shuffles(bits) for bits in KINDS.values()}


def path() -> str:
    """Return which kernels this CPU gets: AVX-512, AVX2 or portable."""
    return path_of(cpu_target.target_context.codegen().magic_tuple()[2])


def threads() -> int:
    """Give the kernels as many threads as torch has, and return their number."""
    wanted = torch.get_num_threads()
    count = min(wanted, numba.config.NUMBA_NUM_THREADS)  # type: ignore[attr-defined]
    if numba.get_num_threads() != count:
        numba.set_num_threads(count)
    if torch.get_num_threads() != wanted:  # starting Numba's threads resets the OpenMP runtime that both share
        torch.set_num_threads(wanted)
    return count


@njit(cache=True)
def aligned_zeros(tokens: int, words: int) -> np.ndarray:
    """Return room for a product's input. A load that straddles two cache lines costs double."""
    room = np.zeros(tokens * words * WORD + 16, np.float32)
    first = -np.int64(room.ctypes.data) % 64 // 4
    return room[first : first + tokens * words * WORD].reshape(tokens, words * WORD)


@njit(parallel=True, cache=True)
def multiply(matrices: np.ndarray, x: np.ndarray, out: np.ndarray, parts: int) -> None:
    """Fill (tokens, the rows of all the matrices) from (tokens, whole words). Each thread reads one run of rows."""
    for part in prange(parts):
        at = 0
        for index in range(len(matrices)):
            rows, matrix = matrices[index, 0], matrices.ctypes.data + index * matrices.strides[0]
            for row in range(rows * np.int64(part) // parts, rows * (np.int64(part) + 1) // parts):
                for token in range(len(x)):
                    out[token, at + row] = dot_row(matrix, row, x.ctypes.data + token * x.strides[0])  # type: ignore[call-arg]
            at += rows


@njit(parallel=True, cache=True)
def _unpack(matrix: int, rows: np.ndarray, out: np.ndarray) -> None:
    for index in prange(len(rows)):
        unpack_row(matrix, rows[index], out.ctypes.data + np.int64(index) * out.strides[0], out)  # type: ignore[call-arg]


def as_array(tensor: Tensor) -> np.ndarray:
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


class Operand(BaseOperand):
    """For the CPU. It keeps alive all that `fields` points to."""

    few, tile_weights = 6, 2**22

    def __init__(self, packed: Packed, bias: Tensor | None = None) -> None:
        super().__init__(packed, bias, torch.device("cpu"))
        self.packed = packed
        tensors = packed.values, self.starts, packed.bitmap, packed.scales, packed.table, self.bias
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        kind = list(KINDS).index(packed.kind)
        self.fields = np.array(
            [[packed.rows, packed.words, kind, *addresses, _SHUFFLES[packed.bits].ctypes.data]], np.int64
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Operand, (self.packed, self.bias)  # a copy must not keep the addresses

    def rows(self, indices: Tensor, dtype: torch.dtype) -> Tensor:
        """Return some rows, dense."""
        chosen = np.ascontiguousarray(indices.numpy(), np.int64)
        if len(chosen) and not 0 <= chosen.min() <= chosen.max() < self.packed.rows:
            raise IndexError("index out of range")
        out = torch.empty(
            len(chosen), self.packed.words * WORD, dtype=dtype if dtype == torch.bfloat16 else torch.float32
        )
        threads()
        _unpack(self.fields.ctypes.data, chosen, as_array(out))
        return out[:, : self.packed.columns].to(dtype)

    def times_few(self, x: Tensor) -> Tensor:
        padded, out = aligned_zeros(len(x), self.packed.words), np.empty((len(x), self.packed.rows), np.float32)
        padded[:, : self.packed.columns] = x.float().numpy()
        multiply(self.fields, padded, out, threads())
        return torch.from_numpy(out).to(x.dtype)
