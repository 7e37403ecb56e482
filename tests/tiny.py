"""Tiny random models of every family, a tokenizer and some text. Nothing is downloaded."""

import copy
import functools
import json
import random

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, PreTrainedTokenizerFast

import sparsexpert
from sparsexpert.calibration.hessians import gather
from sparsexpert.calibration.walk import walk
from sparsexpert.compression.pruning import calibrate, prune_network
from sparsexpert.data.batches import Example
from sparsexpert.methods.base import Problem
from sparsexpert.models.building import auto_class, saved_buffers
from sparsexpert.models.structure import Network
from sparsexpert.registry import METHODS, Need, resolve
from sparsexpert.schemes.patterns import parse_pattern
from sparsexpert.schemes.scheme import Scheme
from sparsexpert.settings.groups import SparsityOptions
from sparsexpert.storage.run_state import RunState

CPU = torch.device("cpu")
VOCABULARY = 320
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
WORDS = {
    "health": "the patient dose fever trial blood heart nurse cough acute therapy scan risk of and with",
    "law": "the court shall act section title party claim under public notice appeal of and by",
    "sea": "the whale tide reef ship sail wave harbour salt deep wind coast of and near",
}
_SHAPE = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
_GROUPED = _SHAPE | {"num_key_value_heads": 2}
_SLIDING = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"], "head_dim": 12}
#: Each entry is (model_type, config), chosen to hold that family's oddities.
CONFIGS = {
    "llama": ("llama", _GROUPED | {"tie_word_embeddings": True}),
    "smollm3": ("smollm3", _GROUPED | {"no_rope_layer_interval": 2}),
    "mistral": ("mistral", _GROUPED | {"sliding_window": 5}),
    "qwen2": ("qwen2", _GROUPED | {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
    "qwen3": ("qwen3", _GROUPED | {"head_dim": 12}),
    "gemma2": ("gemma2", _GROUPED | _SLIDING | {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 3.0}),
    "gemma3_text": ("gemma3_text", _GROUPED | _SLIDING),
    "phi3": ("phi3", _GROUPED | {"sliding_window": 5}),
    "olmo2": ("olmo2", _GROUPED),
    "gpt2": ("gpt2", {"n_embd": 32, "n_layer": 2, "n_head": 4, "scale_attn_by_inverse_layer_idx": True}),
    "gpt_neox": ("gpt_neox", _SHAPE),
    "gpt_neox_serial": ("gpt_neox", _SHAPE | {"use_parallel_residual": False}),
    "opt": ("opt", _SHAPE | {"ffn_dim": 48, "word_embed_proj_dim": 32}),
    "opt_post_norm": ("opt", _SHAPE | {"ffn_dim": 48, "word_embed_proj_dim": 16, "do_layer_norm_before": False}),
    "gemma3": ("gemma3", _GROUPED | _SLIDING),
}
#: Enough for tests of whole commands: the other families differ from these only inside their forward passes.
UNLIKE = "llama", "gemma3", "phi3", "gpt2", "gpt_neox", "opt_post_norm"
_ROUTED = _GROUPED | {"num_experts_per_tok": 2}
MIXTURES = {
    "mixtral": ("mixtral", _ROUTED | {"num_local_experts": 4}),
    "qwen3_moe": ("qwen3_moe", _ROUTED | {"num_experts": 12, "moe_intermediate_size": 16, "mlp_only_layers": [1]}),
}
_FOUR = _GROUPED | {"num_hidden_layers": 4}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
_QWEN35 = _GROUPED | _LINEAR | {"layer_types": ["linear_attention", "full_attention"], "head_dim": 16}
_QWEN35 |= {"rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}}
_INDEXER = {"indexer_n_heads": 2, "indexer_head_dim": 16, "indexer_budget": 8, "indexer_compress_ratio": 2}
_QWEN4 = _QWEN35 | _INDEXER | {"hc_count": 2, "hc_lowrank": 8, "output_gate_type": "sigmoid"}
_GEMMA4 = _FOUR | _SLIDING | {"layer_types": _SLIDING["layer_types"] * 2, "head_dim": 8, "global_head_dim": 16}
_GEMMA4_EDGE = _GEMMA4 | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "final_logit_softcapping": 3.0}
_GEMMA4_EDGE |= {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 32}
_GEMMA4_MIXTURE = _GEMMA4 | _SLIDING | {"num_hidden_layers": 2, "hidden_size_per_layer_input": 0, "head_dim": 8}
_GEMMA4_MIXTURE |= {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}
_GEMMA4_MIXTURE |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "use_bidirectional_attention": "vision"}
_LFM2 = _GROUPED | {"layer_types": ["conv", "full_attention"], "tie_embedding": True}
_LFM3 = _GROUPED | _SLIDING | {"num_hidden_layers": 3, "layer_types": ["conv", *_SLIDING["layer_types"]]}
_GRANITE = _GROUPED | {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "logits_scaling": 2.0}
_GRANITE |= {"attention_multiplier": 0.2, "tie_word_embeddings": True}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 8, "mamba_chunk_size": 8}
_HYBRID = _GRANITE | _MAMBA | {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 32}
_HYBRID |= {"position_embedding_type": "nope"}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 256}
_MINISTRAL = _GROUPED | {"head_dim": 8}
_MINISTRAL |= {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}}
_LLAMA4 = _GROUPED | {"head_dim": 8, "intermediate_size": 16, "intermediate_size_mlp": 48, "num_local_experts": 4}
_LLAMA4 |= {"interleave_moe_layer_step": 2, "no_rope_layer_interval": 2, "attention_chunk_size": 8, "floor_scale": 4}
_NEMOTRON = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
_NEMOTRON |= {"head_dim": 8, "mamba_num_heads": 8, "mamba_head_dim": 8, "n_groups": 2, "ssm_state_size": 8}
_NEMOTRON |= {"chunk_size": 8, "hybrid_override_pattern": "M*-", "time_step_limit": [0.0, float("inf")]}
_NEMOTRON_MIXTURE = _NEMOTRON | _EXPERTS | {"hybrid_override_pattern": "M*E"}
_NEMOTRON_MIXTURE |= {"n_routed_experts": 4, "moe_shared_expert_intermediate_size": 32, "routed_scaling_factor": 2.5}
#: Today's families, with the keys of their published configs. Most have no record, and are known only by observation.
CURRENT = {
    "qwen3_5": ("qwen3_5_text", _QWEN35),
    "qwen3_5_moe": ("qwen3_5_moe_text", _QWEN35 | _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 16}),
    "qwen4": ("qwen4_text", _QWEN4),
    "gemma4": ("gemma4_text", _GEMMA4_EDGE),
    "gemma4_moe": ("gemma4_text", _GEMMA4_MIXTURE),
    "lfm2": ("lfm2", _GROUPED | {"full_attn_idxs": [1], "block_ff_dim": 64, "block_multiple_of": 16}),
    "lfm2_moe": ("lfm2_moe", _LFM2 | _EXPERTS | {"num_experts": 4, "num_dense_layers": 1}),
    "lfm3": ("lfm3", _LFM3),
    "granite": ("granite", _GRANITE),
    "granite_hybrid": ("granitemoehybrid", _HYBRID | {"num_local_experts": 4, "intermediate_size": 16}),
    "olmo3": ("olmo3", _GROUPED | {"sliding_window": 5, "layer_types": _SLIDING["layer_types"]}),
    "ministral3": ("ministral3", _MINISTRAL),
    "llama4": ("llama4_text", _LLAMA4),
    "gpt_oss": (
        "gpt_oss",
        _ROUTED | _SLIDING | {"num_local_experts": 4, "rope_parameters": YARN | {"truncate": False}},
    ),
    "nemotron_h": ("nemotron_h", _NEMOTRON),
    "nemotron_h_moe": ("nemotron_h", _NEMOTRON_MIXTURE | {"moe_latent_size": 16}),
}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 32}
_QWEN_TOWER |= {"patch_size": 2, "num_position_embeddings": 4}
_PATCHES = _TOWER | {"image_size": 8, "patch_size": 4}
_GEMMA4_TOWER = _TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4}
_GRANITE_VL = {"vision_config": _PATCHES | {"model_type": "siglip_vision_model", "hidden_size": 64}}
_GRANITE_VL |= {"qformer_config": {"intermediate_size": 16, "num_hidden_layers": 1, "cross_attention_frequency": 1}}
_GRANITE_VL |= {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "1/2", "tie_word_embeddings": True}
_MOLMO_TEXT = {"model_type": "molmo2_text", "head_dim": 8, "norm_after": True, "qk_norm_type": "olmo"}
_MOLMO_TEXT |= {"rope_scaling": YARN, "rope_scaling_layers": [0], "additional_vocab_size": 8}
_MOLMO_TOWER = _TOWER | {"num_key_value_heads": 2, "head_dim": 8}
_MOLMO = {"text_config": _MOLMO_TEXT, "vit_config": _MOLMO_TOWER | {"image_num_pos": 4, "image_patch_size": 4}}
_MOLMO |= {"adapter_config": _MOLMO_TOWER | {"vit_layers": [-1], "text_hidden_size": 32}}
#: Each entry is (model_type, the family of its language model, its other entries).
WRAPPERS = {
    "qwen3_5_vl": ("qwen3_5", "qwen3_5", {"vision_config": _QWEN_TOWER}),
    "qwen4_vl": ("qwen4", "qwen4", {"vision_config": _QWEN_TOWER}),
    "gemma4_vl": ("gemma4", "gemma4", {"vision_config": _GEMMA4_TOWER | {"use_clipped_linears": True}}),
    "lfm2_vl": (
        "lfm2_vl",
        "lfm2",
        {"vision_config": _TOWER | {"patch_size": 2, "num_patches": 4}, "projector_hidden_size": 16},
    ),
    "lfm3_vl": ("lfm3_vl", "lfm3", {"vision_config": _TOWER | {"patch_size": 2}, "projector_hidden_size": 16}),
    "granite_vl": ("granite4_vision", "granite", _GRANITE_VL),
    "olmo3_vl": ("molmo2", "olmo2", _MOLMO),
    "ministral3_vl": ("mistral3", "ministral3", {"vision_config": _PATCHES | {"head_dim": 8}}),
    "llama4_vl": (
        "llama4",
        "llama4",
        {"vision_config": _PATCHES | {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16}},
    ),
    "nemotron_h_vl": (
        "nemotron_h_omni",
        "nemotron_h",
        {"vision_config": _PATCHES | {"video_temporal_patch_size": 2}, "projector_hidden_size": 16},
    ),
}


def documents(topic="health", count=40, seed=0):
    chance, words = random.Random(f"{topic}{seed}"), WORDS[topic].split()
    return [
        " ".join(chance.choices(words, k=chance.randint(10, 30))) + f" {chance.randint(0, 9999)}." for _ in range(count)
    ]


def write_rows(path, rows):
    path.write_text("".join(json.dumps({"text": row} if isinstance(row, str) else row) + "\n" for row in rows))
    return path


@functools.cache
def _trained():
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["</s>", "<s>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator([text for topic in WORDS for text in documents(topic)], trainer)
    return core.to_str()


def tokenizer(start=False, template=None):
    core = Tokenizer.from_str(_trained())
    if start:
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="</s>", pad_token="</s>", bos_token="<s>", chat_template=template
    )


def entries(family, **changes):
    """Return a family's config.json."""
    wrapper, family, towers = WRAPPERS.get(family, (None, family, {}))
    kind, shape = (CONFIGS | MIXTURES | CURRENT)[family]
    common = {"vocab_size": VOCABULARY, "max_position_embeddings": 1024, "eos_token_id": 0, "bos_token_id": 1}
    shape = common | {"pad_token_id": 2} | shape | changes
    if kind == "gemma3":
        vision = _SHAPE | {"num_hidden_layers": 1, "image_size": 8, "patch_size": 4}
        shape = {"text_config": shape, "vision_config": vision, "mm_tokens_per_image": 4}
    if wrapper:
        text = shape | {"model_type": kind} | towers.get("text_config", {})
        kind, shape = wrapper, towers | {"llm_config" if wrapper == "nemotron_h_omni" else "text_config": text}
    return copy.deepcopy(shape) | {"model_type": kind}


def model(family="llama", seed=0, **changes):
    torch.manual_seed(seed)
    config = AutoConfig.for_model(**entries(family, **changes))
    built = auto_class(config).from_config(config, attn_implementation="eager")
    for buffer in saved_buffers(built).values():
        buffer += 0.1 * torch.randn_like(buffer) if buffer.is_floating_point() else 0
    for name, parameter in built.named_parameters():
        if parameter.ndim >= 2:
            parameter.data.normal_(std=0.15)
        elif name.endswith("bias"):
            parameter.data.normal_(std=0.05)
        else:
            parameter.data += 0.2 * torch.randn_like(parameter)
    return built.eval().requires_grad_(False)


def network(family="llama", **changes):
    return Network(model(family, **changes))


def save(folder, family="llama", template=None, seed=0, **changes):
    model(family, seed, **changes).save_pretrained(folder)
    if family in CURRENT | WRAPPERS:  # transformers has rewritten the older keys
        (folder / "config.json").write_text(json.dumps(entries(family, **changes)))
    tokenizer(template=template).save_pretrained(folder)
    return folder


def examples(lengths=(24,) * 16, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [Example.of_text(torch.randint(4, VOCABULARY, (length,), generator=generator)) for length in lengths]


def stock(folder):
    """Return a saved model as transformers alone loads it."""
    loaded, report = auto_class(AutoConfig.from_pretrained(folder)).from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]
    return loaded.requires_grad_(False)


def weights(source):
    """Return the block matrices of a network or a saved folder, by name."""
    found = source if isinstance(source, Network) else Network(stock(source))
    return {matrix.name: matrix.weight.clone() for matrix in found.matrices}


def zero_share(source):
    found = weights(source).values()
    return sum(int((weight == 0).sum()) for weight in found) / sum(weight.numel() for weight in found)


def same_weights(first, second):
    ours, theirs = weights(first), weights(second)
    return all(torch.equal(ours[name], theirs[name]) for name in ours)


def correlated(tokens, width, seed=0):
    """Return float64 inputs whose channels are correlated and differ in scale, as a model's are."""
    generator = torch.Generator().manual_seed(seed)
    x, mixing = (torch.randn(rows, width, generator=generator, dtype=torch.float64) for rows in (tokens, width))
    return (x + 1.5 * x @ mixing / width**0.5) * torch.rand(width, generator=generator).add(0.2)


def prune(network, method, examples, **options):
    """Prune in place, and return the notes."""
    state, options = RunState.temporary(), SparsityOptions(**options)
    return prune_network(
        network, METHODS[method], calibrate(network, METHODS[method], examples, options, state), options, state
    )


def solve(method, weight, sparsity, *statistics, **named):
    """Solve for one matrix."""
    return resolve(METHODS[method].solver)(Problem(weight, Scheme(parse_pattern(sparsity)), *statistics, **named))


def hessians(network, examples, read_only=False):
    """Return each group's Hessian, from a walk."""
    found = {}
    walk(network, examples, "", lambda *at: found.update(next(gather(*at, Need.HESSIAN))), read_only)
    return {group: statistics.inputs.hessian for group, statistics in found.items()}


def kl(ours, theirs):
    """Return the KL divergence between two saved models, on text that neither has seen."""
    ids = torch.tensor(tokenizer()(" ".join(documents(seed=5))).input_ids[:512]).view(-1, 32)
    with torch.no_grad():
        ours, theirs = (sparsexpert.load(path, dtype="float32")(ids).logits.log_softmax(-1) for path in (ours, theirs))
    return float((theirs.exp() * (theirs - ours)).sum(-1).mean())
