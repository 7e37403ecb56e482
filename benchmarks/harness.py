"""Running commands one at a time, with their wall time and peak memory, and keeping what has been measured."""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from protocol import CALIBRATION_WINDOWS, WINDOW, perplexities

HERE = Path(__file__).parent
SMALL, MEDIUM, GPT2 = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-360M", "distilbert/distilgpt2"
LARGE = "HuggingFaceTB/SmolLM2-1.7B"
SPARSEXPERT = [sys.executable, "-m", "sparsexpert"]
CALIBRATION = ["--seq-len", WINDOW, "--calib-tokens", CALIBRATION_WINDOWS * WINDOW]


#: A process inherits its parent's peak memory, so a small one stands between the benchmark and the command.
WATCHER = """
import os, resource, subprocess, sys
try:
    status = subprocess.run(sys.argv[3:], timeout=float(sys.argv[2]) or None).returncode
except subprocess.TimeoutExpired:
    status = "stopped"
os.write(int(sys.argv[1]), f"{status} {resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss}".encode())
"""


def mebibytes(maxrss):
    return round(int(maxrss) / (2**20 if sys.platform == "darwin" else 2**10))


def measure(command, log, limit=None, typed=""):
    """Run a command from start to exit, imports included. One that reaches `limit` seconds is stopped there."""
    started = time.perf_counter()
    with log.open("w") as output, tempfile.TemporaryFile("w+") as report:
        watched = map(str, [sys.executable, "-S", "-c", WATCHER, report.fileno(), limit or 0, *command])
        subprocess.run(list(watched), stdout=output, stderr=output, input=typed.encode(), pass_fds=[report.fileno()])
        report.seek(0)
        status, peak = report.read().split()
    if status not in ("0", "stopped"):
        sys.exit(f"A run failed; see {log}")
    seconds = round(time.perf_counter() - started, 1)
    return {"seconds": seconds, "peak_mib": mebibytes(peak), "stopped": status == "stopped"}


class Bench:
    """A benchmark's options and its work folder. Results in that folder are reused; empty it to measure afresh."""

    def __init__(self, description, parts, needs_data=True):
        parser = argparse.ArgumentParser(description=description)
        if needs_data:
            parser.add_argument("data", type=Path, help="the folder that holds text/ and tasks/")
        parser.add_argument("--work", type=Path, default=Path("build/benchmarks"))
        parser.add_argument("--peer", default=".venv-peer/bin/python", help="the Python that has SparseGPT")
        parser.add_argument("--gptq", default=".venv-gptq/bin/python", help="the Python that has GPTQ")
        parser.add_argument("--autoround", default=".venv-autoround/bin/python", help="the Python that has AutoRound")
        parser.add_argument("--part", action="append", choices=list(parts), help="default: all")
        parser.add_argument("--stop-peers", type=float, metavar="SECONDS", help="stop each training peer after this")
        self.options = parser.parse_args()
        self.work, self._parts = self.options.work, parts
        self.work.mkdir(parents=True, exist_ok=True)

    def main(self):
        for name in self.options.part or self._parts:
            print(f"\n## {name}\n", flush=True)
            self._parts[name](self)

    def text(self, name, split="train"):
        return self.options.data / "text" / f"{name}-{split}.jsonl"

    def once(self, key, compute):
        file = self.work / f"{key}.json"
        if not file.exists():
            file.write_text(json.dumps(compute()))
        return json.loads(file.read_text())

    def run(self, key, command, limit=None):
        """Run a command whose last argument is the folder it writes; return that folder and the run's cost."""
        out = self.work / key

        def afresh():
            for folder in (out, self.work / f"{key}.run", self.work / f"{key}.resume"):
                shutil.rmtree(folder, ignore_errors=True)
            return measure([*command, out], self.work / f"{key}.log", limit)

        return out, self.once(key, afresh)

    def perplexity(self, model, domain="health"):
        """Score a transformers model on a domain's test file, in float32."""
        test = [self.text(domain, "test")]
        return self.once(f"{Path(model).name}_on_{domain}", lambda: perplexities(model, test, "float32")[0])

    def unpacked(self, folder):
        """Return a folder with the dequantised weights, for stock transformers."""
        command = [*SPARSEXPERT, "export", folder, "--format=hf", "--dtype=float32", "--out"]
        return self.run(f"{folder.name}_hf", command)[0]

    def prune(self, method, domain="health", sparsity="0.5", model=SMALL, options=(), peer=False):
        key = "_".join(map(str, ["peer" if peer else "ours", Path(model).name, method, domain, sparsity, *options]))
        if peer:
            command = [self.options.peer, HERE / "peer_prune.py", model, self.text(domain), method, sparsity]
        else:
            command = [*SPARSEXPERT, "prune", model, "--data", self.text(domain), "--method", method, "--no-eval"]
            command += ["--sparsity", sparsity, *CALIBRATION, *options, "--out"]
        return self.run(key.replace(":", "of"), command)


def row(*cells):
    print(
        "| " + " | ".join(f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells) + " |", flush=True
    )


def header(*cells):
    row(*cells)
    row(*["---"] * len(cells))
