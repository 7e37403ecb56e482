"""Wall time and peak memory of a piece of work."""

import ctypes
import platform
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import psutil
import torch

_SECONDS_BETWEEN_LOOKS = 0.02
_LARGE = 2**23


@dataclass
class Cost:
    """Wall time and peak memory."""

    seconds: float = 0.0
    #: On a CUDA device its allocated memory; elsewhere the resident memory of the process.
    peak_bytes: int = 0

    def __add__(self, other: Cost) -> Cost:
        return Cost(self.seconds + other.seconds, max(self.peak_bytes, other.peak_bytes))


def release_memory() -> None:
    """Hand freed memory back to the system; glibc would keep most of it."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def releasing_memory(size: int) -> Iterator[None]:
    """Release memory around work on large tensors. Otherwise the peak depends on where earlier ones happened to lie.

    For small ones, touching the pages again would cost a tenth of the time.
    """
    release = release_memory if size >= _LARGE else lambda: None
    release()
    yield
    release()


@contextmanager
def measured(device: torch.device) -> Iterator[Cost]:
    """Yield a `Cost` that is filled in when the context ends."""
    release_memory()
    process, done = psutil.Process(), threading.Event()
    cost = Cost(peak_bytes=process.memory_info().rss)

    def look() -> None:
        while not done.wait(_SECONDS_BETWEEN_LOOKS):
            cost.peak_bytes = max(cost.peak_bytes, process.memory_info().rss)

    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    watcher, started = threading.Thread(target=look, daemon=True), time.perf_counter()
    watcher.start()
    try:
        yield cost
    finally:
        done.set()
        watcher.join()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        cost.peak_bytes = torch.cuda.max_memory_allocated(device)
    cost.seconds = time.perf_counter() - started
