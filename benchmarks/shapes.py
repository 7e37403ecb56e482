"""Randomly initialised Llamas of real shapes, with a tokenizer and text. Nothing is downloaded."""

import json
import random
from pydoc_data.topics import topics

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from sparsexpert.storage.tensor_files import tensor_file

WORDS = " ".join(text for _, text in sorted(topics.items())).split()
#: Width, MLP channels, heads, key heads, blocks, vocabulary, and whether the head is tied.
SHAPES = {
    "tiny": (256, 768, 4, 2, 2, 1024, True),
    "narrow": (1024, 2816, 16, 16, 232, 32000, True),
    "1B": (2048, 8192, 32, 8, 16, 128256, True),
    "3B": (3072, 8192, 24, 8, 28, 128256, True),
    "7B": (4096, 11008, 32, 32, 32, 32000, False),
    "13B": (5120, 13824, 40, 40, 40, 32000, False),
    "70B": (8192, 28672, 64, 8, 80, 32000, False),
}


def small_tokenizer(size=1024):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=["</s>"], initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator([" ".join(WORDS)], trainer)
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    template += "{% if add_generation_prompt %}assistant: {% endif %}"
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", chat_template=template)


def random_model(work, shape, blocks=None, vocabulary=None, weights=True):
    """Return the model's folder, which is written a tensor at a time unless it is there."""
    width, channels, heads, key_heads, depth, tokens, tied = SHAPES[shape]
    vocabulary = vocabulary or tokens
    folder = work / f"random-{shape}-{blocks or depth}-{vocabulary}{'' if weights else '-meta'}"
    if (folder / "config.json").exists():
        return folder
    config = LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=channels,
        num_hidden_layers=blocks or depth,
        num_attention_heads=heads,
        num_key_value_heads=key_heads,
        tie_word_embeddings=tied,
        max_position_embeddings=4096,
        bos_token_id=0,
        eos_token_id=0,
        dtype="bfloat16",
    )
    small_tokenizer().save_pretrained(folder)
    if weights:
        with torch.device("meta"):
            meta = dict(AutoModelForCausalLM.from_config(config).bfloat16().named_parameters())
        device = "cuda" if torch.cuda.is_available() else "cpu"
        torch.manual_seed(0)
        with tensor_file(folder / "model.safetensors", meta, {"format": "pt"}) as write:
            for name, like in meta.items():
                values = torch.randn(like.shape, device=device).mul_(0.02) if like.ndim == 2 else torch.ones(like.shape)
                write(name, values.bfloat16())
    config.save_pretrained(folder)
    return folder


def random_rows(work, rows, pairs=False, seed=0):
    """Return a file of documents of about 350 tokens each, or of short pairs."""
    chance, file = random.Random(seed), work / f"{'pairs' if pairs else 'text'}-{rows}-{seed}.jsonl"

    def words(count):
        return " ".join(chance.choices(WORDS, k=count))

    lines = ({"prompt": words(20), "completion": words(5)} if pairs else {"text": words(160)} for _ in range(rows))
    file.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return file
