"""Building a transformers model from its config, and finding the parts that every decoder has."""

import copy
import json
import re
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)

from sparsexpert.compat import float32_names
from sparsexpert.errors import SparsexpertError

#: Entries of a config that change nothing in what the weights compute.
_INCIDENTAL = re.compile(
    r"_.*|.*(_token_ids?|dtype|dropout|pdrop)|transformers_version|architectures|auto_map|use_cache|output_.*"
    r"|return_dict|quantization_config"
)
_TOWER = re.compile(r"vision|visual|image|video|audio|speech|sound|vqmodel|projector")
_POSITIONS = "max_position_embeddings", "max_target_positions", "max_seq_len"
#: The positions of a model that states no limit, as a recurrent one.
_ANY_LENGTH = 2**20
#: A blank tensor of more elements is a weight, and no buffer that a model computes for itself.
_LARGE = 2**26


def auto_class(config: Any) -> Any:
    """Return the class that builds a config's model, or refuse it. A multimodal one is built with all its towers."""
    if config.get_text_config() is not config and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        found = None if config.is_encoder_decoder else AutoModelForImageTextToText
    else:
        found = AutoModelForCausalLM if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING else None
    if found is None:
        raise SparsexpertError(f"Models of type {config.model_type!r} are not causal language models; give a decoder.")
    return found


class _LargeOnMeta(TorchFunctionMode):
    """`init_empty_weights` allocates a parameter before it moves it, and one stack of experts can exceed the memory."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        like = function(*args, **kwargs | {"device": "meta"}) if function in (torch.empty, torch.zeros) else None
        return like if like is not None and like.numel() > _LARGE else function(*args, **kwargs)


def empty_model(config: Any, dtype: torch.dtype, **options: Any) -> Any:
    """Return the model of a config with its buffers, and with its parameters on the meta device."""
    with init_empty_weights(), _LargeOnMeta():
        return auto_class(config).from_config(copy.deepcopy(config), dtype=dtype, trust_remote_code=False, **options)


def meta_model(config: Any) -> Any:
    """Return the model of a config, all on the meta device and with its parameters tied."""
    with torch.device("meta"):
        return auto_class(config).from_config(copy.deepcopy(config), trust_remote_code=False)


def architecture(config: Any) -> dict[str, Any]:
    """Return the entries of a config that decide what the language model's weights compute."""
    entries = json.loads(config.get_text_config().to_json_string(use_diff=False))
    return {name: value for name, value in entries.items() if not _INCIDENTAL.fullmatch(name)}


def positions(config: Any) -> int:
    """Return the most tokens that a model takes."""
    stated = (getattr(config.get_text_config(), name, None) or 0 for name in _POSITIONS)
    return next((count for count in stated if count > 0), _ANY_LENGTH)


def blocks_name(model: Any) -> str:
    """Return the name of the list of layers that holds most of the language model's parameters."""
    lists = ((name, part) for name, part in model.named_modules() if isinstance(part, nn.ModuleList))
    sizes = {name: sum(p.numel() for p in part.parameters()) for name, part in lists if not _TOWER.search(name)}
    if not any(sizes.values()):
        raise SparsexpertError("The model has no transformer blocks, so there is nothing to prune.")
    return max(sizes, key=sizes.__getitem__)


def output_head(model: Any) -> Any:
    """Return the module that gives the logits. Some multimodal models leave it to their language model."""
    head = model.get_output_embeddings()
    return model.get_decoder().get_output_embeddings() if head is None and hasattr(model, "language_model") else head


def saved_buffers(model: Any) -> dict[str, Tensor]:
    """Return the buffers that a checkpoint holds, such as a router's bias."""
    saved = model.state_dict().keys()
    return {name: buffer for name, buffer in model.named_buffers() if name in saved}


def working_dtype(model: Any, name: str, like: Tensor, dtype: torch.dtype) -> torch.dtype:
    """Return a parameter's type in a model of `dtype`: some must stay float32, and some are integers."""
    if not like.is_floating_point():
        return like.dtype
    return torch.float32 if any(re.search(part, name) for part in float32_names(model, dtype)) else dtype
