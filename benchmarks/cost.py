"""Wall time and peak memory of whole commands, beside the peers. Run it on an otherwise idle machine."""

import json
import re
import sys
import time
from unittest.mock import patch

from harness import HERE, SMALL, SPARSEXPERT, Bench, header, measure, row

import sparsexpert


def prune(bench):
    header("Health, 50%", "Seconds", "Peak MiB")
    for method, peer in [
        ("wanda", True),
        ("wanda", False),
        ("sparsegpt", False),
        ("sparsegpt", True),
        ("refit", False),
    ]:
        _, cost = bench.prune(method, peer=peer)
        row(f"{'llm-compressor' if peer else 'sparsexpert'} {method}", cost["seconds"], cost["peak_mib"])


def _meqsum(bench):
    return bench.options.data / "tasks" / "meqsum" / "meqsum.jsonl"


def loop(bench):
    """The loop is timed inside a run, since two runs of the same training differ by more than it costs."""
    spent = []

    def timed(method):
        def run(*args, **kwargs):
            started = time.process_time()
            method(*args, **kwargs)
            spent.append(time.process_time() - started)

        return run

    events = "on_train_begin", "on_epoch_begin", "on_train_end"
    callback, started = sparsexpert.EfficientXpertCallback, time.process_time()
    with patch.multiple(callback, **{event: timed(getattr(callback, event)) for event in events}):
        options = {"prompt_column": "CHQ", "completion_column": "Summary", "no_eval": True, "overwrite": True}
        sparsexpert.adapt(SMALL, _meqsum(bench), bench.work / "loop", recipe="efficientxpert", **options)
    rest = time.process_time() - started - sum(spent)
    header("MeQSum, 3 epochs", "CPU seconds in the loop", "All other seconds", "Overhead")
    row("efficientxpert", round(sum(spent)), round(rest), f"{sum(spent) / rest:.1%}")


def adapt(bench):
    header("MeQSum, 3 epochs", "Seconds", "Peak MiB", "Steps done")
    command = [*SPARSEXPERT, "adapt", SMALL, "--data", _meqsum(bench), "--no-eval"]
    _, cost = bench.run("meqsum_refit", [*command, "--prompt-column=CHQ", "--completion-column=Summary", "--out"])
    row("sparsexpert", cost["seconds"], cost["peak_mib"], "all")
    for sampling in ("group_by_length", "random"):
        command = [sys.executable, HERE / "peer_lora.py", SMALL, _meqsum(bench), sampling]
        out, cost = bench.run(f"peft_{sampling}", command, bench.options.stop_peers)
        steps = re.findall(r"\| (\d+/\d+) \[", out.with_suffix(".log").read_text())[-1] if cost["stopped"] else "all"
        row(f"peft, {sampling}", cost["seconds"], cost["peak_mib"], steps)


def domains(bench):
    header("Domain added", "Seconds", "Peak MiB")
    for number in range(1, 11):
        command = [*SPARSEXPERT, "domains", "add", bench.work / "store", f"d{number}", "--model", SMALL]
        command += ["--data", bench.text("health"), "--seq-len", 256, "--calib-tokens", 2048]
        cost = bench.once(f"add_{number}", lambda command=command: measure(command, bench.work / "add.log"))
        row(number, cost["seconds"], cost["peak_mib"])


def streaming(bench):
    header("CalibrationOptions from JSON Lines of", "Seconds", "Peak MiB")
    texts = [json.loads(line)["text"] for line in bench.text("health").read_bytes().splitlines()]
    for size in (20 * 10**6, 2 * 10**9):
        data = bench.work / "large.jsonl"
        with data.open("w") as file:
            for number in range(size // (sum(map(len, texts)) // len(texts))):
                file.write(json.dumps({"text": f"{number}. {texts[number % len(texts)]}"}) + "\n")
        command = [*SPARSEXPERT, "prune", SMALL, "--data", data, "--method=wanda", "--calib-tokens=2048", "--no-eval"]
        _, cost = bench.run(f"stream_{size}", [*command, "--out"])
        row(f"{size // 10**6:,} MB", cost["seconds"], cost["peak_mib"])
        data.unlink()


if __name__ == "__main__":
    Bench(__doc__, {part.__name__: part for part in (prune, loop, adapt, domains, streaming)}).main()
