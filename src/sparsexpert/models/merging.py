"""A peft adapter as a change to its base model's tensors, which is made in float32 as each is read."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from sparsexpert.errors import SparsexpertError, as_user_error
from sparsexpert.models.checkpoint import Stored, in_files, short_name

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_PART = re.compile(
    r"(?P<module>.+?)\.(?P<part>lora_[AB]\.weight|lora_B\.bias|lora_embedding_[AB]|lora_magnitude_vector(\.weight)?"
    r"|(token_adapter\.)?trainable_tokens_delta|(base_layer\.)?(weight|bias))"
)
#: Options with which an adapter is not a sum with the weights of the base model that it names.
_UNMERGEABLE = "layer_replication", "alora_invocation_tokens", "use_qalora", "target_parameters", "arrow_config"
_OWN_BASE = "pissa", "olora", "corda", "loftq", "lora_ga"
_HINT = "merge it with peft's merge_and_unload(), and give that folder"


def _text_name(name: str) -> str:
    """Return a name that is the same whether a multimodal model was trained whole or as its language model."""
    return short_name(name).replace("language_model.", "")


class SavedLora:
    """The LoRA adapter in a folder. `name` is what errors call it."""

    def __init__(self, folder: Path, name: str) -> None:
        self.folder, self._name = folder, name
        if not (folder / WEIGHTS).is_file():
            raise SparsexpertError(
                f"{name} has no {WEIGHTS}; pickled adapters are not read, so save it again with peft."
            )
        with as_user_error(f"The adapter {name} cannot be read", "fetch or copy it again"):
            self.config = dict(json.loads((folder / CONFIG).read_bytes()))
        self.tensors = in_files([folder / WEIGHTS], name)

    @property
    def base(self) -> str | None:
        """The base model that the adapter names."""
        return self.config.get("base_model_name_or_path")

    def _modules(self) -> dict[str, dict[str, Stored]]:
        """Return each module's tensors by part, or refuse an adapter that cannot be merged."""
        config, modules = self.config, dict[str, dict[str, Stored]]()
        odd = [str(config.get("peft_type"))] * (config.get("peft_type") != "LORA") + [*filter(config.get, _UNMERGEABLE)]
        odd += [kind for kind in _OWN_BASE if str(config.get("init_lora_weights")).startswith(kind)]
        for key, entry in self.tensors.items():
            if found := _PART.fullmatch(key.removeprefix("base_model.model.")):
                part = re.sub(r"^(base_layer|token_adapter)\.|(?<=vector)\.weight", "", found["part"])
                modules.setdefault(found["module"].removesuffix(".token_adapter"), {})[part] = entry
            else:
                odd.append(key)
        if odd:
            raise SparsexpertError(f"The adapter {self._name} has {odd[0]}, which cannot be merged here; {_HINT}.")
        return modules

    def vocabulary(self, embedding: str) -> int | None:
        """Return the rows of the embedding, if the adapter brings its own, as it does when tokens were added."""
        own = (parts for module, parts in self._modules().items() if _text_name(module) == _text_name(embedding))
        return next((parts["weight"].shape[0] for parts in own if "weight" in parts), None)

    def _scale(self, module: str, rank: int) -> float:
        patterns = (self.config.get("alpha_pattern") or {}).items()
        alpha = next((a for key, a in patterns if re.fullmatch(rf"(.*\.)?({key})", module)), self.config["lora_alpha"])
        return alpha / (rank**0.5 if self.config.get("use_rslora") else rank)

    def _merged(self, module: str, parts: Mapping[str, Stored], read: Callable[[], Tensor], flipped: bool) -> Tensor:
        weight = read().float()
        if "trainable_tokens_delta" in parts:
            rows = self.config["trainable_token_indices"]
            if isinstance(rows, dict):
                rows = next((ids for key, ids in rows.items() if module.endswith(key)), next(iter(rows.values())))
            weight[rows] = parts["trainable_tokens_delta"].read().float()
        if factors := _factors(parts):
            a, b = (factor.read().float() for factor in factors)
            matrix = (weight.T if flipped else weight).addmm_(b, a, alpha=self._scale(module, len(a)))
            if "lora_magnitude_vector" in parts:  # DoRA
                matrix *= (parts["lora_magnitude_vector"].read().float().flatten() / matrix.norm(dim=1))[:, None]
        return weight

    def merge_into(self, model: Any, found: dict[str, Stored]) -> None:
        """Change the entries of a base model's tensors, which are by their names in the meta `model`."""
        names = {_text_name(name): name for name, _ in model.named_modules()}
        for module, parts in self._modules().items():
            with as_user_error(f"{module} of the adapter {self._name} does not fit {self.base}", "name its own base"):
                layer = model.get_submodule(name := names[_text_name(module)])
                for part in parts.keys() & {"weight", "bias"}:
                    like = found.get(f"{name}.{part}", parts[part])
                    found[f"{name}.{part}"] = replace(like, shape=parts[part].shape, read=parts[part].read)
                if "lora_B.bias" in parts:
                    bias, added = found[f"{name}.bias"], parts["lora_B.bias"]
                    read = partial(_added, bias, added, self._scale(module, parts["lora_A.weight"].shape[0]))
                    found[f"{name}.bias"] = replace(bias, read=read)
                if not parts.keys() - {"weight", "bias"}:
                    continue
                tied = [key for key, value in model.named_parameters(remove_duplicate=False) if value is layer.weight]
                base = found.get(f"{name}.weight") or next(found[key] for key in tied if key in found)
                flipped = not isinstance(layer, nn.Linear)  # an embedding, or GPT-2's Conv1D
                if (factors := _factors(parts)) and (
                    (factors[1].shape[0], factors[0].shape[1]) != base.shape[:: -1 if flipped else 1]
                    or factors[1].shape[1] != factors[0].shape[0]
                ):
                    raise ValueError("its shape differs")
                # Trained rows belong to both sides of a tie, but LoRA changes only the side that it is on.
                found |= {key: found.get(key, base) for key in tied}
                merged = replace(base, read=partial(self._merged, module, parts, base.read, flipped))
                found |= dict.fromkeys([f"{name}.weight"] if factors else tied, merged)


def _factors(parts: Mapping[str, Stored]) -> list[Stored]:
    """Return A and B, if there are such."""
    pairs = ("lora_A.weight", "lora_B.weight"), ("lora_embedding_A", "lora_embedding_B")
    return [parts[name] for pair in pairs if parts.keys() & pair for name in pair]


def _added(first: Stored, second: Stored, scale: float) -> Tensor:
    return first.read().float() + scale * second.read().float()
