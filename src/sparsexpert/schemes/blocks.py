"""A matrix in another runtime's type, and what a file of such matrices may hold."""

from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from sparsexpert.schemes.block_types import BLOCK_TYPES, GGUF_TYPES, BlockCodes, BlockType
from sparsexpert.schemes.tiles import Axis

#: llama.cpp aligns tensors to this many bytes.
ALIGNMENT = 32


def block_bytes(kind: str, rows: int, columns: int) -> int:
    """Return the size of a matrix in a type whose blocks divide its width."""
    return rows * columns // BLOCK_TYPES[kind].block * BLOCK_TYPES[kind].nbytes


def dequantize_groups(codes: Tensor, scales: Tensor, bits: int) -> Tensor:
    """Return the float32 matrix of (rows, bytes) offset integers, lowest bits first, and (rows, groups) scales."""
    codes = torch.stack([codes & 15, codes >> 4], 2) if bits == 4 else codes
    return (codes.reshape(*scales.shape, -1).float().sub_(2 ** (bits - 1)) * scales.float()[..., None]).flatten(1)


@dataclass(frozen=True)
class BlockLayout:
    """What a format allows."""

    format: str
    #: Keys of BLOCK_TYPES. A matrix whose width none of them divides is not quantised.
    types: tuple[str, ...]
    #: The most bytes that the file has beside the matrices in those types.
    fixed: int
    #: The embedding and the head are quantised too.
    vocabulary: bool
    #: Matrices that read one input have one type, since the runtime joins them.
    fused: bool
    #: The bytes of a weight that stays as it is.
    itemsize: int = 2
    #: The matrices whose columns the format moves, each with the size of the groups that stay together.
    groups: tuple[tuple[str, int], ...] = field(default=(), repr=False)

    def types_for(self, columns: int) -> list[str]:
        """Return the types that a matrix of this width can have."""
        return [kind for kind in self.types if columns % BLOCK_TYPES[kind].block == 0]


@dataclass(frozen=True, eq=False)
class Blocks:
    """A matrix as rows of blocks. It stands wherever a `Packed` one can, but in the packed format."""

    #: A key of BLOCK_TYPES.
    kind: str
    rows: int
    columns: int
    #: Bytes.
    values: Tensor

    @classmethod
    def of(cls, kind: str, levels: Tensor, floats: Tensor, scales: Tensor, mins: Tensor) -> Blocks:
        """Lay out (rows, columns) int8 levels, each block's (blocks, 2) d and dmin, and its groups' integers."""
        own, halves = BLOCK_TYPES[kind], floats.cpu().contiguous().view(torch.uint8).numpy()
        indices = np.zeros(256, np.uint8)
        indices[list(own.levels)] = range(len(own.levels))
        codes = indices[levels.cpu().contiguous().view(torch.uint8).numpy()].reshape(-1, own.block)
        integers = ((scales - own.scales.start).byte().cpu().numpy(), mins.byte().cpu().numpy())
        parts = own.lay_out(BlockCodes(halves[:, :2], halves[:, 2:], *integers, codes))
        return cls(kind, len(levels), levels.shape[1], torch.from_numpy(np.concatenate(parts, 1).ravel()))

    @property
    def type(self) -> BlockType:
        """How its blocks are coded."""
        return BLOCK_TYPES[self.kind]

    @property
    def description(self) -> dict[str, int | str]:
        """All but its values."""
        return {"kind": self.kind, "rows": self.rows, "columns": self.columns}

    def _floats(self, values: Tensor) -> Tensor:
        """Return a (rows, blocks, 1 or 2) view of d, and of dmin if there is one."""
        first = self.type.d_at // 2
        return values.view(self.type.dtype).view(self.rows, -1, self.type.nbytes // 2)[
            ..., first : first + 1 + self.type.has_mins
        ]

    def as_groups(self) -> tuple[Tensor, Tensor]:
        """Return the (rows, bytes) codes and the (rows, groups) scales of integer groups."""
        codes = self.values.view(self.rows, -1, self.type.nbytes)[..., 2:].flatten(1)
        return codes.contiguous(), self._floats(self.values)[..., 0].contiguous()

    def unpack(self, device: torch.device | str = "cpu") -> Tensor:
        """Return the float32 matrix."""
        if self.kind not in GGUF_TYPES:
            return dequantize_groups(*self.as_groups(), self.type.bits).to(device)
        import gguf  # slow to import

        return torch.from_numpy(
            gguf.dequantize(self.values.view(self.rows, -1).numpy(), gguf.GGMLQuantizationType[self.kind])
        ).to(device)

    @property
    def axes(self) -> tuple[Axis, None]:
        """Factors of one on the rows. These types have no scales for columns."""
        ones = torch.zeros(self.rows, dtype=torch.uint8)
        return Axis(ones, ones, 0), None

    def rescaled(self, rows: Axis, columns: None) -> Blocks:
        """Return the matrix with factors on its rows, as nearly as its 16-bit floats can hold them."""
        floats = self._floats(values := self.values.clone())
        floats.copy_(floats.float() * rows.scales[:, None, None])
        return replace(self, values=values)
