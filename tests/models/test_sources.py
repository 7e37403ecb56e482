"""Adapters and quantised checkpoints as MODEL, against peft and transformers."""

import json
import shutil

import peft
import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file

import sparsexpert
from sparsexpert import SparsexpertError
from sparsexpert.models import locating

IDS = tiny.examples()[0].ids[None]


def adapter(base, folder, **options):
    model = peft.get_peft_model(tiny.stock(base), peft.LoraConfig(r=4, **{"target_modules": "all-linear"} | options))
    for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
        parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model.eval()


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"use_rslora": True, "rank_pattern": {"o_proj": 2}, "alpha_pattern": {"up_proj": 30}}),
        ("llama", {"target_modules": ["embed_tokens", "q_proj"], "modules_to_save": ["norm"]}),
        ("llama", {"trainable_token_indices": IDS[0, :3].tolist()}),
        ("qwen2", {"use_dora": True, "bias": "all", "modules_to_save": ["lm_head"]}),
        ("gpt2", {"fan_in_fan_out": True, "lora_bias": True}),
    ],
)
def test_an_adapter_is_merged_onto_the_base_that_it_names(tmp_path, family, options):
    expected = adapter(tiny.save(tmp_path / "base", family), tmp_path / "lora", **options)(IDS).logits
    torch.testing.assert_close(
        sparsexpert.load(tmp_path / "lora", dtype="float32")(IDS).logits, expected, atol=1e-4, rtol=1e-4
    )


def test_an_adapter_with_added_tokens_gives_a_whole_expert(base, notes, out, tmp_path):
    model, tokenizer = tiny.stock(base), tiny.tokenizer()
    tokenizer.add_tokens(["<dose>"])
    model.resize_token_embeddings(len(tokenizer))
    peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"])).save_pretrained(tmp_path / "lora")
    tokenizer.save_pretrained(tmp_path / "lora")
    sparsexpert.prune(tmp_path / "lora", notes, out, method="magnitude", no_eval=True)
    assert (
        torch.equal(tiny.stock(out).lm_head.weight, model.lm_head.weight)
        and "<dose>" in (out / "tokenizer.json").read_text()
    )
    with pytest.raises(SparsexpertError):
        sparsexpert.prune(tmp_path / "lora", notes, tmp_path / "lora", overwrite=True)


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_an_adapter_that_cannot_be_merged_is_refused(base, tmp_path):
    other = str(tiny.save(tmp_path / "other", hidden_size=16))
    for changes, message in [
        ({"base_model_name_or_path": None}, "names no base model"),
        ({"base_model_name_or_path": "./gone"}, "needs its base model"),
        ({"base_model_name_or_path": other}, "does not fit"),
        ({"init_lora_weights": "pissa"}, "pissa, which cannot be merged"),
        ({"peft_type": "IA3"}, "IA3, which cannot be merged"),
    ]:
        adapter(base, tmp_path / "lora")
        edit_json(tmp_path / "lora" / "adapter_config.json", **changes)
        with pytest.raises(SparsexpertError, match=message):
            sparsexpert.load(tmp_path / "lora")


def quantised(folder, family, config, change):
    """Save a model with the matrices that `change` returns parts for, and return their float64 values."""
    tensors, expected = load_file(tiny.save(folder, family, intermediate_size=64) / "model.safetensors"), {}
    for name in [name for name, tensor in tensors.items() if tensor.ndim > 1 and "proj" in name and "bias" not in name]:
        if found := change(tensors[name]):
            del tensors[name]
            tensors |= {name + suffix: part.contiguous() for suffix, part in found[0].items()}
            expected[name] = found[1]
    save_file(tensors, folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config=config)
    return expected


def fp8(suffix, block):
    def change(weight):
        rows, columns = (torch.arange(size) // min(step, size) for size, step in zip(weight.shape, block, strict=True))
        codes, scales = (weight * 100).to(torch.float8_e4m3fn), torch.rand(rows[-1] + 1, columns[-1] + 1) / 100
        return {"": codes, suffix: scales.squeeze()}, codes.double() * scales[rows[:, None], columns]

    return change


def mxfp4(weight):
    if weight.ndim == 3:
        codes, exponents = (
            torch.randint(16, (*weight.mT.shape[:2], weight.shape[1] // 32, 32)),
            torch.randint(119, 123, (1,)),
        )
        values = (
            torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes % 8] * (1 - 2 * (codes // 8)) * 2.0 ** (exponents - 127)
        )
        parts = {
            "_blocks": (codes[..., ::2] + 16 * codes[..., 1::2]).byte(),
            "_scales": exponents.byte().expand(codes.shape[:3]),
        }
        return parts, values.flatten(2).mT.double()
    return None


def nf4(weight):
    codes, table, nested = torch.randint(16, (weight.numel(),)), torch.linspace(-1, 1, 16), torch.rand(256)
    scales, outer = torch.randint(256, (weight.numel() // 64,)), torch.rand(weight.numel() // 512)
    state = {"blocksize": 64, "shape": weight.shape, "nested_blocksize": 8, "nested_offset": 0.1}
    parts = {"": (16 * codes[::2] + codes[1::2]).byte()[:, None], ".absmax": scales.byte(), ".quant_map": table}
    parts |= {".nested_absmax": outer, ".nested_quant_map": nested}
    parts[".quant_state.bitsandbytes__nf4"] = torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8)
    place = torch.arange(len(codes))
    return parts, (table[codes].double() * (nested[scales[place // 64]] * outer[place // 512] + 0.1)).view_as(weight)


@pytest.mark.parametrize(
    ("family", "config", "change"),
    [
        ("mixtral", {"quant_method": "fp8", "weight_block_size": [12, 20]}, fp8("_scale_inv", (12, 20))),
        ("llama", {"quant_method": "fp8", "activation_scheme": "static"}, fp8("_scale_inv", (999, 999))),
        ("llama", {"quant_method": "compressed-tensors", "format": "float-quantized"}, fp8("_scale", (1, 999))),
        ("gpt_oss", {"quant_method": "mxfp4"}, mxfp4),
        ("llama", {"quant_method": "bitsandbytes", "load_in_4bit": True}, nf4),
    ],
)
def test_a_quantised_checkpoint_is_dequantised(tmp_path, out, family, config, change):
    expected = quantised(tmp_path / "base", family, config, change)
    sparsexpert.export(tmp_path / "base", out, format="hf")
    found = load_file(out / "model.safetensors")
    torch.testing.assert_close({name: found[name].double() for name in expected}, expected, rtol=1e-6, atol=1e-9)
    assert expected and found.keys() == load_file(tiny.save(tmp_path / "plain", family) / "model.safetensors").keys()
    assert tiny.stock(out)(IDS).logits.isfinite().all()


def test_a_revision_reaches_the_hub_and_the_manifest(base, notes, out, tmp_path, monkeypatch):
    def download(name, revision, allow_patterns):
        assert (name, revision) == ("me/model", "v2")
        return shutil.copytree(base, tmp_path / "abc123")

    monkeypatch.setattr(locating, "snapshot_download", download)
    sparsexpert.prune("me/model", notes, out, revision="v2", method="magnitude", no_eval=True)
    assert json.loads((out / "sparsexpert.json").read_text())["base_revision"] == "abc123"
    with pytest.raises(SparsexpertError, match="is a folder"):
        sparsexpert.inspect(base, revision="v2")
