"""Choosing the device, the number type and the batch size from the hardware."""

import os
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import psutil
import torch

from sparsexpert import progress
from sparsexpert.compat import cpu_has_bfloat16
from sparsexpert.errors import SparsexpertError


def choose_device(name: str | None) -> torch.device:
    """Return the named device, or else CUDA, MPS or the CPU, whichever is there first."""
    # torch keeps a compiled CPU product for each of the last 1,024 shapes. Examples of varying length never repeat
    # theirs, and the kept ones pin a gigabyte or more. These are read at the first product.
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, "128")
    # The count comes from NVML, which also answers where the driver is too old for torch's CUDA.
    if (name or "cuda").startswith("cuda") and torch.cuda.device_count() and not torch.cuda.is_available():
        problem = (
            f"torch cannot start CUDA {torch.version.cuda} on this GPU, most often because the NVIDIA driver is too "
            "old; update it, or install a build of torch for the CUDA version that nvidia-smi shows."
        )
        if name:
            raise SparsexpertError(problem)
        progress.note(f"Running on the CPU: {problem}")
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    device = torch.device(name)
    counts = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    if (device.index or 0) >= counts[device.type]:
        raise SparsexpertError(f"--device {name} is not available on this machine; leave it out, or use --device cpu.")
    return torch.device("cuda", torch.cuda.current_device()) if name == "cuda" else device


@cache
def has_triton() -> bool:
    """Say whether Triton is installed. It comes with torch for CUDA on Linux."""
    return find_spec("triton") is not None


def product_dtype(device: torch.device) -> torch.dtype:
    """Return the type for a solver's repeated products, which act on corrections and need few digits."""
    fast = torch.cuda.is_bf16_supported(False) if device.type == "cuda" else device.type == "cpu" and cpu_has_bfloat16()
    return torch.bfloat16 if fast else torch.float32


def choose_dtype(name: str | None, device: torch.device) -> torch.dtype:
    """Return the type to compute in. float16 is never chosen unasked: many models overflow in it."""
    if name:
        return getattr(torch, name)
    if device.type == "mps" and torch.backends.mps.is_macos_or_newer(14, 0):
        return torch.bfloat16
    return product_dtype(device)


def cgroup_memory_limits(root: Path = Path("/")) -> list[int]:
    """Return the memory limits, in bytes, of this process's cgroup (v1 or v2) and of those above it."""
    membership, files = root / "proc/self/cgroup", []
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            own, name = Path(path.lstrip("/")), "memory.limit_in_bytes" if controllers else "memory.max"
            files += [root / "sys/fs/cgroup" / controllers / group / name for group in (own, *own.parents)]
    return [int(text) for file in files if os.access(file, os.R_OK) and (text := file.read_text().strip()).isdigit()]


def free_memory(device: torch.device) -> int:
    """Return the bytes that this process may still allocate on `device`."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    free = psutil.virtual_memory().available
    if limits := cgroup_memory_limits():  # a container or a Slurm job sees its host's memory
        free = min(free, max(0, min(limits) - psutil.Process().memory_info().rss))
    return free // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def pass_tokens(device: torch.device) -> int:
    """Return how many tokens to run at once: enough to fill a GPU, few enough to stay in a CPU's caches."""
    return 8192 if device.type == "cuda" else 1024
