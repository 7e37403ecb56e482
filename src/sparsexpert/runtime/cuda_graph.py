"""A decoding step as a CUDA graph of the model's own forward pass, whose Python code is slower than its kernels.

The caches' addresses and lengths are inputs of the graph, so one graph serves any sequences of one number.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from sparsexpert.compat import attention_implementation, rotary_function
from sparsexpert.forward.norms import plain_norms
from sparsexpert.kernels.gpu_decoding import attend, rms_norm, rotate
from sparsexpert.models.patching import patched_forwards
from sparsexpert.models.structure import Network
from sparsexpert.runtime.context import Context

_NAME = "sparsexpert_static"


def _static_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    static_caches: Tensor,
    scaling: float,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    limits = float(scaling), sliding_window or 2**30, softcap or 0.0
    return attend(query, key, value, static_caches, module.layer_idx, *limits), None


AttentionInterface.register(_NAME, _static_attention)


def _side_by_side(modules: Sequence[nn.Module], streams: Sequence[Any]) -> dict[nn.Module, Callable[..., Tensor]]:
    """Return forward passes for modules that read one input. The first to be called runs them all, a stream each."""
    forwards, outputs = {module: module.forward for module in modules}, dict[nn.Module, Tensor]()

    def run(called: nn.Module, x: Tensor) -> Tensor:
        if not outputs:
            main, others = torch.cuda.current_stream(), [module for module in modules if module is not called]
            for module, stream in zip(others, streams, strict=False):
                stream.wait_stream(main)
                with torch.cuda.stream(stream):
                    outputs[module] = forwards[module](x)
            outputs[called] = forwards[called](x)
            for stream in streams[: len(others)]:
                main.wait_stream(stream)
        return outputs.pop(called)

    return {module: partial(run, module) for module in modules}


def step_inputs(contexts: Sequence[Context], count: int) -> Tensor:
    """Return `count` tokens, then their positions, then their rows for `attend`. Beyond the contexts, all are zero."""
    inputs = np.zeros(5 * count, np.int64)
    for row, context in enumerate(contexts):
        inputs[row], inputs[count + row] = context.tokens[-1], context.cached
        inputs[2 * count + 3 * row :][:3] = context.cache.row(context.cached)
    return torch.from_numpy(inputs)


def run_step(network: Network, inputs: Tensor, streams: Sequence[Any] = ()) -> Tensor:
    """Return the float32 logits for `step_inputs`, without waiting for the device. Products may use the `streams`."""
    forwards: dict[nn.Module, Callable[..., Tensor]] = {
        norm: partial(rms_norm, norm.weight, norm.variance_epsilon) for norm in plain_norms(network)
    }
    if streams and network.family.fuses:
        for group in (group for block in network.blocks for group in block.groups):
            forwards |= _side_by_side([matrix.module for matrix in group.matrices], streams)
    rotary, count = rotary_function(network.body, rotate) if network.family.fuses else nullcontext(), len(inputs) // 5
    ids, positions, caches = inputs[None].split([count, count, 3 * count], 1)
    with attention_implementation(network.config, _NAME), patched_forwards(forwards), rotary:
        return network.model(ids, position_ids=positions, use_cache=False, static_caches=caches).logits[0].float()


class _Step(NamedTuple):
    """A graph and its tensors."""

    graph: Any
    inputs: Tensor
    logits: Tensor


class GraphDecoder:
    """Decodes sequences that have a `StaticCache`. It captures a graph for each power of two of them that it meets."""

    def __init__(self, network: Network) -> None:
        self._network, self._steps = network, dict[int, _Step]()
        self._stream, *self._others = (torch.cuda.Stream(network.device) for _ in range(3))
        self._pool = torch.cuda.graph_pool_handle()

    def _capture(self, count: int) -> _Step:
        inputs = torch.zeros(5 * count, dtype=torch.long, device=self._network.device)  # caches without room
        graph, step = torch.cuda.CUDAGraph(), partial(run_step, self._network, inputs, self._others)
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            step()  # Triton compiles and cuBLAS starts, which a capture does not allow
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            return _Step(graph, inputs, step())

    def decode(self, contexts: Sequence[Context]) -> list[np.ndarray]:
        """Return the logits after each sequence's last token, which alone is not yet in its cache."""
        count = 1 << (len(contexts) - 1).bit_length()
        with torch.cuda.device(self._network.device):
            if count not in self._steps:
                self._steps[count] = self._capture(count)
            step = self._steps[count]
            step.inputs.copy_(step_inputs(contexts, count), non_blocking=True)
            step.graph.replay()
        for context in contexts:
            context.cached += 1
        return list(step.logits[: len(contexts)].cpu().numpy())
