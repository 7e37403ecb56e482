"""A MeQSum expert learns legal text, with the default replay and without it."""

import json

import numpy as np
from harness import SPARSEXPERT, Bench, header, measure, row
from summaries import COLUMNS, MODEL, split

from sparsexpert.evaluation.metrics import estimate, resampled

ROWS, LEGAL_TOKENS = 200, 2**15


def second_domain(bench):
    train, held_out = split(bench)
    test, log = bench.work / "meqsum-first-rows.jsonl", bench.work / "second_domain_eval.log"
    test.write_bytes(b"".join(held_out.read_bytes().splitlines(True)[:ROWS]))
    first = bench.run("meqsum", [*SPARSEXPERT, "adapt", MODEL, "--data", train, *COLUMNS, "--no-eval", "--out"])[0]
    legal = [*SPARSEXPERT, "adapt", first, "--data", bench.text("legal"), "--train-tokens", LEGAL_TOKENS, "--no-eval"]
    models = [first, bench.run("with_replay", [*legal, "--out"])[0]]
    models.append(bench.run("without_replay", [*legal, "--replay=0", "--out"])[0])
    command = [*SPARSEXPERT, "eval", *models, "--data", test, *COLUMNS, "--task=generation", "--max-new-tokens=48"]
    bench.once(log.stem, lambda: measure([*command, "--json"], log))
    result = json.loads(log.read_text().splitlines()[-1])
    scores = [bench.perplexity(model, "legal") for model in models]
    header("", "ROUGE-L", "Of the expert's", "Legal perplexity", "Of the gain without replay")
    rouge = [np.array(tasks[0]["rows"]) for tasks in result["tasks"]]
    for model, rows, score in zip(models, rouge, scores, strict=True):
        kept = estimate(resampled(lambda picks, rows=rows: rows[picks].sum() / rouge[0][picks].sum(), ROWS))
        gain = (scores[0] - score) / (scores[0] - scores[-1])
        row(
            model.name, 100 * rows.mean(), f"{kept.value:.1%} ({kept.low:.1%} to {kept.high:.1%})", score, f"{gain:.0%}"
        )


if __name__ == "__main__":
    Bench(__doc__, {"second_domain": second_domain}).main()
