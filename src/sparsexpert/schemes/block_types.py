"""Other runtimes' types, which code a row in blocks: llama.cpp's, and the integer groups of compressed-tensors."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

Array = np.ndarray


class BlockCodes(NamedTuple):
    """Blocks along the first axis. A weight is d · scale · level − dmin · min, with its group's scale and min."""

    #: (blocks, 1) 16-bit floats, each as two bytes.
    d: Array
    dmin: Array
    #: (blocks, groups in a block) bytes; the lowest scale of the type is 0.
    scales: Array
    mins: Array
    #: (blocks, weights in a block) bytes, which index the type's levels.
    codes: Array


class BlockType(NamedTuple):
    """How a block of a row is coded."""

    levels: tuple[int, ...]
    #: The weights that share a scale, and those that share a 16-bit float.
    group: int
    block: int
    nbytes: int
    #: Returns the parts of the blocks' bytes, in order.
    lay_out: Callable[[BlockCodes], list[Array]]
    #: The byte at which a block has d, and after it dmin if the type has mins.
    d_at: int = 0
    scales: range = range(1, 2)
    has_mins: bool = False
    dtype: torch.dtype = torch.float16

    @property
    def bits(self) -> int:
        """The bits of a code."""
        return (len(self.levels) - 1).bit_length()


def _fields(values: Array, low: int, width: int, stride: int) -> Array:
    """Pack `width` bits of each value, from bit `low` up. The values that share a byte are `stride` apart."""
    parts = (values >> low & 2**width - 1).reshape(len(values), -1, 8 // width, stride)
    return np.bitwise_or.reduce(parts << np.arange(0, 8, width, dtype=np.uint8)[:, None], 2).reshape(len(values), -1)


def _six_bits(b: BlockCodes) -> list[Array]:
    """The scales and mins of Q4_K and Q5_K."""
    firsts = [values[:, :4] | values[:, 4:] >> 4 << 6 for values in (b.scales, b.mins)]
    return [b.d, b.dmin, *firsts, b.scales[:, 4:] & 15 | b.mins[:, 4:] << 4]


def _signed(bits: int) -> tuple[int, ...]:
    return tuple(range(-(2 ** (bits - 1)), 2 ** (bits - 1)))


def _unsigned(
    bits: int, group: int, nbytes: int, lay_out: Callable[[BlockCodes], list[Array]], d_at: int = 0
) -> BlockType:
    return BlockType(tuple(range(2**bits)), group, 256, nbytes, lay_out, d_at, range(16 if bits == 2 else 64), True)


def _q2_k(b: BlockCodes) -> list[Array]:
    return [b.scales | b.mins << 4, _fields(b.codes, 0, 2, 32), b.d, b.dmin]


def _q3_k(b: BlockCodes) -> list[Array]:
    scales = _fields(b.scales, 0, 4, 8), _fields(b.scales, 4, 2, 4)
    return [_fields(b.codes, 2, 1, 32), _fields(b.codes, 0, 2, 32), *scales, b.d]


def _q6_k(b: BlockCodes) -> list[Array]:
    return [_fields(b.codes, 0, 4, 64), _fields(b.codes, 4, 2, 32), b.scales ^ 128, b.d]


def _iq4_xs(b: BlockCodes) -> list[Array]:
    return [b.d, _fields(b.scales, 4, 2, 1), _fields(b.scales, 0, 4, 1), _fields(b.codes, 0, 4, 16)]


def _nibbles(b: BlockCodes) -> list[Array]:
    return [b.d, _fields(b.codes, 0, 4, 16)]


_NON_LINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
GGUF_TYPES = {
    "Q2_K": _unsigned(2, 16, 84, _q2_k, 80),
    "Q3_K": BlockType(_signed(3), 16, 256, 110, _q3_k, 108, range(-32, 32)),
    "IQ4_XS": BlockType(_NON_LINEAR, 32, 256, 136, _iq4_xs, 0, range(-32, 32)),
    "Q4_K": _unsigned(4, 32, 144, lambda b: [*_six_bits(b), _fields(b.codes, 0, 4, 32)]),
    "Q4_0": BlockType(_signed(4), 32, 32, 18, _nibbles),
    "IQ4_NL": BlockType(_NON_LINEAR, 32, 32, 18, _nibbles),
    "Q5_K": _unsigned(5, 32, 176, lambda b: [*_six_bits(b), _fields(b.codes, 4, 1, 32), _fields(b.codes, 0, 4, 32)]),
    "Q5_0": BlockType(_signed(5), 32, 32, 22, lambda b: [b.d, _fields(b.codes, 4, 1, 1), _fields(b.codes, 0, 4, 16)]),
    "Q6_K": BlockType(_signed(6), 16, 256, 210, _q6_k, 208, range(-128, 128)),
    "Q8_0": BlockType(_signed(8)[1:], 32, 32, 34, lambda b: [b.d, b.codes - np.uint8(127)]),
}


def integer_groups(bits: int, group: int) -> str:
    """Return the name of a type of compressed-tensors."""
    return f"W{bits}G{group}"


def _integer_groups(bits: int, group: int) -> BlockType:
    return BlockType(
        _signed(bits),
        group,
        group,
        2 + group * bits // 8,
        lambda b: [b.d, _fields(b.codes, 0, bits, 1)],
        dtype=torch.bfloat16,
    )


#: What vLLM's kernels take.
INTEGER_BITS, INTEGER_GROUPS = (4, 8), (128, 64, 32)
BLOCK_TYPES = GGUF_TYPES | {integer_groups(b, g): _integer_groups(b, g) for b in INTEGER_BITS for g in INTEGER_GROUPS}
