"""GGUF and compressed-tensors from our solver, beside their own tools, on health text."""

import re
import subprocess
from functools import partial
from pathlib import Path

import peer_llama
import torch
from harness import CALIBRATION, HERE, LARGE, SMALL, SPARSEXPERT, Bench, header, row
from protocol import SCORED_WINDOWS, WINDOW, windows
from transformers import AutoModelForCausalLM, AutoTokenizer

#: For each model: the types whose sizes we take, and further ones that may be better at no greater size.
TYPES = {
    SMALL: (("IQ4_XS", "Q4_K_M"), ("IQ4_NL", "Q4_K_S", "Q5_0")),
    LARGE: (("Q3_K_M",), ("IQ3_M",)),
}
CHUNKS = 8


def _ours(bench, model, *options):
    """Return the folder, and the perplexity of its dequantised weights."""
    key = "_".join([Path(model).name, *(option.partition("=")[2] for option in options)])
    command = [*SPARSEXPERT, "compress", model, "--data", bench.text("health"), "--no-eval", *CALIBRATION, *options]
    folder, cost = bench.run(key, [*command, "--out"])
    return folder, bench.perplexity(bench.unpacked(folder)), cost["seconds"]


def _in_both(bench, model, folder):
    """Return the perplexity in llama.cpp and in transformers under llama.cpp's protocol: each window's second half."""
    tokenizer, text = AutoTokenizer.from_pretrained(model), bench.work / "health-test.txt"
    text.write_text(tokenizer.decode(windows(tokenizer, bench.text("health", "test"), SCORED_WINDOWS).flatten()))
    options = ["-c", WINDOW, "--chunks", CHUNKS, "-t", torch.get_num_threads()]
    command = ["llama-perplexity", "-m", folder / "model.gguf", "-f", text, *map(str, options)]
    done = subprocess.run(command, capture_output=True, text=True)
    rows = torch.tensor(tokenizer(text.read_text(), verbose=False).input_ids[: CHUNKS * WINDOW]).view(-1, WINDOW)
    stock = AutoModelForCausalLM.from_pretrained(bench.unpacked(folder), dtype="float32").requires_grad_(False)
    loss = stock(rows, labels=rows.masked_fill(torch.arange(WINDOW) <= WINDOW // 2, -100)).loss
    return float(re.findall(r"\[\d+\]([\d.]+)", done.stdout + done.stderr)[-1]), loss.exp().item()


def gguf(model, bench):
    name, (matched, others), peers = Path(model).name, TYPES[model], {}
    whole, importance = peer_llama.prepare(bench, model)

    header(name, "MB", "Health", "Of the best peer's loss", "llama.cpp against transformers", "Seconds")
    row("F16", whole.stat().st_size / 1e6, dense := bench.perplexity(model), "", "", "")
    for kind in (*matched, *others):
        out = bench.work / f"{name}_llama_{kind}"
        bench.once(out.name, partial(peer_llama.quantise, model, whole, importance, kind, None, out))
        peers[kind] = (out / "quantised.gguf").stat().st_size, bench.perplexity(out)
        row(kind, peers[kind][0] / 1e6, peers[kind][1], "", "", "")
    for size in (peers[kind][0] for kind in matched):
        asked = f"{size // 10**6}MB" if model == LARGE else f"{size}B"
        folder, score, seconds = _ours(bench, model, "--format=gguf", f"--size={asked}")
        file, best = folder / "model.gguf", min(found for bytes_, found in peers.values() if bytes_ <= size)
        theirs, stock = bench.once(f"{folder.name}_in_both", partial(_in_both, bench, model, folder))
        row(
            "ours",
            file.stat().st_size / 1e6,
            score,
            (score - dense) / (best - dense),
            f"{theirs:.3f}, {stock:.3f}",
            seconds,
        )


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
