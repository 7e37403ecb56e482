"""The models of a continual-pruning study, each made and scored once however many orders share it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from sparsexpert.calibration.checking import check_network
from sparsexpert.compression.domain_statistics import gather_domain, prune_from_statistics
from sparsexpert.compression.pruning import calibrate, prune_network
from sparsexpert.data.batches import count_tokens
from sparsexpert.evaluation.perplexity import perplexity
from sparsexpert.models.loading import ModelSource, weights_digest
from sparsexpert.models.structure import Network
from sparsexpert.registry import METHODS
from sparsexpert.results import Domain, Stage
from sparsexpert.runs.data_splits import DataSplits
from sparsexpert.runs.stores import new_index
from sparsexpert.schemes.patterns import Pattern
from sparsexpert.settings.groups import SparsityOptions
from sparsexpert.storage.run_state import RunState
from sparsexpert.storage.store import Store, is_store

ACCUMULATING = ("refit", "copal")


@dataclass(frozen=True)
class Variant:
    """Identifies a pruned model by only what its weights depend on, so that orders can share it."""

    method: str
    mode: str
    sparsity: Pattern
    seen: tuple[str, ...]

    @classmethod
    def after(cls, method: str, mode: str, sparsity: Pattern, order: tuple[str, ...]) -> Variant:
        """Return the variant that results from pruning for the data sets in `order`."""
        if mode == "accumulated":
            return cls(method, mode, sparsity, tuple(sorted(order)))
        if not METHODS[method].needs:
            order = ("",) * len(order)
        return cls(method, "continued", sparsity, order if mode == "continued" else order[-1:])

    def __str__(self) -> str:
        return f"{self.method} at {self.sparsity} on {', '.join(self.seen)}"


class Stages:
    """Makes and scores a study's models, and keeps each result in the run state."""

    def __init__(
        self,
        source: ModelSource,
        device: torch.device,
        dtype: torch.dtype,
        data: Mapping[str, DataSplits],
        state: RunState,
    ) -> None:
        self._source, self._load, self._data, self._state = source, partial(source.load, device, dtype), data, state
        #: The latest model, and the earlier stages that it continues, as weights on the CPU.
        self._network: tuple[Variant, Network] | None = None
        self._ancestors: dict[Variant, list[torch.Tensor]] = {}

    def dense(self, name: str) -> float:
        """Return the dense model's perplexity on a data set."""

        def score() -> float:
            check_network(network := self._load(), replay=True)
            return perplexity(network, self._data[name].test)

        return self._state.once(f"dense: {name}", score)

    def _scratch(self) -> RunState:
        return RunState.temporary(self._state.folder)

    def _store(self, variant: Variant) -> Store:
        path = self._state.folder / variant.method
        path.mkdir(parents=True, exist_ok=True)
        store = Store.open(path) if is_store(path) else Store(path, new_index(self._source, variant.method))
        for name in sorted({*variant.seen} - {*store.names}):
            splits = self._data[name]
            domain = Domain(name, count_tokens(splits.calibration), splits.encoder.window, splits.sources)
            store.add(domain, gather_domain(self._load(), METHODS[variant.method], splits.calibration, self._scratch()))
        return store

    def _make(self, variant: Variant) -> Network:
        method, settings = METHODS[variant.method], SparsityOptions(sparsity=variant.sparsity)
        if variant.mode == "accumulated":
            read, network = self._store(variant).reader(dict.fromkeys(variant.seen, 1.0)), self._load()
            prune_from_statistics(network, method, read, settings, self._scratch())
            return network
        earlier = [
            Variant(variant.method, variant.mode, variant.sparsity, variant.seen[:n])
            for n in range(1, len(variant.seen))
        ]
        if earlier and earlier[-1] not in self._ancestors:
            self._ancestors[earlier[-1]] = [m.weight.to("cpu", copy=True) for m in self._model(earlier[-1]).matrices]
        self._network, self._ancestors = None, {key: value for key, value in self._ancestors.items() if key in earlier}
        network = self._load()
        for matrix, weight in zip(network.matrices, self._ancestors[earlier[-1]], strict=True) if earlier else ():
            matrix.weight.copy_(weight)
        examples, scratch = self._data[variant.seen[-1]].calibration if method.needs else [], self._scratch()
        prune_network(network, method, calibrate(network, method, examples, settings, scratch), settings, scratch)
        return network

    def _model(self, variant: Variant) -> Network:
        if self._network is None or self._network[0] != variant:
            if variant.mode == "accumulated":
                self._network = None
            self._network = variant, self._make(variant)
        return self._network[1]

    def _identity(self, variant: Variant) -> str:
        """Return a digest of the variant's weights. A stage that changed nothing is then not scored again."""

        def digest() -> str:
            name = weights_digest(matrix.weight for matrix in self._model(variant).matrices)
            self._keep_mask(variant, name)
            return name

        return self._state.once(str(variant), digest)

    def _keep_mask(self, variant: Variant, name: str) -> None:
        if not self._state.has(name):
            masks = [np.packbits(matrix.weight.bool().cpu().numpy()) for matrix in self._model(variant).matrices]
            self._state.put(name, {"mask": torch.from_numpy(np.concatenate(masks))})

    def _moved(self, *variants: Variant) -> float:
        names = [self._identity(variant) for variant in variants]

        def measure() -> float:
            for variant, name in zip(variants, names, strict=True):
                self._keep_mask(variant, name)
            differing = torch.bitwise_xor(*(self._state.tensor(name, "mask") for name in names)).numpy()
            return int(np.bitwise_count(differing).sum()) / (8 * len(differing))

        return self._state.once(f"moved: {' '.join(sorted(names))}", measure)

    def score(self, variant: Variant, name: str) -> float:
        """Return a variant's perplexity on a data set."""
        return self._state.once(
            f"{self._identity(variant)}: {name}", lambda: perplexity(self._model(variant), self._data[name].test)
        )

    def stage(self, method: str, mode: str, sparsity: Pattern, order: tuple[str, ...]) -> Stage:
        """Return the scores after the last data set of `order`, and the fraction of the mask that it moved."""
        variant = Variant.after(method, mode, sparsity, order)
        if mode != "accumulated" and len(variant.seen) == 1:
            for name in self._data:  # later orders will come back to this model, so score it while it is here
                self.score(variant, name)
        scores = {name: self.score(variant, name) for name in order}
        moved = self._moved(Variant.after(method, mode, sparsity, order[:-1]), variant) if order[1:] else None
        return Stage(list(order), scores, moved)
