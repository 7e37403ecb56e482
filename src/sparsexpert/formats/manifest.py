"""The expert folder: an ordinary save_pretrained folder, with a manifest beside the weights."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError
from safetensors.numpy import load_file, save_file
lazy import torch

from sparsexpert.data.overlap import SeenData
from sparsexpert.data.prompts import PromptFormat, choose_format, untrained_format
from sparsexpert.errors import SparsexpertError, as_user_error, first_line
from sparsexpert.models.folders import ModelFolder
from sparsexpert.results import Comparison, DataSource
from sparsexpert.runtime.sources import Source
from sparsexpert.settings.groups import Columns
from sparsexpert.storage.ownership import OutputKind
lazy from sparsexpert.data.batches import Example
lazy from sparsexpert.models.loading import ModelSource

MANIFEST = "sparsexpert.json"
FORMAT_VERSION = 1
#: Marks the folder beside an expert that holds its logs and samples.
RUN_FILE = "sparsexpert-run.json"
SEEN_FILE = "seen.safetensors"
HELD_OUT_FILE = "held-out.safetensors"
EXPERT_FOLDER = OutputKind(
    MANIFEST,
    "sparsexpert_version",
    r"(sparsexpert|runtime)\.json|README\.md|(generation_)?config\.json|Modelfile|model\.gguf|packed\.safetensors"
    r"|model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?|adapter/(adapter_config\.json|adapter_model\.safetensors)"
    r"|tokenizer(_config)?\.(json|model(\.v\d+)?)|(special_tokens_map|added_tokens)\.json|vocab\.(json|txt)|merges\.txt"
    r"|chat_template\.(jinja|json)|additional_chat_templates/.+\.jinja|\w*processor_config\.json",
    copied=r"(LICENSE|NOTICE)(\.\w+)?",
)
RUN_FOLDER = OutputKind(
    RUN_FILE, "seconds", r"sparsexpert-run\.json|report\.html|(seen|held-out)\.safetensors", private=True, sidecar=True
)


class Manifest(BaseModel):
    """How an expert was made. It holds no statistics, no absolute path, and no text but the prompt format."""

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
    #: The options of `export`, if that wrote this folder, or the format of a model that was fitted to a size.
    #: The fields above still tell how the model was made.
    export: dict[str, Any] | None = None
    #: Experts of version 0.1.0 have none of the following.
    prompt_format: PromptFormat | None = None
    #: How many tokens were used for "calibration" and "distillation", and in an epoch of "training".
    tokens: dict[str, int] = {}
    #: Of a model that was fitted to a size: each matrix's bits for a weight.
    bits: dict[str, float] = {}
    #: The data of the earlier runs in the lineage.
    earlier_data: list[DataSource] = []


def read_manifest(source: ModelFolder) -> Manifest | None:
    """Return a model's manifest, or None if it has none."""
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


def saved_format(source: ModelFolder) -> PromptFormat | None:
    """Return the prompt format that was saved with a model, if it has one."""
    manifest = read_manifest(source)
    return manifest.prompt_format if manifest else None


def run_folder(out: Path) -> Path:
    """Return OUT.run, the folder beside an expert that holds its report and logs."""
    target = out.resolve()
    return target.with_name(f"{target.name}.run")


def read_run_log(out: Path) -> list[dict[str, float]]:
    """Return the training log from beside an expert, if it is there."""
    file = run_folder(out) / RUN_FILE
    with as_user_error(f"{file} cannot be read", "restore or remove it"):
        log = json.loads(file.read_bytes()).get("log", []) if file.exists() else []
        return TypeAdapter(list[dict[str, float]]).validate_python(log)


def read_seen(source: ModelSource) -> SeenData | None:
    """Return the hashes of the data that an expert learnt from, if they lie beside it."""
    if source.folder is None or not os.access(file := run_folder(source.folder) / SEEN_FILE, os.R_OK):
        return None
    with as_user_error(f"{file} cannot be read", "restore or remove it"):
        return SeenData(**load_file(file))


def write_seen(folder: Path, seen: SeenData) -> None:
    """Put the hashes into a run's folder."""
    save_file(vars(seen), folder / SEEN_FILE)


def read_held_out(source: ModelSource) -> dict[str, list[Example]]:
    """Return held-out windows of each domain that an expert was made for, by name, if they lie beside it."""
    if source.folder is None or not os.access(file := run_folder(source.folder) / HELD_OUT_FILE, os.R_OK):
        return {}
    with as_user_error(f"{file} cannot be read", "restore or remove it"):
        domains: dict[str, list[Example]] = {}
        for key, rows in sorted(load_file(file).items()):
            ids, supervised = torch.from_numpy(rows)
            domains.setdefault(key.partition(" ")[2], []).append(Example(ids, supervised.bool()))
        return domains


def write_held_out(folder: Path, domains: Mapping[str, Sequence[Example]]) -> None:
    """Put those windows into a run's folder, each as its tokens above which of them are scored."""
    named = ((name, example) for name, examples in domains.items() for example in examples)
    rows = {
        f"{n:06} {name}": torch.stack([e.ids.int(), e.supervised.int()]).numpy() for n, (name, e) in enumerate(named)
    }
    save_file(rows, folder / HELD_OUT_FILE)


def checked_source(model: Any, tokenizer: Any = None, revision: str | None = None) -> ModelSource:
    """Return a model to run, or refuse one whose manifest cannot be read."""
    source = ModelSource(model, tokenizer, revision)
    read_manifest(source)
    return source


def generation_format(source: Source, settings: Columns) -> PromptFormat:
    """Return the prompt format in which to generate with a model."""
    return choose_format(saved_format(source) or untrained_format(), source.tokenizer, settings)
