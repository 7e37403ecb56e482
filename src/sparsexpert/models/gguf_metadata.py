"""What llama.cpp is told of each architecture. A config that it would compute differently is refused.

Each function takes the language model's config, and returns the entries beyond those that all have.
"""

import math
from typing import Any

from sparsexpert.errors import SparsexpertError

Entries = dict[str, Any]
_SIGMOID = 2
#: llama.cpp's Llama 4 has chunks of this length, and scales its queries by the same steps.
_LLAMA4_CHUNK = 8192


def require(holds: Any, what: str) -> None:
    """Refuse a model whose config differs, in `what`, from what llama.cpp computes."""
    if not holds:
        raise SparsexpertError(f"llama.cpp would not compute this model's {what}; use --format packed or hf.")


def head_size(config: Any) -> int:
    """Return the width of an attention head."""
    return vars(config).get("head_dim") or config.hidden_size // config.num_attention_heads


def _rope(rope: Entries, size: int, *allowed: str) -> Entries:
    """Any `allowed` type but linear and yarn is written as a tensor of factors."""
    require(rope["rope_type"] in ("default", *allowed), "rope_parameters")
    entries = {"rope.freq_base": float(rope["rope_theta"])}
    entries |= {"rope.dimension_count": int(size * rope.get("partial_rotary_factor", 1))}
    if rope["rope_type"] in ("linear", "yarn"):
        entries |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": float(rope["factor"])}
    if rope["rope_type"] == "yarn":
        usual = 1 + 0.1 * math.log(rope["factor"])
        require(math.isclose(rope.get("attention_factor") or usual, usual, rel_tol=1e-4), "attention_factor")
        entries |= {
            f"rope.scaling.yarn_{name}": float(rope[name]) for name in ("beta_fast", "beta_slow") if name in rope
        }
        entries |= {"rope.scaling.original_context_length": rope["original_max_position_embeddings"]}
    return entries


def _plain(config: Any, *rotations: str) -> Entries:
    require(getattr(config, "hidden_act", "silu") == "silu", "hidden_act")
    return _rope(config.rope_parameters, head_size(config), *rotations)


def _every(config: Any, period: int, kind: str = "full_attention") -> None:
    require(all((own == kind) == (n % period == 0) for n, own in enumerate(config.layer_types, 1)), "layer_types")


def _key_heads(config: Any) -> Entries:
    """A layer without key heads is recurrent."""
    counts = [config.num_key_value_heads * (kind == "full_attention") for kind in config.layer_types]
    return {"attention.head_count_kv": counts}


def _experts(count: int | None, active: int | None, channels: int | None) -> Entries:
    return {"expert_count": count, "expert_used_count": active, "expert_feed_forward_length": channels} if count else {}


def _ssm(kernel: int, state: int, groups: int, heads: int, size: int) -> Entries:
    entries = {"conv_kernel": kernel, "state_size": state, "group_count": groups, "time_step_rank": heads}
    return {f"ssm.{name}": value for name, value in (entries | {"inner_size": heads * size}).items()}


def llama(config: Any) -> Entries:
    """Llama and Mistral."""
    return _plain(config, "llama3", "linear")


def qwen(config: Any) -> Entries:
    """Qwen2 and Qwen3."""
    require(not (config.model_type == "qwen3" and config.attention_bias), "attention_bias")
    return _plain(config)


def qwen35(config: Any) -> Entries:
    """Qwen3.5, dense or a mixture."""
    period = config.layer_types.index("full_attention") + 1 if "full_attention" in config.layer_types else 0
    require(period and config.linear_key_head_dim == config.linear_value_head_dim, "linear attention")
    _every(config, period)
    size, heads = config.linear_value_head_dim, (config.linear_num_key_heads, config.linear_num_value_heads)
    entries = _plain(config) | _ssm(config.linear_conv_kernel_dim, size, *heads, size)
    if experts := getattr(config, "num_experts", 0):
        entries |= _experts(experts, config.num_experts_per_tok, config.moe_intermediate_size)
        entries |= {"expert_shared_feed_forward_length": config.shared_expert_intermediate_size}
    sections = [*config.rope_parameters.get("mrope_section", (11, 11, 10)), 0]
    return entries | {"full_attention_interval": period, "rope.dimension_sections": sections}


def _gemma(config: Any) -> Entries:
    local = config.rope_parameters["sliding_attention"]
    require(config.hidden_activation == "gelu_pytorch_tanh" and not config.attention_bias, "activation or biases")
    require(local["rope_type"] == "default", "rope_parameters")
    entries = {"attention.sliding_window": config.sliding_window, "rope.freq_base_swa": float(local["rope_theta"])}
    return entries | {"final_logit_softcapping": float(config.final_logit_softcapping or 0)}


def gemma3(config: Any) -> Entries:
    """llama.cpp knows the 27B model, whose queries have another scale, by its depth."""
    size = config.hidden_size // config.num_attention_heads if config.num_hidden_layers == 62 else config.head_dim
    require(config.query_pre_attn_scalar == size and not config.attn_logit_softcapping, "attention scores")
    _every(config, 6)
    return _gemma(config) | _rope(config.rope_parameters["full_attention"], config.head_dim, "linear")


def gemma4(config: Any) -> Entries:
    """Its sliding and its full layers have heads of different sizes."""
    layers, shared = list(config.per_layer_config), config.num_kv_shared_layers
    sliding = [kind == "sliding_attention" for kind in config.layer_types]
    require(not shared or sliding[-shared - 2 : -shared] == [True, False], "shared keys and values")
    local, full = (
        next(
            (own.head_dim for own, is_local in zip(layers, sliding, strict=True) if is_local == wanted),
            head_size(config),
        )
        for wanted in (True, False)
    )
    wide = [config.use_double_wide_mlp and index >= len(layers) - shared for index in range(len(layers))]
    entries = _gemma(config) | _rope(config.rope_parameters["full_attention"], full, "proportional")
    entries |= {f"attention.{name}_length": full for name in ("key", "value")} | {"rope.dimension_count": full}
    entries |= {f"attention.{name}_length_swa": local for name in ("key", "value")} | {
        "rope.dimension_count_swa": local
    }
    if config.enable_moe_block:
        entries |= _experts(config.num_experts, config.top_k_experts, config.moe_intermediate_size)
    return entries | {
        "attention.head_count_kv": [own.num_key_value_heads for own in layers],
        "attention.sliding_window_pattern": sliding,
        "attention.shared_kv_layers": shared,
        "embedding_length_per_layer_input": config.hidden_size_per_layer_input or 0,
        "feed_forward_length": [config.intermediate_size * (1 + double) for double in wide],
    }


def phi3(config: Any) -> Entries:
    """LongRoPE's factors are tensors."""
    original, rope = config.original_max_position_embeddings, config.rope_parameters
    entries = _plain(config, "longrope") | {"attention.sliding_window": 0}
    if rope["rope_type"] == "longrope":
        factor = rope.get("factor") or config.max_position_embeddings / original
        scale = rope.get("attention_factor") or math.sqrt(1 + math.log(max(factor, 1)) / math.log(original))
        entries |= {"rope.scaling.attn_factor": float(scale)}
    return entries | {"rope.scaling.original_context_length": original}


def gpt_neox(config: Any) -> Entries:
    """llama.cpp's GELU is the tanh form, which is within 0.001 of the exact one."""
    require(config.hidden_act.startswith("gelu") and config.attention_bias, "activation or biases")
    entries = {"use_parallel_residual": config.use_parallel_residual}
    return entries | _rope(config.rope_parameters, head_size(config))


def gpt2(config: Any) -> Entries:
    """GPT-2."""
    require(config.activation_function.startswith("gelu"), "activation_function")
    require(config.scale_attn_weights and not config.scale_attn_by_inverse_layer_idx, "attention scores")
    return {}


def olmo3(config: Any) -> Entries:
    """Only the full layers may use YaRN."""
    local, full = (config.rope_parameters[f"{kind}_attention"] for kind in ("sliding", "full"))
    require((local["rope_type"], local["rope_theta"]) == ("default", full["rope_theta"]), "rope_parameters")
    require(config.hidden_act == "silu" and not config.attention_bias, "activation or biases")
    _every(config, 4)
    return _rope(full, head_size(config), "yarn") | {"attention.sliding_window": config.sliding_window}


def ministral3(config: Any) -> Entries:
    """Its queries grow with the position, and YaRN's factor on attention cancels."""
    rope = config.rope_parameters
    require(rope["rope_type"] == "yarn" and rope.get("mscale") == rope.get("mscale_all_dim") == 1, "rope_parameters")
    entries = {
        "rope.scaling.yarn_log_multiplier": 1.0,
        "attention.temperature_scale": float(rope["llama_4_scaling_beta"]),
    }
    return _plain(config, "yarn") | entries


def granite(config: Any) -> Entries:
    """Granite, with or without routed experts and Mamba layers."""
    scales = config.embedding_multiplier, config.residual_multiplier, config.logits_scaling, config.attention_multiplier
    names = "embedding_scale", "residual_scale", "logit_scale", "attention.scale"
    entries = _plain(config) | dict(zip(names, map(float, scales), strict=True))
    if experts := getattr(config, "num_local_experts", 0):
        entries |= _experts(experts, config.num_experts_per_tok, config.intermediate_size)
        entries |= {"feed_forward_length": config.intermediate_size}
        entries |= {"expert_shared_feed_forward_length": getattr(config, "shared_intermediate_size", 0)}
    entries |= {"rope.scaling.finetuned": getattr(config, "position_embedding_type", "rope") == "rope"}
    if "linear_attention" in getattr(config, "layer_types", ()):
        mamba = config.mamba_d_conv, config.mamba_d_state, config.mamba_n_groups, config.mamba_n_heads
        require(config.mamba_n_groups == 1, "mamba_n_groups")
        entries |= _ssm(*mamba, config.mamba_d_head) | _key_heads(config)
    return entries


def lfm2(config: Any) -> Entries:
    """LFM2, dense or a mixture."""
    require(not config.conv_bias, "conv_bias")
    entries = _plain(config) | _key_heads(config) | {"shortconv.l_cache": config.conv_L_cache}
    if experts := getattr(config, "num_experts", 0):
        require(config.use_expert_bias and config.norm_topk_prob and config.routed_scaling_factor == 1, "router")
        entries |= _experts(experts, config.num_experts_per_tok, config.moe_intermediate_size)
        entries |= {"leading_dense_block_count": config.num_dense_layers, "expert_gating_func": _SIGMOID}
    return entries


def llama4(config: Any) -> Entries:
    """llama.cpp knows Maverick, which has no norm on q and k, by its 128 experts."""
    step, depth = config.interleave_moe_layer_step, config.num_hidden_layers
    require(config.use_qk_norm == (config.num_local_experts != 128), "use_qk_norm")
    require(list(config.moe_layers) == [*range(step - 1, depth, step)], "moe_layers")
    require(list(config.no_rope_layers) == [int(n % 4 > 0) for n in range(1, depth + 1)], "no_rope_layers")
    steps = config.attention_chunk_size, config.floor_scale, config.attn_scale, bool(config.attn_temperature_tuning)
    require(steps == (_LLAMA4_CHUNK, _LLAMA4_CHUNK, 0.1, True), "chunks or attention temperature")
    entries = _experts(config.num_local_experts, config.num_experts_per_tok, config.intermediate_size)
    entries |= {"interleave_moe_layer_step": step, "feed_forward_length": config.intermediate_size_mlp}
    return entries | _plain(config, "llama3")


def gpt_oss(config: Any) -> Entries:
    """gpt-oss."""
    require((config.swiglu_alpha, config.swiglu_limit) == (1.702, 7), "swiglu_alpha or swiglu_limit")
    _every(config, 2)
    entries = _experts(config.num_local_experts, config.num_experts_per_tok, config.intermediate_size)
    return entries | _plain(config, "yarn") | {"attention.sliding_window": config.sliding_window}


def nemotron_h(config: Any) -> Entries:
    """Each layer is one of Mamba, attention, an MLP and a mixture, as its counts of key heads and channels tell."""
    require((config.mlp_hidden_act, config.mamba_hidden_act) == ("relu2", "silu"), "activations")
    mamba = config.conv_kernel, config.ssm_state_size, config.n_groups, config.mamba_num_heads, config.mamba_head_dim
    channels = {"mlp": config.intermediate_size, "moe": config.moe_intermediate_size}
    entries = _ssm(*mamba) | _key_heads(config) | {"rope.scaling.finetuned": False}
    if "moe" in config.layer_types:
        require("mlp" not in config.layer_types and config.n_group == 1, "mix of layers")
        entries |= _experts(config.n_routed_experts, config.num_experts_per_tok, config.moe_intermediate_size) | {
            "expert_shared_feed_forward_length": config.moe_shared_expert_intermediate_size,
            "expert_shared_count": config.n_shared_experts,
            "expert_weights_norm": config.norm_topk_prob,
            "expert_weights_scale": float(config.routed_scaling_factor),
            "moe_latent_size": config.moe_latent_size or 0,
        }
    return entries | {"feed_forward_length": [channels.get(kind, 0) for kind in config.layer_types]}
