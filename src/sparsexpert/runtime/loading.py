"""Opening a model to run it: a packed one stays packed."""

from functools import partial
from importlib.util import find_spec
from typing import Any, NoReturn

import torch

from sparsexpert import progress
from sparsexpert.errors import SparsexpertError
from sparsexpert.hardware.devices import choose_device, choose_dtype
from sparsexpert.models.loading import ModelSource
from sparsexpert.models.patching import replace_forward
from sparsexpert.models.structure import Network
from sparsexpert.runtime.layers import install_packed
from sparsexpert.settings.groups import Hardware


def _refuse_saving(*_: Any, **__: Any) -> NoReturn:
    raise SparsexpertError("A packed model cannot be saved by transformers; use `export --format hf` on its folder.")


def open_on_cpu(source: ModelSource, dtype: torch.dtype) -> Any:
    """Return a packed folder's model on the CPU kernels, with fused decoding where the family allows it."""
    from sparsexpert.kernels.cpu import CpuOperand  # Numba is slow to import
    from sparsexpert.runtime.fused import FusedForward, can_fuse

    model = source.assembled(dtype, partial(install_packed, CpuOperand))
    if can_fuse(network := Network(model)):
        replace_forward(network.body, FusedForward(network))
    return model


def open_with_triton(source: ModelSource, dtype: torch.dtype, device: torch.device) -> Any:
    """Return a packed folder's model on the Triton kernel."""
    from sparsexpert.kernels.gpu import GpuOperand

    return source.assembled(dtype, partial(install_packed, partial(GpuOperand, device=device))).to(device)


def _open_packed(source: ModelSource, settings: Hardware) -> Any:
    device = choose_device(settings.device)
    if device.type == "cuda" and find_spec("triton"):
        model = open_with_triton(source, choose_dtype(settings.dtype, device), device)
    elif settings.device in (None, "cpu"):
        model = open_on_cpu(source, choose_dtype(settings.dtype, torch.device("cpu")))
    else:
        raise SparsexpertError(
            "Packed models run on the CPU, or on CUDA with Triton; otherwise unpack with `export --format hf`."
        )
    model.save_pretrained = _refuse_saving
    return model


def open_model(source: ModelSource, settings: Hardware, only_to_run: bool = True) -> Any:
    """Return a transformers model, packed if its folder is. With `only_to_run`, it may be unfit to train or save."""
    if source.is_packed:
        return _open_packed(source, settings)
    device = choose_device(settings.device)
    network = source.load(device, choose_dtype(settings.dtype, device))
    if only_to_run and device.type == "cuda":
        from sparsexpert.runtime.two_of_four import has_kernels, use_where_faster

        if has_kernels(network) and (converted := use_where_faster(network)):
            progress.note(f"{len(converted):,} matrices run faster in PyTorch's 2:4 kernels, and use them.")
    return network.model.requires_grad_(not only_to_run)
