"""How the CPU kernels are compiled, cached and given their threads."""

import os
import sys
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numba
import torch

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


def kernel(signature: str | None = None, **options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Return `numba.njit` with these options, and with a disk cache that an edit to any file of this package renews.

    Numba itself watches only a function's own file. It names cache files after the function, so the name gets a hash.
    With a `signature` the result is a C function, compiled at once.
    """

    def decorate(function: Callable[..., Any]) -> Any:
        function.__qualname__ += f"_{_SOURCE_HASH:08x}"
        return (partial(numba.cfunc, signature) if signature else numba.njit)(cache=True, **options)(function)

    return decorate


@contextmanager
def threads() -> Iterator[int]:
    """Enclose a call to a kernel, and yield its number of threads: as many as torch has.

    Given one, a kernel must enter no `prange`. Calls take turns, since Numba's workqueue layer aborts on two at once.
    """
    with _lock:
        wanted = torch.get_num_threads()
        count = 1 if _forked else min(wanted, _config.NUMBA_NUM_THREADS)
        if numba.get_num_threads() != count:
            numba.set_num_threads(count)
        if torch.get_num_threads() != wanted:  # starting Numba's threads resets the OpenMP runtime that both share
            torch.set_num_threads(wanted)
        yield count


def _after_fork() -> None:
    """OpenMP's threads do not survive a fork: torch would wait for them forever, and Numba would end the process."""
    global _lock, _forked
    _lock, _forked = threading.Lock(), True
    torch.set_num_threads(1)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
