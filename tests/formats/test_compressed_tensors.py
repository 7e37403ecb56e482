import json

import pytest
import tiny
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import sparsexpert
from sparsexpert import SparsexpertError

FORMAT, IDS = "compressed-tensors", tiny.examples()[0].ids[None]


def assert_loads_in_transformers(folder):
    """The compressed-tensors package does the reading there."""
    theirs, ours = (
        AutoModelForCausalLM.from_pretrained(folder, dtype="float32"),
        sparsexpert.load(folder, dtype="float32"),
    )
    with torch.no_grad():
        torch.testing.assert_close(theirs(IDS).logits, ours(IDS).logits, atol=1e-4, rtol=0)
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@pytest.mark.parametrize("family", ["llama", "gpt_neox"])
def test_a_size_mixes_four_and_eight_bits_but_not_within_what_vllm_fuses(tmp_path, notes, out, family):
    base = tiny.save(tmp_path / "base", family, hidden_size=64, intermediate_size=128)
    sizes = [sparsexpert.export(base, tmp_path / str(bits), format=FORMAT, bits=bits).bytes for bits in (4, 8)]
    result = sparsexpert.compress(base, notes, out, size=f"{sum(sizes) // 2}B", format=FORMAT)
    assert sizes[0] < result.bytes <= sum(sizes) // 2 and tiny.kl(out, base) < tiny.kl(tmp_path / "4", base)
    groups = assert_loads_in_transformers(out)["config_groups"].values()
    assert [(group["weights"]["num_bits"], group["weights"]["group_size"]) for group in groups] == [(4, 64), (8, 64)]
    for block in tiny.network(family).blocks:
        assert all(len({m.name in next(iter(groups))["targets"] for m in g.matrices}) == 1 for g in block.groups)
    assert sparsexpert.inspect(out).dtype == "compressed-tensors W4G64, W8G64"


def test_bits_give_the_tensors_that_vllm_expects(tmp_path, notes, out):
    base = tiny.save(tmp_path / "base", hidden_size=128, intermediate_size=256)
    result = sparsexpert.adapt(base, notes, out, bits=4, format=FORMAT, epochs=1, seq_len=32)
    config, name = assert_loads_in_transformers(out), "model.layers.1.mlp.down_proj.weight_"
    assert (config["ignore"], config["config_groups"]["group_0"]["targets"]) == (["lm_head"], ["Linear"])
    codes, scales, shape = (load_file(out / "model.safetensors")[name + part] for part in ("packed", "scale", "shape"))
    assert (codes.dtype, codes.shape, scales.shape, shape.tolist()) == (torch.int32, (128, 32), (128, 2), [128, 256])
    assert result.comparison and "vllm serve" in (out / "README.md").read_text()
    plain = sparsexpert.export(out, tmp_path / "plain", format="hf").out
    assert "quantization_config" not in (plain / "config.json").read_text() and tiny.kl(plain, out) < 1e-6
    blind, calibrated = (
        sparsexpert.export(base, tmp_path / str(n), format=FORMAT, bits=4, data=data).out
        for n, data in enumerate((None, notes))
    )
    assert tiny.kl(calibrated, base) < 0.8 * tiny.kl(blind, base)


def test_what_it_cannot_hold_or_read_is_refused(tmp_path, base, out):
    for model in (base, tiny.save(tmp_path / "gpt2", "gpt2")):
        with pytest.raises(SparsexpertError, match="widths 32 divides"):
            sparsexpert.export(model, out, format=FORMAT)
    sparsexpert.export(tiny.save(tmp_path / "fits", intermediate_size=64), out, format=FORMAT)
    (out / "config.json").write_text(
        (out / "config.json").read_text().replace('"symmetric": true', '"symmetric": false')
    )
    with pytest.raises(SparsexpertError, match="is quantised"):
        sparsexpert.inspect(out)
