"""A sequence's tokens and its KV cache."""

from dataclasses import dataclass
from typing import Any


@dataclass(eq=False)
class Context:
    """A sequence's tokens, and the KV cache of the first `cached` of them."""

    tokens: list[int]
    cache: Any = None
    cached: int = 0
