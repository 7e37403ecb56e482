"""The experiments of the EfficientXpert paper, at a budget that fits two cores."""

import itertools
import json
import sys
from statistics import fmean

from harness import SMALL, SPARSEXPERT, Bench, header, measure, row

EPOCHS, TRAIN_TOKENS, ROWS, WINDOW = 2, 40000, 300, 640
#: Tasks that a model of this size can learn within the budget.
TASKS = {"health": ("PubMedQA-conclusions", "MeQSum"), "legal": ("ContractNLI-short", "BillSum")}


def _percent(estimate):
    return (
        "{:.1f} ({:.0f} to {:.0f})".format(*(100 * estimate[key] for key in ("value", "low", "high")))
        if estimate
        else ""
    )


def _entries(bench, name, recipe, *sparsities):
    """Rows that an earlier call has measured, the base model's and the dense LoRA's, are kept by --resume."""
    out = bench.work / f"suite_{name}"
    command = [*SPARSEXPERT, "compare", SMALL, "--suite", name, "--data-dir", bench.options.data / "tasks", "--resume"]
    command += [*(f"--suite-task={task}" for task in TASKS[name]), *(f"--sparsity={zeros}" for zeros in sparsities)]
    command += ["--recipe", recipe, "--train-tokens", TRAIN_TOKENS, "--calib-tokens=8192", "--seq-len", WINDOW]
    command += ["--batch-size=4", "--max-rows", ROWS, "--eval-tokens=4096", "--epochs", EPOCHS, "--out", out]
    measure(command, out.with_suffix(".log"))
    return json.loads((out / "compare.json").read_text())["entries"]


def _suite(bench, name):
    entries = _entries(bench, name, "refit", 0.4, 0.5) + _entries(bench, name, "efficientxpert", 0.4)[2:]
    tasks = entries[0]["tasks"]
    header("Model", "Zeros", *(task["task"] for task in tasks), "Relative", "Perplexity", "Entropy")
    row(
        "majority class",
        "",
        *(f"{100 * task['majority']:.1f}" if task["majority"] else "" for task in tasks),
        *[""] * 3,
    )
    for entry in entries:
        scores = [_percent(next(iter(task["metrics"].values()))) for task in entry["tasks"]]
        relative = _percent((entry["relative"] or {}).get("learnt_tasks"))
        entropy = [step["entropy"] for step in entry["log"] if "entropy" in step and step["epoch"] >= EPOCHS - 1]
        last = fmean(entropy) if entropy else ""
        row(entry["name"], entry["sparsity"] or "", *scores, relative, entry["score"]["perplexity"], last)
    print("\nNot learnt by the dense LoRA:", ", ".join(entries[1]["relative"]["left_out"]) or "none")


def health(bench):
    _suite(bench, "health")


def legal(bench):
    _suite(bench, "legal")


def _write_pairs(file, pairs):
    rows = ({"prompt": pair.prompt, "completion": pair.completion, "options": pair.options} for pair in pairs)
    file.write_text("".join(json.dumps(entry) + "\n" for entry in rows))
    return file


def _load(bench, name):
    from sparsexpert.data.suites import load_suite

    return load_suite(name, bench.options.data / "tasks", WINDOW)


def subspaces(bench):
    """One dense LoRA for each of four tasks: a choice and a summary in each domain."""
    experts = []
    for source in itertools.chain(*(_load(bench, name).training for name in ("health", "legal"))):
        if source.name in ("PubMedQA", "MeQSum", "CaseHOLD", "BillSum"):
            data = _write_pairs(bench.work / f"{source.name}.jsonl", source.content)
            command = [*SPARSEXPERT, "adapt", SMALL, "--data", data, "--recipe=dense", "--epochs=1", "--batch-size=2"]
            experts.append(bench.run(source.name, [*command, "--train-tokens=12000", "--no-eval", "--out"])[0])
    out, _ = bench.run("subspaces", [*SPARSEXPERT, "analyze", *experts, "--out"])
    header("Measure", "Of", "Mean", "Chance")
    for found in json.loads((out / "sparsexpert-analysis.json").read_text())["measures"]:
        row(found["kind"], " and ".join(found["subjects"]), f"{found['mean']:.3f}", f"{found['chance']:.3f}")


def harness(bench):
    """`eval` beside lm-eval on CaseHOLD rows as a local task. Run it on an otherwise idle machine."""
    data = _write_pairs(bench.work / "choices.jsonl", _load(bench, "legal").tasks[0].records[:64])
    task = {
        "task": "casehold_local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "prompt",
        "doc_to_choice": "options",
        "doc_to_target": "{{options.index(completion)}}",
        "target_delimiter": "",
        "metric_list": [{"metric": "acc"}],
    }
    (bench.work / "casehold.yaml").write_text(json.dumps(task))
    expert, _ = bench.prune("refit")
    command = [
        sys.executable,
        "-m",
        "lm_eval",
        "--model",
        "hf",
        "--model_args",
        f"pretrained={expert},softmax_dtype=float32",  # it would sum in bfloat16
        "--device",
        "cpu",
    ]
    command += ["--tasks", bench.work / "casehold.yaml", "--batch_size", 4, "--output_path"]
    out, theirs = bench.run("lm_eval", command)
    command = [*SPARSEXPERT, "eval", expert, "--data", data, "--task=choice", "--choices-column=options", "--json"]
    log = bench.work / "eval.log"
    ours = bench.once("eval", lambda: measure([*command, "--completion-column=completion"], log))
    header("64 rows of CaseHOLD", "Accuracy", "Seconds", "Peak MiB")
    accuracy = json.loads(next(out.rglob("results*.json")).read_text())["results"]["casehold_local"]["acc,none"]
    row("lm-eval", 100 * accuracy, theirs["seconds"], theirs["peak_mib"])
    accuracy = json.loads(log.read_text().splitlines()[-1])["tasks"][0][0]["metrics"]["accuracy"]["value"]
    row("sparsexpert eval", 100 * accuracy, ours["seconds"], ours["peak_mib"])


if __name__ == "__main__":
    Bench(__doc__, {part.__name__: part for part in (health, legal, subspaces, harness)}).main()
