"""Choosing the device, the number type and the batch size from the hardware."""

import os
from pathlib import Path

import psutil
import torch

from sparsexpert.errors import SparsexpertError
from sparsexpert.statistics import product_dtype

# torch keeps a compiled CPU product for each of the last 1,024 shapes. Examples of varying length never repeat theirs,
# and the kept ones pin a gigabyte or more. These are read at the first product.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "128")
os.environ.setdefault("LRU_CACHE_CAPACITY", "128")


def choose_device(name: str | None) -> torch.device:
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    device = torch.device(name)
    counts = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    if (device.index or 0) >= counts[device.type]:
        raise SparsexpertError(f"--device {name} is not available on this machine; leave it out, or use --device cpu.")
    return torch.device("cuda", torch.cuda.current_device()) if name == "cuda" else device


def choose_dtype(name: str | None, device: torch.device) -> torch.dtype:
    """Return the type to compute in. float16 is never chosen unasked: many models overflow in it."""
    if name:
        return getattr(torch, name)
    if device.type == "mps" and torch.backends.mps.is_macos_or_newer(14, 0):
        return torch.bfloat16
    return product_dtype(device)


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    free, limit = psutil.virtual_memory().available, Path("/sys/fs/cgroup/memory.max")
    if limit.exists() and (text := limit.read_text().strip()).isdigit():  # a container sees its host's memory
        free = min(free, int(text) - psutil.Process().memory_info().rss)
    return free // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def pass_tokens(device: torch.device) -> int:
    """Return how many tokens to run at once: enough to fill a GPU, few enough to stay in a CPU's caches."""
    return 8192 if device.type == "cuda" else 1024
