"""Packed matrices of every kind, for property tests."""

import itertools

import torch
from hypothesis import strategies as st

from sparsexpert.schemes.packed import in_groups, pack_mixed, pack_plain
from sparsexpert.schemes.streams import padded_shape
from sparsexpert.schemes.tile_kinds import TILE_KINDS
from sparsexpert.schemes.tiles import TILE_SCALES, Axis, TileCodes


@st.composite
def plain_matrices(draw):
    """Return a matrix of 16-bit or int8 tiles, and in float64 what went into it."""
    kind, rows = draw(st.sampled_from(["bfloat16", "float16", "int8"])), draw(st.integers(1, 20))
    columns = draw(st.sampled_from([1, 7, 63, 64, 65, 128, 200]))
    torch.manual_seed(draw(st.integers(0, 99)))
    kept = torch.rand(rows, columns) >= draw(st.sampled_from([0, 0.03, 0.1, 0.5, 0.9, 1]))
    if kind != "int8":
        weight = (torch.randn(rows, columns) * 10 ** -(6 * torch.rand(rows, columns)) * kept).to(getattr(torch, kind))
        return pack_plain(weight), weight.double()
    codes = torch.randint(-128, 128, kept.shape, dtype=torch.int8) * kept
    scales = (torch.rand(rows, -(-columns // 64)) / 100).bfloat16()
    return pack_plain(codes, scales), (in_groups(codes) * scales.double()[..., None]).flatten(1)[:, :columns]


@st.composite
def tile_codes(draw):
    """A tiled matrix of any shape, with any kinds, codes, orders and outliers."""
    rows, columns = draw(st.integers(1, 40)), draw(st.integers(1, 200))
    (height, width), chance = padded_shape(rows, columns), torch.Generator().manual_seed(draw(st.integers(0, 999)))

    def below(limit, *shape):
        return torch.randint(limit, shape, generator=chance)

    kinds = below(len(TILE_KINDS), height // 8, width // 64)
    each = kinds.repeat_interleave(8, 0).repeat_interleave(64, 1)
    counts, sparse = torch.tensor([(len(kind.levels) >> kind.has_trellis, kind.has_bitmap) for kind in TILE_KINDS])[
        each
    ].unbind(-1)
    codes = below(256, height, width).masked_fill(below(4, height, 1) == 0, 255) % counts  # some rows are all largest
    codes *= (codes & 1) | (1 - sparse)
    axes = [
        Axis(below(5, size).byte(), (184 + below(16, size)).byte()).refined(draw(st.sampled_from([0.25, 99])))
        for size in (rows, columns)
    ]
    positions = below(height * width, draw(st.integers(0, 9))).unique()
    outliers = torch.randn(len(positions), generator=chance).bfloat16()
    return TileCodes(*axes, kinds.byte(), below(16, height, width // 64).byte(), codes.byte(), positions, outliers)


def by_the_definition(tiles):
    """The float64 matrix, from the kinds' levels and with no table of the source's."""
    values = torch.zeros(tiles.codes.shape, dtype=torch.float64)
    for row, group in itertools.product(*map(range, tiles.scales.shape)):
        kind, columns = TILE_KINDS[tiles.kinds[row // 8, group]], slice(64 * group, 64 * group + 64)
        codes = [0, 0, *tiles.codes[row, columns].tolist()]
        coded = [
            4 * (now // 2) + 2 * ((now + earlier) % 2) + last % 2
            for earlier, last, now in zip(codes, codes[1:], codes[2:], strict=False)
        ]
        levels = torch.tensor(kind.levels).double()[coded if kind.has_trellis else codes[2:]]
        values[row, columns] = (levels - kind.zero) * kind.unit * TILE_SCALES[int(tiles.scales[row, group])]
    values.view(-1)[tiles.outlier_positions] += tiles.outlier_values.double()
    rows, columns = (axis.ranks.numpy().argsort(kind="stable").argsort() for axis in (tiles.rows, tiles.columns))
    down, across = (
        2 ** ((axis.exponents.double() - axis.offset) / axis.per_octave) for axis in (tiles.rows, tiles.columns)
    )
    return values[rows][:, columns] * down[:, None] * across


def matrices():
    """Return a strategy for a packed matrix of any kind, and its float64 weights."""
    return plain_matrices() | tile_codes().map(lambda tiles: (pack_mixed(tiles), by_the_definition(tiles)))
