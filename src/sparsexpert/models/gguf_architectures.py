"""The model types that GGUF is written for. To add one, enter it here and describe it in `gguf_metadata`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from sparsexpert.errors import SparsexpertError
from sparsexpert.models import gguf_metadata as metadata


@dataclass(frozen=True)
class Architecture:
    """How llama.cpp sees the models of one `model_type`."""

    name: str
    metadata: Callable[[Any], metadata.Entries]
    #: Where the gguf package knows no better: the tensors of a block's parameter, by a pattern for its name.
    #: Two tensors are the halves of its rows.
    names: Mapping[str, str] = field(default_factory=dict)
    #: It rotates neighbours within a head of q and k, where transformers rotates the two halves against each other.
    rotates_neighbours: bool = False
    #: A pattern for the norms that multiply by one plus their weight.
    offset_norms: str | None = None
    #: llama.cpp applies the sliding window. Otherwise that caps the context.
    slides: bool = False


def _experts(prefix: str, first: str = "ffn_gate_exps ffn_up_exps") -> dict[str, str]:
    stacks = {"(gate_)?up_proj": first, "down_proj": "ffn_down_exps"}
    return {
        rf"{prefix}\.experts\.{stack}{bias}": " ".join(
            f"{name}.{'bias' if bias else 'weight'}" for name in names.split()
        )
        for stack, names in stacks.items()
        for bias in ("", "_bias")
    }


_MAMBA = {r".*\.dt_bias": "ssm_dt.bias", r".*\.A_log": "ssm_a", r".*\.D": "ssm_d"}
_POST_NORM = {"post_attention_layernorm.weight": "post_attention_norm.weight"}
_QWEN35 = Architecture(
    "qwen35", metadata.qwen35, _MAMBA | _POST_NORM | _experts("mlp"), False, r"(?<!attn\.)norm\.weight"
)
_GRANITE_NAMES = _MAMBA | _experts("block_sparse_moe") | {r"block_sparse_moe\.router\..*": "ffn_gate_inp.weight"}
_GRANITE = Architecture("granite", metadata.granite, _GRANITE_NAMES, rotates_neighbours=True)
_GEMMA4_NAMES = _POST_NORM | {
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.down_proj": "ffn_down_exps.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "layer_scalar": "layer_output_scale.weight",
}
_LFM2 = Architecture("lfm2", metadata.lfm2, _experts("feed_forward") | {".*expert_bias": "exp_probs_b.bias"})
_NEMOTRON_NAMES = _MAMBA | _experts("mixer", "ffn_up_exps") | {".*e_score_correction_bias": "exp_probs_b.bias"}

ARCHITECTURES: dict[str, Architecture] = {
    **dict.fromkeys(("llama", "mistral"), Architecture("llama", metadata.llama, rotates_neighbours=True)),
    **{name: Architecture(name, metadata.qwen) for name in ("qwen2", "qwen3")},
    "qwen3_5_text": _QWEN35,
    "qwen3_5_moe_text": replace(_QWEN35, name="qwen35moe"),
    "gemma3_text": Architecture("gemma3", metadata.gemma3, _POST_NORM, False, r"norm\.weight", slides=True),
    "gemma4_text": Architecture("gemma4", metadata.gemma4, _GEMMA4_NAMES, slides=True),
    "phi3": Architecture("phi3", metadata.phi3),
    "gpt_neox": Architecture("gptneox", metadata.gpt_neox),
    "gpt2": Architecture("gpt2", metadata.gpt2),
    "olmo3": Architecture("olmo2", metadata.olmo3, _POST_NORM, slides=True),
    "ministral3": Architecture("mistral3", metadata.ministral3, rotates_neighbours=True),
    **dict.fromkeys(("granite", "granitemoe", "granitemoehybrid"), _GRANITE),
    "lfm2": _LFM2,
    "lfm2_moe": replace(_LFM2, name="lfm2moe"),
    "llama4_text": Architecture("llama4", metadata.llama4, _experts("feed_forward")),
    "gpt_oss": Architecture(
        "gpt-oss", metadata.gpt_oss, _POST_NORM | _experts("mlp") | {".*sinks": "attn_sinks.weight"}, slides=True
    ),
    "nemotron_h": Architecture("nemotron_h", metadata.nemotron_h, _NEMOTRON_NAMES),
}


def architecture_of(config: Any) -> Architecture:
    """Return the architecture of a config's language model, or refuse it."""
    if (text := config.get_text_config()).model_type not in ARCHITECTURES:
        raise SparsexpertError(f"GGUF is written for {', '.join(ARCHITECTURES)} models; use --format packed or hf.")
    found, layers = ARCHITECTURES[text.model_type], getattr(text, "layer_types", None) or ()
    if found.name == "granite":
        suffix = "_shexp" * bool(routed := getattr(text, "num_local_experts", 0))
        shared = {"shared_mlp.input_linear.weight": f"ffn_gate{suffix}.weight ffn_up{suffix}.weight"}
        shared |= {"shared_mlp.output_linear.weight": f"ffn_down{suffix}.weight"}
        name = "granitehybrid" if "linear_attention" in layers else "granitemoe" if routed else "granite"
        return replace(found, name=name, names={**found.names, **shared})
    return replace(found, name="nemotron_h_moe") if found.name == "nemotron_h" and "moe" in layers else found
