"""What a kernel needs beside a packed matrix's bytes, in NumPy."""

import numpy as np

from sparsexpert.schemes.streams import Streams, from_bfloat16, padded_shape
from sparsexpert.schemes.tile_kinds import PLANE, TILE_ROWS

#: The columns of `Layout.bands`: where a band begins in the kinds, the planes and the scales (in bytes), the codes (in
#: bits) and the outliers; and a measure of the work in the bands before it.
BAND_FIELDS = ("kinds", "planes", "scales", "codes", "outliers", "work")


def _sorted_axis(packed: Streams, name: str, size: int) -> tuple[np.ndarray, np.ndarray]:
    ranks, exponents, offset, per_octave = packed.axis_fields(name)
    order, padding = ranks.argsort(kind="stable"), (0, size - len(ranks))
    with np.errstate(over="ignore"):
        scales = np.exp2((exponents[order].astype(np.float32) - offset) / per_octave)
    return np.pad(order.astype(np.int32), padding), np.pad(scales, padding)


def layout_arrays(packed: Streams, kinds: int, values: int) -> tuple[np.ndarray, ...]:
    """Return the fields of the `Layout` of a matrix whose kinds and values lie at these addresses."""
    height, width = padded_shape(packed.rows, packed.columns)
    axes = _sorted_axis(packed, "rows", height), _sorted_axis(packed, "columns", width)
    positions = packed.streams["positions"].view("<u4").astype(np.int64)
    sizes = packed.band_sizes
    (planes, scales, bits), numbers = np.pad(sizes.cumsum(1), [(0, 0), (1, 0)]), np.arange(sizes.shape[1] + 1)
    codes = values + planes[-1]
    bands = (
        kinds + packed.groups * numbers,
        values + planes,
        codes + len(packed.streams["codes"]) + scales,
        8 * codes + bits,
        np.searchsorted(positions, TILE_ROWS * width * numbers),
        planes + PLANE * scales + bits + PLANE * numbers,
    )
    return (
        np.stack(bands, 1),
        *map(np.concatenate, zip(*axes, strict=True)),
        (positions % width * TILE_ROWS + positions // width % TILE_ROWS).astype(np.int32),
        from_bfloat16(packed.streams["outliers"]),
    )
