"""Two CPU processes under torchrun, against one."""

import json
import os
import subprocess
import sys
from pathlib import Path

import distributed_runs
import pytest
import tiny
import torch
from safetensors.torch import load_file

from sparsexpert.cli import main

LAUNCH = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
LAUNCH += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


def launch(*arguments):
    environment = os.environ | {
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    }
    return subprocess.run([*LAUNCH, *arguments], env=environment, capture_output=True, text=True, timeout=300)


def weights(folder):
    return torch.cat([tensor.flatten() for tensor in load_file(folder / "model.safetensors").values()])


@pytest.mark.slow
def test_two_processes_match_one(tuned, tmp_path):
    """One test, since starting the processes takes longer than their work."""
    mixture = tiny.save(tmp_path / "mixture", "qwen3_moe")
    done = launch(Path(distributed_runs.__file__), tuned, mixture, tmp_path / "two")
    assert done.returncode == 0, done.stderr
    alone = distributed_runs.run_all(tuned, mixture, tmp_path / "one")
    first, second = (json.loads((tmp_path / "two" / f"report-{rank}.json").read_text()) for rank in range(2))
    for name in distributed_runs.RUNS:
        ours, theirs = (weights(tmp_path / count / name) for count in ("two", "one"))
        if name in ("wanda", "copal", "one batch"):
            assert torch.equal(ours, theirs), name
        else:  # sums in another order differ in their last bits, which moves a few near ties
            assert (ours.bool() == theirs.bool()).float().mean() > 0.995, name
            assert (ours - theirs).norm() < (1e-3 if name == "dense" else 0.03) * theirs.norm(), name
        assert first["losses"][name] == second["losses"][name] == pytest.approx(alone["losses"][name], abs=2e-3)
    assert torch.equal(weights(tmp_path / "two/resumed"), weights(tmp_path / "two/adapt"))
    assert first["solves"] + second["solves"] == alone["solves"] and second["solves"] > alone["solves"] / 4
    assert first["tokens"] + second["tokens"] == alone["tokens"] and second["tokens"] > alone["tokens"] / 4
    assert (
        first["sized"]
        == second["sized"]
        == [pytest.approx(27_720, abs=280), pytest.approx(alone["sized"][1], abs=0.02)]
    )
    assert first["files"] and not second["files"] and second["sharded"]
    assert first["error"] == second["error"] == alone["error"] and "--overwrite" in alone["error"]


@pytest.mark.slow
def test_the_command_line_speaks_once(base, notes, out):
    done = launch("-m", "sparsexpert", "prune", base, "--data", notes, "--out", out, "--method=wanda", "--json")
    assert done.returncode == 0 and json.loads(done.stdout)["sparsity"] == 0.5, done.stderr


def test_commands_that_are_not_distributed_refuse_a_launcher(base, monkeypatch, capsys):
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert main(["inspect", str(base)]) == 1 and "launcher" in capsys.readouterr().err
