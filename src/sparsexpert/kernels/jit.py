"""How the CPU kernels are compiled, cached and given their threads."""

import os
import sys
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numba

from sparsexpert.compat import cache_on_disk, start_threads_without_a_semaphore, uncompiled_c_function
from sparsexpert.kernels.threads import load_openmp, set_torch_threads, thread_count

#: Sums may be reordered, but infinities and NaNs keep their meaning.
FAST_MATH = {"reassoc", "contract", "arcp", "nsz"}
_HERE = Path(__file__).parent
_SOURCES = sorted([*_HERE.glob("*.py"), *_HERE.parent.glob("schemes/tile_kinds.py")])
_SOURCE_HASH = zlib.crc32(b"".join(file.read_bytes() for file in _SOURCES))
_config: Any = numba.config
_lock, _forked = threading.Lock(), False

# On macOS, Numba's OpenMP is a second copy beside torch's, and two copies crash. On Linux they share one.
if sys.platform == "darwin" and _config.THREADING_LAYER == "default":
    _config.THREADING_LAYER = "workqueue"
load_openmp()
start_threads_without_a_semaphore()


def kernel(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Return `numba.njit` with these options, and with a disk cache that an edit to any file of this package renews.

    Numba itself watches only a function's own file. It names cache files after the function, so the name gets a hash.
    """

    def decorate(function: Callable[..., Any]) -> Any:
        function.__qualname__ += f"_{_SOURCE_HASH:08x}"
        cache_on_disk(dispatcher := numba.njit(**options)(function), function)
        return dispatcher

    return decorate


@cache
def c_function(function: Callable[..., None], variant: str = "", **options: Any) -> Any:
    """Compile and cache a function of int64 arguments. Each `variant` of a closure needs a name.

    Kernels call the vector code by its `address`. Called by name, it would be compiled again into each of them.
    """
    function.__qualname__ += f"{variant}_{_SOURCE_HASH:08x}"
    signature = f"void({', '.join(['int64'] * function.__code__.co_argcount)})"
    cache_on_disk(compiled := uncompiled_c_function(function, signature, options), function)
    compiled.compile()
    return compiled


@contextmanager
def threads() -> Iterator[int]:
    """Enclose a call to a kernel, and yield its number of threads.

    Given one, a kernel must enter no `prange`. Calls take turns, since Numba's workqueue layer aborts on two at once.
    """
    with _lock:
        wanted = thread_count()
        count = 1 if _forked else min(wanted, _config.NUMBA_NUM_THREADS)
        if numba.get_num_threads() != count:
            numba.set_num_threads(count)
        if thread_count() != wanted:  # starting Numba's threads resets the OpenMP runtime that torch shares
            set_torch_threads(wanted)
        yield count


def _after_fork() -> None:
    """OpenMP's threads do not survive a fork: torch would wait for them forever, and Numba would end the process."""
    global _lock, _forked
    _lock, _forked = threading.Lock(), True
    set_torch_threads(1)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
