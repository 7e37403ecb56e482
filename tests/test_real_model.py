"""SmolLM2-135M with its real weights, on text that ships inside CPython. It is downloaded if it is not cached."""

import json
import os
import subprocess
import sys

import pytest
import tiny

import sparsexpert
from sparsexpert.workflows.demo import reference_paragraphs

MODEL = "HuggingFaceTB/SmolLM2-135M"
FETCH = """
import sys
from huggingface_hub import snapshot_download
print(snapshot_download(sys.argv[1], allow_patterns=["*.json", "model.safetensors"]))
"""
RUN = """
import json, resource, sys
import sparsexpert

def run(**more):
    options = dict(calib_tokens=512, seq_len=256, no_eval=True, device="cpu", dtype="float32")
    return sparsexpert.prune(*sys.argv[1:], sparsity=0.8, only="5.", **options, **more)  # blocks 5, 15 and 25

plan = run(dry_run=True)
run()
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
if sys.platform == "linux":  # where that figure is inherited from the parent
    peak = 1024 * int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
print(json.dumps({"plan": plan.memory, "peak": peak, "imports_peft": "peft" in sys.modules}))
"""


def python(script, *arguments):
    online = {name: value for name, value in os.environ.items() if name != "HF_HUB_OFFLINE"}
    return subprocess.run(
        [sys.executable, "-c", script, *map(str, arguments)], env=online, capture_output=True, text=True
    )


@pytest.mark.slow
def test_refit_keeps_its_quality_and_the_dry_run_foretells_its_peak(out, tmp_path):
    """One test, since both need the same run, in a process of its own."""
    fetched = python(FETCH, MODEL)
    if fetched.returncode and not os.environ.get("CI"):
        pytest.skip(f"{MODEL} cannot be fetched")
    model, text = fetched.stdout.strip(), reference_paragraphs()
    done = python(RUN, model, tiny.write_rows(tmp_path / "train.jsonl", text[::2]), out)
    assert done.returncode == 0, fetched.stderr + done.stderr
    memory = json.loads(done.stdout)
    dense, ours = sparsexpert.eval(model, out, data=text[1::2], seq_len=256, eval_tokens=512, dtype="float32").scores
    assert 0.8 * memory["peak"] < memory["plan"] < 1.3 * memory["peak"]
    assert not memory["imports_peft"]
    assert ours.perplexity < 1.12 * dense.perplexity
