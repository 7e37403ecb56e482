"""GGUF files for llama.cpp and Ollama."""

import itertools
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping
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
from sparsexpert.models.building import positions, saved_buffers
from sparsexpert.models.gguf_architectures import architecture_of
from sparsexpert.models.gguf_metadata import head_size
from sparsexpert.models.gguf_tensors import GgufNames
from sparsexpert.models.loading import GGUF_FILE, ModelSource
from sparsexpert.models.structure import Matrix, Network
from sparsexpert.models.width import mlp_channels
from sparsexpert.schemes.blocks import ALIGNMENT
from sparsexpert.storage.packed_file import Parts

_ROWS_AT_ONCE = 1024
#: llama.cpp needs routers, convolutions and position embeddings in float32. None of them is larger than this.
_MOST_IN_FLOAT32 = 2**21
_EPSILONS = "rms_norm_eps", "norm_eps", "layer_norm_eps", "layer_norm_epsilon"


class About(NamedTuple):
    """What a file says beside the model."""

    name: str
    tokenizer: Any
    stops: list[int]
    chat_template: str | None


def check_model(source: ModelSource) -> None:
    """Refuse a model that llama.cpp would compute or tokenise differently."""
    architecture_of(source.config).metadata(source.config.get_text_config())
    GgufNames(source.meta_model())
    describe_tokenizer(source.tokenizer, 0)


def context_length(config: Any) -> int:
    """Return the context length. A sliding window that llama.cpp does not apply caps it."""
    window = None if architecture_of(config).slides else getattr(config.get_text_config(), "sliding_window", None)
    return min(positions(config), window or 2**31)


def _metadata(network: Network, names: GgufNames) -> dict[str, Any]:
    config, own = network.config, names.architecture.metadata(network.config)
    epsilon = next(getattr(config, name) for name in _EPSILONS if hasattr(config, name))
    norm = "layer_norm" if names.architecture.name in ("gpt2", "gptneox") else "layer_norm_rms"
    widths = (last.channels for block in network.blocks for _, last in block.mlps if not last.is_routed)
    return {
        "context_length": context_length(config),
        "embedding_length": config.hidden_size,
        "block_count": len(network.blocks),
        "feed_forward_length": next(widths, mlp_channels(network)),
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": vars(config).get("num_key_value_heads") or config.num_attention_heads,
        "attention.key_length": head_size(config),
        "attention.value_length": head_size(config),
        f"attention.{norm}_epsilon": float(epsilon),
    } | own


def _plain_type(tensor: Tensor, bits: int, is_matrix: bool) -> str:
    if is_matrix:
        return "Q8_0" if bits == 8 and tensor.shape[-1] % 32 == 0 else "F16"
    return "F16" if tensor.ndim == 2 and tensor.numel() > _MOST_IN_FLOAT32 else "F32"


def _shapes(names: GgufNames, bits: int, kinds: Mapping[str, str]) -> Iterator[tuple[str, Tensor, str, bool]]:
    """Yield each tensor's name, shape and type, and whether it is a matrix. `kinds` are those of quantised matrices."""
    for name, placement in names.placements.items():
        matrix = next(iter(names.matrices.get(name, ())), None)
        for key, like in zip(
            placement.keys, placement.to_file(torch.empty(placement.shape, device="meta")), strict=True
        ):
            yield (
                key,
                like,
                kinds.get(matrix.name if matrix else "") or _plain_type(like, bits, bool(matrix)),
                bool(matrix),
            )
    yield from ((key, factors, "F32", False) for key, factors in names.rope_factors())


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
    found, writer = list(_shapes(names, bits, kinds)), gguf.GGUFWriter(file, names.architecture.name)
    types = {key: kind for key, _, kind, _ in found}
    for key, like, *_ in found:
        shape = gguf.quant_shape_to_byte_shape(like.shape, kind := gguf.GGMLQuantizationType[types[key]])
        writer.add_tensor_info(key, shape, np.dtype(np.uint8), int(np.prod(shape)), kind)
    writer.add_name(about.name)
    writer.add_file_type(_file_type(types, {key: like for key, like, *_ in found}))
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    ends = [stop for stop in about.stops if stop != tokenizer.eos_token_id]
    vocabulary = describe_tokenizer(tokenizer, config.vocab_size)
    vocabulary |= zip(("eot_token_id", "eom_token_id"), ends[::-1], strict=False)
    adders = {str: writer.add_string, bool: writer.add_bool, int: writer.add_uint32, list: writer.add_array}
    adders |= {float: writer.add_float32}
    for prefix, entries in ((names.architecture.name, _metadata(network, names)), ("tokenizer.ggml", vocabulary)):
        for key, value in entries.items():
            if value is not None:
                adders[type(value)](f"{prefix}.{key}", value)  # type: ignore[operator]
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
    others = [(like, kind) for _, like, kind, is_matrix in _shapes(GgufNames(meta), 16, {}) if not is_matrix]
    return header + ALIGNMENT + sum(like.numel() * int(kind[1:]) // 8 + ALIGNMENT for like, kind in others)


def column_groups(meta: Network) -> tuple[tuple[str, int], ...]:
    """Return, for the matrices whose columns change places in the file, how many of them stay together."""
    names = GgufNames(meta)
    return tuple(
        (names.matrices[name][0].name, placement.shape[-1] // len(placement.columns))
        for name, placement in names.placements.items()
        if placement.columns is not None
    )


def _rounded(key: str, tensor: Tensor, kind: str) -> np.ndarray:
    if kind != "F32" and not max(map(abs, tensor.aminmax())) <= torch.finfo(torch.float16).max:
        raise SparsexpertError(f"{key} does not fit float16; use --format packed or hf.")
    pieces = tensor.reshape(-1, tensor.shape[-1]).split(_ROWS_AT_ONCE)
    return np.concatenate(
        [gguf.quantize(rows.float().contiguous().cpu().numpy(), gguf.GGMLQuantizationType[kind]) for rows in pieces]
    )


def _quantised_rows(packed: Parts, matrices: list[Matrix]) -> Tensor:
    """Return a parameter's bytes, a row to a row. Experts are stacked, and an embedding's parts lie side by side."""
    parts = [packed.matrix(matrix.name).values.view(len(matrix.weight), -1) for matrix in matrices]
    return torch.stack(parts) if matrices[0].is_routed else torch.cat(parts, 1)


def write_gguf(file: Path, network: Network, about: About, bits: int, packed: Parts | None) -> list[str]:
    """Write the matrices of `packed` as they are, and the others as F16 or Q8_0, one at a time. Returns notes."""
    kinds, names = {name: one["kind"] for name, one in packed.described.items()} if packed else {}, GgufNames(network)
    writer, types = _begin(file, network, about, bits, kinds)
    with closing(writer), progress.task("Writing GGUF", len(names.placements)) as advance:
        _write_header(writer)
        for name, tensor in itertools.chain(network.each_parameter(), saved_buffers(network.model).items()):
            if not (placement := names.placements.get(name)):
                continue
            if packed and name in names.matrices and names.matrices[name][0].name in kinds:
                for rows in placement.arranged(_quantised_rows(packed, names.matrices[name])):
                    writer.write_tensor_data(rows.contiguous().numpy())
            else:
                for key, values in zip(placement.keys, placement.to_file(tensor), strict=True):
                    writer.write_tensor_data(_rounded(key, values, types[key]))
            advance()
        for _, factors in names.rope_factors():
            writer.write_tensor_data(factors.float().numpy())
    odd = sum(kind == "F16" and is_matrix for *_, kind, is_matrix in _shapes(names, bits, kinds)) * bool(
        bits == 8 or packed
    )
    notes = [f"{odd} matrices are F16, since llama.cpp's other types need a width that is a multiple of 32."] * bool(
        odd
    )
    return notes + ["The file holds the language model alone."] * (network.model.config is not network.config)
