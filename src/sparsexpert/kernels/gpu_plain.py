"""The Triton kernel for plain tiles, which stay as the file has them. A program takes one band."""

# Triton reads a kernel's annotations.
# mypy: disable-error-code="no-untyped-def"

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from sparsexpert.kernels.gpu_launch import launch, wait_for_inputs
from sparsexpert.schemes.packed import Packed
from sparsexpert.schemes.tile_kinds import HAS_BITMAP

#: The tiles that a program takes at a time.
STEP = 8


@triton.jit
def _count_bits(word):
    """The compiler makes one instruction of this, and the interpreter has none."""
    word = word - (word >> 1 & 0x55555555)
    word = (word & 0x33333333) + (word >> 2 & 0x33333333)
    return (((word + (word >> 4) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)


@triton.jit
def plain_tiles(
    firsts, bitmaps, codes, scales, bias, bands, x, out, rows, columns, STEP: tl.constexpr, EARLY: tl.constexpr
):
    """With `x`, write (tokens, rows) products. Without it, unpack the `bands` into (bands, 8, whole groups)."""
    wait_for_inputs(EARLY)
    groups, slot, token = (columns + 63) // 64, tl.program_id(0), tl.program_id(1)
    band = slot if bands is None else tl.load(bands + slot)
    word, bit = tl.arange(0, 16)[None, :, None], tl.arange(0, 32)[None, None, :].to(tl.uint32)  # half a row each
    total, start = tl.zeros((STEP, 16, 32), tl.float32), 0
    while start < groups:
        group = start + tl.arange(0, STEP)[:, None, None]
        inside, tile, column = group < groups, band * groups + group, 64 * group + word % 2 * 32 + bit.to(tl.int32)
        plane = tl.load(firsts + 2 * tile, inside, -1)
        bitmap = tl.load(bitmaps + 16 * plane + word, plane >= 0, -1).to(tl.uint32, bitcast=True)
        counts = _count_bits(bitmap)
        source = codes + tl.load(firsts + 2 * tile + 1, inside, 0) + (tl.cumsum(counts, 1) - counts)
        weight = tl.load(source + _count_bits(bitmap & (1 << bit) - 1), inside & (bitmap >> bit & 1 > 0), 0)
        weight = weight.to(tl.float32)
        if scales is not None:
            weight *= tl.load(scales + 8 * tile + word // 2, inside, 0.0).to(tl.float32)
        if x is None:
            tl.store(out + (8 * slot + word // 2).to(tl.int64) * (64 * groups) + column, weight, inside)
        else:
            total += weight * tl.load(x + token * columns + column, column < columns, 0.0).to(tl.float32)
        start += STEP
    if x is not None:
        row, result = 8 * band + tl.arange(0, 8), tl.sum(tl.reshape(tl.sum(total, 0), (8, 64)), 1)
        if bias is not None:
            result += tl.load(bias + row, row < rows, 0.0)
        tl.store(out + token * rows + row, result, row < rows)


class PlainProducts:
    """A matrix of 16-bit or int8 tiles on a device."""

    #: Each token reads the tiles again, so more go through cuBLAS.
    few = 2

    def __init__(self, packed: Packed, bias: Tensor | None, device: torch.device) -> None:
        def stream(name: str, dtype: torch.dtype) -> Tensor:
            return torch.tensor(np.pad(packed.streams[name], (0, 4)), device=device).view(dtype)  # never empty

        dtype, sparse = getattr(torch, packed.kind), HAS_BITMAP[packed.kinds]
        counts = packed.tile_sizes()[2] // (8 * dtype.itemsize)
        firsts = np.stack(
            [sparse.cumsum() * sparse - 1, counts.cumsum() - counts], 1
        )  # the bitmap or −1, and the codes
        scales = stream("scales", torch.bfloat16) if dtype == torch.int8 else None
        self._device, self._shape = device, (packed.rows, packed.columns)
        bitmaps, codes = stream("planes", torch.int32), stream("codes", dtype)
        self._tiles = torch.tensor(firsts, device=device), bitmaps, codes, scales, bias

    def _launch(self, grid: tuple[int, ...], *given: Tensor | None) -> None:
        launch(plain_tiles, self._device, grid, *self._tiles, *given, *self._shape, STEP=STEP)

    def unpack(self, bands: Tensor, out: Tensor) -> None:
        """Write these bands into (bands, 8, padded columns)."""
        self._launch((len(bands),), bands, None, out)

    def multiply(self, x: Tensor, out: Tensor) -> None:
        """Write x·Wᵀ + bias into (tokens, rows)."""
        self._launch((triton.cdiv(out.shape[1], 8), len(x)), None, x, out)
