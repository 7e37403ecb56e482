"""Speed, memory and perplexity of packed models beside llama.cpp, which must be on the PATH, compiled for this CPU."""

import json
import re
import time
from contextlib import nullcontext
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median
from unittest.mock import patch

import peer_llama
import torch
from clients import CLIENTS, served
from harness import LARGE, SMALL, SPARSEXPERT, Bench, header, measure, row
from protocol import SCORED_WINDOWS, WINDOW, windows
from transformers import AutoTokenizer

import sparsexpert
from sparsexpert.runtime.drafts import PromptLookup

PROMPT, DECODED, ROUNDS, DRAFTED_ROWS = 512, 32, 3, 8
THREADS = torch.get_num_threads()
#: llama.cpp is timed both ways, since on a CPU flash attention can speed up its prefill and slow down its decoding.
FLASH_ATTENTION = "on", "off"
#: Each model's bits, its calibration tokens, and llama.cpp's types.
MODELS = {
    "small": (f"{SMALL}-Instruct", (3.5,), 8192, ("Q4_K_M", "Q2_K")),
    "large": (LARGE, (2.5, 3.5, 3.6), 16384, ("Q4_K_M", "IQ3_M", "IQ2_XS", "TQ2_0")),
}


def _packed(bench, size):
    model, bits, tokens, _ = MODELS[size]
    options = ["--data", bench.text("health"), "--no-eval", "--seq-len", WINDOW, "--calib-tokens", tokens]
    command = [*SPARSEXPERT, "compress", model, *options]
    return {b: bench.run(f"{Path(model).name}_at_{b}", [*command, f"--size={b}bits", "--out"])[0] for b in bits}


def _peers(bench, size):
    model, *_, kinds = MODELS[size]
    whole, importance = peer_llama.prepare(bench, model)
    folders = {kind: bench.work / f"{Path(model).name}_as_{kind}" for kind in kinds}
    for kind, out in folders.items():
        bench.once(out.name, partial(peer_llama.quantise_as_it_comes, whole, importance, kind, out))
    return folders


def _prompts(bench, size, count, tokens):
    tokenizer = AutoTokenizer.from_pretrained(MODELS[size][0])
    return tokenizer.batch_decode(
        windows(tokenizer, bench.text("health", "test"), 2 * count).view(count, -1)[:, :tokens]
    )


def _our_speed(bench, folder):
    log, lengths = bench.work / "speed.log", ["--prompt-tokens", PROMPT, "--max-new-tokens", DECODED]
    measure([*SPARSEXPERT, "speed", folder, "--alone", "--repeats=1", *lengths, "--json"], log)
    found = json.loads(log.read_text().splitlines()[-1])["models"][0]
    return found["prefill"], found["decoding"]


def _their_speed(bench, folder, flash):
    log, speeds = bench.work / "speed.log", []
    command = ["llama-bench", "-m", folder / "model.gguf", "-t", THREADS, "-fa", flash, "-r", 1, "-o", "jsonl"]
    for test in (["-p", PROMPT, "-n", 0], ["-p", 0, "-n", DECODED, "-d", PROMPT]):
        measure([*command, *test], log)
        speeds.append(float(re.search(r'"avg_ts": ([\d.]+)', log.read_text())[1]))
    return speeds


def _on_tiles(bench, folder):
    """The protocol's perplexity with the packed products, whose activations have 8 bits."""
    model, tokenizer = sparsexpert.load(folder, device="cpu", dtype="float32"), AutoTokenizer.from_pretrained(folder)
    rows = windows(tokenizer, bench.text("health", "test"), SCORED_WINDOWS).split(1)
    return torch.stack([model(ids, labels=ids).loss for ids in rows]).mean().exp().item()


def quality(size, bench):
    header("", "MB", "Health", "With 8-bit activations")
    row("dense", "", bench.perplexity(MODELS[size][0]), "")
    for bits, folder in _packed(bench, size).items():
        scores = (
            bench.perplexity(bench.unpacked(folder)),
            bench.once(f"{folder.name}_on_tiles", partial(_on_tiles, bench, folder)),
        )
        row(f"{bits} bits", (folder / "packed.safetensors").stat().st_size / 1e6, *(f"{score:.3f}" for score in scores))
    for kind, folder in _peers(bench, size).items():
        row(kind, (folder / "model.gguf").stat().st_size / 1e6, bench.perplexity(bench.unpacked(folder)), "")


def speed(size, bench):
    """The models take turns, so that a busy minute slows them alike."""
    runs = {f"{bits} bits": partial(_our_speed, bench, folder) for bits, folder in _packed(bench, size).items()}
    for (kind, folder), flash in product(_peers(bench, size).items(), FLASH_ATTENTION):
        runs[f"{kind}, flash attention {flash}"] = partial(_their_speed, bench, folder, flash)
    rounds = [[run() for run in runs.values()] for _ in range(ROUNDS)]
    header("Tokens a second", "Prefill", "Decoding")
    for name, found in zip(runs, zip(*rounds, strict=True), strict=True):
        row(name, *map(median, zip(*found, strict=True)))
    header("generate", "Seconds to the first token", f"Peak MiB with {PROMPT} tokens")
    for bits, folder in _packed(bench, size).items():
        command, log = (
            [*SPARSEXPERT, "generate", folder, "--raw", "--max-new-tokens=1", "--prompt"],
            bench.work / "speed.log",
        )
        seconds = median(measure([*command, "The dose"], log)["seconds"] for _ in range(ROUNDS))
        row(f"{bits} bits", seconds, measure([*command, *_prompts(bench, size, 1, PROMPT)], log)["peak_mib"])


def serve(size, bench):
    prompts = _prompts(bench, size, 2 * CLIENTS, 64)
    commands = {
        f"{bits} bits": [*SPARSEXPERT, "serve", folder, "--name=bench"] for bits, folder in _packed(bench, size).items()
    }
    file = _peers(bench, size)["Q4_K_M"] / "model.gguf"
    theirs = ["llama-server", "-m", file, "-t", THREADS, "-np", CLIENTS, "-c", CLIENTS * PROMPT]
    for flash, cache in product(FLASH_ATTENTION, ("--kv-unified", "--no-kv-unified")):
        commands[f"Q4_K_M, flash attention {flash}, {cache}"] = [*theirs, "-fa", flash, cache]
    header(f"{CLIENTS} clients", "Tokens", "Tokens a second", "Resident MiB")
    for name, command in commands.items():
        found = served([*command, "--port"], prompts)
        row(name, found.tokens, found.tokens / found.seconds, found.resident_mib)


def _decoding(folder, prompt, drafts, **options):
    """Return the answer, and the seconds from its first piece to its last."""
    times = []
    with nullcontext() if drafts else patch.object(PromptLookup, "draft", lambda *_: []):
        answer = sparsexpert.generate(
            folder, prompt, max_new_tokens=96, on_text=lambda _: times.append(time.perf_counter()), **options
        )
    return answer.text, times[-1] - times[0]


def drafts(size, bench):
    def texts(file, column):
        return [
            json.loads(line)[column][:1500]
            for line in (bench.options.data / file).read_bytes().splitlines()[:DRAFTED_ROWS]
        ]

    cases = {
        "BillSum": (
            [f"{text}\n\nSummary of this bill:" for text in texts("tasks/billsum/us_test_64.jsonl", "text")],
            {},
        ),
        "MeQSum": ([f"{text}\n\nSummary of this question:" for text in texts("tasks/meqsum/meqsum.jsonl", "CHQ")], {}),
        "C4, sampled": (
            [text[:300] for text in texts("text/c4-test.jsonl", "text")],
            {"temperature": 1.0, "raw": True},
        ),
    }
    folder = [*_packed(bench, size).values()][-1]
    header("Drafts", "Decoding, over that without them", "The same answers")
    for name, (prompts, options) in cases.items():
        pairs = [[_decoding(folder, prompt, on, **options) for on in (False, True)] for prompt in prompts]
        (plain, slow), (drafted, fast) = (zip(*side, strict=True) for side in zip(*pairs, strict=True))
        row(name, sum(slow) / sum(fast), plain == drafted)


if __name__ == "__main__":
    parts = {
        f"{part.__name__}-{size}": partial(part, size) for size in MODELS for part in (quality, speed, serve, drafts)
    }
    Bench(__doc__, parts).main()
