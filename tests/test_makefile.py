"""Setting up the environment, with stand-ins for Python, pip, uname and nvidia-smi."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(not shutil.which("make"), reason="no make")


def make(folder, version=(3, 15), system="Linux", gpu=False, failing="never"):
    """Return the finished make, and the arguments of each call to pip. Calls that match `failing` fail."""
    (folder / "bin").mkdir()
    (log := folder / "pip.log").touch()
    scripts = {
        "uname": f"echo {system}",
        "nvidia-smi": f"exit {int(not gpu)}",
        "python": f"""case "$*" in
            -c*) exec {sys.executable} -c "import sys; sys.version_info = {version}; $2";;
            *"-m pip"*) echo "$*" >> {log}; case "$*" in *{failing}*) exit 1;; esac;;
        esac""",
    }
    for name, text in scripts.items():
        (folder / "bin" / name).write_text(f"#!/bin/sh\n{text}\n")
        (folder / "bin" / name).chmod(0o755)
    environment = {"PATH": f"{folder / 'bin'}:{os.environ['PATH']}"}
    command = ["make", "-C", Path(__file__).parents[1], "PYTHON=python", f"VENV={folder}", folder / ".ready"]
    return subprocess.run(command, env=environment, capture_output=True, text=True), log.read_text().splitlines()


def test_an_old_python_is_refused_before_any_download(tmp_path):
    done, calls = make(tmp_path, version=(3, 14))
    assert done.returncode and "3.15 or later" in done.stderr and not calls


@pytest.mark.parametrize(
    ("machine", "sources"),
    [
        ({"gpu": True}, []),
        ({"system": "Darwin"}, []),
        ({}, ["--no-index"]),
        ({"failing": "--no-index"}, ["--no-index", "/whl/cpu"]),
        ({"failing": "--no-deps"}, ["--no-index", "/whl/cpu"]),
    ],
    ids=["GPU", "Mac", "a wheel at hand", "the CPU wheel", "no CPU wheel"],
)
def test_cuda_is_never_fetched_in_silence(tmp_path, machine, sources):
    done, (*first, last) = make(tmp_path, **machine)
    assert done.returncode == 0 and ".[dev]" in last and "--quiet" not in last
    assert all(source in call for source, call in zip(sources, first, strict=True))
    assert ("GB of CUDA" in done.stdout) == (machine.get("failing") == "--no-deps")
