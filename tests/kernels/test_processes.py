"""The CPU kernels across forks, threads and edits. Each needs a process of its own, with two OpenMP threads."""

import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import sparsexpert
from sparsexpert.kernels import jit

FORK = """
import multiprocessing, sys, torch, sparsexpert

model = sparsexpert.load(sys.argv[1], device="cpu", dtype="float32")

def work(_):
    total = torch.ones(2**20).sum().item()  # large enough for torch's own threads
    return total, model.generate(torch.arange(4, 16)[None], max_new_tokens=4, eos_token_id=None).tolist()

expected = work(0)
with multiprocessing.get_context("fork").Pool(2) as pool:
    assert pool.map_async(work, range(2)).get(30) == [expected] * 2
assert work(0) == expected and torch.get_num_threads() == min(2, multiprocessing.cpu_count())
"""
MACOS = """
import sys, numba, psutil, torch
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch
from sparsexpert.schemes.packed import pack_plain

with patch.object(sys, "platform", "darwin"):
    import sparsexpert.kernels.jit
from sparsexpert.kernels.cpu import CpuOperand

operand = CpuOperand(pack_plain(torch.ones(2048, 512).bfloat16()))
with ThreadPoolExecutor(4) as pool:
    assert set(pool.map(lambda _: operand.times(torch.ones(1, 512)).mean().item(), range(200))) == {512}
assert numba.threading_layer() == "workqueue"
"""


def run(script, *arguments):
    environment = os.environ | {"OMP_NUM_THREADS": "2", "NUMBA_NUM_THREADS": "2", "NUMBA_THREADING_LAYER": "default"}
    return subprocess.run([sys.executable, "-c", script, *arguments], env=environment, capture_output=True, text=True)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks its workers")
def test_a_packed_model_that_has_run_generates_in_forked_workers(base, out):
    done = run(FORK, sparsexpert.export(base, out, bits=8).out)
    assert done.returncode == 0, done.stderr


def test_macos_gets_no_second_openmp_and_threads_can_share_a_kernel():
    done = run(MACOS)
    assert done.returncode == 0, done.stderr


def test_an_edit_to_another_file_renews_a_cached_kernel(tmp_path):
    """The kernel's own file stays as it is, and its constant comes from the edited one."""
    shutil.copy(jit.__file__, tmp_path)
    (tmp_path / "product.py").write_text("@kernel()\ndef answer():\n    return VALUE\n")

    def call(value):
        (tmp_path / "vectors.py").write_text(f"VALUE = {value}")
        names = runpy.run_path(str(tmp_path / "jit.py")) | runpy.run_path(str(tmp_path / "vectors.py"))
        names["__name__"], file = "builtins", tmp_path / "product.py"
        exec(compile(file.read_text(), file, "exec"), names)
        return names["answer"](), len(names["answer"].stats.cache_hits)

    assert [call(1), call(1), call(2)] == [(1, 0), (1, 1), (2, 0)]


def test_no_kernel_is_cached_by_numba_alone():
    assert [file.name for file in Path(jit.__file__).parent.glob("*.py") if "njit" in file.read_text()] == ["jit.py"]
