"""What `export` and width pruning cost in perplexity. llama.cpp must be on the PATH."""

import json
import re
import subprocess

import torch
from harness import CALIBRATION, SMALL, SPARSEXPERT, Bench, header, measure, row
from protocol import WINDOW
from quality import score
from transformers import AutoModelForCausalLM, AutoTokenizer

CHUNKS = 24


def _export(bench, model, key, *options):
    return bench.run(key, [*SPARSEXPERT, "export", model, *options, "--out"])[0]


def _their_perplexity(bench, file):
    """llama.cpp scores the second halves of the first windows. Only its ratios carry over to our protocol."""

    def run():
        text, log = bench.work / "test.txt", bench.work / "perplexity.log"
        rows = bench.text("health", "test").read_bytes().splitlines()
        text.write_text("\n\n".join(json.loads(line)["text"] for line in rows))
        measure(
            [
                "llama-perplexity",
                "-m",
                file,
                "-f",
                text,
                "-c",
                WINDOW,
                "--chunks",
                CHUNKS,
                "-t",
                torch.get_num_threads(),
            ],
            log,
        )
        return float(re.search(r"PPL = ([\d.]+)", log.read_text())[1])

    return bench.once(f"perplexity_{file.parent.name}_{file.stem}", run)


def small(bench):
    """What rounding costs, and whether llama.cpp computes what transformers does."""
    sparse, _ = bench.prune("refit")
    whole = score(bench, sparse, "health")
    header("SmolLM2-135M at 50%: bits", "Perplexity", "Against 16 bits")
    for bits in (4, 8):
        data = ["--data", bench.text("health"), "--no-eval", *CALIBRATION]
        packed = _export(bench, sparse, f"small_{bits}", f"--bits={bits}", *data)
        value = score(bench, _export(bench, packed, f"small_{bits}_hf", "--format=hf"), "health")
        row(bits, value, f"{value / whole - 1:+.1%}")
    file = _export(bench, sparse, "small_Q8_0", "--format=gguf", "--bits=8") / "model.gguf"
    theirs, text = _their_perplexity(bench, file), bench.work / "test.txt"
    ids = AutoTokenizer.from_pretrained(sparse)(text.read_text(), verbose=False).input_ids
    printed = subprocess.run(["llama-tokenize", "-m", file, "-f", text, "--ids"], check=True, capture_output=True)
    model, rows = AutoModelForCausalLM.from_pretrained(sparse), torch.tensor(ids[: CHUNKS * WINDOW]).view(-1, 1, WINDOW)
    with torch.no_grad():
        losses = [model(r, labels=r.masked_fill(torch.arange(WINDOW) <= WINDOW // 2, -100)).loss for r in rows]
    header("The same tokens", "transformers", "llama.cpp Q8_0")
    row(f"{json.loads(printed.stdout) == ids} ({len(ids):,})", float(torch.stack(losses).mean().exp()), theirs)


def width(bench):
    dense, narrow = (score(bench, model, "health") for model in (SMALL, bench.prune("refit", sparsity="width:25%")[0]))
    header("SmolLM2-135M, health", "Dense", "width:25%", "Ratio")
    row("Perplexity", dense, narrow, f"{narrow / dense:.3f}")


if __name__ == "__main__":
    Bench(__doc__, {part.__name__: part for part in (small, width)}).main()
