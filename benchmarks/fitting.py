"""Perplexity against bytes for `compress`, beside AutoRound and llama-quantize, which must be on the PATH."""

from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import peer_llama
import torch
from harness import CALIBRATION, HERE, MEDIUM, SMALL, SPARSEXPERT, Bench, header, row
from protocol import CALIBRATION_WINDOWS, WINDOW

import sparsexpert
from sparsexpert.compression import sizing
from sparsexpert.data.sources import as_sources
from sparsexpert.formats.writers import SaveRequest, write_packed_folder
from sparsexpert.hardware.devices import choose_dtype
from sparsexpert.methods import rate_distortion, tile_search
from sparsexpert.methods.base import diagonal
from sparsexpert.models.loading import ModelSource
from sparsexpert.models.zeros import sparsity
from sparsexpert.registry import Method, Need
from sparsexpert.runs.data_splits import DataInputs, load_splits
from sparsexpert.schemes.tile_kinds import TILE_KINDS
from sparsexpert.settings.groups import SplitOptions
from sparsexpert.storage.run_state import RunState

SIZES = 84, 66, 54, 44, 33
#: llama.cpp's type for the blocks, and for the embedding where rows are folded.
PEERS = ("IQ4_XS", None), ("Q3_K_M", "q4_k"), ("IQ3_XXS", "q4_k"), ("Q2_K_S", "iq3_s")
DOMAINS = "health", "legal", "wikitext2"
CPU = torch.device("cpu")


def _without_sparse_kinds():
    tables = tile_search._tables(CPU)
    dear = torch.tensor([1e9 * kind.has_bitmap for kind in TILE_KINDS]).repeat(16)
    return patch.object(tile_search, "_tables", lambda _: replace(tables, sparse_bits=tables.sparse_bits + dear))


def _diagonal_fisher():
    real = rate_distortion.sides
    return patch.object(rate_distortion, "sides", lambda w, h, g, *more: real(w, h, diagonal(g), *more))


ABLATIONS = {
    "without sparse kinds": _without_sparse_kinds,
    "with only the diagonal of G": _diagonal_fisher,
    "without tracking": lambda: patch.object(
        sizing, "TILES", Method(Need.HESSIAN | Need.FISHER, rate_distortion.fit_tiles)
    ),
}


def _scores(bench, folder, *domains):
    return [bench.perplexity(folder, name) for name in domains]


def fit(bench, megabytes, domain="health", model=SMALL, variant="", changed=nullcontext):
    """Take the steps of `compress`, with one pass for the statistics of all sizes. Returns a folder, MB and zeros."""
    prefix = f"{Path(model).name}_{domain}"
    out = bench.work / f"{prefix}_{megabytes}MB_{variant.replace(' ', '_')}".rstrip("_")

    def run():
        source, options = (
            ModelSource(model),
            SplitOptions(seq_len=WINDOW, calib_tokens=CALIBRATION_WINDOWS * WINDOW, no_eval=True),
        )
        examples = load_splits(source, DataInputs(as_sources(bench.text(domain))), options).calibration
        network, state = source.load(CPU, choose_dtype(None, CPU), offload=True), RunState.temporary(bench.work)
        statistics = sizing.calibrate_for_size(network, examples, RunState(bench.work / f"{prefix}_statistics"))
        with changed():
            packed, _ = sizing.compress_network(
                network, statistics, sizing.Compress(megabytes * 10**6, torch.bfloat16), state
            )
        out.mkdir(exist_ok=True)
        write_packed_folder(SaveRequest(out, network, source, packed=packed))
        sparsexpert.export(out, f"{out}_hf", format="hf", overwrite=True)
        return (out / "packed.safetensors").stat().st_size / 1e6, f"{sparsity(network):.0%}"

    return Path(f"{out}_hf"), *bench.once(out.name, run)


def peer(bench, kind, embedding, domains=("health",)):
    whole = bench.run("small_F16", [*SPARSEXPERT, "export", SMALL, "--format=gguf", "--out"])[0] / "model.gguf"
    name = "_".join(domains)
    importance, out = bench.work / f"importance_{name}.gguf", bench.work / f"llama_{kind}_{embedding}_{name}"
    if not importance.exists():
        peer_llama.importance_matrix(SMALL, whole, list(map(bench.text, domains)), importance)
    return out, bench.once(out.name, lambda: peer_llama.quantise(SMALL, whole, importance, kind, embedding, out) / 1e6)


def ours(bench):
    header("SmolLM2-135M", "MB", "Zeros", "Health", "C4")
    row("dense", "", "", *_scores(bench, SMALL, "health", "c4"))
    for size in SIZES:
        folder, *facts = fit(bench, size)
        row(f"--size {size}MB", *facts, *_scores(bench, folder, "health", "c4"))


def llama(bench):
    header("llama-quantize", "MB", "Health", "C4")
    for kind, embedding in PEERS:
        folder, size = peer(bench, kind, embedding)
        row(f"{kind}, {'folded' if embedding else 'as it comes'}", size, *_scores(bench, folder, "health", "c4"))


def timed(bench):
    """Whole commands. AutoRound leaves the embedding in 16 bits, and its blocks take 3.25 bits a weight."""
    header("", "Seconds", "Peak MiB", "Health")
    text, autoround = bench.text("health"), [bench.options.autoround, HERE / "peer_autoround.py"]
    compress = [*SPARSEXPERT, "compress", SMALL, "--data", text, "--size=54MB", "--no-eval", *CALIBRATION, "--out"]
    packed, cost = bench.run("compress", compress)
    runs = {
        "compress --size 54MB": (
            bench.run("unpacked", [*SPARSEXPERT, "export", packed, "--format=hf", "--out"])[0],
            cost,
        ),
        "AutoRound, 3 bits": bench.run("autoround", [*autoround, SMALL, text, 3]),
    }
    for name, (folder, cost) in runs.items():
        row(name, cost["seconds"], cost["peak_mib"], *_scores(bench, folder, "health"))


def store(bench):
    """Three domains from a store's statistics, beside llama.cpp with one importance matrix from all their text."""
    folder = bench.work / "store"
    for name in DOMAINS:
        options = {"model": SMALL, "seq_len": WINDOW, "calib_tokens": CALIBRATION_WINDOWS * WINDOW}
        bench.once(
            f"store_{name}",
            lambda n=name, o=options: len(sparsexpert.domains.add(folder, n, bench.text(n), **o).domains),
        )
    packed = bench.run("built", [*SPARSEXPERT, "domains", "build", folder, "--size=54MB", "--out"])[0]
    unpacked = bench.run("built_hf", [*SPARSEXPERT, "export", packed, "--format=hf", "--out"])[0]
    theirs, size = peer(bench, "IQ3_XXS", "q4_k", DOMAINS)
    header("", "MB", *DOMAINS)
    row("dense", "", *_scores(bench, SMALL, *DOMAINS))
    row("domains build", (packed / "packed.safetensors").stat().st_size / 1e6, *_scores(bench, unpacked, *DOMAINS))
    row("IQ3_XXS, folded", size, *_scores(bench, theirs, *DOMAINS))


def ablation(bench):
    header("--size 44MB", "MB", "Zeros", "Health")
    for name, changed in ABLATIONS.items():
        folder, *facts = fit(bench, 44, variant=name, changed=changed)
        row(name, *facts, *_scores(bench, folder, "health"))


def elsewhere(bench):
    """Text and a model on which no default was chosen."""
    header("", "MB", "Zeros", "Dense", "Ours")
    for model, domain, size in ((SMALL, "legal", 44), (MEDIUM, "health", 110)):
        folder, *facts = fit(bench, size, domain, model)
        row(f"{Path(model).name}, {domain}", *facts, *_scores(bench, model, domain), *_scores(bench, folder, domain))


if __name__ == "__main__":
    Bench(__doc__, {part.__name__: part for part in (ours, llama, timed, ablation, elsewhere, store)}).main()
