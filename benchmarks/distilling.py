"""What training after compression gains on health text: `--distill-tokens` and `adapt --size`. Each part is one run."""

import json
from functools import partial

from harness import CALIBRATION, SMALL, SPARSEXPERT, Bench, header, row
from protocol import perplexities

TOKENS = 131072
TRAINING = ["--train-tokens", 36864, "--batch-size", 4]


def distilled(verb, option, bench):
    key = f"distilled_{option}".replace(":", "_")
    command = [*SPARSEXPERT, verb, SMALL, "--data", bench.text("health"), f"--{option}", "--no-eval", *CALIBRATION]
    folder, cost = bench.run(key, [*command, "--distill-tokens", TOKENS, "--out"])
    plain = bench.run(f"{key}_hf", [*SPARSEXPERT, "export", folder, "--format=hf", "--out"])[0]
    header(verb, "Health", "C4", "Seconds", "Peak MiB")
    scores = perplexities(plain, [bench.text(name, "test") for name in ("health", "c4")], "float32")
    row(option, *scores, cost["seconds"], cost["peak_mib"])


def adapted(size, bench):
    """The dense LoRA is never saved, so both scores are the closing table's."""
    data = ["--data", bench.text("health"), "--eval-data", bench.text("health", "test")]
    command = [*SPARSEXPERT, "adapt", SMALL, *data, "--size", size, *CALIBRATION, *TRAINING, "--out"]
    folder, cost = bench.run(f"adapted_{size}", command)
    scores = json.loads((folder / "sparsexpert.json").read_text())["comparison"]["scores"]
    base, dense, ours = (score["perplexity"] for score in scores)
    header("adapt", "Base", "Dense LoRA", "Ours", "Ratio", "Seconds", "Peak MiB")
    row(size, base, dense, ours, f"{ours / dense:.3f}", cost["seconds"], cost["peak_mib"])


PARTS = {f"prune-{to}": partial(distilled, "prune", f"sparsity={to}") for to in ("0.5", "2:4", "width:0.25")}
PARTS |= {f"compress-{size}": partial(distilled, "compress", f"size={size}") for size in ("44MB", "33MB")}
PARTS |= {f"adapt-{size}": partial(adapted, size) for size in ("54MB", "44MB")}

if __name__ == "__main__":
    Bench(__doc__, PARTS).main()
