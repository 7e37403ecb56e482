"""Zeros and bits chosen together: minimise ½·tr(G·E·H·Eᵀ) + λ · bits over tiled matrices, where E is the error.

Each tile's kind is chosen after the feedback from all other blocks has arrived.
"""

import itertools
import math
from functools import partial

import torch
from torch import Tensor

from sparsexpert.errors import NotFiniteError
from sparsexpert.methods.base import Problem
from sparsexpert.methods.conditioning import damping_factor
from sparsexpert.methods.feedback import Side, round_with_feedback, sides
from sparsexpert.methods.tile_search import choose_kinds, round_group
from sparsexpert.methods.tracking import tracking_target
from sparsexpert.schemes.patterns import SPARSE_FROM
from sparsexpert.schemes.scheme import CompressedWeight
from sparsexpert.schemes.streams import padded_shape
from sparsexpert.schemes.tile_kinds import TILE_ROWS
from sparsexpert.schemes.tiles import TileCodes

#: A weight takes about ½·log₂(_GAIN · cost / λ) bits. It was fitted to the solver's results.
_GAIN = 2.5
_QUANTILES = 128
#: After this many prices, any size that is not too large will do.
_ATTEMPTS = 12
#: A scheme that names its bits is met to within this fraction of its bytes.
_TOLERANCE = 0.03


def _round_tiles(
    price: float, targets: Tensor, costs: Tensor, feedback: Tensor, pruned: Tensor | None = None
) -> list[Tensor]:
    given = targets, (costs / (2 * price)).clamp_(1e-20, 1e20), pruned
    kinds, scales = choose_kinds(*given)
    codes, outliers, rounded = round_group(*given, kinds, scales, feedback)
    return [rounded, kinds.byte()[:, None], scales.byte()[:, None], codes, outliers]


def round_to_tiles(weight: Tensor, rows: Side, columns: Side, price: float, pruned: Tensor | None = None) -> TileCodes:
    """Return the tiles of an (out, in) weight at which a bit is worth `price`, λ. `pruned` weights stay zero."""
    found = round_with_feedback(
        weight, rows, columns, partial(_round_tiles, price), *([] if pruned is None else [pruned])
    )
    kinds, scales, codes, outliers = (part[: padded_shape(*weight.shape)[0]] for part in found)
    positions = outliers.flatten().nonzero()[:, 0]
    return TileCodes(
        rows.axis, columns.axis, kinds[::TILE_ROWS], scales, codes, positions, outliers.flatten()[positions]
    )


def sample_costs(weight: Tensor, hessian: Tensor, fisher: Tensor) -> Tensor:
    """Return evenly spaced quantiles of the loss that an error the size of a typical weight causes."""
    return _sampled(weight, *sides(weight, hessian, fisher))


def _sampled(weight: Tensor, rows: Side, columns: Side) -> Tensor:
    own = rows.costs[: len(weight)], columns.costs[: weight.shape[1]]
    return _quantiles(torch.outer(*map(_quantiles, own)).flatten()).cpu() / 2


def _quantiles(values: Tensor) -> Tensor:
    return values.sort().values[((torch.arange(_QUANTILES) + 0.5) * (len(values) / _QUANTILES)).long()]


def expected_bits(costs: Tensor, price: float) -> Tensor:
    """Return the mean bits that tiles take for a weight at `price`, from the last axis of `sample_costs`."""
    return (_GAIN * costs / price).square_().log1p_().div_(4 * math.log(2)).clamp_max_(8).mean(-1)


def prepare(problem: Problem) -> tuple[Tensor, tuple[Side, Side]]:
    """Return the weight to round, which is moved toward the dense model, and its rows and columns."""
    weight, inputs = tracking_target(problem), problem.inputs
    if not weight.sum().isfinite():
        raise NotFiniteError(f"The weights or the inputs of {problem.name} are not finite; use a sound model.")
    hessian, damping = (inputs.hessian, inputs.once(damping_factor)) if inputs else (None, 1.0)
    # Tracking can move the weights of a weak input far beyond the scale that they had.
    kept = weight if problem.drift is None else weight * problem.weight.bool()
    return weight, sides(kept, hessian, problem.fisher, damping)


def fit_tiles(problem: Problem) -> CompressedWeight:
    """Round to tiles at the scheme's price, or at another if the size would leave its range. Zeros stay zero."""
    (weight, found), zeros, scheme = prepare(problem), problem.weight == 0, problem.scheme
    count = int(zeros.count_nonzero())
    pruned = zeros if count >= SPARSE_FROM * zeros.numel() else None
    if scheme.bits:
        most = scheme.nbytes(len(weight), weight.shape[1], 0, count * (pruned is not None))
        least = round((1 - _TOLERANCE) * most)
        octaves = float((_GAIN * _sampled(weight, *found)).log2().mean()) - 2 * scheme.bits
    else:
        (least, most), octaves = scheme.size_range, math.log2(scheme.price)
    best, best_size, too_low, too_high = None, 0, -math.inf, math.inf
    for attempt in itertools.count(1):
        tiles = round_to_tiles(weight, *found, 2**octaves, pruned)
        size = tiles.nbytes()
        if best_size < size <= most:
            best, best_size = tiles, size
        if best and (best_size >= least or attempt >= _ATTEMPTS):
            break
        too_low, too_high = (octaves, too_high) if size > most else (too_low, octaves)
        # Doubling the price takes away half a bit a weight, or at low rates about two fifths of the bits.
        octaves += (size - (least + most) / 2) / min(weight.numel() / 16, 0.5 * size) * 2 ** max(0, attempt - 2)
        octaves = min(max(octaves, -100) if too_low < octaves < too_high else (too_low + too_high) / 2, 1000)
        if attempt >= _ATTEMPTS:
            octaves = min(too_low + 2 ** (attempt - _ATTEMPTS), 1000)
    assert best
    return CompressedWeight(problem.scheme, best.codes, tiles=best)
