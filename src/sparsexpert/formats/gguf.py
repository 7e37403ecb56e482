"""GGUF files for llama.cpp and Ollama."""

import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
from torch import Tensor

from sparsexpert import progress
from sparsexpert.errors import SparsexpertError
from sparsexpert.formats.vocabulary import describe_tokenizer
from sparsexpert.models.families import FAMILIES, family_of
from sparsexpert.models.gguf_tensors import GgufNames
from sparsexpert.models.loading import GGUF_FILE, ModelSource
from sparsexpert.models.structure import Network
from sparsexpert.schemes.blocks import ALIGNMENT
from sparsexpert.storage.packed_file import Parts

_ROWS_AT_ONCE = 1024


class About(NamedTuple):
    """What a file says beside the model."""

    name: str
    tokenizer: Any
    stops: list[int]
    chat_template: str | None


def check_model(source: ModelSource) -> None:
    """Refuse a model that llama.cpp would compute or tokenise differently."""
    config, written = source.config, ", ".join(name for name, family in FAMILIES.items() if family.gguf)
    if not family_of(config).gguf:
        raise SparsexpertError(f"GGUF is written for {written} models; use --format packed or hf.")
    rotations = ("default", "llama3", "linear") if config.model_type == "llama" else ("default",)
    biased = config.model_type == "qwen3" and config.attention_bias
    if config.rope_parameters["rope_type"] not in rotations or config.hidden_act != "silu" or biased:
        raise SparsexpertError(
            "llama.cpp would not compute what this model's config asks for; use --format packed or hf."
        )
    describe_tokenizer(source.tokenizer, 0)


def context_length(config: Any) -> int:
    """Return the context length. llama.cpp has no sliding window for these families, so a window caps it."""
    return min(config.max_position_embeddings, getattr(config, "sliding_window", None) or 2**31)


def _tensors(network: Network, parameters: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, str, Tensor]]:
    """Yield each tensor's name in the model and in the file, and the tensor. A tied head is left out."""
    names, rope = GgufNames(network), network.config.rope_parameters
    for name, tensor in parameters:
        yield name.removesuffix(".weight"), names.key(name), names.reordered(name, tensor)
    if rope["rope_type"] != "default":
        plain = rope["rope_theta"] ** -(torch.arange(0, names.head_size, 2) / names.head_size)
        yield "", "rope_freqs.weight", plain.to(network.device) / network.model.model.rotary_emb.inv_freq


def _plain_type(tensor: Tensor, bits: int) -> str:
    return "F32" if tensor.ndim == 1 else "Q8_0" if bits == 8 and tensor.shape[1] % 32 == 0 else "F16"


def _file_type(types: Mapping[str, str], tensors: Mapping[str, Tensor]) -> gguf.LlamaFileType:
    """Return the label of the type that most weights have. Nothing but the tensors' own types affects the model."""
    counts = Counter[str]()
    for key, kind in types.items():
        counts[kind] += tensors[key].numel()
    label = f"MOSTLY_{counts.most_common(1)[0][0]}"
    return gguf.LlamaFileType.__members__.get(label) or gguf.LlamaFileType.__members__.get(
        f"{label}_M", gguf.LlamaFileType.ALL_F32
    )


def _begin(
    file: Path, network: Network, about: About, bits: int, kinds: Mapping[str, str]
) -> tuple[Any, dict[str, str]]:
    """Return a writer that has all but the tensors' data, and their types. `kinds` are those of quantised matrices."""
    config, names, tokenizer = network.config, GgufNames(network), about.tokenizer
    found = list(
        _tensors(network, ((key, parameter.to("meta")) for key, parameter in network.model.named_parameters()))
    )
    types = {key: kinds.get(name) or _plain_type(tensor, bits) for name, key, tensor in found}
    writer, size = gguf.GGUFWriter(file, names.architecture), names.head_size
    for _, key, tensor in found:
        shape = gguf.quant_shape_to_byte_shape(tensor.shape, kind := gguf.GGMLQuantizationType[types[key]])
        writer.add_tensor_info(key, shape, np.dtype(np.uint8), int(np.prod(shape)), kind)
    writer.add_name(about.name)
    writer.add_file_type(_file_type(types, {key: tensor for _, key, tensor in found}))
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_context_length(context_length(config))
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(size)
    writer.add_value_length(size)
    writer.add_rope_dimension_count(size)
    writer.add_rope_freq_base(float(config.rope_parameters["rope_theta"]))
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    ends = [stop for stop in about.stops if stop != tokenizer.eos_token_id]
    entries = describe_tokenizer(tokenizer, config.vocab_size)
    entries |= zip(("eot_token_id", "eom_token_id"), ends[::-1], strict=False)
    adders = {str: writer.add_string, bool: writer.add_bool, int: writer.add_uint32, list: writer.add_array}
    for key, value in entries.items():
        if value is not None:
            adders[type(value)](f"tokenizer.ggml.{key}", value)  # type: ignore[operator]
    if about.chat_template:
        writer.add_chat_template(about.chat_template)
    return writer, types


def _write_header(writer: Any) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()


def fixed_bytes(meta: Network, about: About) -> int:
    """Return the most bytes that a file has beside its matrices."""
    with tempfile.TemporaryDirectory() as folder:
        with closing(_begin(file := Path(folder) / GGUF_FILE, meta, about, 16, {})[0]) as writer:
            _write_header(writer)
        header = file.stat().st_size
    vectors = (tensor for *_, tensor in _tensors(meta, meta.model.named_parameters()) if tensor.ndim == 1)
    return header + ALIGNMENT + sum(4 * len(vector) + ALIGNMENT for vector in vectors)


def _rounded(key: str, tensor: Tensor, kind: str) -> np.ndarray:
    if not max(map(abs, tensor.aminmax())) <= torch.finfo(torch.float16).max:
        raise SparsexpertError(f"{key} does not fit float16; use --format packed or hf.")
    pieces = tensor.split(_ROWS_AT_ONCE) if tensor.ndim == 2 else [tensor]
    return np.concatenate(
        [gguf.quantize(rows.float().cpu().numpy(), gguf.GGMLQuantizationType[kind]) for rows in pieces]
    )


def write_gguf(file: Path, network: Network, about: About, bits: int, packed: Parts | None) -> list[str]:
    """Write the matrices of `packed` as they are, and the others as F16 or Q8_0, one at a time. Returns notes."""
    kinds, names = {name: one["kind"] for name, one in packed.described.items()} if packed else {}, GgufNames(network)
    writer, types = _begin(file, network, about, bits, kinds)
    with closing(writer):
        _write_header(writer)
        filled = _tensors(network, network.each_parameter())
        for key, (name, _, tensor) in zip(progress.track(types, "Writing GGUF"), filled, strict=True):
            if packed and name in kinds:
                rows = packed.matrix(name).values.view(len(tensor), -1)
                writer.write_tensor_data(names.reordered(f"{name}.weight", rows).numpy())
            else:
                writer.write_tensor_data(_rounded(key, tensor, types[key]))
    odd = [*types.values()].count("F16") if bits == 8 or packed else 0
    return [f"{odd} matrices are F16, since llama.cpp's other types need a width that is a multiple of 32."] * bool(odd)
