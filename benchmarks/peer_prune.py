"""Prune or quantise with llm-compressor, in its own environment. It imports nothing of sparsexpert.

Usage: peer_prune.py MODEL TEXT.jsonl wanda|sparsegpt SPARSITY OUT, or gptq BITS in their place
"""

import sys
from pathlib import Path

import torch
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers import pruning, quantization
from protocol import CALIBRATION_WINDOWS, WINDOW, windows
from transformers import AutoModelForCausalLM, AutoTokenizer


def main(name, text, method, sparsity, out):
    tokenizer = AutoTokenizer.from_pretrained(name)
    fast = torch.cpu._is_avx512_bf16_supported()  # the type that sparsexpert computes in
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16 if fast else torch.float32)
    rows = windows(tokenizer, Path(text), CALIBRATION_WINDOWS)
    pattern = {"sparsity": 0.5, "mask_structure": sparsity} if ":" in sparsity else {"sparsity": float(sparsity)}
    names = {"wanda": "WandaPruningModifier", "sparsegpt": "SparseGPTModifier", "gptq": "GPTQModifier"}
    modifier = getattr(quantization if method == "gptq" else pruning, names[method])
    if method == "gptq":
        weights = {"num_bits": int(sparsity), "type": "int", "symmetric": True, "strategy": "group", "group_size": 64}
        pattern = {"config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}}}
    oneshot(
        model=model,
        processor=tokenizer,
        dataset=Dataset.from_dict({"input_ids": rows.tolist(), "attention_mask": torch.ones_like(rows).tolist()}),
        recipe=modifier(targets=["Linear"], ignore=["re:.*lm_head"], **pattern),
        max_seq_length=WINDOW,
        num_calibration_samples=len(rows),
    )
    model.save_pretrained(out, save_compressed=method == "gptq")
    tokenizer.save_pretrained(out)


if __name__ == "__main__":
    main(*sys.argv[1:])
