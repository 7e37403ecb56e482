"""The loader against cut and edited files: it refuses them, or the model that it gives stays within its memory."""

import json
import re
import shutil
import tarfile
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest
import tiny
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from packings import matrices
from safetensors import safe_open
from safetensors.torch import load_file

import sparsexpert
from sparsexpert import SparsexpertError
from sparsexpert.kernels.cpu import CpuOperand
from sparsexpert.schemes.packed import Packed
from sparsexpert.storage import packed_file
from sparsexpert.storage.packed_bytes import FILE
from sparsexpert.storage.packed_file import Parts, read_packed, write_packed


def read_tensors(file):
    with safe_open(file, "pt") as opened:
        header = json.loads(opened.metadata()["sparsexpert"])
    return load_file(file), header["matrices"], header["format_version"]


def write_tensors(file, tensors, described, version):
    with patch.object(packed_file, "FORMAT_VERSION", version):
        write_packed(file.parent, Parts({name: tensor.detach for name, tensor in tensors.items()}, described))


@pytest.fixture(scope="module", params=[1, 2], ids="version {}".format)
def good(request, tmp_path_factory, base):
    """Each has int8 tiles for the embedding. In version 2 the blocks have mixed ones."""
    folder = tmp_path_factory.mktemp("packed")
    if request.param == 2:
        return sparsexpert.export(base, folder / "good", bits=4).out
    with tarfile.open(Path(__file__).parents[1] / "fixtures" / "0.1.0.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder / "packed-4"


@pytest.fixture(scope="module")
def bad(good):
    return shutil.copytree(good, good.with_name("bad"))


def everything(contents):
    return contents.tensors | {name: matrix.unpack() for name, matrix in contents.matrices.items()}


def test_a_whole_file_is_read_and_so_is_one_that_differs_only_in_white_space(good, bad):
    content = (good / FILE).read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    (bad / FILE).write_bytes(end.to_bytes(8, "little") + content[8:end] + b" " * 8 + content[end:])
    torch.testing.assert_close(everything(read_packed(bad)), everything(read_packed(good)), atol=0, rtol=0)
    assert len(everything(read_packed(good))) == len(list(sparsexpert.load(good).parameters())) + len(
        read_packed(good).matrices
    )


@settings(max_examples=250)
@given(st.floats(0, 1, exclude_max=True), st.integers(0, 255))
def test_a_cut_or_a_changed_byte_is_refused(good, bad, where, change):
    content = bytearray((good / FILE).read_bytes())
    at = int(where**2 * len(content))  # most often in the header
    content[at:] = bytes([content[at] ^ change]) + content[at + 1 :] if change else b""
    (bad / FILE).write_bytes(content)
    assume(not change or not bytes([content[at]]).isspace() or content[at] ^ change != 32)  # padding is not checked
    with pytest.raises(SparsexpertError, match=r"is damaged|format version"):
        read_packed(bad)


EDITS = [
    lambda t: t[:-1],
    lambda t: t[:0],
    lambda t: torch.cat([t, t]),
    lambda t: t.flatten()[None],
    lambda t: t.int(),
    lambda t: torch.full_like(t, 127),
    lambda t: t.flatten().roll(3).view(t.shape),
    lambda t: None,
]


def test_an_edit_that_keeps_every_size_is_read_under_a_fresh_checksum(good, bad):
    contents, name = read_packed(good), "model.layers.0.mlp.up_proj"
    tensors, described, version = read_tensors(good / FILE)
    if version == 1:
        tensors[f"{name}.scales"] *= 2
    else:
        Packed(**described[name], values=tensors[f"{name}.values"]).axis("rows").exponents.add_(8)
    write_tensors(bad / FILE, tensors, described, version)
    torch.testing.assert_close(read_packed(bad).matrices[name].unpack(), 2 * contents.matrices[name].unpack())


@settings(max_examples=150)
@given(st.data())
def test_edits_under_a_fresh_checksum_are_refused_or_harmless(good, bad, data):
    tensors, described, version = read_tensors(good / FILE)
    name = data.draw(st.sampled_from(sorted(described)))
    if data.draw(st.booleans()):
        part = data.draw(st.sampled_from(sorted(key for key in tensors if key.startswith(name))))
        tensors[part] = data.draw(st.sampled_from(EDITS))(tensors[part])
    else:
        value = st.integers(-2, 99) | st.sampled_from([2**62, 1.5, True, None, [], "int8", "bfloat16", "mixed", "x"])
        described[name][data.draw(st.sampled_from(["rows", "columns", "kind", "outliers", "values", "x"]))] = data.draw(
            value
        )
    write_tensors(
        bad / FILE, {key: value.contiguous() for key, value in tensors.items() if value is not None}, described, version
    )
    try:
        matrix = read_packed(bad).matrices[name]
    except SparsexpertError:
        return
    runs_as_it_unpacks(matrix)


def runs_as_it_unpacks(matrix):
    x, weight, operand = torch.randn(1, matrix.columns), matrix.unpack().float(), CpuOperand(matrix)
    assume(weight.abs().max() < 1e20)
    assert (operand.rows(torch.arange(matrix.rows), torch.float32) - weight).abs().max() <= 1e-5 * weight.abs().max()
    # Under mixed tiles, each input is rounded by up to half a step of its group's int8 grid.
    rows, columns = (matrix.axis(name).scales for name in ("rows", "columns"))
    rounding = ((weight / columns).abs().sum(1) + rows) * (x * columns).abs().max() / 250
    assert ((operand.times(x) - x @ weight.T).abs() <= rounding).all()


@settings(max_examples=200)
@given(matrices(), st.floats(0, 1, exclude_max=True), st.integers(1, 255))
def test_tiles_with_any_changed_byte_are_refused_or_harmless(case, where, change):
    packed = case[0]
    values = packed.values.clone()
    values[int((1 - where**2) * (len(values) - 1))] ^= change  # most often after the planes
    try:
        edited = replace(packed, values=values)
    except ValueError:
        return
    runs_as_it_unpacks(edited)


@pytest.mark.parametrize(
    "change",
    [
        {"hidden_size": 64},
        {"num_hidden_layers": 3},
        {"num_hidden_layers": 1},
        {"num_key_value_heads": 4},
        {"vocab_size": 10**6},
    ],
    ids=str,
)
def test_a_config_that_does_not_fit_is_refused(good, tmp_path, change):
    file = shutil.copytree(good, tmp_path / "edited") / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(SparsexpertError, match="do not fit config"):
        sparsexpert.load(file.parent)


def test_a_later_version_is_named(good, bad):
    (bad / FILE).write_bytes(re.sub(rb'(?<=version\\": )\d', b"3", (good / FILE).read_bytes(), count=1))
    with pytest.raises(SparsexpertError, match="format version 3"):
        sparsexpert.load(bad)


@torch.no_grad()
def test_data_makes_up_for_rounding_and_keeps_the_zeros(tuned, tmp_path):
    data = tiny.documents(count=200)
    sparse = sparsexpert.prune(tuned, data, tmp_path / "sparse", seq_len=32, dtype="float32").out
    ids = torch.tensor([tiny.tokenizer()(" ".join(tiny.documents(seed=5))).input_ids[:512]]).view(-1, 32)
    errors = {}
    for bits, given_data in [(4, None), (4, data), (8, data)]:
        result = sparsexpert.export(sparse, tmp_path / "small", bits=bits, data=given_data, seq_len=32, overwrite=True)
        ours, theirs = (
            sparsexpert.load(path, dtype="float32")(ids).logits.log_softmax(-1) for path in (result.out, sparse)
        )
        errors[bits, bool(given_data)] = float((theirs.exp() * (theirs - ours)).sum(-1).mean())
        before, after = (sparsexpert.inspect(path).matrices for path in (sparse, result.out))
        assert after == before if bits == 8 else all(after[name] >= before[name] for name in before)
    assert errors[8, True] < errors[4, True] < 0.8 * errors[4, False] and abs(result.comparison.loss) < 0.01


@pytest.mark.parametrize(("bits", "data"), [(16, None), (8, None), (4, None), (4, tiny.documents())])
def test_a_few_exact_zeros_do_not_grow_a_dense_matrix(tmp_path, bits, data):
    model = tiny.model(hidden_size=64, intermediate_size=128, num_hidden_layers=1).bfloat16()
    dense, pruned = model.model.layers[0].mlp.up_proj.weight, model.model.layers[0].mlp.gate_proj.weight
    dense[3, 5:8], pruned[:, ::2] = 0, 0
    result = sparsexpert.export(model, tmp_path / "packed", tokenizer=tiny.tokenizer(), bits=bits, data=data)
    matrices = read_packed(result.out).matrices
    assert len(matrices["model.layers.0.mlp.up_proj"].values) <= dense.numel() * (bits + 0.9) / 8
    assert not matrices["model.layers.0.mlp.gate_proj"].unpack()[pruned == 0].any()
    error = matrices["model.layers.0.mlp.up_proj"].unpack().float() - dense
    assert error.norm() <= {16: 0, 8: 0.02, 4: 0.3}[bits] * dense.norm()
