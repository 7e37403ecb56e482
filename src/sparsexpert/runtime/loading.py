"""Opening a model to run it: a packed one stays packed."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any, NoReturn

import torch

from sparsexpert import progress
from sparsexpert.errors import SparsexpertError
from sparsexpert.hardware.devices import choose_device, choose_dtype
from sparsexpert.models.loading import ModelSource
from sparsexpert.models.patching import replace_forward
from sparsexpert.runtime.batching import BatchedModel
from sparsexpert.runtime.engine import Model
from sparsexpert.runtime.layers import install_packed
from sparsexpert.settings.groups import Hardware


def _refuse_saving(*_: Any, **__: Any) -> NoReturn:
    raise SparsexpertError("A packed model cannot be saved by transformers; use `export --format hf` on its folder.")


def _already_tied(*_: Any, **__: Any) -> None:
    """A packed head shares the embedding's matrix, and has no parameter to tie. lm-eval would try."""


def packed_device(named: str | None) -> torch.device:
    """Return the device on which a packed model is to run, or refuse the one that was `named`."""
    if (device := choose_device(named)).type == "cuda" and find_spec("triton"):
        return device
    if named not in (None, "cpu"):
        raise SparsexpertError(
            "Packed models run on the CPU, or on CUDA with Triton; otherwise unpack with `export --format hf`."
        )
    return torch.device("cpu")


def installer(device: torch.device, triton: bool = False) -> Callable[..., None]:
    """Return what puts packed matrices into a model. With `triton`, it uses that kernel even on the CPU."""
    if triton or device.type == "cuda":
        from sparsexpert.kernels.gpu import GpuOperand

        return partial(install_packed, partial(GpuOperand, device=device))
    from sparsexpert.kernels.cpu import CpuOperand  # Numba is slow to import

    return partial(install_packed, CpuOperand)


def ready(model: Any, device: torch.device) -> Any:
    """Return a model whose packed matrices are in place, with fused decoding where device and family allow it."""
    if device.type == "cpu":
        from sparsexpert.runtime.fused import FusedForward, decoder_of

        if decoder := decoder_of(model, model.dtype == torch.float32):
            replace_forward(model.model, FusedForward(model.model, decoder))
    model.save_pretrained, model.tie_weights = _refuse_saving, _already_tied
    return model


def open_model(source: ModelSource, settings: Hardware, only_to_run: bool = True) -> Any:
    """Return a transformers model, packed if its folder is. With `only_to_run`, it may be unfit to train or save."""
    if source.is_packed:
        device = packed_device(settings.device)
        return ready(source.assembled(choose_dtype(settings.dtype, device), installer(device)).to(device), device)
    device = choose_device(settings.device)
    network = source.load(device, choose_dtype(settings.dtype, device))
    if only_to_run and device.type == "cuda":
        from sparsexpert.runtime.two_of_four import has_kernels, use_where_faster

        if has_kernels(network) and (converted := use_where_faster(network)):
            progress.note(f"{len(converted):,} matrices run faster in PyTorch's 2:4 kernels, and use them.")
    return network.model.requires_grad_(not only_to_run)


def open_batched(source: ModelSource, settings: Hardware) -> Model:
    """Return a model for an `Engine`: the `Decoder` if that can run it, and else transformers' forward pass."""
    model = open_model(source, settings)
    if source.is_packed and model.device.type == "cpu":
        from sparsexpert.runtime.fused import decoder_of

        if decoder := decoder_of(model, settings.dtype == "float32"):
            return decoder
    return BatchedModel(model)
