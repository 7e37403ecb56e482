"""How many threads the CPU kernels get, in a process with torch or without it."""

import ctypes
import os
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import psutil


@cache
def _default_count() -> int:
    named = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    available = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return int(named) if named.isdecimal() and int(named) else min(available, psutil.cpu_count(False) or available)


def thread_count() -> int:
    """Return torch's count if it has been imported; else OMP_NUM_THREADS, or one for each core."""
    return sys.modules["torch"].get_num_threads() if "torch" in sys.modules else _default_count()


def set_torch_threads(count: int) -> None:
    """Set torch's count, if it has been imported."""
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(count)


def load_openmp() -> None:
    """Load the OpenMP that torch ships on Linux. A system may have none, and Numba's own threads wake slowly."""
    if "torch" not in sys.modules and (spec := find_spec("torch")) and spec.origin:
        for library in Path(spec.origin).with_name("lib").glob("libgomp.so.1"):
            ctypes.CDLL(str(library))
