"""Runs that are interrupted, and the faults that interrupt them."""

import errno
import itertools
import json
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file

import sparsexpert
from sparsexpert import SparsexpertError, domains
from sparsexpert.calibration import fisher, hessians
from sparsexpert.cli import main
from sparsexpert.compression.pipeline import Compressor
from sparsexpert.formats.manifest import EXPERT_FOLDER
from sparsexpert.registry import METHODS, Method, resolve
from sparsexpert.runtime.generator import Generator
from sparsexpert.storage import atomic, run_state
from sparsexpert.storage.run_state import RunState
from sparsexpert.training.step import TrainingStep
from sparsexpert.workflows import generate

PAIRS = [{"prompt": text[:20], "completion": text[20:40]} for text in tiny.documents(count=5)]
FEW = {"seq_len": 32, "train_tokens": 300, "batch_size": 4, "no_eval": True}


@pytest.fixture(scope="module")
def models(tmp_path_factory, notes):
    """GPT-2 has dropout, so its training needs the same random numbers too."""
    folder = tmp_path_factory.mktemp("resume")
    found = {"llama": tiny.save(folder / "llama", num_hidden_layers=3), "gpt2": tiny.save(folder / "gpt2", "gpt2")}
    return found | {"store": domains.add(folder / "store", "law", notes, model=found["llama"], seq_len=32).store}


def pruning(**options):
    return lambda m, data, out, **more: sparsexpert.prune(m["llama"], data, out, seq_len=32, **options, **more)


def adapting(**options):
    return lambda m, data, out, **more: sparsexpert.adapt(m["gpt2"], data, out, **FEW, **options, **more)


def exporting(bits):
    return lambda m, data, out, **more: sparsexpert.export(m["llama"], out, data=data, bits=bits, no_eval=True, **more)


RUNS = {
    "refit": pruning(no_eval=True),
    "width": pruning(no_eval=True, sparsity="width:25%"),
    "copal": pruning(no_eval=True, method="copal"),
    "search": pruning(method="wanda", max_loss="2%", stream=True),
    "adapt": adapting(),
    "efficientxpert": adapting(recipe="efficientxpert"),
    "dense": adapting(recipe="dense", epochs=1),
    "add": lambda m, data, out, **more: domains.add(out, "health", data, model=m["llama"], seq_len=32, **more),
    "build": lambda m, data, out, **more: domains.build(m["store"], out, **more),
    "compress": lambda m, data, out, **more: sparsexpert.compress(
        m["llama"], data, out, size="30kB", seq_len=32, calib_tokens=512, no_eval=True, **more
    ),
    "8 bits": exporting(8),
    "4 bits": exporting(4),
    "generate": lambda m, data, out, **more: sparsexpert.generate(
        m["llama"], data=PAIRS, out=out, temperature=1.0, max_new_tokens=4, **more
    ),
    "eval": lambda m, data, out, **more: sparsexpert.eval(
        m["llama"], m["gpt2"], data=PAIRS, task="generation", max_new_tokens=4, predictions=out, **more
    ),
}


def written(out):
    files = [out] if out.is_file() else sorted(out.rglob("*.safetensors"))
    return [file.read_bytes() for file in files]


class Saves:
    """Counts the entries put in the run state, and interrupts after `limit` entries."""

    def __init__(self, monkeypatch):
        self.count, self.limit, put = 0, None, RunState.put

        def counting(*arguments):
            put(*arguments)
            self.count += 1
            if self.count == self.limit:
                raise KeyboardInterrupt

        monkeypatch.setattr(RunState, "put", counting)


@pytest.fixture
def work(monkeypatch):
    """Counts the calls that do real work: passes through a block, solves, training steps and batches of answers."""
    counts = Counter()
    for owner, name in [
        (fisher, "_back_through"),
        (hessians, "_observe"),
        (Compressor, "solve"),
        (TrainingStep, "__call__"),
        (transformers.GenerationMixin, "generate"),
        (Generator, "generate_batch"),
    ]:

        def counted(*arguments, name=name, real=getattr(owner, name), **options):  # noqa: B008
            counts[name] += 1
            return real(*arguments, **options)

        monkeypatch.setattr(owner, name, counted)
    return counts


#: The loop's masks are not saved, since they follow from its saved adapters.
REDONE = {"efficientxpert": {"solve", "_observe"}}


@pytest.mark.parametrize("name", RUNS)
def test_a_resumed_run_equals_the_unbroken_one_and_redoes_no_finished_work(
    name, models, notes, tmp_path, monkeypatch, work
):
    monkeypatch.setattr(run_state, "SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(generate, "_ROWS_AT_ONCE", 2)
    saves, whole = Saves(monkeypatch), tmp_path / "whole.jsonl"
    expected, total, needed = RUNS[name](models, notes, whole), saves.count, work.copy()
    for limit in sorted({1 + total * eighths // 8 for eighths in (2, 5)} | {total}):
        out, saves.count, saves.limit = tmp_path / f"{limit}.jsonl", 0, limit
        work.clear()
        with pytest.raises(KeyboardInterrupt):
            RUNS[name](models, notes, out)
        assert not out.exists()
        saves.limit, before = None, work.copy()
        result = RUNS[name](models, notes, out, resume=True)
        assert written(out) == written(whole) != []
        assert all(getattr(result, part, 0) == getattr(expected, part, 0) for part in ("log", "notes", "trials"))
        assert not list(tmp_path.glob("*.resume"))
        for kind in needed.keys() - REDONE.get(name, set()):
            # A block's gradients, or a step, may have been saved without the entry that points to them.
            assert work[kind] - needed[kind] <= (kind in ("_back_through", "__call__")), (kind, limit)
    assert before.total() >= needed.total() > 0


@pytest.mark.slow
def test_kills_at_random_moments(tmp_path):
    script = Path(__file__).parents[1] / "kills.py"
    done = subprocess.run([sys.executable, script, tmp_path, "2"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert json.loads(done.stdout) == {"prune": 2, "adapt": 2, "domains add": 2, "export": 2}


def test_ctrl_c_says_how_to_resume_and_only_the_same_run_can(base, notes, out, tmp_path, monkeypatch, capsys):
    def prune(*options, model=base, data=notes):
        status = main(["prune", str(model), "--data", str(data), "--out", str(out), "--no-eval", *options])
        return status, capsys.readouterr().err

    Saves(monkeypatch).limit = 5
    status, message = prune()
    assert status == 130 and "--resume" in message and "Traceback" not in message
    other = tiny.write_rows(tmp_path / "other.jsonl", tiny.documents("law"))
    for (status, message), cause in [
        (prune(), "unfinished run"),
        (prune("--resume", data=other), "another data"),
        (prune("--resume", model=tiny.save(tmp_path / "other", seed=1)), "another model"),
        (prune("--resume", "--sparsity=0.6"), "another --sparsity"),
    ]:
        assert status == 1 and cause in message
    assert prune("--resume")[0] == 0 and "pass --overwrite" in prune("--resume")[1]


@pytest.mark.parametrize("place", ["sparsexpert.storage.run_state", "sparsexpert.models.saving"])
def test_a_full_disk_leaves_the_earlier_output_and_can_be_resumed(place, base, notes, out, tmp_path, monkeypatch):
    sparsexpert.prune(base, notes, out, sparsity=0.25, no_eval=True)
    before, calls, real = written(out), itertools.count(), run_state.tensor_file

    def filling(file, *arguments):
        if "saving" in place.rpartition(".")[2] or next(calls) > 4:
            file.write_bytes(b"half")
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(file, *arguments)

    with monkeypatch.context() as patch, pytest.raises(SparsexpertError, match="No space left") as caught:
        patch.setattr(f"{place}.tensor_file", filling)
        sparsexpert.prune(base, notes, out, no_eval=True, overwrite=True)
    assert written(out) == before and "--resume" in caught.value.__notes__[0]
    sparsexpert.prune(base, notes, out, no_eval=True, overwrite=True, resume=True)
    assert written(out) == written(sparsexpert.prune(base, notes, tmp_path / "whole", no_eval=True).out)


@pytest.mark.parametrize("when", ["before", "during"])
def test_a_cut_shard_is_named(when, notes, out, tmp_path, monkeypatch):
    tiny.model().save_pretrained(tmp_path / "base", max_shard_size="30KB")
    tiny.tokenizer().save_pretrained(tmp_path / "base")
    last = sorted((tmp_path / "base").glob("*.safetensors"))[-1]
    content, wanda = last.read_bytes(), METHODS["wanda"]

    def cut(*problem):
        last.write_bytes(content[: len(content) // 2])
        return problem and resolve(wanda.solver)(*problem)

    monkeypatch.setitem(METHODS, "wanda", Method(wanda.needs, cut))
    if when == "before":
        cut()
    with pytest.raises(SparsexpertError, match=f"{last.name} cannot be read"):
        sparsexpert.prune(tmp_path / "base", notes, out, method="wanda", no_eval=True)
    assert not out.exists()
    monkeypatch.undo()
    last.write_bytes(content)
    assert sparsexpert.prune(tmp_path / "base", notes, out, method="wanda", no_eval=True, resume=True).sparsity == 0.5


@pytest.mark.parametrize(("value", "message"), [(torch.nan, "1.mlp.up_proj.weight holds"), (3e38, "not finite")])
@pytest.mark.parametrize("name", ["refit", "add", "4 bits"])
def test_a_nan_is_a_clear_error_that_leaves_nothing(name, value, message, base, notes, out, tmp_path):
    file = shutil.copytree(base, tmp_path / "base") / "model.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
    tensors["model.layers.1.mlp.up_proj.weight"][3] = value
    save_file(tensors, file)
    with pytest.raises(SparsexpertError, match=message):
        RUNS[name]({"llama": file.parent}, notes, out)
    assert list(tmp_path.iterdir()) == [file.parent]


def test_an_output_that_a_killed_run_had_moved_aside_comes_back(out):
    aside = atomic._scratch(out, out.parent, "old")
    aside.mkdir()
    (aside / "earlier").touch()
    with pytest.raises(KeyboardInterrupt), atomic.staged(out, EXPERT_FOLDER, True):
        raise KeyboardInterrupt
    assert list(out.parent.rglob("*")) == [out, out / "earlier"]
