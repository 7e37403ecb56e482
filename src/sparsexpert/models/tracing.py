"""One small forward pass through a model without weights, with a record of what ran.

Large matrices are not multiplied: each gives random outputs instead. So the pass takes seconds at most, and
memory only for a few tokens, and autograd can tell how those outputs are combined.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from sparsexpert.models.arguments import shared_tensors, split_arguments
from sparsexpert.models.building import blocks_name, empty_model, output_head
from sparsexpert.models.mixtures import stacks_experts
from sparsexpert.models.patching import replace_forward

SHAPE = 2, 3
#: The head's first outputs: a small one shows the logits' scale, a huge one their cap, and the others test both.
HEAD_OUTPUTS = 2**-10, 2**20, -40.0, -3.0, 0.5, 7.0


@dataclass(eq=False)
class Call:
    """One run of a module. `input` and `output` are tensors of the autograd graph, and never change."""

    name: str
    module: nn.Module
    input: Tensor
    output: Tensor
    #: For a block or its child: all that it returned, which later code may have overwritten.
    returned: Any = None


@dataclass(eq=False)
class BlockTrace:
    """What happened in the first run of a block. Names are relative to it."""

    call: Call | None = None
    runs: int = 0
    arguments: tuple[Any, ...] = ()
    linears: list[Call] = field(default_factory=list)
    experts: list[Call] = field(default_factory=list)
    children: list[Call] = field(default_factory=list)
    active_experts: int = 1
    shares_state: bool = False


def first_tensor(value: Any) -> Any:
    """Return the hidden state in what a module returns."""
    return value[0] if isinstance(value, tuple | list) else value


def linear_shape(module: Any) -> tuple[int, int] | None:
    """Return (out, in) if all that a module of this trace computes is x·Wᵀ + b."""
    if type(module) is Conv1D:
        return module.weight.shape[1], module.weight.shape[0]
    if not isinstance(module, nn.Linear) or module.weight.ndim != 2:
        return None
    own, plain = dict(module.named_parameters()), type(module).forward is nn.Linear.forward
    if not plain and own.keys() <= {"weight", "bias"}:  # a subclass, which is tried with small weights
        small, x = {name: torch.randn((3, 5)[: value.ndim]) for name, value in own.items()}, torch.randn(4, 5)
        with suppress(Exception):
            found = torch.func.functional_call(module, small, x)
            plain = torch.allclose(found, nn.functional.linear(x, **small), atol=1e-5)
    return (len(module.weight), module.weight.shape[1]) if plain else None


class _Link(torch.autograd.Function):
    """Returns a copy of `output`. On the way back it passes some gradient on to `x`, if `linked()`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, output: Tensor, linked: Callable[[], bool]) -> Tensor:
        ctx.shape, ctx.linked = x.shape, linked
        return output.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:  # type: ignore[override]
        reached = grad.ne(0).any(-1, keepdim=True)
        return torch.randn(ctx.shape) * reached if ctx.linked() else torch.zeros(ctx.shape), grad, None


class Trace:
    """Runs the pass. The autograd graph stays, and `gradients` asks it."""

    def __init__(self, config: Any) -> None:
        self.model = model = empty_model(config, torch.float32, attn_implementation=None).eval()
        for module in model.modules():
            if hasattr(module, "A_log") and hasattr(module, "chunk_size"):
                module.chunk_size = SHAPE[1]  # Mamba pads to a whole chunk, of which autograd would keep gigabytes
            for name, like in [*module.named_parameters(recurse=False)]:
                row = (torch.rand(like.shape[-1:]) + 0.5).to(like.dtype)
                setattr(module, name, nn.Parameter(row.expand(like.shape), False))
        size = model.get_input_embeddings().weight.shape[0]
        self.ids = torch.randint(size // 4, size // 2, SHAPE)
        self.embeddings: list[Call] = []
        self.head: list[Call] = []
        self._linked = False
        modules = model.get_submodule(blocks_name(model))
        self.blocks = [BlockTrace() for _ in modules]
        self._running: BlockTrace | None = None
        # An activation may be one module that all models share, so its hook must not stay.
        with ExitStack() as hooks:
            self._watch(modules, hooks)
            self.logits = model(input_ids=self.ids, use_cache=False).logits

    def _watch(self, blocks: nn.ModuleList, hooks: ExitStack) -> None:
        names = {module: name for block in blocks for name, module in block.named_modules()}
        owners = Counter(module for block in blocks for module in block.modules())
        for name, module in self.model.named_modules():
            if isinstance(module, nn.Embedding):
                module.register_forward_hook(partial(self._embed, name))
            elif shape := linear_shape(module):
                own = names[module] if owners[module] == 1 else None
                replace_forward(module, partial(self._linear, own, module, shape[0]))
            elif module in names and stacks_experts(module):
                replace_forward(module, partial(self._experts, names[module], module))
        for block, trace in zip(blocks, self.blocks, strict=True):
            replace_forward(block, partial(self._block, trace, block, block.forward))
            for name, child in block.named_children():
                hooks.enter_context(child.register_forward_hook(partial(self._child, name)))

    def _stand_in(self, name: str, module: nn.Module, x: Tensor, output: Tensor, calls: list[Call]) -> Tensor:
        calls.append(call := Call(name, module, x.clone(), output.requires_grad_()))
        return _Link.apply(call.input, output, lambda: self._linked)

    def _linear(self, name: str | None, module: nn.Module, rows: int, x: Tensor) -> Tensor:
        output = torch.randn(*x.shape[:-1], rows)
        if module is output_head(self.model):
            output[..., : len(HEAD_OUTPUTS)] = torch.tensor(HEAD_OUTPUTS)
            return self._stand_in("", module, x, output, self.head)
        return self._stand_in(name or "", module, x, output, self._running.linears if self._running and name else [])

    def _experts(self, name: str, module: nn.Module, x: Tensor, *args: Tensor, **named: Tensor) -> Tensor:
        if self._running and (routing := [*args, *named.values()]):
            self._running.active_experts = routing[0].shape[-1]
        return self._stand_in(name, module, x, torch.randn(x.shape), self._running.experts if self._running else [])

    def _embed(self, name: str, module: nn.Module, inputs: tuple[Any, ...], output: Any) -> Any:
        if not (inputs and isinstance(inputs[0], Tensor) and torch.equal(inputs[0], self.ids)):
            return None
        self.embeddings.append(call := Call(name, module, output, torch.randn(output.shape, requires_grad=True)))
        return call.output.clone()

    def _child(self, name: str, module: nn.Module, _: Any, returned: Any) -> None:
        if self._running and isinstance(output := first_tensor(returned), Tensor):
            self._running.children.append(Call(name, module, output, output.detach().clone(), returned))

    def _block(self, trace: BlockTrace, block: nn.Module, forward: Callable[..., Any], *args: Any, **named: Any) -> Any:
        trace.runs += 1
        if trace.runs > 1:
            return forward(*args, **named)
        hidden, args, named = split_arguments(args, named)
        hidden, held, self._running = hidden.clone(), shared_tensors((args, named)), trace
        trace.arguments = (*args, *named.values())
        returned = forward(hidden.clone(), *args, **named)
        trace.call, self._running = Call("", block, hidden, first_tensor(returned).clone(), returned), None
        trace.shares_state = any(held.get(key) is not now for key, now in shared_tensors((args, named)).items())
        return returned

    def gradients(self, output: Tensor, slope: Tensor, inputs: list[Tensor], linked: bool = False) -> list[Tensor]:
        """Return the gradients of Σ slope · output. Unless `linked`, none passes through a matrix."""
        self._linked = linked
        if not (output.requires_grad and inputs):
            return list(map(torch.zeros_like, inputs))
        return list(torch.autograd.grad(output, inputs, slope, retain_graph=True, materialize_grads=True))

    def close(self) -> None:
        """Free the graph. It refers back to this trace, in a cycle that the garbage collector cannot see."""
        for record in (*self.blocks, self):
            vars(record).clear()
