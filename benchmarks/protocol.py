"""The benchmarks' protocol, in stock transformers alone, so that no score depends on the code under test.

A file's documents are joined by a blank line and cut into windows of 256 tokens. 64 evenly spaced windows calibrate,
and 32 are scored, in bfloat16.
"""

import json

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

WINDOW, CALIBRATION_WINDOWS, SCORED_WINDOWS = 256, 64, 32


def windows(tokenizer, path, count):
    documents = [json.loads(line)["text"] for line in path.read_bytes().splitlines()]
    stream = tokenizer("\n\n".join(documents), return_tensors="pt", verbose=False).input_ids[0]
    every = stream.unfold(0, WINDOW, WINDOW)
    return every[torch.linspace(0, len(every) - 1, min(count, len(every))).long()]


@torch.no_grad()
def perplexities(name, paths, dtype="bfloat16"):
    """Return a model's perplexity on each file."""
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    scores = []
    for path in paths:
        rows = windows(tokenizer, path, SCORED_WINDOWS)
        total = sum(len(batch) * model(batch, labels=batch).loss for batch in rows.split(4))
        scores.append((total / len(rows)).exp().item())
    return scores
