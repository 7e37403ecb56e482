"""The one loop over a model's matrices. Pruning, quantising, domain builds and the callback all run it."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sparsexpert import distributed
from sparsexpert.calibration.hessians import BlockStatistics
from sparsexpert.calibration.statistics import Statistics, resumable_walk
from sparsexpert.compression.allocation import Allocation, Spent
from sparsexpert.hardware.memory import releasing_memory
from sparsexpert.methods.base import InputStatistics, Problem
from sparsexpert.methods.width import rounding_notes
from sparsexpert.models.building import working_dtype
from sparsexpert.models.downstream import downstream_factors
from sparsexpert.models.structure import Block, Matrix, Network, by_parameter, joined
from sparsexpert.models.width import cut_channels, mlp_channels
from sparsexpert.models.zeros import dense_notes
from sparsexpert.registry import Method, Need, resolve
from sparsexpert.schemes.masks import cast_keeping_zeros
from sparsexpert.schemes.scheme import CompressedWeight, Scheme, StoredMatrix, stored_matrix
from sparsexpert.storage.packed_file import Contents, Parts, flatten
from sparsexpert.storage.run_state import RunState, Tensors

#: The entry of the run state for what lies outside the blocks.
_OUTSIDE = "outside"


@dataclass(frozen=True)
class Compressor:
    """Applies a method to the matrices of an allocation, in place and a block at a time."""

    network: Network
    method: Method
    allocation: Allocation
    statistics: Statistics
    comparison_group: str | None = None
    #: Is called on each block before it is calibrated, and returns float32 weights that are more exact than its own.
    prepare: Callable[[Block], dict[Matrix, Tensor]] = lambda block: {}
    _spent: Spent = field(default_factory=dict)

    def solve(self, matrix: Matrix, problem: Problem) -> StoredMatrix | None:
        """Solve for one matrix and store the result in it. Returns it packed, if its scheme has a grid."""
        with releasing_memory(problem.weight.nbytes):
            compressed: CompressedWeight = resolve(self.method.solver)(problem)
            matrix.write(compressed.dequantize(), compressed.mask)
            return compressed.pack() if compressed.scheme.grid else None

    def _compress_block(self, block: Block, gathered: Iterator[BlockStatistics]) -> tuple[Tensors, Any]:
        """Solve a block's matrices, partitioned among the processes, and return its entry for the run state."""
        exact, (stored, fisher), downstream = self.prepare(block), self.statistics.read(block), {}
        if Need.DOWNSTREAM in self.method.needs:
            downstream = downstream_factors(
                block, exact or {matrix: matrix.weight.float() for matrix in block.matrices}
            )

        def solve_stage(
            stage: BlockStatistics, schemes: Mapping[str, Scheme], own: Container[Matrix]
        ) -> list[tuple[str, StoredMatrix | None, list[list[str]]]]:
            solved = []
            for group in list(stage):
                found = stage.pop(group)  # and with it, its factorisations
                for matrix in filter(own.__contains__, group.matrices):
                    name = matrix.name
                    problem = Problem(
                        exact.pop(matrix) if matrix in exact else matrix.weight.float().contiguous(),
                        schemes[name],
                        found.inputs,
                        downstream.get(matrix),
                        fisher.pop(name).to(matrix.weight.device) if name in fisher else None,
                        found.drift.pop(name, None),
                        found.importance.pop(name, None),
                        self.comparison_group,
                        name,
                    )
                    solved.append((name, self.solve(matrix, problem), [[note, group.name] for note in found.notes]))
            return solved

        solved = list[Any]()
        for stage in [stored] if stored else gathered:
            matrices = [
                matrix for group in stage for matrix in group.matrices if matrix.name in self.allocation.schemes
            ]
            owners = dict(zip(matrices, distributed.partition([m.weight.numel() for m in matrices]), strict=True))
            own = {matrix for matrix, owner in owners.items() if owner == distributed.rank()}
            schemes = self.allocation.for_stage([matrix.name for matrix in matrices], self._spent)
            results = [*itertools.chain(*distributed.all_gather_results(partial(solve_stage, stage, schemes, own)))]
            self._spent.update({name: (schemes[name].price, len(m.values)) for name, m, _ in results if m})
            solved += results
            for matrix, owner in owners.items():
                distributed.broadcast(owner, matrix.weight.T if matrix.is_transposed else matrix.weight)
        packed = {name: matrix for name, matrix, _ in solved if matrix}
        return self._entry(block.state_dict(), block.matrices, packed, [note for *_, notes in solved for note in notes])

    def _compress_vocabulary(self, matrices: list[Matrix]) -> tuple[Tensors, Any]:
        """Return the entry for what lies outside the blocks. Without statistics, weights are rounded to nearest."""
        network, curvature, packed = self.network, self.statistics.vocabulary, {}
        schemes = self.allocation.for_stage([matrix.name for matrix in matrices], self._spent)
        for matrix in matrices:
            name, scheme = matrix.name, schemes[matrix.name]
            if name in curvature:
                inputs, fisher = InputStatistics(curvature[name][0]), curvature[name][1]
                found = self.solve(matrix, Problem(matrix.weight.float(), scheme, inputs, fisher=fisher, name=name))
            else:
                found = scheme.project(matrix.weight).pack()
            assert found
            packed[name], self._spent[name] = found, (scheme.price, len(found.values))
        inside = {name for block in network.blocks for name in block.state_dict()}
        outside = {name: tensor for name, tensor in network.plain_tensors(()).items() if name not in inside}
        return self._entry(outside, matrices, packed, [])

    def _entry(
        self,
        parameters: Mapping[str, Tensor],
        matrices: list[Matrix],
        packed: dict[str, StoredMatrix],
        notes: list[list[str]],
    ) -> tuple[Tensors, Any]:
        """Return what the run state keeps of some parameters, of which some are packed."""
        taken = by_parameter(matrix for matrix in matrices if matrix.name in packed)
        others = {name: value for name, value in parameters.items() if name not in taken}
        tensors, described = flatten(Contents(packed, others))
        spent = {name: self._spent[name] for name in self._spent if name in packed}
        return tensors, {"matrices": described, "notes": notes, "spent": spent}

    def run(self, state: RunState | None) -> list[str]:
        """Compress the network, resuming from `state`, and return notes for the report."""
        network, schemes = self.network, self.allocation.schemes

        def restore(block: Block) -> None:
            assert state
            for name, parameter in block.state_dict().items():
                parameter.copy_(cast_keeping_zeros(_read(state, block.name, block.matrices, name), parameter.dtype))
            self._spent.update(state.value(block.name)["spent"])

        def restore_vocabulary() -> None:
            assert state
            if not state.has(_OUTSIDE):
                state.put(_OUTSIDE, *distributed.broadcast_result(partial(self._compress_vocabulary, vocabulary)))
            self._spent.update(state.value(_OUTSIDE)["spent"])
            for matrix in vocabulary if self.statistics.vocabulary else ():
                matrix.write(_unpacked(state, _OUTSIDE, state.value(_OUTSIDE)["matrices"], network.device, matrix.name))

        def compress_block(block: Block, gathered: Iterator[BlockStatistics]) -> tuple[Tensors, Any]:
            if network.offloader and idle:
                network.offloader.release(idle)
            return self._compress_block(block, gathered)

        vocabulary = [matrix for matrix in network.vocabulary_matrices if matrix.name in schemes]
        # The blocks do not read the embedding or the head, and the run state has their compressed weights.
        released = by_parameter(vocabulary) if network.offloader and self.statistics.vocabulary else {}
        idle = {name: network.model.get_parameter(name) for name in released}
        resumable_walk(
            network,
            self.statistics.examples,
            self.method.needs,
            "Quantising" if any(scheme.grid for scheme in schemes.values()) else "Pruning",
            state,
            compress_block,
            restore,
            self.method.sequential,
            restore_vocabulary if vocabulary else None,
        )
        if network.offloader and idle:
            network.offloader.fill(idle)
            restore_vocabulary()
        if state is None:
            return []
        places, notes = defaultdict[str, dict[str, None]](dict), []
        for block in network.blocks:
            if network.offloader:
                network.offloader.redirect(block.index, partial(_read, state, block.name, block.matrices))
            for note, name in state.value(block.name)["notes"]:
                places[note][name] = None
        if narrowing := self.allocation.narrowing:
            rounding = rounding_notes(mlp_channels(network), narrowing)
            notes = [cut_channels(network, state.within("cut")), *rounding]
        for note, (first, *others) in places.items():
            notes.append(f"At {first}{f' and {len(others)} more inputs' if others else ''}, {note}.")
        return notes + dense_notes(network)


def _unpacked(state: RunState, entry: str, described: Any, device: torch.device, name: str) -> Tensor:
    return stored_matrix(described[name], state.tensor(entry, f"{name}.values")).unpack(device)


def _read(state: RunState, entry: str, matrices: list[Matrix], name: str) -> Tensor:
    """Return one parameter of an entry, unpacked on its device if it is one of the `matrices` and is packed."""
    described = state.value(entry)["matrices"]
    own = [matrix for matrix in matrices if matrix.name in described and matrix.parameter_name == name]
    if not own:
        return state.tensor(entry, name)
    return joined(own, partial(_unpacked, state, entry, described, own[0].weight.device))


def packed_parts(network: Network, state: RunState, dtype: torch.dtype | None = None) -> Parts:
    """Return the contents of a packed file, or the matrices of another format, from the state of a run.

    The parameters that are not packed are cast to `dtype`, if that is given.
    """
    names = [_OUTSIDE] * state.has(_OUTSIDE) + [block.name for block in network.blocks]
    parameters = network.model.named_parameters()
    dtypes = {name: working_dtype(network.model, name, like, dtype) for name, like in parameters if dtype}

    def read(name: str, key: str) -> Tensor:
        return state.tensor(name, key).to(dtypes.get(key))

    return Parts(
        {key: partial(read, name, key) for name in names for key in state.keys(name)},
        {matrix: shape for name in names for matrix, shape in state.value(name)["matrices"].items()},
    )
