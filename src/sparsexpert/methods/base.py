"""What a solver is given."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from sparsexpert.schemes.patterns import Pattern
from sparsexpert.schemes.scheme import Scheme


@dataclass
class InputStatistics:
    """The statistics of one input, shared by the matrices that read it."""

    #: The (in, in) Hessian H = XᵀX, or its diagonal D.
    hessian: Tensor
    #: What the method had to do about degenerate statistics, for the report.
    notes: set[str] = field(default_factory=set)
    #: Several matrices read the input, so a large factorisation is worth keeping.
    is_shared: bool = True
    _derived: dict[Callable[..., Any], Any] = field(default_factory=dict)

    def once[T](self, derive: Callable[[InputStatistics], T]) -> T:
        """Compute a factorisation once for all the matrices of the group."""
        if derive not in self._derived:
            self._derived[derive] = derive(self)
        return self._derived[derive]


@dataclass(frozen=True)
class Problem:
    """One float32 (out, in) weight to compress. Statistics that the method did not ask for are None."""

    weight: Tensor
    scheme: Scheme
    inputs: InputStatistics | None = None
    #: ForeSight's factor, which broadcasts against the weight.
    downstream: Tensor | None = None
    #: The (out, out) Fisher matrix G = ∇ᵀ∇ of the output gradients, or its diagonal g.
    fisher: Tensor | None = None
    #: (2, out, in): (Y − layer(X̃))ᵀX̃ for each of two halves of the data.
    drift: Tensor | None = None
    #: COPAL's (out, in) importance.
    importance: Tensor | None = None
    #: Where scores are compared: "row" or "matrix". None leaves it to the method.
    comparison_group: str | None = None
    name: str = ""

    @property
    def pattern(self) -> Pattern:
        """The scheme's pattern, for a method that prunes."""
        assert self.scheme.pattern is not None
        return self.scheme.pattern


def diagonal(matrix: Tensor) -> Tensor:
    """Return the diagonal of a Hessian or a Fisher matrix, which may be all that was kept of it."""
    return matrix.diagonal() if matrix.ndim == 2 else matrix
