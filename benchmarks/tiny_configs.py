"""Shrinking the default config of any model type, while keeping its kinds of layer."""

import copy

from transformers import AutoConfig

VOCABULARY, WIDTH, LAYERS = 288, 32, 4
_SIZES = {
    VOCABULARY: "vocab_size decoder_vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    WIDTH: "hidden_size d_model n_embd emb_dim embedding_size embed_dim input_embedding_size output_embedding_size "
    "word_embed_proj_dim lru_width attention_hidden_size embedding_dim out_hidden_size d_embed",
    48: "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim n_inner d_inner ffn_hidden_size dff dim_ff "
    "intermediate_size_mlp dense_intermediate_size prefix_dense_intermediate_size mlp_dim",
    16: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size kv_lora_rank q_lora_rank o_lora_rank index_head_dim indexer_head_dim "
    "moe_latent_size mamba_chunk_size chunk_size adapter_rank hc_lowrank",
    8: "head_dim global_head_dim swa_head_dim qk_rope_head_dim qk_nope_head_dim v_head_dim kv_channels dim_head d_head "
    "linear_key_head_dim linear_value_head_dim linear_head_dim mamba_d_state state_size ssm_state_size rotary_dim "
    "hidden_size_per_layer_input laurel_rank time_step_rank mamba_dt_rank sliding_window attention_chunk_size "
    "mamba_n_heads mamba_num_heads n_mamba_heads mamba_d_head mamba_head_dim",
    4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads attention_heads "
    "swa_num_attention_heads linear_num_value_heads linear_num_heads index_n_heads num_experts num_local_experts "
    "n_routed_experts moe_num_experts",
    2: "num_key_value_heads swa_num_key_value_heads linear_num_key_heads num_experts_per_tok moe_topk moe_k "
    "top_k_experts num_experts_per_token zero_expert_num o_groups",
    1: "n_group topk_group n_groups mamba_n_groups num_expert_group first_k_dense_replace num_dense_layers depth",
    512: "max_position_embeddings n_positions max_target_positions",
    64: "mamba_d_ssm",
}
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}
_COUNTS = "num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "encoder_layers", "num_blocks"
#: What the rules above get wrong for a type.
CHANGES = {
    "deepseek_v2": {"num_experts_per_tok": 2},
    **{kind: {"head_dim": 8} for kind in ("ministral", "hunyuan_v1_dense", "hunyuan_v1_moe")},
    "dots1": {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1},
    "nemotron": {"num_key_value_heads": 2},
    "mamba2": {"num_heads": 8},
    "zaya": {"num_experts_per_tok": 1},
    "gemma3n": {"num_kv_shared_layers": 0},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "bamba": {"attn_layer_indices": [1, 3]},
    "xmod": {"default_language": "en_XX"},
    "zamba2": {"attention_head_dim": 16, "mamba_headdim": 8, "hybrid_layer_ids": [1]},
}


def _some_layers(entries, count):
    """Return the indices of a few layers, among which is one of each kind."""
    lists = [value for value in entries.values() if isinstance(value, list) and len(value) == count]
    kinds = [repr([values[index] for values in lists]) for index in range(count)]
    chosen = [*{kind: kinds.index(kind) for kind in kinds}.values(), *range(count - 1, -1, -1)]
    return sorted([*dict.fromkeys(chosen)][:LAYERS])


def _shrunk(entries):
    count = next((entries[name] for name in _COUNTS if isinstance(entries.get(name), int)), None)
    count = count or len(entries.get("layers_block_type") or ()) or LAYERS
    kept, small = _some_layers(entries, count), {}
    for name, value in entries.items():
        if name == "per_layer_config" and value:
            value = {kept.index(int(index)): _shrunk(own) for index, own in value.items() if int(index) in kept}
        elif isinstance(value, dict) and name.endswith("_config"):
            value = _shrunk(value)
        elif name in _COUNTS and value:
            value = len(kept)
        elif isinstance(value, list) and len(value) == count:
            value = [SIZES.get(name, value[index]) for index in kept]
        elif name in SIZES and type(value) is int and value > 0:
            value = SIZES[name]
        elif name.endswith(("token_id", "token_index")) and type(value) is int and value >= VOCABULARY:
            value = 0 if name.startswith(("eos", "bos", "pad")) else VOCABULARY - 1
        elif name in ("is_decoder", "causal"):
            value = True
        small[name] = value
    if "kv_lora_rank" in small and "num_key_value_heads" in small:
        small["num_key_value_heads"] = small["num_attention_heads"]
    if "qk_head_dim" in small:
        small["qk_head_dim"] = 16
    return {name: value for name, value in small.items() if name != "per_layer_config" or value}


def tiny_config(kind):
    entries = _shrunk(AutoConfig.for_model(kind).to_dict())
    entries.get("text_config", entries).update(copy.deepcopy(CHANGES.get(kind.removesuffix("_text"), {})))
    return AutoConfig.for_model(**entries | {"model_type": kind})
