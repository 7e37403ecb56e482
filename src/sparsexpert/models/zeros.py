"""Counting zeros, and reading a pattern from them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from sparsexpert.models.building import output_head
from sparsexpert.models.structure import Matrix, Network, by_parameter
from sparsexpert.schemes.patterns import SPARSE_FROM


def _count(matrix: Matrix) -> int:
    return matrix.weight.numel() - int(matrix.weight.bool().count_nonzero())


@dataclass(frozen=True)
class Zeros:
    """For each matrix by name, how many zeros and how many weights it has."""

    counts: dict[str, int]
    sizes: dict[str, int]

    @classmethod
    def of(cls, network: Network) -> Zeros:
        """Count the zeros in a network's blocks."""
        counts = {matrix.name: _count(matrix) for matrix in network.each_matrix()}
        return cls(counts, {matrix.name: matrix.weight.numel() for matrix in network.matrices})

    def sparsity(self, matrices: Iterable[Matrix] | None = None) -> float:
        """Return the fraction of zeros in `matrices`, by default in all."""
        names = list(self.sizes) if matrices is None else [matrix.name for matrix in matrices]
        return sum(self.counts[name] for name in names) / max(1, sum(self.sizes[name] for name in names))

    @property
    def by_matrix(self) -> dict[str, float]:
        """The fraction of zeros in each matrix, by name."""
        return {name: count / self.sizes[name] for name, count in self.counts.items()}


def sparsity(network: Network) -> float:
    """Return the fraction of zeros in the matrices of a network's blocks."""
    return Zeros.of(network).sparsity()


def pattern_of(network: Network) -> str:
    """Return "dense", "unstructured", or the smallest N:M (M up to 64) that every pruned matrix follows exactly."""
    possible: list[tuple[int, int]] | None = None
    for matrix in network.each_matrix():
        if _count(matrix) < SPARSE_FROM * matrix.weight.numel():
            continue
        kept = matrix.weight.bool()
        if possible is None:
            possible = [(int(kept[0, :group].sum()), group) for group in range(2, 65)]
        possible = [
            (keep, group)
            for keep, group in possible
            if kept.shape[1] % group == 0
            and kept.shape[1] > group
            and all((rows.unflatten(1, (-1, group)).sum(-1) == keep).all() for rows in (kept[:1], kept))
        ]
        if not possible:
            return "unstructured"
    return "dense" if possible is None else "{}:{}".format(*possible[0])


def dense_notes(network: Network) -> list[str]:
    """Say which matrices of the blocks are left as they are, and which towers."""
    taken, model, notes = by_parameter(network.matrices), network.model, []
    inside = {name: value for block in network.blocks for name, value in block.state_dict().items()}
    if dense := {name: value.numel() for name, value in inside.items() if value.ndim > 1 and name not in taken}:
        kinds = (re.sub(r"\b\d+\.|\.weight$", "", name.removeprefix(f"{network.blocks_name}.")) for name in dense)
        share = sum(dense.values()) / sum(value.numel() for value in inside.values())
        notes.append(f"These were left dense, {share:.1%} of the blocks' weights: {', '.join(dict.fromkeys(kinds))}.")
    if model.config is not network.config:
        text = {*network.body.parameters(), *output_head(model).parameters()}
        towers = sum(parameter.numel() for parameter in model.parameters() if parameter not in text)
        notes += [f"The {towers:,} parameters outside the language model were not changed."] * bool(towers)
    return notes
