"""`compress`, decoding and refit on a random model of a real shape. Nothing is downloaded."""

import argparse
import gc
import shutil
import tempfile
import time
from pathlib import Path
from statistics import median

import torch
from harness import header, row
from shapes import SHAPES, random_model, random_rows

import sparsexpert
from sparsexpert.hardware.devices import choose_device
from sparsexpert.hardware.memory import measured
from sparsexpert.runs.publishing import weight_bytes
from sparsexpert.runtime.batching import BatchedModel
from sparsexpert.runtime.context import Context

PROMPT, NEW_TOKENS, ROUNDS, BATCHES = 512, 64, 3, (1, 4, 16)


def speeds(batched, sequences):
    """Return the tokens a second of a prefill, and of greedy decoding with the choice made on the host."""
    contexts = [Context(list(range(first, first + PROMPT))) for first in range(sequences)]
    started = time.perf_counter()
    logits = [batched.prefill(context, PROMPT) for context in contexts]
    prefilled = time.perf_counter()
    for _ in range(NEW_TOKENS):
        for context, own in zip(contexts, logits, strict=True):
            context.tokens.append(int(own.argmax()))
        logits = batched.decode(contexts)
    return sequences * PROMPT / (prefilled - started), sequences * NEW_TOKENS / (time.perf_counter() - prefilled)


def median_speeds(batched, sequences):
    speeds(batched, sequences)  # compiles the kernels, and captures the graph
    return [median(found) for found in zip(*(speeds(batched, sequences) for _ in range(ROUNDS)), strict=True)]


def decoding(dense, packed):
    sizes = [f"{count} at once" for count in BATCHES]
    header("Tokens/s", "File, GB", "On the GPU, GB", "Prefill", *sizes, "Against dense")
    baseline = None
    for name, folder, graph in [
        ("dense", dense, True),
        ("2.5 bits", packed, True),
        ("dense, without the graph", dense, False),
    ]:
        gc.collect()
        before = torch.cuda.memory_allocated(device)
        batched = BatchedModel(sparsexpert.load(folder, device=options.device), graph)
        held, size = torch.cuda.memory_allocated(device) - before, weight_bytes(folder)
        (prefill, one), *more = (median_speeds(batched, count) for count in BATCHES[: None if graph else 1])
        baseline, rates = baseline or one, [round(rate) for _, rate in more] or [""] * len(BATCHES[1:])
        row(name, size / 1e9, held / 1e9, round(prefill), round(one), *rates, one / baseline)
        del batched


def timed(name, verb, out, **settings):
    with measured(device) as cost:
        verb(model, text, out, no_eval=True, seq_len=2048, device=options.device, **settings)
    row(name, round(cost.seconds), cost.peak_bytes / 1e9)
    return out


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--shape", choices=list(SHAPES), default="7B")
parser.add_argument("--blocks", type=int, help="default: the shape's own")
parser.add_argument("--refit", action="store_true", help="also prune to 50%%, on 128 x 2,048 tokens")
parser.add_argument("--device", default="cuda")
parser.add_argument("--work", type=Path, default=Path("build"), help="the 7B shape needs about 50 GB here")
options = parser.parse_args()
device = choose_device(options.device)
options.work.mkdir(parents=True, exist_ok=True)
with tempfile.TemporaryDirectory(dir=options.work) as folder:
    work = Path(folder)
    model, text = random_model(work, options.shape, options.blocks), random_rows(work, 1280)
    blocks = options.blocks or SHAPES[options.shape][4]
    header(f"{options.shape} shape, {blocks} blocks, {torch.cuda.get_device_name(device)}", "Seconds", "Peak GB")
    if options.refit:
        shutil.rmtree(timed("refit", sparsexpert.prune, work / "sparse", calib_tokens=128 * 2048))
    small = timed("compress to 2.5 bits", sparsexpert.compress, work / "small", size="2.5bits")
    print()
    decoding(model, small)
