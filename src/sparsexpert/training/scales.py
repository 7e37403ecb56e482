"""Training the row and column scales of quantised matrices, which changes a file and not its size.

Scales are rounded as the file stores them, behind a straight-through estimator, so what is trained is what is saved.
"""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sparsexpert.models.patching import replace_forward, restore_forward
from sparsexpert.models.structure import Matrix, Network
from sparsexpert.schemes.tiles import Axis
from sparsexpert.storage.run_state import RunState

#: A matrix's rows and its columns, if those have scales.
Axes = tuple[Axis, Axis | None]
#: A scale can move by at least this many octaves, unless its axis spans too many already.
_MARGIN = 0.25


class TrainedAxis(nn.Module):
    """A factor on the scale of each row or column. Its parameter is the factor's natural logarithm."""

    def __init__(self, axis: Axis, device: torch.device) -> None:
        super().__init__()
        self.axis, self.change = axis.refined(_MARGIN), nn.Parameter(torch.zeros(len(axis.ranks), device=device))
        self._start, self._per_step = self.axis.exponents.to(device, torch.float32), math.log(2) / self.axis.per_octave

    def _exponents(self) -> Tensor:
        return (self._start + self.change.detach() / self._per_step).round_().clamp_(0, 255)

    def forward(self) -> Tensor:
        """Return the float32 factors."""
        return ((self._exponents() - self._start) * self._per_step + (self.change - self.change.detach())).exp()

    def trained(self) -> Axis:
        """Return the axis with the factors in it."""
        return self.axis._replace(exponents=self._exponents().byte().cpu())


def _forward(matrix: Matrix, x: Tensor) -> Tensor:
    rows, *columns = (axis().to(x.dtype) for axis in matrix.layer.trained_axes)
    out = nn.functional.linear(x * columns[0] if columns else x, matrix.weight) * rows
    return out if matrix.layer.bias is None else out + matrix.layer.bias


def attach_scales(network: Network, axes: Mapping[str, Axes]) -> Any:
    """Give the blocks' matrices that have `axes` trainable scales, and return the model."""
    for matrix in (matrix for matrix in network.matrices if matrix.name in axes):
        matrix.layer.trained_axes = nn.ModuleList(TrainedAxis(a, network.device) for a in axes[matrix.name] if a)
        replace_forward(matrix.layer, partial(_forward, matrix))
    return network.model


@torch.no_grad()
def merge_scales(model: Any, network: Network, state: RunState) -> dict[str, Axes]:
    """Move the scales that `model` has trained into the weights of `network`, and return them.

    `network` is that model's own or, if the model is sharded, the offloaded one that it came from.
    """
    trained = {}
    for matrix in (matrix for matrix in Network(model).matrices if hasattr(matrix.layer, "trained_axes")):
        trained[matrix.name] = matrix.layer.trained_axes
        del matrix.layer.trained_axes
        restore_forward(matrix.layer)
    for block in network.each():
        for matrix in (matrix for matrix in block.matrices if matrix.name in trained):
            rows, *columns = (axis() for axis in trained[matrix.name])
            matrix.write(matrix.weight * rows[:, None] * math.prod(columns))
        network.keep(block, state)
    return {
        name: (rows.trained(), columns[0].trained() if columns else None) for name, (rows, *columns) in trained.items()
    }
