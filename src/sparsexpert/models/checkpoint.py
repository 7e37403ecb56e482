"""Finding each parameter of a model among stored tensors, without reading any before it is wanted."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from sparsexpert.compat import Conversion, from_checkpoint
from sparsexpert.errors import SparsexpertError, as_user_error
from sparsexpert.models.building import saved_buffers
from sparsexpert.storage.tensor_files import TYPE_NAMES

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
#: Parts of a name that checkpoints of one family have or lack, depending on what saved them.
_WRAPPERS = re.compile(r"\b(model|transformer|gpt_neox|vision_model)\.")


@dataclass(frozen=True, eq=False)
class Stored:
    """A checkpoint tensor that has not been read yet."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    #: Returns a tensor that the caller may change.
    read: Callable[[], Tensor]
    #: The tensors of the files that it comes from.
    names: tuple[str, ...] = ()
    #: How it is quantised, if it is.
    kind: str | None = None
    #: It is not just those under another name: they were joined, split or transposed.
    converted: bool = False


def shard_files(folder: Path, model: str) -> list[Path]:
    """Return the safetensors files in a model's folder, or refuse pickled weights. `model` names it in errors."""
    if (folder / SINGLE).exists():
        return [folder / SINGLE]
    if not (folder / INDEX).exists():
        raise SparsexpertError(
            f"{model} has no safetensors weights, and pickled ones can run code. If you trust it, convert it in Python "
            "with `for c in AutoModelForCausalLM, AutoTokenizer: c.from_pretrained(MODEL).save_pretrained(FOLDER)`, "
            "and give that folder."
        )
    with as_user_error(f"{INDEX} of {model} cannot be read", "fetch or copy it again"):
        names = set(json.loads((folder / INDEX).read_bytes())["weight_map"].values())
        return sorted(folder / Path(name).name for name in names)


def in_files(files: Sequence[Path], model: str) -> dict[str, Stored]:
    """Return the files' tensors by name. They are read, not mapped, so memory holds only what is in use."""

    def reading(file: Path) -> Any:
        return as_user_error(f"The weights of {model} in {file.name} cannot be read", "fetch or copy that file again")

    def read(file: Path, opened: Any, name: str) -> Tensor:
        with reading(file):
            return opened.get_tensor(name)

    found = {}
    for file in files:
        with reading(file):
            opened = safe_open(file, "pt", backend="pread")
            for name in opened.keys():  # noqa: SIM118
                header = opened.get_slice(name)
                found[name] = Stored(
                    tuple(header.get_shape()),
                    getattr(torch, TYPE_NAMES[header.get_dtype()]),
                    partial(read, file, opened, name),
                    (name,),
                )
    return found


def in_memory(tensors: Mapping[str, Tensor]) -> dict[str, Stored]:
    """Return tensors in memory as `Stored` entries, each cloned when it is read."""
    return {name: Stored(tuple(tensor.shape), tensor.dtype, tensor.detach().clone) for name, tensor in tensors.items()}


def in_number_order(name: str) -> str:
    """Return a sorting key under which layers.2 comes before layers.10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(6), name)


def short_name(name: str) -> str:
    """Return a tensor's name without the parts that depend on what saved it."""
    return _WRAPPERS.sub("", name)


def _converted(convert: Conversion, stored: Mapping[str, Stored], name: str) -> Tensor:
    return convert(lambda key: stored[key].read())[name].contiguous()


def _by_model_name(meta: Any, stored: Mapping[str, Stored], model: str) -> dict[str, Stored]:
    """Return a checkpoint's tensors as transformers would load them. Those that are from no file have their names."""
    found = {name: entry for name, entry in stored.items() if not entry.names}
    for name, keys, convert in from_checkpoint(meta, stored.keys() - found.keys()):
        if convert is None:
            found[name] = stored[keys[0]]
            continue
        with as_user_error(f"The tensors of {model} for {name} do not fit together", "use a whole checkpoint"):
            shapes = convert(lambda key: torch.empty(stored[key].shape, dtype=stored[key].dtype, device="meta"))
        for part, like in shapes.items():
            read, names = partial(_converted, convert, stored, part), tuple(keys)
            found[part] = Stored(tuple(like.shape), like.dtype, read, names, stored[keys[0]].kind, converted=True)
    return found


def match(
    meta: Any, stored: Mapping[str, Stored], model: str, change: Callable[[dict[str, Stored]], None] | None = None
) -> dict[str, Stored]:
    """Return an entry for each name of a parameter, and for the buffers that were saved.

    Tied parameters share one, unless they were stored apart. `change` may replace entries before they are checked.
    """
    found = _by_model_name(meta, stored, model)
    taken = {name for entry in found.values() for name in entry.names}
    unmatched = {short_name(name): entry for name, entry in stored.items() if name not in taken}
    found = {name: entry for name in meta.state_dict() if (entry := found.get(name) or unmatched.get(short_name(name)))}
    if change:
        change(found)
    tied: dict[Tensor, list[str]] = defaultdict(list)
    for name, like in meta.named_parameters(remove_duplicate=False):
        tied[like].append(name)
    buffers = {name: like for name, like in saved_buffers(meta).items() if name in found}
    matched, missing = {name: found[name] for name in buffers}, []
    misshapen = [name for name, like in buffers.items() if found[name].shape != like.shape]
    for like, names in tied.items():
        entries = {name: found[name] for name in names if name in found}
        misshapen += [name for name, entry in entries.items() if entry.shape != like.shape]
        if not entries:
            missing.append(names[0])
            continue
        first, *others = entries.values()
        apart = any(other is not first and not torch.equal(first.read(), other.read()) for other in others)
        matched |= {name: entries.get(name, first) if apart else first for name in names}
    if missing:
        raise SparsexpertError(f"{model} lacks the tensors {', '.join(missing[:8])}; use a whole checkpoint.")
    if misshapen:
        raise SparsexpertError(
            f"The weights of {model} do not fit config.json in {len(misshapen)} tensors: "
            f"{', '.join(misshapen[:8])}; restore the model's own config."
        )
    return matched
