"""Modules that stand in for Linear, Conv1D and Embedding, with their weights packed. They are for inference."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache

import torch
from torch import Tensor, nn

from sparsexpert.kernels.operands import BaseOperand
from sparsexpert.models.patching import replace_forward
from sparsexpert.models.structure import Matrix, Network, by_parameter
from sparsexpert.schemes.packed import Packed


class _PackedModule(nn.Module):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        # Some models ask a weight for its type or its device.
        self.weight = nn.Buffer(torch.empty(0, dtype=dtype), persistent=False)


class PackedLinear(_PackedModule):
    """A linear layer whose weight stays packed."""

    def __init__(self, operand: BaseOperand, dtype: torch.dtype) -> None:
        super().__init__(dtype)
        self.operand = operand

    def forward(self, x: Tensor) -> Tensor:
        """Map (..., in) to (..., out)."""
        return self.operand.times(x.detach().reshape(-1, x.shape[-1])).view(*x.shape[:-1], -1)


class PackedEmbedding(_PackedModule):
    """An embedding whose weight stays packed, as one matrix or as several side by side."""

    def __init__(self, operands: Sequence[BaseOperand], dtype: torch.dtype, scale: Tensor | float) -> None:
        super().__init__(dtype)
        self.operands, self.num_embeddings = tuple(operands), operands[0].shape[0]
        self.scale = nn.Buffer(torch.as_tensor(scale).to(dtype), persistent=False)

    def forward(self, ids: Tensor) -> Tensor:
        """Map token ids (...) to (..., width)."""
        rows = torch.cat([operand.rows(ids.flatten(), self.scale.dtype) for operand in self.operands], 1)
        return (rows * self.scale).unflatten(0, ids.shape)


def use_routed_children(network: Network) -> None:
    """Have each mixture run its experts' own modules for good, and drop the stacks that they stand for."""
    for mixture in (block.mixture for block in network.blocks if block.mixture):
        replace_forward(mixture.module, mixture)
        for stack in mixture.stacks:
            delattr(mixture.module, stack)


def install_packed(lay_out: Callable[..., BaseOperand], network: Network, matrices: Mapping[Matrix, Packed]) -> None:
    """Replace each matrix's module by a packed one. `lay_out` makes a device's operand from a matrix and its bias."""
    shared, dtype = cache(lay_out), network.dtype  # a tied head and its embedding share theirs
    for name, parts in by_parameter(matrices).items():
        if isinstance(old := parts[0].layer, nn.Embedding):
            operands = [shared(matrices[part], None) for part in parts]
            new = PackedEmbedding(operands, dtype, getattr(old, "embed_scale", 1.0))
            network.model.set_submodule(name.removesuffix(".weight"), new)
            continue
        for part in parts:
            network.model.set_submodule(part.name, PackedLinear(shared(matrices[part], part.layer.bias), dtype))
    use_routed_children(network)
