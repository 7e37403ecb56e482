"""The methods of `export --bits`."""

from functools import partial

from sparsexpert.methods.base import Problem
from sparsexpert.methods.feedback import round_columns, round_with_feedback
from sparsexpert.methods.rate_distortion import fit_tiles, prepare
from sparsexpert.registry import Method, Need
from sparsexpert.schemes.scheme import CompressedWeight, int8_codes, int8_scales
from sparsexpert.schemes.tile_kinds import GROUP_SIZE

TILES = Method(Need.HESSIAN | Need.FISHER | Need.DRIFT | Need.SINKS_GUARDED | Need.ANSWERS_WEIGHTED, fit_tiles)


def quantisation_method(bits: int, has_data: bool) -> Method:
    """Return the method for 16, 8 or 4 bits. Without data, no error is fed back."""
    if bits == 4:
        return TILES if has_data else Method(Need.NOTHING, fit_tiles)
    if has_data:
        return Method(Need.HESSIAN, fit_int8, sequential=False)
    return Method(Need.NOTHING, lambda problem: problem.scheme.project(problem.weight))


def fit_int8(problem: Problem) -> CompressedWeight:
    """Round the weights that are not zero to int8 codes, with each error compensated by the later columns."""
    assert problem.fisher is None
    (weight, (rows, columns)), mask = prepare(problem), problem.weight.bool()
    scales = int8_scales(weight)
    steps = scales.float().repeat_interleave(GROUP_SIZE, 1)[:, : weight.shape[1]] * mask
    steps = steps.div_(rows.axis.scales[:, None]).div_(columns.axis.scales)
    (codes,) = round_with_feedback(weight, rows, columns, partial(round_columns, int8_codes), steps)
    return CompressedWeight(
        problem.scheme, codes[rows.axis.order.argsort()][:, columns.axis.order.argsort()], mask, scales
    )
