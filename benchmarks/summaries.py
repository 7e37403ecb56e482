"""A summariser trained into 50 MB, beside the dense LoRA and llama-quantize. Every third row of MeQSum is held out."""

import json
import re

import peer_llama
from harness import SMALL, SPARSEXPERT, Bench, header, measure, row
from transformers import AutoTokenizer

from sparsexpert.data.corpus import read
from sparsexpert.data.sources import as_sources
from sparsexpert.data.splits import hold_out
from sparsexpert.settings.groups import DataOptions

MODEL, SYSTEM = f"{SMALL}-Instruct", "Summarise the question in one line."
COLUMNS = ["--prompt-column", "CHQ", "--completion-column", "Summary", "--system", SYSTEM]
#: llama.cpp's best type of at most 70 MB on this model, and that of its embedding.
PEER = "Q3_K_M", "q4_k"


def split(bench):
    lines = (bench.options.data / "tasks/meqsum/meqsum.jsonl").read_bytes().splitlines(True)
    for name, held in (("train", False), ("test", True)):
        (bench.work / f"meqsum-{name}.jsonl").write_bytes(
            b"".join(x for n, x in enumerate(lines) if (n % 3 == 0) == held)
        )
    return bench.work / "meqsum-train.jsonl", bench.work / "meqsum-test.jsonl"


def _without_validation(bench, train):
    """Return the rows that `adapt --size` trains on, so that the dense LoRA is the one that it compresses."""
    records = read(as_sources(train), DataOptions(prompt_column="CHQ", completion_column="Summary"), None).records
    (rest, _), file = hold_out(records, 1), bench.work / "meqsum-dense.jsonl"
    file.write_text("".join(json.dumps({"CHQ": pair.prompt, "Summary": pair.completion}) + "\n" for pair in rest))
    return file


def _peer(bench, dense, train):
    """Its importance matrix is from the training rows as the model sees them."""
    whole = bench.run("summaries_F16", [*SPARSEXPERT, "export", dense, "--format=gguf", "--out"])[0] / "model.gguf"
    tokenizer, out = AutoTokenizer.from_pretrained(dense), bench.work / "summaries_llama"
    turns = ((SYSTEM, pair["CHQ"], pair["Summary"]) for pair in map(json.loads, train.read_bytes().splitlines()))
    chats = [
        [{"role": r, "content": t} for r, t in zip(("system", "user", "assistant"), one, strict=True)] for one in turns
    ]
    text, importance = bench.work / "meqsum-chats.jsonl", bench.work / "importance_meqsum.gguf"
    text.write_text(
        "".join(json.dumps({"text": t}) + "\n" for t in tokenizer.apply_chat_template(chats, tokenize=False))
    )
    if not importance.exists():
        peer_llama.importance_matrix(dense, whole, [text], importance)
    return out, bench.once(out.name, lambda: peer_llama.quantise(dense, whole, importance, *PEER, out))


def _words(text):
    return set(re.findall(r"[a-z]{5,}", text.lower()))


def _names(bench, answers):
    """MeQSum marks no names, so these stand in: copied words that neither the C4 nor the WikiText sample has."""
    common = _words(bench.text("c4").read_text() + bench.text("wikitext2").read_text())
    return [(_words(answer["prompt"]) & _words(answer["prediction"])) - common for answer in answers]


def scores(bench, models, sizes, test):
    log, file = bench.work / "summaries_eval.log", bench.work / "summaries_answers.jsonl"
    command = [*SPARSEXPERT, "eval", *models, "--data", test, *COLUMNS, "--task=generation", "--max-new-tokens=48"]
    bench.once("summaries_eval", lambda: measure([*command, "--json", "--overwrite", "--predictions", file], log))
    result, answers = (
        json.loads(log.read_text().splitlines()[-1]),
        list(map(json.loads, file.read_bytes().splitlines())),
    )
    by_model = [[answer for answer in answers if answer["model"] == model.name] for model in models]
    names = _names(bench, by_model[0])
    header(
        f"{len(names)} rows",
        "MB",
        "ROUGE-L",
        "Of the dense LoRA's",
        f"Of its {sum(map(len, names))} names",
        "Perplexity",
    )
    for number, (model, size) in enumerate(zip(models, sizes, strict=True)):
        kept = sum(len(own & _words(answer["prediction"])) for own, answer in zip(names, by_model[number], strict=True))
        ratio = "{value:.1%} ({low:.1%} to {high:.1%})".format(**result["relative"][number]["every_task"])
        rouge = 100 * result["tasks"][number][0]["metrics"]["ROUGE-L"]["value"]
        row(
            model.name,
            size / 1e6,
            rouge,
            ratio,
            f"{kept / sum(map(len, names)):.1%}",
            result["scores"][number]["perplexity"],
        )


def summaries(bench):
    train, test = split(bench)
    command = [*SPARSEXPERT, "adapt", MODEL, "--eval-data", test, *COLUMNS]
    dense, dense_cost = bench.run(
        "summaries_dense", [*command, "--data", _without_validation(bench, train), "--recipe=dense", "--out"]
    )
    ours, cost = bench.run("summaries_50MB", [*command, "--data", train, "--size=50MB", "--out"])
    peer, peer_bytes = _peer(bench, dense, train)
    sizes = [(dense / "model.safetensors").stat().st_size, (ours / "packed.safetensors").stat().st_size, peer_bytes]
    scores(bench, [dense, ours, peer], sizes, test)
    header("Whole commands", "Seconds", "Peak MiB")
    row("--recipe dense", dense_cost["seconds"], dense_cost["peak_mib"])
    row("--size 50MB", cost["seconds"], cost["peak_mib"])


if __name__ == "__main__":
    Bench(__doc__, {"summaries": summaries}).main()
