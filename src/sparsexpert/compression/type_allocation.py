"""Meeting a size in another runtime's format, with one type for each matrix and one price of a byte for all."""

import heapq
from collections.abc import Collection, Mapping
from typing import NamedTuple

from sparsexpert.compression.allocation import Allocation
from sparsexpert.methods.width import channels_kept
from sparsexpert.models.specs import MLP_IN, MLP_OUT
from sparsexpert.models.structure import Network, by_parameter
from sparsexpert.models.width import mlp_channels
from sparsexpert.schemes.blocks import ALIGNMENT, BlockLayout, block_bytes
from sparsexpert.schemes.patterns import Pattern
from sparsexpert.schemes.scheme import Scheme
from sparsexpert.storage.run_state import Tensors


class _Unit(NamedTuple):
    """Matrices that must have the same type, and their bytes in each that they can have."""

    names: list[str]
    sizes: dict[str, int]


def _units(network: Network, layout: BlockLayout, narrowing: Pattern | None = None) -> tuple[list[_Unit], int]:
    """Return the units, as they will be after `narrowing`, and the bytes of the matrices that no type fits."""
    channels = mlp_channels(network)
    kept, units, plain = channels_kept(channels, narrowing) if narrowing else channels, [], 0
    # The matrices of one parameter are one tensor of the file.
    groups = [("", parts) for parts in by_parameter(network.vocabulary_matrices if layout.vocabulary else ()).values()]
    for block in network.blocks:
        roles, together = (
            {m: group.role for group in block.groups for m in group.matrices},
            by_parameter(block.matrices),
        )
        joined = [[*group.matrices] for group in block.groups] if layout.fused else together.values()
        groups += [(roles[matrices[0]], matrices) for matrices in joined]
    moved = dict(layout.groups)
    for role, matrices in groups:
        heights = [
            len(m.weight) // channels * kept if narrowing and role == MLP_IN else len(m.weight) for m in matrices
        ]
        width = kept if narrowing and role == MLP_OUT else matrices[0].weight.shape[1]
        padding = ALIGNMENT * (1 + (role == MLP_IN))  # gate and up may be two tensors
        sizes = {
            kind: sum(block_bytes(kind, rows, width) + padding for rows in heights)
            for kind in layout.types_for(moved.get(matrices[0].name, width))
        }
        units += [_Unit([matrix.name for matrix in matrices], sizes)] if sizes else []
        plain += 0 if sizes else sum(layout.itemsize * rows * width + ALIGNMENT for rows in heights)
    return units, plain


def layout_limits(network: Network, layout: BlockLayout, narrowing: Pattern | None = None) -> tuple[int, int]:
    """Return the bytes of a file with the smallest types, and with the largest. It needs no weights."""
    units, plain = _units(network, layout, narrowing)
    least, most = (layout.fixed + plain + sum(pick(unit.sizes.values()) for unit in units) for pick in (min, max))
    return least, most


def choose_types(sizes: list[Mapping[str, int]], losses: list[Mapping[str, float]], budget: int) -> list[str]:
    """From the smallest types, keep making the change that saves the most loss for a byte and still fits the budget.

    Until one does not fit, this minimises loss + λ · bytes for a falling λ.
    """
    chosen = [min(own, key=lambda kind: (own[kind], loss[kind])) for own, loss in zip(sizes, losses, strict=True)]
    budget -= sum(own[kind] for own, kind in zip(sizes, chosen, strict=True))
    changes = list[tuple[float, int, str, str]]()

    def offer(unit: int) -> None:
        own, loss, now = sizes[unit], losses[unit], chosen[unit]
        for kind in (kind for kind in own if loss[kind] < loss[now]):
            heapq.heappush(changes, ((loss[kind] - loss[now]) / max(own[kind] - own[now], 1e-9), unit, now, kind))

    for unit in range(len(sizes)):
        offer(unit)
    while changes:
        _, unit, before, kind = heapq.heappop(changes)
        if chosen[unit] == before and (more := sizes[unit][kind] - sizes[unit][before]) <= budget:
            chosen[unit], budget = kind, budget - more
            offer(unit)
    return chosen


def allocate_types(
    network: Network, layout: BlockLayout, size: int, costs: Tensors, unmeasured: Collection[str] = ()
) -> Allocation:
    """Allocate a file of at most `size` bytes. `costs` has each matrix's loss in each of the layout's types.

    The losses of `unmeasured` matrices cannot be compared with the others', so they count as four times the mean,
    which is worth one more bit a weight.
    """
    units, plain = _units(network, layout)
    losses = []
    for unit in units:
        total = sum(costs[name].double() for name in unit.names) if len(unit.sizes) > 1 else None
        losses.append({kind: 0.0 if total is None else float(total[layout.types.index(kind)]) for kind in unit.sizes})  # type: ignore[index]
    measured = [(unit, loss) for unit, loss in zip(units, losses, strict=True) if unit.names[0] not in unmeasured]
    for unit, loss in zip(units, losses, strict=True):
        if unit.names[0] in unmeasured:
            finest = max(unit.sizes, key=unit.sizes.__getitem__)  # every matrix can have it
            mean = sum(own[finest] for _, own in measured) / sum(other.sizes[finest] for other, _ in measured)
            loss.update(
                {kind: value * 4 * mean * unit.sizes[finest] / (loss[finest] or 1) for kind, value in loss.items()}
            )
    chosen = choose_types([unit.sizes for unit in units], [*losses], size - layout.fixed - plain)
    return Allocation(
        {name: Scheme(grid=kind) for unit, kind in zip(units, chosen, strict=True) for name in unit.names}
    )
