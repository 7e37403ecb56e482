"""Choosing a scheme for each matrix."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from sparsexpert.errors import SparsexpertError
from sparsexpert.methods.saliency import allocate_sparsity
from sparsexpert.methods.width import channel_multiple, channels_kept
from sparsexpert.models.structure import Matrix, Network
from sparsexpert.models.width import channels_key, mlp_channels
from sparsexpert.registry import Method, Need
from sparsexpert.schemes.patterns import SPARSE_FROM, Pattern
from sparsexpert.schemes.scheme import Scheme
from sparsexpert.schemes.tile_kinds import MIXED
from sparsexpert.settings.groups import SparsityOptions
from sparsexpert.storage.run_state import Tensors

#: The embedding and the head get no error compensation, so they keep at least this many bits.
_VOCABULARY_BITS = 8
#: For each packed matrix so far, its scheme's price and the bytes of its values.
Spent = dict[str, tuple[float, int]]


def refuse_obstacle(network: Network) -> None:
    """Refuse a model that cannot be compressed a block at a time. It needs no weights."""
    if obstacle := network.spec.obstacle:
        raise SparsexpertError(
            f"This {network.model.config.model_type} model cannot be compressed, since {obstacle}; "
            "`adapt --recipe dense`, `eval` and `generate` take it."
        )


def chosen_matrices(network: Network, options: SparsityOptions) -> list[Matrix]:
    """Return the matrices to prune, or refuse options that do not fit the model. It needs no weights."""
    refuse_obstacle(network)
    for part in options.only:
        if not any(part in matrix.name for matrix in network.matrices):
            example = network.matrices[-1].name
            raise SparsexpertError(f"--only {part} matches no matrix; give a part of a name such as {example}.")
    chosen = [m for m in network.matrices if not options.only or any(part in m.name for part in options.only)]
    pattern, channels = options.pattern, mlp_channels(network)
    if pattern.width:
        channels_key(network)
    if pattern.width and (options.only or channels_kept(channels, pattern) >= channels):
        least = f"at least {channel_multiple(channels)} of the {channels:,} must go, so raise it"
        raise SparsexpertError(
            f"--sparsity {pattern} removes whole MLP channels; {'leave out --only' if options.only else least}."
        )
    for matrix in chosen:
        if pattern.group and matrix.weight.shape[1] % pattern.group:
            raise SparsexpertError(
                f"--sparsity {pattern} does not fit {matrix.name}; choose an M that divides {matrix.weight.shape[1]}."
            )
    if not pattern.zeros(sum(matrix.weight.numel() for matrix in chosen)):
        raise SparsexpertError(f"--sparsity {pattern} removes no weight of this model; raise it.")
    return chosen


def refuse_fewer_zeros(present: float, wanted: Pattern) -> None:
    """Refuse a pattern that would fill some of the zeros of matrices whose sparsity is `present`."""
    if wanted.width and present >= SPARSE_FROM:
        raise SparsexpertError(
            f"The model has {present:.1%} zeros, which --sparsity {wanted} would fill; narrow it first."
        )
    if present > max(wanted.fraction + 1e-3, SPARSE_FROM):
        raise SparsexpertError(f"The model already has {present:.1%} zeros; ask for a --sparsity above that.")


def uses_saliency(method: Method, options: SparsityOptions) -> bool:
    """Say whether matrices get different sparsities, allocated by the saliency of their weights."""
    return Need.FISHER in method.needs and not (options.uniform or options.pattern.group or options.pattern.width)


@dataclass(frozen=True)
class Allocation:
    """A scheme for each matrix that is to change, by name."""

    schemes: dict[str, Scheme]
    #: The fraction of MLP channels that the schemes empty, and that are then cut out.
    narrowing: Pattern | None = None

    def for_stage(self, names: Sequence[str], spent: Spent) -> Mapping[str, Scheme]:
        """Return the schemes of matrices that are about to be solved together, given those that have been."""
        return self.schemes

    @classmethod
    def of_sparsity(cls, network: Network, options: SparsityOptions, saliency: Tensors | None = None) -> Allocation:
        """Allocate by one threshold on `saliency`, or else evenly. Either way the total is exact."""
        sizes, pattern = {m.name: m.weight.numel() for m in chosen_matrices(network, options)}, options.pattern
        if pattern.width:
            outputs = {last.name: Scheme(pattern) for block in network.blocks for _, last in block.mlps}
            return cls(dict.fromkeys(sizes, Scheme()) | outputs, pattern)
        if pattern.group:
            return cls(dict.fromkeys(sizes, Scheme(pattern)))
        if saliency:
            return cls({name: Scheme(p) for name, p in allocate_sparsity(saliency, sizes, pattern.fraction).items()})
        ends = zip(sizes.items(), itertools.accumulate(sizes.values()), strict=True)
        return cls(
            {name: Scheme(Pattern((pattern.zeros(end) - pattern.zeros(end - n)) / n)) for (name, n), end in ends}
        )

    @classmethod
    def of_bits(cls, network: Network, bits: int, dtype: torch.dtype) -> Allocation:
        """Give every matrix `bits` for each weight that is not zero, the embedding and the head too."""
        exact = Scheme(grid="float16" if dtype == torch.float16 else "bfloat16")
        schemes = {16: exact, 8: Scheme(grid="int8"), 4: Scheme(grid=MIXED, bits=4)}
        vocabulary = {matrix.name: schemes[max(bits, _VOCABULARY_BITS)] for matrix in network.vocabulary_matrices}
        return cls({matrix.name: schemes[bits] for matrix in network.matrices} | vocabulary)

    def nbytes(self, network: Network, itemsize: int) -> int:
        """Return the most bytes that the network's parameters take in a file, with `itemsize` for each plain one."""
        matrices = [m for m in (*network.matrices, *network.vocabulary_matrices) if m.name in self.schemes]
        plain = network.model.num_parameters() - sum(matrix.weight.numel() for matrix in matrices)
        return plain * itemsize + sum(
            self.schemes[m.name].nbytes(len(m.weight), m.weight.shape[1], itemsize) for m in matrices
        )
