"""The expert folder: an ordinary save_pretrained folder, with a manifest beside the weights."""

import copy
import json
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, TypeAdapter, ValidationError
from torch import Tensor

from sparsexpert.errors import SparsexpertError, explained, first_line
from sparsexpert.masks import cast_keeping_zeros
from sparsexpert.models.checkpoint import INDEX, SINGLE
from sparsexpert.models.loading import COMPANION_FILES, ModelSource, quietly, token_ids
from sparsexpert.models.structure import Network
from sparsexpert.results import Comparison, DataSource
from sparsexpert.tensorfiles import tensor_file

MANIFEST = "sparsexpert.json"
FORMAT_VERSION = 1
#: Marks the folder beside an expert that holds its logs and samples.
RUN_FILE = "sparsexpert-run.json"
SHARD_BYTES = 5 * 10**9


class Manifest(BaseModel):
    """How an expert was made. It holds no text, no statistics and no absolute path."""

    format_version: int = FORMAT_VERSION
    sparsexpert_version: str
    command: str
    base_model: str
    base_revision: str | None
    settings: dict[str, Any]
    data: list[DataSource]
    sparsity: float
    matrices: dict[str, float]
    comparison: Comparison | None
    #: One line for each run that led to this model, oldest first.
    lineage: list[str]
    #: The options of `export`, if that wrote this folder. The fields above still tell how the model was made.
    export: dict[str, Any] | None = None


def read_manifest(source: ModelSource) -> Manifest | None:
    content = source.read_json(MANIFEST)
    if not content:
        return None
    if content.get("format_version") != FORMAT_VERSION:
        raise SparsexpertError(
            f"{source.name} has format version {content.get('format_version')}; upgrade sparsexpert."
        )
    try:
        return Manifest(**content)
    except ValidationError as error:
        raise SparsexpertError(f"{MANIFEST} of {source.name} is damaged ({first_line(error)}); restore it.") from None


def run_folder(out: Path) -> Path:
    target = out.resolve()
    return target.with_name(f"{target.name}.run")


def read_run_log(out: Path) -> list[dict[str, float]]:
    """Return the training log from beside an expert, if it is there."""
    file = run_folder(out) / RUN_FILE
    with explained(f"{file} cannot be read", "restore or remove it"):
        return (
            TypeAdapter(list[dict[str, float]]).validate_python(json.loads(file.read_bytes())["log"])
            if file.exists()
            else []
        )


def _in_files(
    parameters: Iterable[tuple[str, Tensor]], source: ModelSource, network: Network, dtype: torch.dtype
) -> Iterator[tuple[str, Tensor]]:
    """Cast parameters once, and give them the names that the base model's files have."""
    for name, tensor in parameters:
        inside = name.startswith(f"{network.family.blocks}.") and not tensor.is_meta
        tensor, names = cast_keeping_zeros(tensor, dtype) if inside else tensor.to(dtype), source.stored[name].names
        yield from zip(names, tensor.flatten(0, -2).chunk(len(names)) if names[1:] else [tensor], strict=True)


def _save_weights(folder: Path, network: Network, source: ModelSource, dtype: torch.dtype) -> None:
    shapes = ((name, parameter.to("meta")) for name, parameter in network.model.named_parameters())
    shards: list[dict[str, Tensor]] = [{}]
    size = 0
    for name, like in _in_files(shapes, source, network, dtype):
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
        for name, tensor in _in_files(network.each_parameter(), source, network, dtype):
            writers[homes[name]](name, tensor)
    if shards[1:]:
        index = {"metadata": {"total_size": sum(t.nbytes for s in shards for t in s.values())}, "weight_map": homes}
        (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")


def _generation_settings(source: ModelSource, network: Network, stop_ids: Collection[int]) -> dict[str, Any]:
    """Return the base model's generation settings, stopping also at the tokens that closed the trained answers."""
    settings = source.generation_settings() or network.model.generation_config.to_diff_dict()
    if stop_ids:
        stops = token_ids(settings.get("eos_token_id"), sorted(stop_ids))
        settings = settings | {"eos_token_id": stops if len(stops) > 1 else stops[0]}
        settings.pop("_from_model_config", None)
    return settings


def save_model(
    folder: Path,
    network: Network,
    source: ModelSource,
    dtype: torch.dtype,
    stop_ids: Collection[int] = (),
    chat_template: str | None = None,
) -> None:
    """Write the weights, a tensor at a time, and all that stock transformers needs beside them."""
    _save_weights(folder, network, source, dtype)
    save_companions(folder, network, source, dtype, stop_ids)
    if chat_template:
        (folder / "chat_template.jinja").write_text(chat_template, encoding="utf-8")


def save_companions(
    folder: Path, network: Network, source: ModelSource, dtype: torch.dtype, stop_ids: Collection[int] = ()
) -> None:
    """Write the config, the generation settings, and the tokenizer's and the licence's files."""
    config = copy.deepcopy(network.model.config)
    config.architectures = [type(network.model).__name__]
    for part in (config, *(getattr(config, name) for name in config.sub_configs)):
        part.dtype = dtype
    with quietly():
        config.save_pretrained(folder)
    generation = _generation_settings(source, network, stop_ids)
    (folder / "generation_config.json").write_text(json.dumps(generation, indent=2) + "\n", encoding="utf-8")
    if (origin := source.tokenizer_folder) is None:
        source.tokenizer.save_pretrained(folder)
    else:
        for file in (file for pattern in COMPANION_FILES for file in origin.glob(pattern) if file.is_file()):
            target = folder / file.relative_to(origin)
            target.parent.mkdir(exist_ok=True)
            shutil.copyfile(file, target)
