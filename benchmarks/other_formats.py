"""GGUF and compressed-tensors from our solver, beside their own tools, on health text."""

import re
import subprocess
from functools import partial
from pathlib import Path

import peer_llama
import torch
from harness import CALIBRATION, HERE, LARGE, SMALL, SPARSEXPERT, Bench, header, row
from protocol import SCORED_WINDOWS, WINDOW, windows
from transformers import AutoTokenizer

#: For each model: the types whose sizes we take, and further ones that may be better at no greater size.
TYPES = {
    SMALL: (("IQ4_XS", "Q4_K_M"), ("IQ4_NL", "Q4_K_S", "Q5_0")),
    LARGE: (("Q3_K_M",), ("IQ3_M",)),
}


def _ours(bench, model, *options):
    """Return the folder, and the perplexity of its dequantised weights."""
    key = "_".join([Path(model).name, *(option.partition("=")[2] for option in options)])
    command = [*SPARSEXPERT, "compress", model, "--data", bench.text("health"), "--no-eval", *CALIBRATION, *options]
    folder, cost = bench.run(key, [*command, "--out"])
    return folder, bench.perplexity(bench.unpacked(folder)), cost["seconds"]


def _in_llama_cpp(bench, model, file):
    """llama.cpp scores the second half of each window, so this figure can be compared only with its like."""
    tokenizer, text = AutoTokenizer.from_pretrained(model), bench.work / "health-test.txt"
    text.write_text(tokenizer.decode(windows(tokenizer, bench.text("health", "test"), SCORED_WINDOWS).flatten()))
    done = subprocess.run(
        ["llama-perplexity", "-m", file, "-f", text, "-c", str(WINDOW), "-t", str(torch.get_num_threads())],
        capture_output=True,
        text=True,
    )
    return float(re.findall(r"\[\d+\]([\d.]+)", done.stdout + done.stderr)[-1])


def gguf(model, bench):
    name, (matched, others), peers = Path(model).name, TYPES[model], {}
    whole, importance = peer_llama.prepare(bench, model)

    def own(file):
        return bench.once(f"{file.parent.name}_in_llama", lambda: _in_llama_cpp(bench, model, file))

    header(name, "MB", "Health", "Of the best peer's loss", "In llama.cpp", "Seconds")
    row("F16", whole.stat().st_size / 1e6, dense := bench.perplexity(model), "", own(whole), "")
    for kind in (*matched, *others):
        out = bench.work / f"{name}_llama_{kind}"
        bench.once(out.name, partial(peer_llama.quantise, model, whole, importance, kind, None, out))
        peers[kind] = (out / "quantised.gguf").stat().st_size, bench.perplexity(out)
        row(kind, peers[kind][0] / 1e6, peers[kind][1], "", "", "")
    for size in (peers[kind][0] for kind in matched):
        asked = f"{size // 10**6}MB" if model == LARGE else f"{size}B"
        folder, score, seconds = _ours(bench, model, "--format=gguf", f"--size={asked}")
        file, best = folder / "model.gguf", min(found for bytes_, found in peers.values() if bytes_ <= size)
        row("ours", file.stat().st_size / 1e6, score, (score - dense) / (best - dense), own(file), seconds)


def integers(bench):
    """Four bits in symmetric groups of 64, with the embedding in 16 bits."""
    header("compressed-tensors", "Health", "Seconds")
    row("dense", bench.perplexity(SMALL), "")
    row("ours", *_ours(bench, SMALL, "--format=compressed-tensors", "--bits=4")[1:])
    autoround = [bench.options.autoround, HERE / "peer_autoround.py", SMALL, bench.text("health"), 4]
    gptq = [bench.options.gptq, HERE / "peer_prune.py", SMALL, bench.text("health"), "gptq", 4]
    for name, command in {"GPTQ": gptq, "AutoRound": autoround}.items():
        folder, cost = bench.run(f"{name.lower()}_4", command)
        row(name, bench.perplexity(folder), cost["seconds"])


if __name__ == "__main__":
    Bench(__doc__, {"gguf": partial(gguf, SMALL), "integers": integers, "gguf-large": partial(gguf, LARGE)}).main()
