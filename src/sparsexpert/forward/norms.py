"""RMSNorm with a hand-written backward pass, which keeps one narrow tensor where autograd keeps three wide ones."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from sparsexpert.models.patching import patched_forwards
from sparsexpert.models.structure import Network


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        wide = x.to(torch.float32, copy=True)
        scale = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(epsilon).rsqrt_()
        unit = wide.mul_(scale).to(x.dtype)
        ctx.save_for_backward(unit, weight, scale)
        return unit * weight

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        unit, weight, scale = ctx.saved_tensors
        grad = grad * weight
        along = (grad * unit).mean(-1, keepdim=True)
        return grad.addcmul_(unit, along, value=-1).mul_(scale.to(grad.dtype)), None, None


def _forward(module: Any) -> Any:
    return lambda x: _RMSNorm.apply(x, module.weight.detach(), module.variance_epsilon)


def plain_norms(network: Network) -> list[Any]:
    """Return the model's RMSNorm modules, if they compute just what Llama's do."""
    norms = [module for module in network.body.modules() if type(module).__name__.endswith("RMSNorm")]
    return norms if network.family.plain_norms else []


def fused_norms(network: Network) -> AbstractContextManager[None]:
    """Return a context in which the model uses the faster RMSNorm, whose weights get no gradient."""
    return patched_forwards({module: _forward(module) for module in plain_norms(network)})
