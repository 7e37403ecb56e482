"""Every use of another library's private or changing interface, so that an upgrade has one file to check."""

import copy
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from typing import Any

lazy import torch
lazy from torch import Tensor


def cpu_has_bfloat16() -> bool:
    """Say whether this CPU multiplies bfloat16 in hardware."""
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def divide_all(tensors: list[Tensor], divisor: float) -> None:
    """Divide tensors in place, in one call."""
    torch._foreach_div_(tensors, divisor)


@contextmanager
def _setting(owner: Any, name: str, value: Any) -> Iterator[None]:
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


def rotary_function(model: Any, function: Callable[..., tuple[Tensor, Tensor]]) -> Any:
    """Return a context in which the transformers models of this one's type rotate queries and keys by `function`."""
    return _setting(inspect.getmodule(type(model)), "apply_rotary_pos_emb", function)


def to_checkpoint(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return parameters as transformers would save them: renamed, and perhaps split, joined or transposed."""
    from transformers.core_model_loading import revert_weight_conversion  # slow to import

    return revert_weight_conversion(model, tensors)


#: Takes a function that reads a checkpoint's tensor by name, and returns tensors by their names in the model.
type Conversion = Callable[[Callable[[str], Tensor]], dict[str, Tensor]]


def from_checkpoint(model: Any, keys: Iterable[str]) -> Iterator[tuple[str, list[str], Conversion | None]]:
    """Yield how transformers would load a checkpoint: a name in the model, its tensors, and any change but of name."""
    from transformers import core_model_loading as loading  # slow to import
    from transformers.conversion_mapping import get_model_conversion_mapping

    mapping, state, prefix = get_model_conversion_mapping(model), model.state_dict(), model.base_model_prefix
    renamings, converters = (
        [entry for entry in mapping if isinstance(entry, kind)]
        for kind in (loading.WeightRenaming, loading.WeightConverter)
    )
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    sources: dict[str, dict[str, str | None]] = {}
    for key in sorted(keys, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, prefix, state)
        if name in state or key in state:
            sources.setdefault(name if name in state else key, {})[key] = pattern if name in state else None

    def convert(name: str, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        converter = copy.deepcopy(by_pattern[next(iter(sources[name].values()))])
        for key, pattern in sources[name].items():
            converter.add_tensor(name, key, pattern, partial(read, key))
        converted = converter.convert(name, model=model, config=model.config)
        return {key: value[0] if isinstance(value, list) else value for key, value in converted.items()}

    for name, patterns in sources.items():
        yield name, list(patterns), partial(convert, name) if any(patterns.values()) else None


def float32_names(model: Any, dtype: torch.dtype) -> list[str]:
    """Return patterns for the parameters that transformers keeps in float32 in a model of `dtype`."""
    return [name.replace("*", ".*") for name in model._get_dtype_plan(dtype)]


def experts_gate(module: Any, first: Tensor) -> Tensor:
    """Return what a module of routed experts makes of the output of an expert's first matrix."""
    return module._apply_gate(first) if module.has_gate else module.act_fn(first)


def experts_norm(module: Any, outputs: Tensor, ids: Tensor) -> Tensor:
    """Return the outputs of the routed experts `ids`, after their norm if they have one."""
    return module._apply_post_expert_norm(outputs, ids) if getattr(module, "has_post_expert_norm", False) else outputs


def peft_adapts(model: Any, name: str) -> bool:
    """Say whether peft puts a LoRA adapter on a module. It refuses those that Mamba's fused kernels pass by."""
    from peft import LoraConfig  # slow to import
    from peft.tuners.tuners_utils import _check_lora_target_modules_mamba

    try:
        _check_lora_target_modules_mamba(LoraConfig(), model, name.rpartition(".")[2])
    except ValueError:
        return False
    return True


def mxfp4_values(blocks: Tensor, scales: Tensor) -> Tensor:
    """Return the (experts, in, out) weights of MXFP4 blocks, which bfloat16 holds exactly."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors  # slow to import

    return convert_moe_packed_tensors(blocks, scales, dtype=torch.bfloat16, rows_per_chunk=2**18)


def ignore_unexpected_tensors(model: Any) -> None:
    """Keep `from_pretrained` from reporting the tensors of a file that are no parameter of the model."""
    model._keys_to_ignore_on_load_unexpected = {".*"}


@cache
def _argument_names(kind: Any) -> set[str]:
    return set(inspect.signature(kind.forward).parameters)


def takes(model: Any, name: str) -> bool:
    """Say whether a model's forward pass has an argument of this name."""
    return name in _argument_names(model.__class__)


def cache_keyword(model: Any) -> str | None:
    """Return the name of the argument that takes the cache, and of the output that gives it, if there is one."""
    return next((name for name in ("cache", "past_key_values", "cache_params", "state") if takes(model, name)), None)


def cpu_features() -> set[str]:
    """Return the LLVM features that Numba compiles for, such as "+avx2"."""
    from numba.core.registry import cpu_target  # slow to import

    _, name, features = cpu_target.target_context.codegen().magic_tuple()
    return {*features.split(","), *["+dotprod"] * name.startswith("apple-m")}  # macOS may list none


def cache_on_disk(compiled: Any, function: Callable[..., Any]) -> None:
    """Give a Numba dispatcher or C function what `cache=True` would, except that a hit loads none of the compiler.

    Numba's own cache first imports everything that it can compile, and SciPy, which takes half a second.
    """
    from numba.core.caching import FunctionCache  # slow to import
    from numba.core.runtime import rtsys

    class QuickCache(FunctionCache):
        def load_overload(self, signature: Any, context: Any) -> Any:
            rtsys.initialize(context)
            with self._guard_against_spurious_io_errors():
                return self._load_overload(signature, context)

    compiled._cache = QuickCache(function)


def uncompiled_c_function(function: Callable[..., Any], signature: str, options: dict[str, Any]) -> Any:
    """Return what `numba.cfunc` does, before its `compile`."""
    from numba.core.ccallback import CFunc  # slow to import
    from numba.core.sigutils import normalize_signature

    return CFunc(function, normalize_signature(signature), locals={}, options=options)


def start_threads_without_a_semaphore() -> None:
    """Numba's would start a process that tracks it, which reports a leak when a server is stopped by SIGTERM."""
    from numba.np.ufunc import parallel  # slow to import

    parallel._backend_init_process_lock = parallel._backend_init_process_lock or nullcontext()
