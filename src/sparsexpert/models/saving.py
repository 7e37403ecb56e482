"""Saving a model as its base model plus our change: the same config, tensor names, types and other files."""

import itertools
import json
import re
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.dynamic_module_utils import get_relative_import_files

from sparsexpert.compat import to_checkpoint
from sparsexpert.errors import NotFiniteError, as_user_error
from sparsexpert.models.building import saved_buffers, working_dtype
from sparsexpert.models.checkpoint import INDEX, SINGLE, Stored
from sparsexpert.models.folders import token_ids
from sparsexpert.models.loading import ModelSource
from sparsexpert.models.locating import OTHER_FILES, TOKENIZER_FILES
from sparsexpert.models.structure import Network, embedding_and_head
from sparsexpert.models.width import ADJUSTS_CHANNELS, CHANNEL_KEYS
from sparsexpert.schemes.masks import cast_keeping_zeros
from sparsexpert.storage.tensor_files import tensor_file

SHARD_BYTES = 5 * 10**9
_LAYER = re.compile(r"(\.\d+)\..*")
#: By a weight's name: a function that returns the tensors to save in its place.
Quantised = Mapping[str, Callable[[], dict[str, Tensor]]]


def _cast(name: str, tensor: Tensor, original: Stored, dtype: torch.dtype, in_block: bool) -> Tensor:
    """Cast a parameter for saving. Entries that only loading has changed get their original bits back."""
    if tensor.is_meta or tensor.dtype == dtype:
        return tensor.to(dtype)
    cast = cast_keeping_zeros if in_block else Tensor.to
    saved = cast(tensor, dtype)
    if original.dtype == dtype and original.shape == tensor.shape:
        before = original.read().to(tensor.device, dtype)
        saved = torch.where(tensor == cast(before, tensor.dtype), before, saved)
    # A buffer may be infinite to begin with, as the bounds of Gemma 4's clipped layers are by default.
    if not torch.stack(saved.aminmax()).isfinite().all() and original.read().isfinite().all():
        raise NotFiniteError(f"{name} no longer fits {dtype}; pass --dtype bfloat16.")
    return saved


def _tensors(network: Network, meta: bool) -> Iterator[tuple[str, Tensor]]:
    buffers = saved_buffers(network.model).items()
    if meta:
        return ((name, tensor.to("meta")) for name, tensor in (*network.model.named_parameters(), *buffers))
    return itertools.chain(network.each_parameter(), buffers)


def _checkpoint_tensors(
    network: Network, source: ModelSource, dtype: torch.dtype | None, quantised: Quantised, meta: bool
) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors to save, under their names in the base model's files. With `meta`, only shapes and types."""
    model, embedding = network.model, embedding_and_head(network.model)[0].parameter_name
    for _, layer in itertools.groupby(_tensors(network, meta), lambda item: _LAYER.sub(r"\1", item[0])):
        waiting = {}  # a file may join the tensors of a layer
        for name, tensor in layer:
            if not (original := source.stored.get(name)):
                continue
            renamed = None if original.converted else next(iter(original.names), None)
            if name in quantised:
                stem = (renamed or next(iter(to_checkpoint(model, {name: tensor})))).removesuffix("weight")
                yield from ((stem + part, v.to("meta") if meta else v) for part, v in quantised[name]().items())
                continue
            own = working_dtype(model, name, tensor, dtype) if dtype else original.dtype
            tensor = _cast(name, tensor, original, own, name.startswith(f"{network.blocks_name}."))
            if renamed:
                yield renamed, tensor
            elif name == embedding and len(original.names) == 2:  # Molmo's, which transformers would cut in half
                yield from zip(original.names, tensor.tensor_split([source.rows(original.names[0])]), strict=True)
            else:
                waiting[name] = tensor
        yield from to_checkpoint(model, waiting).items() if waiting else ()
    for name, extra in () if quantised else source.extra_tensors().items():
        yield name, torch.empty(extra.shape, dtype=extra.dtype, device="meta") if meta else extra.read()


def save_weights(
    folder: Path, network: Network, source: ModelSource, dtype: torch.dtype | None, quantised: Quantised
) -> None:
    """Write safetensors shards, a tensor at a time. Without a `dtype`, each tensor keeps its type in the base model."""
    shards: list[dict[str, Tensor]] = [{}]
    size = 0
    for name, like in _checkpoint_tensors(network, source, dtype, quantised, meta=True):
        if size and size + like.nbytes > SHARD_BYTES:
            shards.append({})
            size = 0
        shards[-1][name], size = like, size + like.nbytes
    files = (
        [f"model-{n:05}-of-{len(shards):05}.safetensors" for n in range(1, len(shards) + 1)] if shards[1:] else [SINGLE]
    )
    homes = {name: file for file, shard in zip(files, shards, strict=True) for name in shard}
    with ExitStack() as stack:
        writers = {
            file: stack.enter_context(tensor_file(folder / file, shard, {"format": "pt"}))
            for file, shard in zip(files, shards, strict=True)
        }
        for name, tensor in _checkpoint_tensors(network, source, dtype, quantised, meta=False):
            writers[homes[name]](name, tensor)
    if shards[1:]:
        index = {"metadata": {"total_size": sum(t.nbytes for s in shards for t in s.values())}, "weight_map": homes}
        (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")


def _write_json(file: Path, content: dict[str, Any]) -> None:
    file.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def _transformers_4_rope(text: dict[str, Any]) -> dict[str, Any]:
    """Return the keys from which transformers 4, and the tools built on it, read what `rope_parameters` says."""
    rope = dict(text.get("rope_parameters") or {})
    keys = {"rope_local_base_freq": rope["sliding_attention"]["rope_theta"]} if "sliding_attention" in rope else {}
    rope = dict(rope.get("full_attention", rope))
    neox = text.get("model_type") == "gpt_neox"
    for name, neox_name in (("rope_theta", "rotary_emb_base"), ("partial_rotary_factor", "rotary_pct")):
        keys |= {neox_name if neox else name: rope.pop(name)} if name in rope else {}
    return keys | ({"rope_scaling": rope} if rope.get("rope_type", "default") != "default" else {})


def _config(network: Network, source: ModelSource, dtype: torch.dtype | None, has_code: bool) -> dict[str, Any]:
    """Return the base model's config.json with the keys that we changed."""
    config = source.read_json("config.json") or json.loads(source.config.to_json_string())
    text = config.get("text_config") or config.get("llm_config") or config
    if source.folder is None or source.read_json("sparsexpert.json").get("sparsexpert_version") == "0.1.0":
        text |= _transformers_4_rope(text) | text  # transformers 5 wrote this config, and not the publisher
        config["architectures"] = [type(network.model).__name__]
    for name in (*CHANNEL_KEYS, ADJUSTS_CHANNELS):
        if (value := vars(network.config).get(name)) != vars(source.config.get_text_config()).get(name):
            text[name] = value
    if "block_ff_dim" in text:  # LFM2's own name for it, which transformers prefers
        text["block_ff_dim"] = network.config.intermediate_size
    if "vocab_size" in text and source.adapter:
        text["vocab_size"] = network.config.vocab_size
    if dtype := dtype or (None if source.folder else source.config_dtype):
        name = str(dtype).removeprefix("torch.")
        config |= {} if config.keys() & {"dtype", "torch_dtype"} else {"dtype": name}
        for part in (config, text, *(config.get(key) or {} for key in source.config.sub_configs)):
            part.update(dict.fromkeys(part.keys() & {"dtype", "torch_dtype"}, name))
    if Path(config.get("_name_or_path") or "").is_absolute():
        del config["_name_or_path"]
    config.pop("quantization_config", None)
    return {key: value for key, value in config.items() if key != "auto_map" or has_code}


def _code_files(source: ModelSource, config: str) -> list[Path] | None:
    """Return the Python files that a config's `auto_map` names, or None if some are missing. They are never run."""
    entries = source.read_json(config).get("auto_map") or {}
    classes = token_ids(*(entries.values() if isinstance(entries, dict) else [entries]))
    if source.folder is None:
        return None
    named = {
        source.folder / f"{Path(str(name)).name.partition('.')[0]}.py" for name in classes if "--" not in str(name)
    }
    if not all(map(Path.is_file, named)):
        return None
    with as_user_error(f"The code of {source.name} cannot be read", "fetch or copy it again"):
        imported = {source.folder / Path(other).name for file in named for other in get_relative_import_files(file)}
    return sorted(filter(Path.is_file, named | imported))


def save_config_and_files(
    folder: Path,
    network: Network,
    source: ModelSource,
    dtype: torch.dtype | None,
    stop_ids: Collection[int] = (),
    chat_template: str | None = None,
    quantization: dict[str, Any] | None = None,
) -> None:
    """Write all that lies beside the weights. Generation also stops at `stop_ids`; `chat_template` is an added one."""
    code = _code_files(source, "config.json")
    added = {"quantization_config": quantization} if quantization else {}
    _write_json(folder / "config.json", _config(network, source, dtype, code is not None) | added)
    generation = source.generation_settings() or network.model.generation_config.to_diff_dict()
    if stop_ids:
        stops = token_ids(generation.get("eos_token_id"), sorted(stop_ids))
        generation = generation | {"eos_token_id": stops if len(stops) > 1 else stops[0]}
        generation.pop("_from_model_config", None)
    _write_json(folder / "generation_config.json", generation)
    if base := source.folder:
        patterns = OTHER_FILES + TOKENIZER_FILES * source.has_own_tokenizer
        files = [file for pattern in patterns for file in base.glob(pattern) if file.is_file()]
        for config in (file.name for file in [*files] if file.name.endswith("config.json")):
            files += _code_files(source, config) or []
        for file in files + (code or []):
            target = folder / file.relative_to(base)
            target.parent.mkdir(exist_ok=True)
            shutil.copyfile(file, target)
    if not source.has_own_tokenizer:
        source.tokenizer.save_pretrained(folder)
    if chat_template:
        (folder / "chat_template.jinja").write_text(chat_template, encoding="utf-8")
