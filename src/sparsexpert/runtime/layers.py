"""Modules that stand in for Linear, Conv1D and Embedding, with their weights packed. They are for inference."""

from collections.abc import Callable, Mapping
from functools import cache

import torch
from torch import Tensor, nn

from sparsexpert.kernels.operands import BaseOperand
from sparsexpert.models.structure import Matrix, Network
from sparsexpert.schemes.packed import Packed


class PackedLinear(nn.Module):
    """A linear layer whose weight stays packed."""

    def __init__(self, operand: BaseOperand) -> None:
        super().__init__()
        self.operand = operand

    def forward(self, x: Tensor) -> Tensor:
        """Map (..., in) to (..., out)."""
        return self.operand.times(x.detach().reshape(-1, x.shape[-1])).view(*x.shape[:-1], -1)


class PackedEmbedding(nn.Module):
    """An embedding whose weight stays packed."""

    def __init__(self, operand: BaseOperand, dtype: torch.dtype, scale: Tensor | float) -> None:
        super().__init__()
        self.operand, self.num_embeddings = operand, operand.shape[0]
        self.scale = nn.Buffer(torch.as_tensor(scale).to(dtype), persistent=False)

    def forward(self, ids: Tensor) -> Tensor:
        """Map token ids (...) to (..., width)."""
        return (self.operand.rows(ids.flatten(), self.scale.dtype) * self.scale).unflatten(0, ids.shape)


def install_packed(lay_out: Callable[..., BaseOperand], network: Network, matrices: Mapping[Matrix, Packed]) -> None:
    """Replace each matrix's module by a packed one. `lay_out` makes a device's operand from a matrix and its bias."""
    shared = cache(lay_out)  # a tied head and its embedding
    for matrix, packed in matrices.items():
        old = matrix.layer
        if isinstance(old, nn.Embedding):
            new: nn.Module = PackedEmbedding(shared(packed, None), network.dtype, getattr(old, "embed_scale", 1.0))
        else:
            new = PackedLinear(shared(packed, old.bias))
        network.model.set_submodule(matrix.name, new)
