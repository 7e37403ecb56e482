"""What observing a model's forward pass tells of it."""

from dataclasses import dataclass

#: The roles that ForeSight, width pruning and the Fisher pass know. A block may lack any of them.
ATTENTION_IN, ATTENTION_OUT, MLP_IN, MLP_OUT, OTHER = "attention_in", "attention_out", "mlp_in", "mlp_out", "other"


@dataclass(frozen=True)
class GroupSpec:
    """Linear maps of one module that share their input. Names are relative to the block."""

    names: tuple[str, ...]
    role: str = OTHER
    #: The factor with which the one map's output is added straight to the residual stream, or zero if it is not.
    residual_scale: float = 0.0
    #: The block's child whose result is that output, and how many Nones follow it there; None if it is no tuple.
    owner: str | None = None
    owner_extras: int | None = None


@dataclass(frozen=True)
class BlockSpec:
    """One layer of a model."""

    #: In running order.
    groups: tuple[GroupSpec, ...] = ()
    #: The module that stacks a mixture's routed experts, and how many of them a token goes to.
    experts: str | None = None
    active_experts: int = 1
    #: The children whose results can be kept and used again: each runs once, and nothing overwrites its result.
    parts: tuple[str, ...] = ()
    #: How many more values the block returns after its hidden state; None if it returns no tuple.
    extras: int | None = None
    #: It leaves tensors for later blocks in one of its arguments, as where layers share keys and values.
    shares_state: bool = False


@dataclass(frozen=True)
class Logits:
    """logits = cap · tanh(scale · z / cap), or scale · z without a cap, for the first `size` outputs z of the head."""

    size: int
    scale: float = 1.0
    cap: float | None = None


@dataclass(frozen=True)
class ModelSpec:
    """A whole model."""

    blocks: tuple[BlockSpec, ...]
    logits: Logits
    #: Further embeddings that the token ids index, such as per-layer ones.
    tables: tuple[str, ...] = ()
    #: The embedding only looks rows up, and multiplies them by its `embed_scale`.
    plain_embedding: bool = True
    #: Why the blocks cannot be compressed one after the other, if they cannot.
    obstacle: str | None = None
