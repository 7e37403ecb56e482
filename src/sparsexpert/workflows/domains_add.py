"""`domains add`: a domain's statistics into a store."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from sparsexpert import distributed, progress
from sparsexpert.calibration.checking import check_network
from sparsexpert.compression.allocation import refuse_obstacle
from sparsexpert.compression.domain_statistics import gather_domain, statistics_bytes
from sparsexpert.data.batches import count_tokens
from sparsexpert.data.sources import as_sources
from sparsexpert.errors import SparsexpertError
from sparsexpert.evaluation.perplexity import fingerprint
from sparsexpert.hardware.devices import choose_device, choose_dtype
from sparsexpert.models.loading import ModelSource
from sparsexpert.planning.demands import for_add
from sparsexpert.planning.footprint import Footprint
from sparsexpert.planning.plans import check_plan, takes_dry_run
from sparsexpert.registry import METHODS
from sparsexpert.results import Domain, Plan, StoreResult
from sparsexpert.runs.data_splits import DataInputs, load_splits
from sparsexpert.runs.stores import new_index, store_model
from sparsexpert.settings.base import narrowed, validate
from sparsexpert.settings.commands import AddSettings
from sparsexpert.settings.groups import SplitOptions
from sparsexpert.storage.atomic import check_vacant, check_writable, locked, output_path, remove_output
from sparsexpert.storage.resuming import RESUME_FOLDER, check_resumable, read_state_file, resumable, resume_folder
from sparsexpert.storage.run_state import Tensors
from sparsexpert.storage.store import STORE_FOLDER, Index, Store, is_store


def _check_addition(index: Index, path: Path, name: str, settings: AddSettings, weights: str) -> None:
    if name.casefold() in (domain.name.casefold() for domain in index.domains):
        raise SparsexpertError(f"{path} already has a domain {name!r}; choose another name, or remove that one first.")
    if (settings.method or index.method) != index.method or (settings.sum_only and not index.sum_only):
        kept = "a running sum" if index.sum_only else "each domain"
        raise SparsexpertError(
            f"{path} keeps {kept} for --method {index.method}; leave these options out, or use a new store."
        )
    if weights != index.fingerprint:
        raise SparsexpertError(f"{path} has just been made for another model; use a new store.")


def _index_for(path: Path, name: str, model: Any, tokenizer: Any, settings: AddSettings) -> tuple[Index, ModelSource]:
    if is_store(path) and (model is None or Store.open(path).names):
        index = Store.open(path).index
        _check_addition(index, path, name, settings, index.fingerprint)
        return index, store_model(Store(path, index), model, tokenizer, settings.revision)
    if model is None:
        raise SparsexpertError(f"{path} is not a store yet; name its base model with --model.")
    check_vacant(path, STORE_FOLDER, True, "STORE")
    check_writable(path, "STORE")
    source = ModelSource(model, tokenizer, settings.revision)
    return new_index(source, settings.method or "refit", settings.sum_only), source


def _commit(path: Path, index: Index, source: ModelSource, domain: Domain, blocks: Iterable[Tensors]) -> Store:
    path.mkdir(0o700, parents=True, exist_ok=True)
    with locked(path):
        # Another writer may have finished since the index was read.
        filled = is_store(path) and Store.open(path).names
        current = Store.open(path) if filled else Store(path, index.model_copy(update={"domains": [], "parts": {}}))
        fixed = AddSettings(method=index.method, sum_only=index.sum_only)
        _check_addition(current.index, path, domain.name, fixed, index.fingerprint)
        if source.location:
            current.index.location, current.index.revision = source.location, source.revision
        current.index.architecture = current.index.architecture or source.architecture()
        current.add(domain, blocks)
        return current


def _was_added(path: Path, name: str, resume: bool) -> bool:
    """Refuse a store that is being changed. Say whether the run to resume was killed only after it had added."""
    unfinished = resume_folder(path)
    resuming = check_resumable(unfinished, RESUME_FOLDER, resume, False, ())
    if not is_store(path):
        return False
    with locked(path):
        added = (
            resuming
            and name in Store.open(path).names
            and read_state_file(unfinished, RESUME_FOLDER)[0]["name"] == name
        )
    if added:
        remove_output(unfinished, RESUME_FOLDER)
    return added


@takes_dry_run
@distributed.process_group()
def add(
    store: str | Path,
    name: str,
    data: Any,
    *,
    model: Any = None,
    tokenizer: Any = None,
    config: str | Path | None = None,
    **options: Any,
) -> StoreResult | Plan:
    """Gather a domain's statistics into `store`, which is made on first use. `options` are those of `AddSettings`."""
    settings, path = validate(AddSettings, options, config), output_path(store, "STORE")
    if not re.fullmatch(r"\w[\w .-]{0,63}", name):
        raise SparsexpertError(f"{name!r} cannot name a domain; use up to 64 letters, digits, spaces, dots or dashes.")
    device = choose_device(settings.device)
    if not settings.dry_run and distributed.broadcast_result(lambda: _was_added(path, name, settings.resume)):
        return Store.open(path).summary()
    index, source = _index_for(path, name, model, tokenizer, settings)
    method, meta, dtype = METHODS[index.method], source.meta_model(), choose_dtype(settings.dtype, device)
    refuse_obstacle(meta)
    splits = load_splits(source, DataInputs(as_sources(data)), narrowed(SplitOptions, settings, no_eval=True))
    examples, size = splits.calibration, statistics_bytes(meta, method)
    domain = Domain(name, count_tokens(examples), splits.encoder.window, splits.sources)
    sizes = Footprint(meta, device, dtype, max(map(len, examples)))
    plan = check_plan(settings, path, device, for_add(sizes, method, domain.tokens))
    if settings.dry_run:
        return plan
    check_network(network := source.load(device, dtype, offload=True), replay=True)
    replacing = " in place of the old sum" if index.sum_only and index.domains else ""
    progress.note(f"Writing {size / 1e6:,.1f} MB of statistics{replacing}.")
    with resumable(
        path, settings, name=name, model=index.fingerprint, data=fingerprint(examples), dtype=str(dtype)
    ) as state:
        blocks = gather_domain(network, method, examples, state)
        return distributed.broadcast_result(lambda: _commit(path, index, source, domain, blocks).summary(splits.notes))
