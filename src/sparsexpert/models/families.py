"""Model families as data. To support another, add a record under its `model_type`."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from sparsexpert.errors import SparsexpertError

#: The roles that ForeSight, width pruning and the Fisher pass know. A block may lack any of them, and have others.
ATTENTION_IN, ATTENTION_OUT, MLP_IN, MLP_OUT = "attention_in", "attention_out", "mlp_in", "mlp_out"


@dataclass(frozen=True)
class BlockSpec:
    """The linear maps of one type of layer. Module names are relative to the layer."""

    #: For each role, in running order: the maps that share its input. A fused q/k/v or gate/up is one map.
    linears: Mapping[str, tuple[str, ...]]
    #: Given the config: the roles whose output is added straight to the residual stream.
    residual_writers: Callable[[Any], Collection[str]] = lambda config: (ATTENTION_OUT, MLP_OUT)
    #: The roles whose one map gives the result of the module around it.
    closing: Collection[str] = (ATTENTION_OUT, MLP_OUT)
    #: The module that stacks a mixture's routed experts, which run last. The router is never pruned.
    experts: str | None = None
    #: A fused q/k/v holds them head by head, not one after the other.
    interleaved_heads: bool = False

    def changed(self, **linears: tuple[str, ...]) -> "BlockSpec":
        """Return this spec with other modules in some roles."""
        return replace(self, linears={**self.linears, **linears})


_ATTENTION = {ATTENTION_IN: tuple(f"self_attn.{x}_proj" for x in "qkv"), ATTENTION_OUT: ("self_attn.o_proj",)}
LLAMA_BLOCK = BlockSpec(_ATTENTION | {MLP_IN: ("mlp.gate_proj", "mlp.up_proj"), MLP_OUT: ("mlp.down_proj",)})


@dataclass(frozen=True)
class Family:
    """Where the models of one `model_type` keep their blocks, and what those look like."""

    blocks: str = "model.layers"
    #: Each layer has the first of these whose modules are all in it.
    specs: tuple[BlockSpec, ...] = (LLAMA_BLOCK,)
    #: The config's name for the number of MLP channels.
    channels: str = "intermediate_size"
    #: Its RMSNorm computes weight · cast(x / rms(x)), so ours can stand in. Gemma and OLMo 2 round elsewhere.
    plain_norms: bool = False
    #: The blocks compute just what Llama's do, but for biases and norms on q and k, so the fused decoder can run them.
    fuses: bool = False
    #: llama.cpp's name for the architecture, if GGUF can be written for it.
    gguf: str | None = None


def _block(*names: str, **details: Any) -> tuple[BlockSpec]:
    roles = ATTENTION_IN, ATTENTION_OUT, MLP_IN, MLP_OUT
    return (BlockSpec({role: (name,) for role, name in zip(roles, names, strict=True)}, **details),)


_LLAMA = Family(plain_norms=True, fuses=True, gguf="llama")
_MIXTURE = Family(specs=(BlockSpec(_ATTENTION, experts="mlp.experts"), LLAMA_BLOCK), plain_norms=True)
_NORMED_OUTPUTS = Family(specs=(replace(LLAMA_BLOCK, residual_writers=lambda config: ()),))
_NEOX_BLOCK = _block(
    *("attention.query_key_value", "attention.dense", "mlp.dense_h_to_4h", "mlp.dense_4h_to_h"),
    residual_writers=lambda config: (MLP_OUT,) if config.use_parallel_residual else (ATTENTION_OUT, MLP_OUT),
    interleaved_heads=True,
)
_OPT_BLOCK = replace(
    LLAMA_BLOCK.changed(attention_out=("self_attn.out_proj",), mlp_in=("fc1",), mlp_out=("fc2",)),
    residual_writers=lambda config: (ATTENTION_OUT, MLP_OUT) * config.do_layer_norm_before,
    closing=(ATTENTION_OUT,),
)
_PHI3_BLOCK = LLAMA_BLOCK.changed(attention_in=("self_attn.qkv_proj",), mlp_in=("mlp.gate_up_proj",))

FAMILIES: dict[str, Family] = {
    **dict.fromkeys(("llama", "mistral"), _LLAMA),
    **{name: replace(_LLAMA, gguf=name) for name in ("qwen2", "qwen3")},
    "smollm3": replace(_LLAMA, gguf=None),
    **dict.fromkeys(("mixtral", "qwen3_moe"), _MIXTURE),
    **dict.fromkeys(("gemma2", "gemma3_text", "olmo2"), _NORMED_OUTPUTS),
    "phi3": Family(specs=(_PHI3_BLOCK,), plain_norms=True),
    "gpt2": Family("transformer.h", _block("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"), "n_inner"),
    "gpt_neox": Family("gpt_neox.layers", _NEOX_BLOCK),
    "opt": Family("model.decoder.layers", (_OPT_BLOCK,), "ffn_dim"),
    # Gemma 3 with a vision tower: the language model is pruned, and the tower is carried over as it is.
    "gemma3": replace(_NORMED_OUTPUTS, blocks="model.language_model.layers"),
}


def family_of(config: Any) -> Family:
    """Return the family of a model's config, or refuse the model."""
    if config.model_type not in FAMILIES:
        raise SparsexpertError(
            f"Models of type {config.model_type!r} are not supported; use one of: {', '.join(FAMILIES)}."
        )
    return FAMILIES[config.model_type]


def refuse_mixture(config: Any, what: str) -> None:
    """Refuse a mixture of experts for a job that cannot take one."""
    if any(spec.experts for spec in family_of(config).specs):
        raise SparsexpertError(f"{what} does not serve mixtures of experts; `prune` and `domains` do.")
