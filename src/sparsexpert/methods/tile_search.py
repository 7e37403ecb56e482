"""Choosing each tile's kind and scales, and rounding its weights, at the least cost plus λ · bits.

Costs are in bits: the caller has divided them by λ.
"""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from sparsexpert.methods.trellis import RowGrids, viterbi
from sparsexpert.schemes.masks import take
from sparsexpert.schemes.tile_kinds import GROUP_SIZE, TILE_KINDS, TILE_ROWS
from sparsexpert.schemes.tiles import CODE_VALUES, OUTLIER_BYTES, TILE_SCALES, level_indices

_OUTLIER_BITS = 8 * OUTLIER_BYTES
#: A row's weights are counted in bins of their logarithm: this many to an octave, from 2 ** _LOWEST up.
_BINS, _PER_OCTAVE, _LOWEST = 96, 8, -5
#: With a bitmap, a weight below about this fraction of the least level is best left out.
_DEAD_ZONE = 0.6
#: Rounding looks a code up by the half-level in which its weight lies.
_HALF_LEVELS = 512
#: A trellis steers each weight toward the better half of the levels, and the more firmly the more that saves. So of
#: the worse half's extra squared error, which counts up to _MOST_EXCESS / 4 ** bits, this fraction is expected.
_UNSTEERED, _MOST_EXCESS = 0.7, 6.5


@dataclass(frozen=True)
class _Tables:
    #: (bins, scales · kinds): the mean squared error of a bin's weights, and the bits that each adds under a bitmap.
    errors: Tensor
    sparse_bits: Tensor
    #: (kinds · 4 subsets · half-levels): the nearest index that does not leave the weight out, and its value. A subset
    #: is the indices with the same two lowest bits, or without a trellis all of them.
    indices: Tensor
    values: Tensor
    #: (kinds, 8): a row's fixed bits, the zero and unit of its levels, its bits under a bitmap and its least level
    #: there, whether it can hold no zero, else the code of zero, and whether it has a trellis.
    kinds: Tensor
    scales: Tensor


def _nearest(values: Tensor, usable: Tensor, points: Tensor) -> Tensor:
    return usable[torch.bucketize(points, (values[usable][1:] + values[usable][:-1]) / 2)]


@cache
def _tables(device: torch.device) -> _Tables:
    sizes = 2 ** (_LOWEST + (torch.arange(_BINS * 8) + 0.5) / (8 * _PER_OCTAVE))
    points = torch.stack([sizes, -sizes], 1).view(_BINS, 1, 16) / TILE_SCALES[:, None]
    errors, sparse_bits, indices, facts = [], [], [], []
    for kind, values in zip(TILE_KINDS, CODE_VALUES, strict=True):
        usable = torch.arange(kind.has_bitmap, len(kind.levels), 1 + kind.has_bitmap)
        least, bits = float(values[usable].abs().min()), kind.streamed_bits
        kept = points.abs() >= _DEAD_ZONE * least * kind.has_bitmap
        whole, half = (
            (points - kept * values[_nearest(values, some, points)]).square()
            for some in (usable, usable[:: 1 + kind.has_trellis])
        )
        errors.append(
            (whole + (half - whole).clamp_max(_MOST_EXCESS / 4**kind.bits) * _UNSTEERED).mean(-1) * TILE_SCALES**2
        )
        sparse_bits.append(kept.float().mean(-1) * bits)
        middles = ((torch.arange(_HALF_LEVELS) + 0.5) / 2 - kind.zero) * kind.unit
        subsets = (usable[first::4] if kind.has_trellis else usable for first in range(4))
        indices.append(torch.cat([_nearest(values, subset, middles) for subset in subsets]))
        fixed, zero = GROUP_SIZE * sum(kind.fields) + 8 * kind.scale_bytes // TILE_ROWS, int(values.abs().argmin())
        facts.append([fixed, kind.zero, kind.unit, bits, least, bool(least) and not bits, zero, kind.has_trellis])
    by_bin, nearest = (torch.stack(parts, -1).flatten(1) for parts in (errors, sparse_bits)), torch.stack(indices)
    rounding = nearest.flatten().byte(), CODE_VALUES.gather(1, nearest).flatten()
    return _Tables(*(table.to(device) for table in (*by_bin, *rounding, torch.tensor(facts), TILE_SCALES)))


def choose_kinds(targets: Tensor, costs: Tensor, pruned: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return each row's kind, which is that of its tile, and the index of its scale.

    All arguments are (rows, 64). An error e in a weight costs `costs` · e², and `pruned` weights must stay zero. Every
    kind and scale is priced in one product, from a histogram of each row. Its largest weight may become an outlier.
    """
    tables, sizes = _tables(targets.device), targets.abs() if pruned is None else targets.abs() * ~pruned
    top, bins = sizes.argmax(1, True), sizes.log2_().sub_(_LOWEST).mul_(_PER_OCTAVE).clamp_(0, _BINS - 1).long()
    empty = targets.new_zeros(len(targets), _BINS)
    prices = (
        tables.errors.index_select(0, bins.gather(1, top)[:, 0]).mul_(costs.gather(1, top)).clamp_max_(_OUTLIER_BITS)
    )
    prices.addmm_(empty.scatter_add(1, bins, costs.scatter(1, top, 0)), tables.errors)
    prices.addmm_(empty.scatter_add_(1, bins, torch.ones_like(costs)), tables.sparse_bits)
    prices = prices.view(len(targets), len(TILE_SCALES), len(TILE_KINDS))
    least = prices.amin(1).add_(tables.kinds[:, 0])
    if pruned is not None:
        least.masked_fill_(pruned.any(1, True) & (tables.kinds[:, 5] > 0), torch.inf)
    kinds = least.unflatten(0, (-1, TILE_ROWS)).sum(1).argmin(1).repeat_interleave(TILE_ROWS)
    return kinds, prices.gather(2, kinds[:, None, None].expand(-1, len(TILE_SCALES), 1))[..., 0].argmin(1)


def round_group(
    targets: Tensor, costs: Tensor, pruned: Tensor | None, kinds: Tensor, scales: Tensor, feedback: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Round (rows, 64) targets a column at a time; each error moves the later columns of its row.

    `feedback` is (blocks, 64, 64) and strictly upper triangular, for equal blocks of rows. Returns, each as (rows, 64):
    the codes, the outliers' bfloat16 values, and the rounded weights.
    """
    tables = _tables(targets.device)
    scale, (_, zero, unit, bits, least, _, zero_code, has_trellis) = (
        tables.scales[scales, None],
        tables.kinds[kinds, None].unbind(2),
    )
    low = (4 * _HALF_LEVELS * kinds[:, None]).float()
    high, offset, slope, least = low + (_HALF_LEVELS - 1), low + 2 * zero, 2 / (unit * scale), least * scale
    # Under a bitmap, a weight is left out where that costs less than its code does.
    dead = torch.where(bits > 0, least / 2 + bits / (2 * least * costs), 0)
    far = (_OUTLIER_BITS / costs).sqrt()
    if pruned is not None:
        dead, far = (limit.masked_fill(pruned, torch.inf) for limit in (dead, far))
    grid = RowGrids(
        tables.values, _HALF_LEVELS, torch.cat([offset, slope, low, high, scale], 1), costs, dead, far, _OUTLIER_BITS
    )
    lowest, errors = viterbi(targets, feedback, grid)
    moved = targets - (errors.view(len(feedback), -1, GROUP_SIZE) @ feedback).flatten(0, 1)
    places = torch.addcmul(offset, moved, slope).clamp_(low, high).int() + _HALF_LEVELS * level_indices(lowest).int()
    left_out, indices = moved.abs() < dead, take(tables.indices, places)
    rounded = take(tables.values, places).masked_fill_(left_out, 0).mul_(scale)
    outliers = (moved - rounded).masked_fill_((moved - rounded).abs() <= far, 0).bfloat16()
    codes = torch.where(has_trellis > 0, indices // 4 * 2 + lowest, torch.where(left_out, zero_code.byte(), indices))
    return codes, outliers, rounded.add_(outliers)
