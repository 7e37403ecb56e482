"""Tiny random models of every family, a tokenizer and some text. Nothing is downloaded."""

import functools
import json
import random

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import sparsexpert
from sparsexpert.calibration.hessians import gather
from sparsexpert.calibration.walk import walk
from sparsexpert.compression.pruning import calibrate, prune_network
from sparsexpert.data.batches import Example
from sparsexpert.methods.base import Problem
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
_ROUTED = _GROUPED | {"num_experts_per_tok": 2}
MIXTURES = {
    "mixtral": ("mixtral", _ROUTED | {"num_local_experts": 4}),
    "qwen3_moe": ("qwen3_moe", _ROUTED | {"num_experts": 12, "moe_intermediate_size": 16, "mlp_only_layers": [1]}),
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


def model(family="llama", seed=0, **changes):
    kind, shape = (CONFIGS | MIXTURES)[family]
    common = {"vocab_size": VOCABULARY, "max_position_embeddings": 1024, "eos_token_id": 0, "bos_token_id": 1}
    shape = common | {"pad_token_id": 2} | shape | changes
    if kind == "gemma3":
        vision = _SHAPE | {"num_hidden_layers": 1, "image_size": 8, "patch_size": 4}
        shape = {"text_config": shape, "vision_config": vision, "mm_tokens_per_image": 4}
    torch.manual_seed(seed)
    built = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **shape), attn_implementation="eager")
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


def save(folder, family="llama", template=None, **changes):
    model(family, **changes).save_pretrained(folder)
    tokenizer(template=template).save_pretrained(folder)
    return folder


def examples(lengths=(24,) * 16, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [Example.of_text(torch.randint(4, VOCABULARY, (length,), generator=generator)) for length in lengths]


def weights(source):
    """Return the block matrices of a network or a saved folder, by name."""
    found = source if isinstance(source, Network) else Network(AutoModelForCausalLM.from_pretrained(source))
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
