"""PyTorch's 2:4 kernels, for the shapes of matrix at which they measure faster than the dense product."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.sparse import to_sparse_semi_structured
from torch.utils.benchmark import Timer

from sparsexpert.models.structure import Network
from sparsexpert.models.zeros import pattern_of

#: A typical answer, as the tokens in a product and the number of such products.
_ANSWER = {512: 1, 1: 128}


def _seconds(weight: Tensor) -> float:
    total = 0.0
    for tokens, times in _ANSWER.items():
        x = torch.randn(tokens, weight.shape[1], device=weight.device, dtype=weight.dtype)
        names = {"linear": nn.functional.linear, "x": x, "weight": weight}
        total += times * Timer("linear(x, weight)", globals=names, num_threads=torch.get_num_threads()).timeit(20).mean
    return total


def has_kernels(network: Network) -> bool:
    """Say whether PyTorch's 2:4 kernels support the network's device and type."""
    return (
        network.device.type == "cuda"
        and network.dtype.itemsize == 2
        and torch.backends.cusparselt.is_available()
        and torch.cuda.get_device_capability(network.device) >= (8, 0)
    )


def use_where_faster(
    network: Network,
    convert: Callable[[Tensor], Tensor] = to_sparse_semi_structured,
    seconds: Callable[[Tensor], float] = _seconds,
) -> list[str]:
    """Convert the matrices of a 2:4 model that gain by it, and return their names. Only the speed changes."""
    if pattern_of(network) != "2:4":
        return []
    faster: dict[torch.Size, bool] = {}
    converted = []
    for matrix in network.matrices:
        weight = matrix.weight
        if matrix.is_routed or matrix.is_transposed or any(size % 64 for size in weight.shape):
            continue
        if 2 * int(weight.count_nonzero()) > weight.numel():  # left dense by --only
            continue
        if weight.shape not in faster:
            faster[weight.shape] = seconds(convert(weight)) < seconds(weight)
        if faster[weight.shape]:
            matrix.layer.weight = nn.Parameter(convert(weight), False)
            converted.append(matrix.name)
    return converted
