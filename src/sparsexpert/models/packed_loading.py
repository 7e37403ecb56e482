"""Between a model and the contents of a packed file."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from sparsexpert.errors import SparsexpertError
from sparsexpert.models.building import empty_model, saved_buffers, working_dtype
from sparsexpert.models.checkpoint import Stored, in_memory
from sparsexpert.models.structure import Matrix, Network, by_parameter, embedding_and_head, joined
from sparsexpert.schemes.packed import Packed
from sparsexpert.storage.packed_file import Contents


def packed_matrices(network: Network) -> list[Matrix]:
    """Return the matrices that a packed model has in place of weights, the head even if it is tied."""
    return [*embedding_and_head(network.model), *network.table_matrices, *network.matrices]


def _refuse(wrong: list[str]) -> None:
    if wrong:
        raise SparsexpertError(
            f"The packed weights do not fit config.json in {len(wrong)} tensors: {', '.join(wrong[:8])}; export again."
        )


def unpacking(meta: Network, contents: Contents, dtype: torch.dtype) -> dict[str, Stored]:
    """Return the parameters of a packed file, each unpacked when it is read. Quantised ones count as `dtype`."""
    found, stored = in_memory(contents.tensors), contents.matrices
    for name, matrices in by_parameter(packed_matrices(meta)).items():
        if all(matrix.name in stored for matrix in matrices):
            _refuse([m.name for m in matrices if (stored[m.name].rows, stored[m.name].columns) != m.weight.shape])
            kind, read = stored[matrices[0].name].kind, partial(joined, matrices, lambda part: stored[part].unpack())
            own = getattr(torch, kind) if "float" in kind and dtype.itemsize == 2 else dtype
            found[name] = Stored(tuple(matrices[0].parameter.shape), own, read, kind=kind)
    return found


def assemble(
    config: Any,
    contents: Contents,
    dtype: torch.dtype,
    install: Callable[[Network, Mapping[Matrix, Packed]], None],
) -> Any:
    """Return the model of `config` with the file's plain tensors in it; `install` puts in the packed matrices."""
    network = Network(model := empty_model(config, dtype))
    wanted, matrices, tensors = packed_matrices(network), dict(contents.matrices), dict(contents.tensors)
    embedding, head = wanted[:2]
    if head.name not in matrices and embedding.name in matrices:
        matrices[head.name] = matrices[embedding.name]
    state, buffers = network.plain_tensors(wanted), saved_buffers(model)
    for pair in model.all_tied_weights_keys.items():
        for name, other in (pair, pair[::-1]):
            if name in state and other in tensors:
                tensors.setdefault(name, tensors[other])
    shapes = {name: tuple(value.shape) for name, value in state.items()}
    shapes |= {f"{matrix.name} (packed)": tuple(matrix.weight.shape) for matrix in wanted}
    found = {name: tuple(value.shape) for name, value in tensors.items()}
    found |= {f"{name} (packed)": (matrix.rows, matrix.columns) for name, matrix in matrices.items()}
    _refuse(sorted(name for name in shapes | found if shapes.get(name) != found.get(name)))
    for name, like in state.items():
        owner, _, attribute = name.rpartition(".")
        tensor = tensors[name].to(working_dtype(model, name, like, like.dtype if name in buffers else dtype))
        setattr(model.get_submodule(owner), attribute, tensor if name in buffers else nn.Parameter(tensor, False))
    install(network, {matrix: matrices[matrix.name] for matrix in wanted})
    return model.eval().requires_grad_(False)
