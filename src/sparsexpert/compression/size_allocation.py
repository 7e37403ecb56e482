"""Meeting a size with one price of a bit, λ, which is predicted and then corrected as matrices are solved."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from sparsexpert.compression.allocation import Allocation, Spent
from sparsexpert.methods.rate_distortion import expected_bits
from sparsexpert.models.building import working_dtype
from sparsexpert.models.structure import Network
from sparsexpert.schemes.scheme import Scheme
from sparsexpert.schemes.streams import least_bytes, padded_shape
from sparsexpert.schemes.tile_kinds import MIXED
from sparsexpert.storage.packed_file import header_bytes
from sparsexpert.storage.run_state import Tensors

#: The mean bits for a weight. Below the first nothing of a model is left, and above the second nothing is gained.
LEAST_BITS, MOST_BITS = 0.5, 7
#: A stage may miss its plan by this fraction of what the later matrices have, and by this fraction of the whole size.
_LENT, _TOLERANCE = 0.1, 0.004
#: The prediction levels off at the widest tiles, so a price is sought only for this fraction of that.
_REACHABLE = 0.9


def _shapes(network: Network) -> dict[str, tuple[int, int]]:
    return {m.name: (len(m.weight), m.weight.shape[1]) for m in (*network.vocabulary_matrices, *network.matrices)}


def _fixed_bytes(network: Network, dtype: torch.dtype) -> int:
    """Return the most that a file takes with all its tiles empty, and the other parameters in `dtype`."""
    shapes, parameters = _shapes(network), dict(network.model.named_parameters())
    plain = {  # a buffer is saved in the type that it was run in, which may be float32
        name: like.to("meta", working_dtype(network.model, name, like, dtype if name in parameters else torch.float32))
        for name, like in network.plain_tensors([*network.vocabulary_matrices, *network.matrices]).items()
    }
    # The header spells out sizes and offsets, so it is measured with the largest.
    values, described = {}, {}
    for name, (rows, columns) in shapes.items():
        height, width = padded_shape(rows, columns)
        values[f"{name}.values"] = torch.empty(8 * height * width, dtype=torch.uint8, device="meta")
        described[name] = {"kind": MIXED, "rows": rows, "columns": columns, "outliers": rows * columns}
    empty = sum(least_bytes(*shape) for shape in shapes.values())
    return header_bytes(plain | values, described) + sum(tensor.nbytes for tensor in plain.values()) + empty


def size_limits(network: Network, dtype: torch.dtype) -> tuple[int, int]:
    """Return the least and the most bytes that a network's file is compressed to. It needs no weights."""
    fixed, weights = _fixed_bytes(network, dtype), sum(math.prod(padded_shape(*s)) for s in _shapes(network).values())
    return fixed + round(weights * LEAST_BITS / 8), fixed + weights * MOST_BITS // 8


def _price_for(total: float, predict: Callable[[float], Tensor]) -> float:
    low, high = -90.0, 90.0
    total = min(total, _REACHABLE * float(predict(2**low).sum()))
    for _ in range(24):
        middle = (low + high) / 2
        low, high = (middle, high) if predict(2**middle).sum() > total else (low, middle)
    return 2**high


@dataclass(frozen=True)
class SizeAllocation(Allocation):
    """Tiles for every matrix, with prices and size ranges that are set just before each is solved."""

    shapes: dict[str, tuple[int, int]] = field(default_factory=dict)
    #: For each matrix, from `rate_distortion.sample_costs`.
    costs: Tensors = field(default_factory=dict)
    #: The bytes that the matrices may take beyond their empty tiles.
    budget: int = 0
    #: Matrices whose costs cannot be compared with the others'. They get one bit a weight more than the mean.
    unmeasured: Collection[str] = ()

    @classmethod
    def of_size(
        cls, network: Network, size: int, dtype: torch.dtype, costs: Tensors, unmeasured: Collection[str] = ()
    ) -> SizeAllocation:
        """Allocate a file of at most `size` bytes, whose other parameters are in `dtype`."""
        shapes, budget = _shapes(network), min(size, size_limits(network, dtype)[1]) - _fixed_bytes(network, dtype)
        return cls(dict.fromkeys(shapes, Scheme(grid=MIXED)), None, shapes, costs, budget, unmeasured)

    def _weights(self, name: str) -> int:
        return math.prod(padded_shape(*self.shapes[name]))

    def _predictor(self, names: Sequence[str], spent: Spent) -> Callable[[float], Tensor]:
        """Return a function from a price to each matrix's bytes, corrected by the same matrix in earlier blocks."""
        sums = defaultdict[str, Tensor](lambda: torch.zeros(2, dtype=torch.float64))
        for name, (price, size) in spent.items():
            found = 8 * (size - least_bytes(*self.shapes[name])) / self._weights(name)
            sums[re.sub(r"\d+", "", name)] += torch.tensor([found, expected_bits(self.costs[name], price).item()])
        pairs = torch.stack([sums[re.sub(r"\d+", "", name)] for name in names]) + 1
        sizes = torch.tensor([self._weights(name) / 8 for name in names]) * pairs[:, 0] / pairs[:, 1]
        costs = torch.stack([self.costs[name] for name in names]).cpu().double()
        return lambda price: sizes * expected_bits(costs, price)

    def for_stage(self, names: Sequence[str], spent: Spent) -> Mapping[str, Scheme]:
        """Return schemes at the price that would use up the budget. Their size ranges keep the file within it."""
        left = self.budget - sum(size - least_bytes(*self.shapes[name]) for name, (_, size) in spent.items())
        waiting = [name for name in self.shapes if name not in spent]
        if names[0] in self.unmeasured:
            total, own = (sum(map(self._weights, some)) for some in (self.shapes, names))
            mean, waiting = self.budget / total, list(names)
            left = int(min(own * (mean + 1 / 8), (own * mean + left) / 2))
        price = _price_for(left, predict := self._predictor(waiting, spent))
        sizes = predict(price).clamp_min(1e-9)
        planned = dict(zip(waiting, (sizes * (left / sizes.sum())).tolist(), strict=True))
        own_bytes = sum(planned[name] for name in names)
        lent, schemes = _LENT * (left - own_bytes), {}
        for name in names:
            fraction, empty = planned[name] / max(own_bytes, 1e-9), least_bytes(*self.shapes[name])
            limits = max(own_bytes - lent - _TOLERANCE * self.budget, own_bytes / 2), own_bytes + lent
            least, most = (empty + max(0, int(fraction * limit)) for limit in limits)
            schemes[name] = Scheme(None, MIXED, price, (least, most))
        return schemes
