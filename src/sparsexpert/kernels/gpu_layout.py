"""Mixed tiles as the GPU holds them: sorted by group of columns and then by kind, so that a warp never diverges."""

from typing import NamedTuple

import torch
from torch import Tensor

from sparsexpert.kernels.gpu_levels import code_bits
from sparsexpert.schemes.tile_kinds import GROUP_SIZE, TILE_KINDS, TILE_ROWS
from sparsexpert.schemes.tiles import TileCodes

#: The tiles of one group and one kind are decoded this many at a time.
CHUNK = 16
#: The most tiles that are turned into planes at a time.
_AT_ONCE = 2**16


class SortedTiles(NamedTuple):
    """A matrix's tiles. Each group has as many chunks, and at least the last is padding."""

    #: (planes, 8) int64: for each tile, each bit of its codes and each row, a bit for each column.
    planes: Tensor
    #: (groups, chunks) int32: 16 · each chunk's first plane + its kind.
    chunks: Tensor
    #: (groups, chunks · CHUNK) int64: a tile's band in the high half, or −1, and its rows' scales in half-bytes.
    headers: Tensor
    #: (bands, groups) int32: where each tile is among its group's headers.
    places: Tensor


def _before(counts: Tensor) -> Tensor:
    return counts.cumsum(-1) - counts


def _packed(fields: Tensor, width: int) -> Tensor:
    """Return the bytes that hold the uint8 fields of this `width` along the last axis, the low ones first."""
    shifts = torch.arange(0, 8, width, dtype=torch.uint8, device=fields.device)
    return (fields.unflatten(-1, (-1, len(shifts))) << shifts).sum(-1, dtype=torch.uint8).contiguous()


def sort_tiles(tiles: TileCodes) -> SortedTiles:
    """Lay a matrix out on the device that holds its codes."""
    kinds, device, (bands, groups) = tiles.kinds.T.long(), tiles.codes.device, tiles.kinds.shape
    bits = torch.tensor([code_bits(kind) for kind in TILE_KINDS], device=device)
    is_kind = kinds[:, None] == torch.arange(len(bits), device=device)[:, None]
    counts, ranks = is_kind.sum(2), is_kind.cumsum(2).gather(1, kinds[:, None])[:, 0] - 1
    first_plane, first_chunk = _before((counts * bits).flatten()).view(groups, -1), _before(-(-counts // CHUNK))
    places, firsts = CHUNK * first_chunk.gather(1, kinds) + ranks, first_plane.gather(1, kinds) + ranks * bits[kinds]
    # A chunk is read whole, however few tiles it has.
    planes = torch.zeros(int((counts * bits).sum() + CHUNK * bits.max()), TILE_ROWS, dtype=torch.int64, device=device)
    codes = tiles.codes.view(bands, TILE_ROWS, groups, GROUP_SIZE)
    for bit in range(int(bits[kinds].max())):
        for some in (bits[kinds] > bit).nonzero().split(_AT_ONCE):
            group, band = some.T
            planes[firsts[group, band] + bit] = _packed(codes[band, :, group] >> bit & 1, 1).view(torch.int64)[..., 0]
    width = int((-(-counts // CHUNK)).sum(1).max()) + 1
    chunks = 16 * (counts * bits).sum(1).cumsum(0)[:, None].repeat(1, width)
    group, band = (ranks % CHUNK == 0).nonzero().T
    chunks[group, places[group, band] // CHUNK] = (16 * firsts + kinds)[group, band]
    steps = _packed(tiles.scales.view(bands, TILE_ROWS, groups).mT, 4).view(torch.int32)[..., 0].T.long() % 2**32
    headers = steps.new_full((groups, width * CHUNK), -1)
    headers.scatter_(1, places, steps | torch.arange(bands, device=device) << 32)
    return SortedTiles(planes, chunks.int(), headers, places.T.int().contiguous())
