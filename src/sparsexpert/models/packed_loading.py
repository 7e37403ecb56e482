"""Between a model and the contents of a packed file."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from accelerate import init_empty_weights
from transformers import AutoModelForCausalLM

from sparsexpert.errors import SparsexpertError
from sparsexpert.models.checkpoint import Stored, in_memory
from sparsexpert.models.structure import Matrix, Network, embedding_and_head
from sparsexpert.schemes.packed import Packed
from sparsexpert.storage.packed_file import Contents


def unpacking(meta: Network, contents: Contents, dtype: torch.dtype) -> dict[str, Stored]:
    """Return the parameters of a packed file, each unpacked when it is read. Quantised ones count as `dtype`."""
    transposed = {matrix.name for matrix in meta.matrices if matrix.is_transposed}

    def entry(name: str, packed: Packed) -> Stored:
        own = getattr(torch, packed.kind) if "float" in packed.kind and dtype.itemsize == 2 else dtype
        if name in transposed:
            return Stored((packed.columns, packed.rows), own, lambda: packed.unpack().T.contiguous(), kind=packed.kind)
        return Stored((packed.rows, packed.columns), own, packed.unpack, kind=packed.kind)

    return in_memory(contents.tensors) | {f"{name}.weight": entry(name, m) for name, m in contents.matrices.items()}


def assemble(
    config: Any,
    contents: Contents,
    dtype: torch.dtype,
    install: Callable[[Network, Mapping[Matrix, Packed]], None],
) -> Any:
    """Return the model of `config` with the file's plain tensors in it; `install` puts in the packed matrices."""
    with init_empty_weights():
        model = AutoModelForCausalLM.from_config(copy.deepcopy(config), dtype=dtype)
    network = Network(model)
    embedding, head = embedding_and_head(model)
    matrices = dict(contents.matrices)
    if head.name not in matrices and embedding.name in matrices:
        matrices[head.name] = matrices[embedding.name]
    wanted = {matrix.name: matrix for matrix in (embedding, *network.matrices, head)}
    state = {name: value for name, value in model.state_dict().items() if name.removesuffix(".weight") not in wanted}
    shapes = {name: tuple(value.shape) for name, value in state.items()}
    shapes |= {f"{name} (packed)": tuple(matrix.weight.shape) for name, matrix in wanted.items()}
    found = {name: tuple(value.shape) for name, value in contents.tensors.items()}
    found |= {f"{name} (packed)": (matrix.rows, matrix.columns) for name, matrix in matrices.items()}
    if wrong := sorted(name for name in shapes | found if shapes.get(name) != found.get(name)):
        raise SparsexpertError(
            f"The packed weights do not fit config.json in {len(wrong)} tensors: {', '.join(wrong[:8])}; export again."
        )
    model.load_state_dict({name: contents.tensors[name].to(like.dtype) for name, like in state.items()}, False, True)
    install(network, {matrix: matrices[name] for name, matrix in wanted.items()})
    return model.eval().requires_grad_(False)
