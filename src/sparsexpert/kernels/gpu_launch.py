"""Launching Triton kernels, with programmatic dependent launch on the GPUs that have it (Hopper and later).

Such a kernel starts while the one before it still runs. Until `wait_for_inputs`, it may read only what never changes.
"""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@cache
def _starts_early(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)


def launch(kernel: Any, device: torch.device, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    """Run a kernel that has the argument EARLY, and passes it to `wait_for_inputs`."""
    early = _starts_early(device)
    with torch.cuda.device(device if device.type == "cuda" else -1):
        kernel[grid](*args, **constants, EARLY=early, launch_pdl=early, enable_fp_fusion=True)


@triton.jit
def wait_for_inputs(EARLY: tl.constexpr) -> None:
    """Wait until the kernel before this one has ended, and let the next one start."""
    if EARLY:
        gdc_wait()
        gdc_launch_dependents()
