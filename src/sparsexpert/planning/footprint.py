"""Estimates of the memory and the disk that work on a model takes, from its shape alone.

The factors count the tensors that are alive at once, and docs/sizing.md sets them beside measured peaks.
"""

from dataclasses import dataclass

import torch

from sparsexpert import distributed
from sparsexpert.calibration.fisher import FISHER_FRACTION, has_full_fisher
from sparsexpert.calibration.walk import MOST_CACHED, cached_bytes
from sparsexpert.hardware.devices import pass_tokens
from sparsexpert.models.structure import Block, Network
from sparsexpert.registry import Need

#: Bytes, keyed by a hint on how to lower them.
Sizes = dict[str, int]
TOKENS, WINDOW, ROOM = "lower --calib-tokens", "lower --seq-len", "make room"
SOLVER, WEIGHTS = "use --method wanda", "use a smaller model, or --dtype bfloat16 if it was float32"


def _weights(block: Block) -> int:
    return sum(matrix.weight.numel() for matrix in block.matrices)


def _fisher_bytes(block: Block) -> int:
    return 4 * sum(len(m.weight) ** (1 + has_full_fisher(group)) for group in block.groups for m in group.matrices)


@dataclass(frozen=True)
class Footprint:
    """Sizes in bytes of work on a meta model, in `dtype` and on windows of up to `window` tokens."""

    meta: Network
    device: torch.device
    dtype: torch.dtype
    window: int

    @property
    def _block(self) -> Block:
        return max(self.meta.blocks, key=_weights)

    @property
    def whole(self) -> int:
        """All the parameters."""
        return self.meta.model.num_parameters() * self.dtype.itemsize

    @property
    def blocks(self) -> int:
        """The matrices of all blocks."""
        return sum(map(_weights, self.meta.blocks)) * self.dtype.itemsize

    @property
    def offloaded(self) -> int:
        """What lies outside the blocks, and one block."""
        return self.whole - self.blocks + _weights(self._block) * self.dtype.itemsize

    def _stream(self, tokens: float) -> int:
        return round(tokens * self.meta.width * self.dtype.itemsize)

    @property
    def one_pass(self) -> int:
        """A batch's activations in one block with their gradients, and a chunk of logits."""
        block, tokens = self._block, max(self.window, pass_tokens(self.device))
        widest = max((group.channels for group in block.groups), default=0)
        channels = 12 * self.meta.width + 8 * block.spec.active_experts * widest
        return tokens * channels * self.dtype.itemsize + (2**26 if self.device.type == "cpu" else 2**31)

    def solving(self, needs: Need, tokens: int, solves: bool = True) -> Sizes:
        """Return the memory that pruning takes beside the weights, or only gathering the statistics for it."""
        block, own = self._block, tokens // distributed.world_size()
        tracks = bool(Need.DRIFT in needs and solves and tokens)
        largest = max((matrix.weight.numel() for matrix in block.matrices), default=0)
        squares = [group.channels**2 for group in block.groups]
        work = largest * (5 + 8 * (Need.FISHER in needs)) * solves
        if Need.HESSIAN in needs:
            work += 4 * max(squares) + (max(squares) if tracks and not block.mixture else sum(squares))
        work += 2 * _weights(block) * bool(needs & (Need.IMPORTANCE | Need.DOWNSTREAM))
        solver = 4 * work + 2 * _fisher_bytes(block) * (Need.FISHER in needs)
        streams = self._stream(own) * (1 + bool(needs & (Need.DRIFT | Need.FISHER))) * bool(needs)
        if tracks:
            solver += _weights(block) * self.dtype.itemsize
            remembered = cached_bytes(block, own, self.meta.width, self.dtype.itemsize)
            streams += remembered * (remembered < MOST_CACHED)
        return {SOLVER if Need.HESSIAN in needs else WEIGHTS: solver, TOKENS: streams, WINDOW: self.one_pass}

    def training(self, rank: int) -> Sizes:
        """Return the least memory that training takes beside the weights: with every block recomputed."""
        adapters = 16 * rank * sum(sum(matrix.weight.shape) for matrix in self.meta.matrices)
        merging = 12 * max((matrix.weight.numel() for matrix in self._block.matrices), default=0)
        inputs = self._stream(self.window) * len(self.meta.blocks)
        return {"lower --rank": adapters, WEIGHTS: merging, WINDOW: inputs + self.one_pass}

    def run_state_bytes(self, needs: Need, tokens: int, patterned: bool, later: int) -> Sizes:
        """Return the disk that a run takes, if it writes `later` bytes once the spilled inputs have gone."""
        if Need.FISHER not in needs:
            return {ROOM: later}
        stream = self._stream(tokens if patterned else max(tokens * FISHER_FRACTION, min(tokens, 4096)))
        spilled, kept = stream * (len(self.meta.blocks) + 2), sum(map(_fisher_bytes, self.meta.blocks))
        return {ROOM: kept + later, TOKENS: max(0, spilled - kept - later)}
