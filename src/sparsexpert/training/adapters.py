"""peft's LoRA adapters on a network: reading, merging and restarting them."""

import math
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from peft.utils import SAFETENSORS_WEIGHTS_NAME as WEIGHTS
from safetensors.torch import save
from torch import Tensor, nn

from sparsexpert.compat import peft_adapts
from sparsexpert.errors import SparsexpertError
from sparsexpert.forward.loss import TrainedRows
from sparsexpert.models.building import output_head
from sparsexpert.models.structure import Matrix, Network
from sparsexpert.storage.run_state import RunState


class Adapter:
    """The active LoRA adapter of one matrix: U = W + scale·B·A."""

    def __init__(self, matrix: Matrix) -> None:
        layer: Any = matrix.module
        names = [name for name in layer.active_adapters if name in layer.lora_A]
        if len(names) != 1 or layer.lora_variant or layer.lora_B[names[0]].bias is not None:
            raise SparsexpertError(f"{matrix.name} must have one plain LoRA adapter (no DoRA or other variant).")
        self.matrix = matrix
        self.a: nn.Parameter = layer.lora_A[names[0]].weight
        self.b: nn.Parameter = layer.lora_B[names[0]].weight
        self.scale: float = layer.scaling[names[0]]

    @torch.no_grad()
    def merged(self, weight: Tensor | None = None) -> Tensor:
        """Return U in float32, with the matrix's own W unless another is given."""
        weight = self.matrix.weight if weight is None else weight
        return torch.addmm(weight.float(), self.b.float(), self.a.float(), alpha=self.scale)

    @torch.no_grad()
    def restart(self) -> None:
        """Initialise A again and set B to zero, as in a new adapter."""
        nn.init.kaiming_uniform_(self.a, a=math.sqrt(5))
        self.b.zero_()


def adapters_of(network: Network) -> dict[str, Adapter]:
    """Return the adapter of each matrix that has one, by matrix name."""
    return {matrix.name: Adapter(matrix) for matrix in network.matrices if hasattr(matrix.module, "lora_A")}


def attach(network: Network, rank: int, new_tokens: Collection[int] = ()) -> Any:
    """Put float32 adapters on the matrices, and return the peft model. The head's `new_tokens` rows train too."""
    model, rows = network.model, None
    if new_tokens:
        head, embedding = output_head(model), model.get_input_embeddings()
        owner = embedding if head.weight is embedding.weight else head
        rows = {name: sorted(new_tokens) for name, module in model.named_modules() if module is owner}
    if not (names := [matrix.name for matrix in network.matrices if peft_adapts(model, matrix.name)]):
        raise SparsexpertError(f"This {model.config.model_type} model has no linear map in its blocks to train.")
    config = LoraConfig(
        r=rank,
        lora_alpha=2 * rank,
        target_modules=names,
        fan_in_fan_out=any(matrix.is_transposed and not matrix.is_routed for matrix in network.matrices),
        trainable_token_indices=rows,
    )
    return get_peft_model(model, config)


def save_adapter(model: Any, folder: Path) -> None:
    """Write a standard peft adapter. It names no base model, since peft would give a path of this machine."""
    config = replace(model.peft_config["default"], base_model_name_or_path=None, task_type="CAUSAL_LM")
    config.inference_mode = True
    config.save_pretrained(folder)
    tensors = get_peft_model_state_dict(model, save_embedding_layers=False)
    (folder / WEIGHTS).write_bytes(
        save({name: tensor.cpu().clone() for name, tensor in tensors.items()}, {"format": "pt"})
    )


def trained_rows(network: Network) -> TrainedRows | None:
    """Return the rows of the output head that are being trained, if any are."""
    tokens = getattr(output_head(network.model), "token_adapter", None)
    if tokens is None:
        return None
    return TrainedRows(
        torch.tensor(tokens.token_indices["default"], device=network.device), tokens.trainable_tokens_delta["default"]
    )


def merge(model: Any, masked: bool, into: tuple[Network, RunState] | None = None) -> Network:
    """Fold the adapters into the weights in float32, cast once, and return the plain model.

    With `masked`, the weight becomes W + M ⊙ scale·B·A, where M marks W's nonzeros. A sharded model is merged `into`
    the offloaded network that it came from.
    """
    adapters, trained = adapters_of(Network(model)), trained_rows(Network(model))
    network = into[0] if into else Network(model.unload().eval().requires_grad_(False))
    for block in network.each():
        for matrix in (matrix for matrix in block.matrices if matrix.name in adapters):
            matrix.write(adapters[matrix.name].merged(matrix.weight), matrix.weight.bool() if masked else None)
        if into:
            network.keep(block, into[1])
    if trained:
        head = output_head(network.model).weight
        head.data[trained.ids] = trained.rows.detach().to(head.dtype)
    return network
