"""`compress` at 3.5 bits with its defaults on models of other families, beside llama-quantize."""

from functools import partial
from pathlib import Path

import peer_llama
from harness import MEDIUM, SPARSEXPERT, Bench, header, row

#: Each model, and the embedding's type if its widths need rows folded (see `peer_llama`).
MODELS = {"EleutherAI/pythia-160m": None, "openai-community/gpt2": None, f"{MEDIUM}-Instruct": "q4_k"}
TYPES = "IQ3_XXS", "IQ3_S", "Q3_K_M"


def compare(model, embedding, bench):
    name, text = Path(model).name, bench.text("health")
    header(name, "MB", "Health")
    row("dense", "", bench.perplexity(model))
    command = [*SPARSEXPERT, "compress", model, "--data", text, "--size=3.5bits", "--no-eval", "--out"]
    packed = bench.run(f"{name}_3.5bits", command)[0]
    row("ours", (packed / "packed.safetensors").stat().st_size / 1e6, bench.perplexity(bench.unpacked(packed)))
    whole, importance = peer_llama.prepare(bench, model)
    for kind in TYPES:
        out = bench.work / f"{name}_llama_{kind}"
        if embedding:
            size = bench.once(out.name, partial(peer_llama.quantise, model, whole, importance, kind, embedding, out))
        else:
            size = bench.once(out.name, partial(peer_llama.quantise_as_it_comes, whole, importance, kind, out))
            out = bench.unpacked(out)
        row(kind, size / 1e6, bench.perplexity(out))


if __name__ == "__main__":
    Bench(__doc__, {Path(name).name: partial(compare, name, kind) for name, kind in MODELS.items()}).main()
