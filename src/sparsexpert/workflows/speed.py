"""`speed`: prefill and decoding, timed."""

from pathlib import Path
from statistics import median
from typing import Any

import torch

from sparsexpert import progress
from sparsexpert.errors import SparsexpertError
from sparsexpert.formats.manifest import checked_source
from sparsexpert.hardware.devices import free_memory
from sparsexpert.results import Speed, SpeedResult
from sparsexpert.runtime.loading import open_model
from sparsexpert.runtime.timing import tokens_per_second
from sparsexpert.settings.base import validate
from sparsexpert.settings.commands import SpeedSettings


def speed(model: str | Path, *, config: str | Path | None = None, **options: Any) -> SpeedResult:
    """Time a model beside a dense one of its shape in stock transformers. `options` are those of `SpeedSettings`."""
    settings = validate(SpeedSettings, options, config)
    source = checked_source(model, None, settings.revision)
    if settings.prompt_tokens + settings.max_new_tokens >= source.positions:
        raise SparsexpertError(f"The model has {source.positions:,} positions; lower --prompt-tokens.")
    ours, notes = open_model(source, settings), []
    models = [(source.name, source.weight_bytes(), ours)]
    dense = source.meta_model().model.num_parameters() * ours.dtype.itemsize
    if settings.against:
        other = checked_source(settings.against)
        models.insert(0, (other.name, other.weight_bytes(), open_model(other, settings)))
    elif settings.alone:
        notes.append("No other model was timed.")
    elif not source.is_packed:
        notes.append("This is an ordinary model, in which zeros save nothing; pack it, or name another with --against.")
    elif dense * 1.5 > free_memory(ours.device):
        notes.append("The dense model does not fit in memory beside this one, so it was not timed.")
    else:
        models.insert(0, ("dense, in transformers", dense, source.load(ours.device, ours.dtype).model))
    for *_, one in progress.track(models, "Warming up"):
        tokens_per_second(one, min(16, settings.prompt_tokens), 2)
    rounds = [
        [tokens_per_second(one, settings.prompt_tokens, settings.max_new_tokens) for *_, one in models]
        for _ in progress.track(range(settings.repeats), "Timing")
    ]
    found = [
        Speed(name, size, *map(median, zip(*times, strict=True)))
        for (name, size, _), times in zip(models, zip(*rounds, strict=True), strict=True)
    ]
    hardware = f"{ours.device.type}, {torch.get_num_threads()} threads, {str(ours.dtype).removeprefix('torch.')}"
    if source.is_packed and ours.device.type == "cpu":
        from sparsexpert.kernels.emitter import path

        hardware += f", {path()} kernels"
    return SpeedResult(found, settings.prompt_tokens, settings.max_new_tokens, hardware, notes)
