"""Matrices of format version 1, written here bit by bit as docs/packed-format.md describes them."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sparsexpert.storage.packed_v1 import convert

TABLE = torch.tensor([-127, -90, -70, -50, -40, -30, -20, -9, 9, 20, 30, 40, 50, 70, 90, 127], dtype=torch.int8)


def by_rows(kind, rows, columns, sparsity):
    """Return a matrix's tensors, and its float32 weights."""
    groups, parts, stream = -(-columns // 64), {}, bytearray()
    kept, places = torch.rand(rows, groups, 64) >= sparsity, torch.randint(16, (rows, groups, 64))
    if "float" in kind:
        weights = stored = torch.randn(kept.shape).to(getattr(torch, kind))
    else:
        parts = {"scales": torch.rand(rows, groups).bfloat16()} | ({"table": TABLE} if kind == "table4" else {})
        weights, stored = TABLE[places] * parts["scales"].float()[..., None], TABLE[places]
    for group, numbers, flags in zip(*(part.flatten(0, 1) for part in (stored, places, kept)), strict=True):
        halves = [*numbers[flags].tolist(), 0]
        pairs = (low | high << 4 for low, high in zip(halves[::2], halves[1::2], strict=False))
        stream += (
            bytes(pairs) if kind == "table4" else bytes(group[flags].view(torch.uint8).tolist()) if flags.any() else b""
        )
    parts["values"] = torch.frombuffer(stream + bytes(128), dtype=torch.uint8)
    if sparsity:
        parts["bitmap"] = torch.from_numpy(np.packbits(kept.flatten(1).numpy(), 1, "little"))
    return {f"m.{name}": part for name, part in parts.items()}, (weights.float() * kept).flatten(1)[:, :columns]


@given(
    st.sampled_from(["bfloat16", "float16", "int8", "table4"]),
    st.integers(1, 20),
    st.integers(1, 200),
    st.sampled_from([0, 0.1, 0.5, 1]),
)
def test_conversion_gives_the_same_weights(kind, rows, columns, sparsity):
    tensors, weights = by_rows(kind, rows, columns, sparsity)
    assert torch.equal(convert("m", tensors, kind, rows, columns).unpack().float(), weights) and not tensors


@pytest.mark.parametrize("part", ["values", "bitmap", "scales", "table"])
def test_a_part_of_the_wrong_size_is_named(part):
    tensors, _ = by_rows("table4", 3, 70, 0.5)
    with pytest.raises(ValueError, match=part):
        convert("m", tensors | {f"m.{part}": tensors[f"m.{part}"][:-1]}, "table4", 3, 70)
