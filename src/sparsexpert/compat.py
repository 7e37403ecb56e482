"""Every use of another library's private or changing interface, so that an upgrade has one file to check."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor


def cpu_has_bfloat16() -> bool:
    """Say whether this CPU multiplies bfloat16 in hardware."""
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def divide_all(tensors: list[Tensor], divisor: float) -> None:
    """Divide tensors in place, in one call."""
    torch._foreach_div_(tensors, divisor)


@contextmanager
def _setting(owner: Any, name: str, value: str) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def bfloat16_products() -> Any:
    """Return a context in which a CPU multiplies float32 matrices in bfloat16, and sums in float32."""
    backend: Any = torch.backends.mkldnn
    return _setting(backend.matmul, "fp32_precision", "bf16")


def attention_implementation(config: Any, name: str) -> Any:
    """Return a context in which a transformers model uses the attention function registered as `name`."""
    return _setting(config, "_attn_implementation", name)


def checkpoint_names(model: Any, name: str, like: Tensor) -> list[str]:
    """Return the names under which transformers would save a parameter."""
    from transformers.core_model_loading import revert_weight_conversion  # slow to import

    return list(revert_weight_conversion(model, {name: like}))


def ignore_unexpected_tensors(model: Any) -> None:
    """Keep `from_pretrained` from reporting the tensors of a file that are no parameter of the model."""
    model._keys_to_ignore_on_load_unexpected = {".*"}


def cache_keyword(model: Any) -> str:
    """Return the name of the argument that takes the KV cache, which transformers is renaming."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def cpu_features() -> set[str]:
    """Return the LLVM features that Numba compiles for, such as "+avx2"."""
    from numba.core.registry import cpu_target  # slow to import

    return set(cpu_target.target_context.codegen().magic_tuple()[2].split(","))
