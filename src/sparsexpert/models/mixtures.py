"""Mixtures of experts. transformers stacks routed experts' matrices in two tensors; here each is a module."""

from typing import Any

import torch
from torch import Tensor, nn

from sparsexpert.compat import experts_gate, experts_norm

#: Llama 4's experts are all given every token, already weighted, and so zero where they were not chosen.
_UNROUTED = "Llama4TextExperts"


def stacks_experts(module: nn.Module) -> bool:
    """Say whether a module holds routed experts in transformers' usual way."""
    return type(module).__name__ == _UNROUTED or all(hasattr(module, name) for name in ("has_gate", "is_transposed"))


def stack_names(module: Any) -> tuple[str, str]:
    """Return the names of the experts' first and second matrices."""
    return "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj"


class Slice(nn.Linear):
    """One routed expert's matrix, as a view of the stack. It has no parameter of its own."""

    def __init__(self, experts: nn.Module, stack: str, index: int) -> None:
        nn.Module.__init__(self)
        self._experts, self.stack, self.index = (experts,), stack, index  # in a tuple, it is no child
        self.is_transposed: bool = getattr(experts, "is_transposed", True)
        self.out_features, self.in_features = self.weight.shape

    @property
    def stacked(self) -> Tensor:
        """The parameter that holds this matrix of all the experts."""
        return getattr(self._experts[0], self.stack)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """The (out, in) weight."""
        return self.stacked[self.index].T if self.is_transposed else self.stacked[self.index]

    @property
    def bias(self) -> Tensor | None:  # type: ignore[override]
        """The (out,) bias."""
        biases = getattr(self._experts[0], f"{self.stack}_bias", None)
        return None if biases is None else biases[self.index]


class Mixture:
    """A block's routed experts. Calling it does what their module does, but through that module's children.

    Those are added here, as INDEX.STACK. Hooks see them, and adapters and packed matrices can take their places.
    """

    def __init__(self, module: Any) -> None:
        self.module, self.stacks = module, stack_names(module)
        #: Gate and up alternate in the first matrix's rows, and do not follow each other.
        self.interleaved = not getattr(module, "is_concatenated", True)
        for index in range(0 if hasattr(module, "0") else len(module.down_proj)):
            module.add_module(str(index), nn.ModuleDict({stack: Slice(module, stack, index) for stack in self.stacks}))
        self.experts = [child for name, child in module.named_children() if name.isdigit()]

    def gated(self, first: Tensor) -> Tensor:
        """Return the (tokens, channels) input of an expert's second matrix, given the output of its first."""
        if type(self.module).__name__ == _UNROUTED:
            gate, up = first.chunk(2, -1)
            return self.module.act_fn(gate) * up
        return experts_gate(self.module, first)

    def tokens(self, rows: Tensor, *routing: Any) -> Tensor:
        """Return one row for each token, given the arguments of a call."""
        return rows if routing else rows.unflatten(0, (len(self.experts), -1)).sum(0)

    def _outputs(self, rows: Tensor, counts: list[int]) -> Tensor:
        """Run rows that are sorted by expert. One with no rows is still called, unless it is packed."""
        return torch.cat(
            [
                expert[self.stacks[1]](self.gated(expert[self.stacks[0]](piece)))
                for expert, piece in zip(self.experts, rows.split(counts), strict=True)
                if len(piece) or hasattr(self.module, self.stacks[1])
            ]
        )

    def __call__(self, rows: Tensor, *args: Tensor, **named: Tensor) -> Tensor:
        """After the rows come the chosen experts and their weights, each (tokens, experts for each token)."""
        if not (routing := [*args, *named.values()]):
            used = rows.ne(0).any(1)
            used[0] = True  # so that there is an output, which for zeros is zero
            outputs = self._outputs(rows[used], used.view(len(self.experts), -1).sum(1).tolist())
            return torch.zeros_like(rows).index_put((used,), outputs)
        chosen, weights = routing
        ids, order = chosen.flatten().sort(stable=True)
        real = ids < len(self.experts)  # any others are no experts, and give zero
        outputs = self._outputs(
            rows[order[real] // chosen.shape[1]], ids[real].bincount(minlength=len(self.experts)).tolist()
        )
        outputs = experts_norm(self.module, outputs, ids[real])
        by_token = nn.functional.pad(outputs, (0, 0, 0, len(ids) - len(outputs)))[order.argsort()]
        return (by_token.unflatten(0, chosen.shape) * weights[..., None]).sum(1).to(rows.dtype)
