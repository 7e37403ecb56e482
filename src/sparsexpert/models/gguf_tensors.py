"""Between a model's parameters and the tensors of a GGUF file."""

from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor

from sparsexpert.errors import SparsexpertError, as_user_error
from sparsexpert.models.checkpoint import Stored
from sparsexpert.models.structure import Network


class GgufNames:
    """How llama.cpp names and orders the parameters of a model."""

    def __init__(self, network: Network) -> None:
        self.architecture = str(network.family.gguf)
        self.head_size: int = network.model.model.layers[0].self_attn.head_dim
        self._names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[self.architecture.upper()], len(network.blocks))

    def key(self, name: str) -> str:
        """Return a parameter's name in the file."""
        return str(self._names.get_name(name, (".weight", ".bias")))

    def reordered(self, name: str, rows: Tensor, back: bool = False) -> Tensor:
        """Return a parameter's rows in the file's order, or with `back` in the model's."""
        if self.architecture != "llama" or name.split(".")[-2] not in ("q_proj", "k_proj"):
            return rows
        # transformers rotates the two halves of a head against each other, and llama.cpp neighbours.
        return rows.unflatten(0, (-1, *(2, self.head_size // 2)[:: -1 if back else 1])).transpose(1, 2).flatten(0, 2)


def in_gguf(file: Path, meta: Network, dtype: torch.dtype) -> dict[str, Stored]:
    """Return the parameters in a file, each dequantised when it is read. They count as `dtype`."""
    if not meta.family.gguf:
        raise SparsexpertError(f"{file} is not of the model in config.json; export it again.")
    names, reading = GgufNames(meta), partial(as_user_error, f"{file} cannot be read", "copy or export it again")
    with reading():
        tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}

    def read(name: str, tensor: Any) -> Tensor:
        with reading():
            values = np.require(gguf.dequantize(tensor.data, tensor.tensor_type), requirements="W")
        return names.reordered(name, torch.from_numpy(values), back=True)

    return {
        name: Stored(
            tuple(tensor.shape[::-1].tolist()), dtype, partial(read, name, tensor), kind=tensor.tensor_type.name
        )
        for name, _ in meta.model.named_parameters()
        if (tensor := tensors.get(names.key(name)))
    }
