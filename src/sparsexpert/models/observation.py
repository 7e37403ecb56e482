"""Finding a model's linear maps, shared inputs and residual writers in a trace of its forward pass."""

import copy
import itertools
import math
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sparsexpert.errors import as_user_error
from sparsexpert.hardware.memory import releasing_memory
from sparsexpert.models.building import architecture
from sparsexpert.models.families import family_of
from sparsexpert.models.locating import quiet_transformers
from sparsexpert.models.specs import (
    ATTENTION_IN,
    ATTENTION_OUT,
    MLP_IN,
    MLP_OUT,
    BlockSpec,
    GroupSpec,
    Logits,
    ModelSpec,
)
from sparsexpert.models.tracing import HEAD_OUTPUTS, SHAPE, BlockTrace, Call, Trace, first_tensor

#: A matrix is left dense if a side is shorter than the first, or if it has at most the second in rows and its input
#: is the third times as wide. Those are gates and time steps: they weigh nothing, and bear no error.
_THINNEST, _FEW_ROWS, _NARROWING = 8, 64, 32
_OBSERVED: dict[str, ModelSpec] = {}


def _parent(call: Call) -> str:
    return call.name.rpartition(".")[0]


def _is_prunable(call: Call) -> bool:
    rows, columns, path = call.output.shape[-1], call.input.shape[-1], call.name.split(".")
    return (
        tuple(size for size in call.input.shape[:-1] if size > 1) in (SHAPE, (math.prod(SHAPE),))
        and call.input.requires_grad  # a map of n-gram embeddings is off the stream, and would get no Fisher matrix
        and min(rows, columns) >= _THINNEST
        and (rows > _FEW_ROWS or rows * _NARROWING > columns)
        and not {"router", "experts"}.intersection(path)
    )


def _grouped(calls: Sequence[Call]) -> list[list[Call]]:
    groups: list[list[Call]] = []
    for call in calls:
        same = (g for g in groups if _parent(g[0]) == _parent(call) and torch.equal(g[0].input, call.input))
        if group := next(same, None):
            group.append(call)
        else:
            groups.append([call])
    return groups


def _is_mlp(trace: Trace, first: list[Call], last: Call) -> bool:
    """Say whether each input channel of `last` comes from the same channel of the same token in `first` alone."""
    channels = last.input.shape[-1]
    if any(call.output.shape[-1] % channels for call in first):
        return False
    chosen = torch.rand(math.prod(SHAPE), channels) < 0.5
    found = trace.gradients(last.input, chosen.float().view_as(last.input), [call.output for call in first])
    branches = [branch for gradient in found for branch in gradient.flatten(0, -2).split(channels, 1)]
    return all(branch.any() and not branch[~chosen].any() for branch in branches)


def _is_attention(config: Any, first: list[Call], last: Call) -> bool:
    """Say whether these are q, k and v with one size of head, and the output matrix."""
    heads, width = getattr(config.get_text_config(), "num_attention_heads", None), last.input.shape[-1]
    if not isinstance(heads, int) or width % heads:
        return False
    if len(first) == 1:
        return bool(family_of(config).fused_qkv)
    if [call.name.rpartition(".")[2][0] for call in first] != ["q", "k", "v"]:
        return False
    q, k, v = (call.output.shape[-1] for call in first)
    return q == width and k == v and not q % k and not k % (width // heads)


def _residual_scales(trace: Trace, block: Call, calls: Sequence[Call]) -> dict[Call, float]:
    """Return the factors of outputs that are only added to the stream. One that is not 1 must be a constant."""
    if block.input.shape != block.output.shape:
        return {}
    slope, calls = torch.randn(block.output.shape), [c for c in calls if c.output.numel() == block.output.numel()]
    stream, *found = trace.gradients(block.output, slope, [block.input, *(call.output for call in calls)])
    factors = [1.0, *(value for value in vars(block.module).values() if isinstance(value, float) and value)]
    return {
        call: factor
        for call, gradient in zip(calls, found, strict=True)
        for factor in factors
        if torch.allclose(stream, slope) and torch.allclose(gradient.view_as(slope), factor * slope, 1e-5, 1e-6)
    }


def _extras(returned: Any) -> int | None:
    return len(returned) - 1 if isinstance(returned, tuple | list) else None


def _block_spec(trace: Trace, block: BlockTrace, used: set[Call]) -> BlockSpec:
    assert block.call
    runs = Counter(call.name for call in (*block.linears, *block.experts))
    groups = _grouped([call for call in block.linears if runs[call.name] == 1 and call in used and _is_prunable(call)])
    scales = _residual_scales(trace, block.call, [group[0] for group in groups if len(group) == 1])
    specs = [GroupSpec(tuple(call.name for call in group), residual_scale=scales.get(group[0], 0)) for group in groups]
    for index, (first, (last, *others)) in enumerate(itertools.pairwise(groups)):
        if others or specs[index].role in (MLP_OUT, ATTENTION_OUT):
            continue
        if _is_mlp(trace, first, last):
            roles = MLP_IN, MLP_OUT
        elif _parent(first[0]) == _parent(last) and _is_attention(trace.model.config, first, last):
            roles = ATTENTION_IN, ATTENTION_OUT
        else:
            continue
        specs[index : index + 2] = (replace(specs[index + offset], role=role) for offset, role in enumerate(roles))
    once = Counter(child.name for child in block.children)
    parts = [c for c in block.children if once[c.name] == 1 and torch.equal(first_tensor(c.returned), c.output)]
    for (index, (call, *others)), part in itertools.product(enumerate(groups), parts):
        extras = _extras(part.returned)
        closes = not others and call.name.startswith(f"{part.name}.") and torch.equal(call.output, part.output)
        # With sequence packing, attention gives no weights.
        if closes and (not extras or family_of(trace.model.config).packs or all(v is None for v in part.returned[1:])):
            specs[index] = replace(specs[index], owner=part.name, owner_extras=extras)
    experts = block.experts[0].name if len(block.experts) == 1 else None
    names, extras = tuple(part.name for part in parts), _extras(block.call.returned)
    return BlockSpec(tuple(specs), experts, block.active_experts, names, extras, block.shares_state)


def _logits(trace: Trace) -> Logits:
    z, found = trace.head[0].output.detach()[..., : trace.logits.shape[-1]], trace.logits.detach()
    small, huge = found[0, 0, :2].tolist()
    scale = float(f"{small / HEAD_OUTPUTS[0]:.6g}")
    cap = float(f"{huge:.6g}") if huge < scale * HEAD_OUTPUTS[1] / 2 else None
    if z.shape != found.shape or not torch.allclose(found, (z * scale / cap).tanh() * cap if cap else z * scale, 1e-4):
        raise ValueError("it does more to its logits than to scale and cap them")
    return Logits(found.shape[-1], scale, cap)


def _only_looks_up(call: Call, ids: Tensor) -> bool:
    module: Any = call.module
    rows = module.weight[ids] * getattr(module, "embed_scale", 1)
    return rows.shape == call.input.shape and torch.allclose(rows, call.input)


def _follows(first: BlockTrace, second: BlockTrace) -> bool:
    """Say whether a block gets the hidden state of the one before it, and nothing else that this returned."""
    assert first.call and second.call
    extras = first.call.returned[1:] if _extras(first.call.returned) else ()
    passed = any(extra is given and isinstance(extra, Tensor) for extra in extras for given in second.arguments)
    return torch.equal(first.call.output, second.call.input) and not passed


def _model_spec(trace: Trace) -> ModelSpec:
    embedding = trace.model.get_input_embeddings()
    first = next((call for call in trace.embeddings if call.module is embedding), None)
    if first is None or len(trace.head) != 1 or trace.head[0].input.shape[:-1] != SHAPE:
        raise ValueError("it does not have one embedding and one linear head for each token")
    hidden, linears = trace.head[0].input, [call for block in trace.blocks for call in block.linears]
    slope = torch.randn(hidden.shape)
    slope[:, -1] = 0
    tokens, *found = trace.gradients(hidden, slope, [call.output for call in (first, *linears)], linked=True)
    if tokens[:, -1].any():
        raise ValueError("its tokens see later ones")
    # Routers and indexers only choose, so no gradient reaches them.
    used = {call for call, gradient in zip(linears, found, strict=True) if gradient.any()}
    blocks = tuple(_block_spec(trace, block, used) if block.call else BlockSpec() for block in trace.blocks)
    obstacle = None
    if any(block.runs != 1 for block in trace.blocks):
        obstacle = "on text, its blocks do not each run once"
    elif not all(_follows(*pair) for pair in itertools.pairwise(trace.blocks)):
        obstacle = "more than the hidden state passes from one of its blocks to the next"
    elif not all(block.groups or block.experts for block in blocks):
        obstacle = "some of its blocks have no linear map of their own"
    tables = [call for call in trace.embeddings if call.module is not embedding and _only_looks_up(call, trace.ids)]
    names = tuple(dict.fromkeys(call.name for call in tables))
    return ModelSpec(blocks, _logits(trace), names, _only_looks_up(first, trace.ids), obstacle)


def observe(config: Any) -> ModelSpec:
    """Return what a config's model is made of, or refuse one whose loss we cannot compute. It needs no weights."""
    if (key := repr((config.model_type, architecture(config)))) not in _OBSERVED:
        config = copy.deepcopy(config)
        vars(config).pop("quantization_config", None)
        with (
            as_user_error(
                f"This {config.model_type} model cannot be scored, trained or compressed", "use a plain causal decoder"
            ),
            quiet_transformers(),
            releasing_memory(2**30),
            torch.random.fork_rng([]),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.device("cpu"),
        ):
            torch.default_generator.manual_seed(0)
            with closing(Trace(config)) as trace:
                _OBSERVED[key] = _model_spec(trace)
    return _OBSERVED[key]
