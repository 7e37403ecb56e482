"""A model seen as blocks, each a run of groups of matrices that read one input."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from sparsexpert.errors import NotFiniteError, SparsexpertError
from sparsexpert.hardware.memory import releasing_memory
from sparsexpert.models.building import blocks_name, output_head, saved_buffers
from sparsexpert.models.families import family_of
from sparsexpert.models.mixtures import Mixture, Slice
from sparsexpert.models.observation import observe
from sparsexpert.models.offloading import Offloader
from sparsexpert.models.patching import patched_forwards
from sparsexpert.models.specs import MLP_IN, MLP_OUT, BlockSpec, GroupSpec, ModelSpec
from sparsexpert.schemes.masks import cast_masked
from sparsexpert.storage.run_state import RunState


@dataclass(frozen=True, eq=False)
class Matrix:
    """One matrix. `module` is a Linear, a Conv1D, an Embedding or a routed expert's slice, or a peft layer on it."""

    name: str
    module: nn.Module
    #: The columns of a per-layer embedding that serve one block.
    columns: slice | None = None

    @property
    def layer(self) -> Any:
        """The module that holds the weight, inside any peft layer."""
        return getattr(self.module, "base_layer", self.module)

    @property
    def is_routed(self) -> bool:
        """Whether it belongs to a routed expert, which sees only the tokens that the router sends it."""
        return isinstance(self.layer, Slice)

    @property
    def is_transposed(self) -> bool:
        """Whether the weight is stored as (in, out), as Conv1D does."""
        return self.layer.is_transposed if self.is_routed else isinstance(self.layer, Conv1D)

    @property
    def parameter(self) -> Tensor:
        """The parameter that holds the weight. Routed experts share one, and so do the parts of an embedding."""
        return (self.layer.stacked if self.is_routed else self.layer.weight).detach()

    @property
    def parameter_name(self) -> str:
        """That parameter's name in the model."""
        if self.is_routed:
            return f"{self.name.rsplit('.', 2)[0]}.{self.layer.stack}"
        return f"{self.name.rpartition('.')[0] if self.columns else self.name}.weight"

    def view(self, parameter: Tensor) -> Tensor:
        """Return this matrix's (out, in) part of a tensor that is shaped like its parameter."""
        part = parameter[self.layer.index] if self.is_routed else parameter[:, self.columns or slice(None)]
        return part.T if self.is_transposed else part

    @property
    def weight(self) -> Tensor:
        """The stored weight as an (out, in) view."""
        return self.view(self.parameter)

    def write(self, weight: Tensor, mask: Tensor | None = None) -> None:
        """Store a float32 weight, casting once; with a mask, the stored zeros are exactly the mask's."""
        if not weight.sum().isfinite():
            raise NotFiniteError(f"{self.name} is no longer finite; try --dtype float32, or a lower --lr.")
        self.weight.copy_(weight if mask is None else cast_masked(weight, mask, self.weight.dtype))


def by_parameter(matrices: Iterable[Matrix]) -> dict[str, list[Matrix]]:
    """Return the matrices by the name of the parameter that holds them."""
    found: dict[str, list[Matrix]] = {}
    for matrix in matrices:
        found.setdefault(matrix.parameter_name, []).append(matrix)
    return found


def joined(matrices: Sequence[Matrix], read: Callable[[str], Tensor]) -> Tensor:
    """Return the parameter that consists of `matrices`, whose (out, in) weights are read by name."""
    first = read(matrices[0].name)
    if first.shape == matrices[0].parameter.shape and not matrices[0].is_transposed:
        return first
    whole = first.new_empty(matrices[0].parameter.shape)
    for matrix in matrices:
        matrix.view(whole).copy_(first if matrix is matrices[0] else read(matrix.name))
    return whole


@dataclass(frozen=True, eq=False)
class Group:
    """Matrices that read the same input."""

    spec: GroupSpec
    matrices: tuple[Matrix, ...]

    @property
    def role(self) -> str:
        """What the matrices are to their block."""
        return self.spec.role

    @property
    def writes_residual(self) -> bool:
        """Whether the output is added straight to the residual stream, so that it can make up for earlier errors."""
        return bool(self.spec.residual_scale)

    @property
    def name(self) -> str:
        """The name of its first matrix."""
        return self.matrices[0].name

    @property
    def channels(self) -> int:
        """The width of the input."""
        return self.matrices[0].weight.shape[1]

    @property
    def is_routed(self) -> bool:
        """Whether it belongs to a routed expert."""
        return self.matrices[0].is_routed


class Block:
    """One layer of a model. `groups` are in running order, but for the routed experts, which come last."""

    def __init__(self, name: str, module: nn.Module, spec: BlockSpec, config: Any) -> None:
        self.name, self.module, self.spec, self.config = name, module, spec, config
        self.index, specs = int(name.rpartition(".")[2]), list(spec.groups)
        experts = module.get_submodule(spec.experts) if spec.experts else None
        if hasattr(experts, "base_layer"):
            raise SparsexpertError(f"{name}.{spec.experts} has an adapter; leave target_parameters out of its config.")
        self.mixture: Mixture | None = None
        if experts is not None:
            self.mixture = Mixture(experts)
            for index in range(len(self.mixture.experts)):
                stacks = zip(self.mixture.stacks, (MLP_IN, MLP_OUT), strict=True)
                specs += [GroupSpec((f"{spec.experts}.{index}.{stack}",), role) for stack, role in stacks]
        self.groups = [
            Group(group, tuple(Matrix(f"{name}.{part}", module.get_submodule(part)) for part in group.names))
            for group in specs
        ]
        self.matrices = [matrix for group in self.groups for matrix in group.matrices]

    def result(self, hidden: Tensor) -> Any:
        """Return a hidden state as the block would return it."""
        return hidden if self.spec.extras is None else (hidden, *[None] * self.spec.extras)

    def with_role(self, role: str) -> list[Group]:
        """Return the groups in a role: none, one, or one for each routed expert."""
        return [group for group in self.groups if group.role == role]

    @property
    def mlps(self) -> list[tuple[Group, Group]]:
        """Each MLP's input and output group."""
        return list(zip(self.with_role(MLP_IN), self.with_role(MLP_OUT), strict=True))

    @property
    def routed_mlps(self) -> list[tuple[Group, Group]]:
        """Those of the routed experts."""
        return [pair for pair in self.mlps if pair[0].is_routed]

    @property
    def active_fraction(self) -> float:
        """The fraction of the routed experts that a token goes to."""
        return self.spec.active_experts / len(self.mixture.experts) if self.mixture else 1

    def copy(self) -> Block:
        """Return a block with weights of its own."""
        module = copy.deepcopy(self.module, {id(self.config): self.config})
        return Block(self.name, module, self.spec, self.config)

    def state_dict(self) -> dict[str, Tensor]:
        """Return the parameters under their names in the model."""
        return {name: parameter.detach() for name, parameter in self.module.named_parameters(self.name)}


class Network:
    """A causal language model, with or without peft layers in it.

    If it is offloaded, a block has weights only inside `each` or `offloaded`. Shapes and types are always there.
    """

    def __init__(self, model: Any) -> None:
        self.model = model.get_base_model() if hasattr(model, "get_base_model") else model
        self.offloader: Offloader | None = getattr(self.model, "offloader", None)
        self.family = family_of(self.model.config)
        self.config = self.model.config.get_text_config()

    @cached_property
    def blocks_name(self) -> str:
        """The name of the list of blocks."""
        return blocks_name(self.model)

    @property
    def body(self) -> Any:
        """The module around that list: usually the embeddings, the blocks and the last norm."""
        return self.model.get_submodule(self.blocks_name.rpartition(".")[0])

    @cached_property
    def spec(self) -> ModelSpec:
        """What a forward pass shows of the model. Only generation does without it."""
        return observe(self.model.config)

    @cached_property
    def blocks(self) -> list[Block]:
        """The blocks, in running order."""
        pairs = zip(self.model.get_submodule(self.blocks_name), self.spec.blocks, strict=True)
        return [Block(f"{self.blocks_name}.{index}", *pair, self.config) for index, pair in enumerate(pairs)]

    @property
    def matrices(self) -> list[Matrix]:
        """The matrices of all blocks, in running order."""
        return [matrix for block in self.blocks for matrix in block.matrices]

    @property
    def is_mixture(self) -> bool:
        """Whether any block has routed experts."""
        return any(block.experts for block in self.spec.blocks)

    @property
    def device(self) -> torch.device:
        """The device of the weights."""
        return self.model.get_input_embeddings().weight.device

    @property
    def dtype(self) -> torch.dtype:
        """The type that the model computes in."""
        return self.model.get_input_embeddings().weight.dtype

    @property
    def width(self) -> int:
        """The width of the hidden state."""
        return getattr(self.config, "hidden_size", None) or self.model.get_input_embeddings().weight.shape[1]

    def _holding(self, block: Block) -> AbstractContextManager[None]:
        return self.offloader.holding(block.index) if self.offloader else nullcontext()

    def each(self, blocks: Iterable[Block] | None = None) -> Iterator[Block]:
        """Yield the blocks, each with its weights until the next is taken."""
        for block in self.blocks if blocks is None else blocks:
            size = sum(m.weight.nbytes for m in block.matrices) if self.offloader else 0
            with releasing_memory(size), self._holding(block):
                yield block

    def each_matrix(self) -> Iterator[Matrix]:
        """Yield the blocks' matrices, each with its weights loaded."""
        return (matrix for block in self.each() for matrix in block.matrices)

    def each_parameter(self) -> Iterator[tuple[str, Tensor]]:
        """Yield every parameter with its name, reading offloaded ones one at a time."""
        for name, parameter in self.model.named_parameters():
            loader = self.offloader
            yield name, loader.read(name) if loader and loader.is_offloaded(name) else parameter.detach()

    def offloaded(self) -> AbstractContextManager[None]:
        """Return a context in which the whole model can run without gradients, reading offloaded blocks each pass."""

        def run(block: Block, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            with self._holding(block):
                return forward(*args, **kwargs)

        blocks = self.blocks if self.offloader else ()
        return patched_forwards({block.module: partial(run, block, block.module.forward) for block in blocks})

    def skipping_blocks(self, hidden: Tensor) -> AbstractContextManager[None]:
        """Return a context in which every block returns `hidden`, so that only what is around them runs."""
        return patched_forwards({b.module: lambda *_, b=b, **__: b.result(hidden) for b in self.blocks})

    @property
    def vocabulary_matrices(self) -> list[Matrix]:
        """The embedding, the output head unless it is tied to that, and the per-layer embeddings."""
        embedding, head = embedding_and_head(self.model)
        return [embedding, *[head] * (head.layer.weight is not embedding.layer.weight), *self.table_matrices]

    @property
    def table_matrices(self) -> list[Matrix]:
        """The further embeddings, each split into the blocks' parts if it has as many."""
        found = []
        for name in self.spec.tables:
            width = (module := self.model.get_submodule(name)).weight.shape[1]
            step = width if width % len(self.blocks) else width // len(self.blocks)
            found += [Matrix(f"{name}.{at // step}", module, slice(at, at + step)) for at in range(0, width, step)]
        return found

    def plain_tensors(self, packed: Iterable[Matrix]) -> dict[str, Tensor]:
        """Return what a packed file holds beside these matrices: the other parameters, and the saved buffers."""
        tensors, taken = dict(self.model.named_parameters()) | saved_buffers(self.model), by_parameter(packed)
        return {name: tensor.detach() for name, tensor in tensors.items() if name not in taken}

    def keep(self, block: Block, state: RunState) -> None:
        """Make changes to an offloaded block last, by saving it in `state`."""
        if self.offloader:
            state.put(block.name, block.state_dict())
            self.offloader.redirect(block.index, partial(state.tensor, block.name))


def embedding_and_head(model: Any) -> tuple[Matrix, Matrix]:
    """Return a model's embedding and its output head."""
    names = {module: name for name, module in model.named_modules()}
    embedding, head = model.get_input_embeddings(), output_head(model)
    return Matrix(names[embedding], embedding), Matrix(names[head], head)


def refuse_mixture(network: Network, what: str) -> None:
    """Refuse a mixture of experts for a job that cannot take one."""
    if network.is_mixture:
        raise SparsexpertError(f"{what} does not serve mixtures of experts; use --size with --format packed.")
