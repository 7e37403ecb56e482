import subprocess
import sys

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM, pipeline

import sparsexpert
from sparsexpert import SparsexpertError
from sparsexpert.runtime.fused import FusedForward
from sparsexpert.runtime.layers import PackedLinear

IDS = tiny.examples()[0].ids[None]


def packed(folder, family="llama"):
    return sparsexpert.export(tiny.save(folder / "base", family), folder / "packed", bits=8).out


@pytest.mark.parametrize("family", ["llama", "qwen2", "gemma3", "gpt2", "opt_post_norm"])
def test_from_pretrained_gives_what_load_does(tmp_path, family):
    model, report = AutoModelForCausalLM.from_pretrained(packed(tmp_path, family), output_loading_info=True)
    assert isinstance(model.get_output_embeddings(), PackedLinear) and not any(report.values())
    assert torch.equal(model(IDS).logits, sparsexpert.load(tmp_path / "packed", dtype="float32")(IDS).logits)


def test_pipeline_and_lm_eval_take_it_and_a_damaged_file_is_refused(tmp_path):
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    generator = pipeline("text-generation", str(folder := packed(tmp_path)))
    found = generator("the dose", max_new_tokens=5, do_sample=False, return_full_text=False)[0]["generated_text"]
    assert found == sparsexpert.generate(folder, "the dose", max_new_tokens=5, dtype="float32").text
    assert isinstance(generator.model.model.forward, FusedForward)
    question = [Instance("loglikelihood", {}, ("the dose", " of blood"), 0)]
    ours, dense = (HFLM(str(path), device="cpu").loglikelihood(question)[0][0] for path in (folder, tmp_path / "base"))
    assert ours == pytest.approx(dense, rel=0.01) and ours != dense
    content = bytearray((folder / "packed.safetensors").read_bytes())
    content[-100] ^= 1
    (folder / "packed.safetensors").write_bytes(content)
    with pytest.raises(SparsexpertError, match="damaged"):
        AutoModelForCausalLM.from_pretrained(folder)


def test_the_import_registers_it_without_importing_torch():
    code = """import sys, sparsexpert
assert not {"torch", "transformers"} & sys.modules.keys()
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING
assert "sparsexpert" in AUTO_QUANTIZER_MAPPING"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_without_the_quantiser_loading_fails(tmp_path, monkeypatch):
    from transformers.quantizers import auto

    monkeypatch.delitem(auto.AUTO_QUANTIZATION_CONFIG_MAPPING, "sparsexpert")
    monkeypatch.delitem(auto.AUTO_QUANTIZER_MAPPING, "sparsexpert")
    with pytest.raises(OSError, match="no file named"):
        AutoModelForCausalLM.from_pretrained(packed(tmp_path))
