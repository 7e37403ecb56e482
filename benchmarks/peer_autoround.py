"""Quantise with AutoRound, in its own environment, and save the rounded weights as an ordinary model.

Usage: peer_autoround.py MODEL TEXT.jsonl BITS OUT
"""

import sys
from pathlib import Path

import torch
from auto_round import AutoRound
from protocol import CALIBRATION_WINDOWS, WINDOW, windows
from transformers import AutoModelForCausalLM, AutoTokenizer


def main(name, text, bits, out):
    fast = torch.cpu._is_avx512_bf16_supported()  # the type that `compress` computes in
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16 if fast else torch.float32)
    rows = list(windows(tokenizer, Path(text), CALIBRATION_WINDOWS).split(1))
    data = {"dataset": rows, "nsamples": len(rows), "seqlen": WINDOW, "batch_size": 4, "iters": 200}
    rounder = AutoRound(model, tokenizer, bits=int(bits), group_size=64, amp=fast, device_map="cpu", **data)
    rounder.quantize()[0].save_pretrained(out)
    tokenizer.save_pretrained(out)


if __name__ == "__main__":
    main(*sys.argv[1:])
