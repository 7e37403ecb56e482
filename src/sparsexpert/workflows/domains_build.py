"""`domains build`: an expert from a store, reading no data."""

import math
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from sparsexpert import distributed
from sparsexpert.compression.allocation import chosen_matrices, refuse_fewer_zeros
from sparsexpert.compression.domain_statistics import compress_from_statistics, prune_from_statistics
from sparsexpert.errors import SparsexpertError
from sparsexpert.formats.manifest import Manifest, saved_format
from sparsexpert.formats.writers import SaveRequest
from sparsexpert.models.zeros import Zeros
from sparsexpert.planning.demands import for_build
from sparsexpert.planning.plans import plan_run, takes_dry_run
from sparsexpert.registry import METHODS, Need
from sparsexpert.results import ExpertResult, Plan
from sparsexpert.runs.hub import push
from sparsexpert.runs.publishing import describe, manifest_of, staged_expert, weight_bytes, write_model
from sparsexpert.runs.run import start_run
from sparsexpert.runs.sizes import fit_of
from sparsexpert.runs.stores import store_model
from sparsexpert.schemes.patterns import Pattern
from sparsexpert.settings.base import HALF, validate
from sparsexpert.settings.commands import BuildSettings
from sparsexpert.storage.store import Store


def _weights(store: Store, choices: tuple[str, ...]) -> dict[str, float]:
    weights: dict[str, float] = {}
    for choice in choices:
        name, _, text = (part.strip() for part in choice.partition("="))
        store.require(name)
        try:
            weight = float(text or 1)
        except ValueError:
            weight = math.nan
        if not 0 < weight < math.inf or name in weights:
            raise SparsexpertError(f"--domain {choice}: name each domain once, with a positive weight, as in {name}=2.")
        weights[name] = weight
    return weights


@takes_dry_run
@distributed.process_group()
def build(
    store: str | Path,
    out: str | Path,
    *,
    model: Any = None,
    tokenizer: Any = None,
    config: str | Path | None = None,
    **options: Any,
) -> ExpertResult | Plan:
    """Write the expert folder `out` from a store, reading no data. `options` are those of `BuildSettings`."""
    settings, opened = validate(BuildSettings, options, config), Store.open(Path(store).expanduser())
    weights, method = _weights(opened, settings.domain), METHODS[opened.index.method]
    if not opened.names:
        raise SparsexpertError(f"{store} holds no domain; add one first.")
    source = store_model(opened, model, tokenizer, settings.revision)
    matrices = chosen_matrices(source.meta_model(), settings)
    if settings.fits and Need.FISHER not in method.needs:
        raise SparsexpertError(
            f"--size needs refit's statistics, and {store} has {opened.index.method}'s; make a new store."
        )
    run = start_run("domains build", source, settings, out, [opened.path])
    fit = fit_of(run, settings, saved_format(source)) if settings.fits else None
    size = fit.step.size if fit else None
    plan = plan_run(run, settings, None, partial(for_build, method=method, size=size))
    if settings.dry_run:
        return replace(plan, output_bytes=size)

    network, used = run.load(offload=True), weights or dict.fromkeys(opened.names, 1.0)
    present = Zeros.of(network).sparsity(matrices)
    if not (size or settings.sparsity):
        settings = settings.model_copy(update={"sparsity": Pattern(max(present, HALF.fraction))})
    if settings.sparsity:
        refuse_fewer_zeros(present, settings.sparsity)
    data = [
        replace(item, name=f"{d.name} ({item.name})") for d in opened.index.domains if d.name in used for item in d.data
    ]

    def publish() -> tuple[Manifest, int]:
        with staged_expert(run) as folder:
            request = SaveRequest(folder, network, source, run.saved_dtype, saved_format(source), packed=packed)
            form = write_model(request, fit.step.format if fit else "hf", notes)
            manifest = manifest_of(
                run, settings, Zeros.of(network), data, None, method=opened.index.method, domain=used
            ).model_copy(update=form)
            describe(folder, manifest, source)
            return manifest, weight_bytes(folder)

    with run.resumable(settings, {name: part.folder for name, part in opened.index.parts.items()}) as state:
        read, packed = opened.reader(weights), None
        notes = (
            prune_from_statistics(network, method, read, settings, state.within("pruning")) if settings.sparsity else []
        )
        if fit:
            packed, more = compress_from_statistics(network, read, fit.step, state)
            notes += more + fit.notes
        made, written = distributed.broadcast_result(publish)
        notes += distributed.broadcast_result(lambda: push(run.out, settings))
    notes.append("A build reads no data, so it is not scored; compare it with the base model by `sparsexpert eval`.")
    return ExpertResult(run.out, made.sparsity, run.seconds, notes=notes, bytes=written, bits=made.bits)
