"""The output head and its cross-entropy loss, on supervised positions only and a few rows of logits at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sparsexpert.data.batches import IGNORE, Batch
from sparsexpert.forward.sequence_packing import hidden_states
from sparsexpert.models.building import output_head
from sparsexpert.models.specs import Logits
from sparsexpert.models.structure import Network

#: How many logits exist at once, and how many of them are in float32. On a CPU the latter stay in its cache.
_AT_ONCE = {"cpu": (2**24, 2**19), "other": (2**27, 2**27)}


@dataclass(frozen=True)
class TrainedRows:
    """Rows of the head that are being trained: (k,) token ids, and the (k, width) rows that stand in for theirs."""

    ids: Tensor
    rows: Tensor


def _log_softmax(outputs: Tensor, form: Logits) -> Tensor:
    logits = outputs[:, : form.size] if form.scale == 1 else outputs[:, : form.size] * form.scale
    return (torch.tanh(logits / form.cap) * form.cap if form.cap else logits).float().log_softmax(-1)


def _chunking(form: Logits, device: torch.device) -> list[int]:
    return [max(2, size // form.size) for size in _AT_ONCE.get(device.type, _AT_ONCE["other"])]


def _cross_entropy(
    logits: Tensor, wanted: Tensor, weights: Tensor | None, form: Logits, sums: Tensor, entropy: bool, slope: bool
) -> None:
    """Add the rows' loss and entropy to `sums`. With `slope`, overwrite the logits with the loss's gradient.

    `wanted` is (rows, k) tokens. With their probabilities in `weights`, all other tokens count as one more class.
    """
    log_p = _log_softmax(logits, form)
    found = log_p.gather(1, wanted)
    sums[0] -= (found if weights is None else found * weights).sum()
    if not (entropy or slope or weights is not None):
        return
    p = log_p.exp()
    if entropy:
        sums[1] -= log_p.mul_(p).sum()
    if weights is None:
        p.scatter_add_(1, wanted, torch.full_like(wanted, -1, dtype=p.dtype))
    else:
        rest, wanted_rest = (
            p.scatter_(1, wanted, 0).sum(1, True).clamp_min_(1e-30),
            (1 - weights.sum(1, True)).clamp_min_(0),
        )
        sums[0] -= (wanted_rest * rest.log()).sum()
        p.mul_(1 - wanted_rest / rest).scatter_(1, wanted, found.exp() - weights)
    if slope:
        p = p if form.scale == 1 else p.mul_(form.scale)
        logits.copy_(p.mul_(1 - torch.tanh(logits * (form.scale / form.cap)).square()) if form.cap else p)


class _HeadLoss(torch.autograd.Function):
    """Summed cross-entropy and entropy. The gradient is taken at once, so no logits outlive their chunk."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        rows: Tensor | None,
        ids: Tensor | None,
        head: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        weights: Tensor | None,
        form: Logits,
        with_entropy: bool,
    ) -> tuple[Tensor, Tensor]:
        sums = torch.zeros(2, device=hidden.device)
        grad = torch.empty_like(hidden) if ctx.needs_input_grad[0] else None
        row_grad = None if rows is None else torch.zeros_like(rows, dtype=torch.float32)
        step, piece = _chunking(form, head.device)
        buffer = hidden.new_empty(min(step, len(hidden)), len(head))
        for start in range(0, len(hidden), step):
            chunk = hidden[start : start + step]
            logits = torch.mm(chunk, head.T, out=buffer[: len(chunk)])
            if rows is not None:
                logits[:, ids] = chunk @ rows.to(chunk.dtype).T
            if bias is not None:
                logits += bias
            for number, part in enumerate(logits.split(piece)):
                own = slice(first := start + number * piece, first + len(part))
                given = targets[own].long(), None if weights is None else weights[own].float()
                _cross_entropy(part, *given, form, sums, with_entropy, grad is not None)
            if grad is not None:
                grad[start : start + step] = logits @ head
                if rows is not None and row_grad is not None:
                    grad[start : start + step] += logits[:, ids] @ (rows - head[ids]).to(chunk.dtype)
                    row_grad += logits[:, ids].float().T @ chunk.float()
        ctx.save_for_backward(grad, row_grad)
        loss, entropy = sums[0].clone(), sums[1].clone()
        ctx.mark_non_differentiable(entropy)
        return loss, entropy

    @staticmethod
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        grad, row_grad = ctx.saved_tensors
        return grad * scale, None if row_grad is None else row_grad * scale, *[None] * 7


def _frozen_head(network: Network) -> tuple[Tensor, Tensor | None]:
    head, size = output_head(network.model), network.spec.logits.size
    head = getattr(head, "original_module", head)
    return head.weight.detach()[:size], None if head.bias is None else head.bias.detach()[:size]


def summed_loss(
    network: Network, batch: Batch, *, entropy: bool = False, trained: TrainedRows | None = None
) -> tuple[Tensor, Tensor]:
    """Return the cross-entropy summed over the batch's targets, and the summed entropy (zero unless asked for).

    A batch with soft targets is scored against those, which is the KL divergence from them plus a constant.
    """
    supervised = batch.targets != IGNORE
    return _HeadLoss.apply(
        hidden_states(network, batch)[supervised],
        trained.rows if trained else None,
        trained.ids if trained else None,
        *_frozen_head(network),
        *(batch.soft or (batch.targets[supervised, None], None)),
        network.spec.logits,
        entropy,
    )


def predictions(network: Network, hidden: Tensor) -> Iterator[Tensor]:
    """Yield the float32 log probabilities of the next token for (positions, width) states, some positions at a time."""
    head, form = output_head(network.model), network.spec.logits
    step, piece = _chunking(form, hidden.device)
    return (_log_softmax(logits, form) for chunk in hidden.split(step) for logits in head(chunk).split(piece))


def log_probabilities(network: Network, hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return the log probability of each target, and the likeliest token in its place, from (targets, width) states."""
    found, likeliest, first = [], [], 0
    for log_p in predictions(network, hidden):
        found.append(log_p.gather(1, targets[first : first + len(log_p), None])[:, 0])
        likeliest.append(log_p.argmax(1))
        first += len(log_p)
    return torch.cat(found), torch.cat(likeliest)


def summed_predictions(network: Network, hidden: Tensor) -> Tensor:
    """Return the sum of the next-token distributions of (positions, width) states."""
    total = torch.zeros(len(output_head(network.model).weight), device=hidden.device)
    for log_p in predictions(network, hidden):
        total[: log_p.shape[1]] += log_p.exp_().sum(0)
    return total
