"""`speed`: prefill and decoding, timed."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from sparsexpert import progress
from sparsexpert.errors import SparsexpertError
from sparsexpert.formats.manifest import checked_source, read_manifest
from sparsexpert.kernels.threads import thread_count
from sparsexpert.results import Speed, SpeedResult
from sparsexpert.runtime.sources import Source, StandaloneSource, open_for_engine, open_source
from sparsexpert.runtime.timing import engine_speed, tokens_per_second
from sparsexpert.settings.base import validate
from sparsexpert.settings.commands import SpeedSettings
lazy from sparsexpert.hardware.devices import choose_device, choose_dtype, free_memory
lazy from sparsexpert.kernels.emitter import path
lazy from sparsexpert.runtime.loading import packed_device

#: A model's name, its bytes, and what times it on so many tokens of prompt and of answer.
type _Timed = tuple[str, int, Callable[[int, int], tuple[float, float]]]


def _opened(source: Source, settings: SpeedSettings) -> _Timed:
    model = open_for_engine(source, settings)
    return source.name, source.weight_bytes(), partial(engine_speed, model, source.vocabulary)


def _placement(source: Any, settings: SpeedSettings) -> tuple[Any, Any]:
    device = (packed_device if source.is_packed else choose_device)(settings.device)
    return device, choose_dtype(settings.dtype, device)


def _other(source: Any, settings: SpeedSettings) -> _Timed | str:
    """Return the model to time beside `source`, or why there is none."""
    if settings.against:
        return _opened(checked_source(settings.against), settings)
    if settings.alone:
        return "No other model was timed."
    if not source.is_packed:
        return "This is an ordinary model, in which zeros save nothing; pack it, or name another with --against."
    device, dtype = _placement(source, settings)
    if (size := source.meta_model().model.num_parameters() * dtype.itemsize) * 1.5 > free_memory(device):
        return "The dense model does not fit in memory beside this one, so it was not timed."
    return "dense, in transformers", size, partial(tokens_per_second, source.load(device, dtype).model)


def _hardware(source: Source, settings: SpeedSettings) -> str:
    if isinstance(source, StandaloneSource):
        return f"cpu, {thread_count()} threads, {settings.dtype or 'bfloat16'}, {path()} kernels"
    device, dtype = _placement(source, settings)
    kernels = f", {path()} kernels" if source.is_packed and device.type == "cpu" else ""
    return f"{device.type}, {thread_count()} threads, {str(dtype).removeprefix('torch.')}{kernels}"


def speed(model: str | Path, *, config: str | Path | None = None, **options: Any) -> SpeedResult:
    """Time a model beside a dense one of its shape in stock transformers. `options` are those of `SpeedSettings`."""
    settings = validate(SpeedSettings, options, config)
    source = open_source(model, None, settings) if settings.alone else checked_source(model, None, settings.revision)
    read_manifest(source)
    if settings.prompt_tokens + settings.max_new_tokens >= source.positions:
        raise SparsexpertError(f"The model has {source.positions:,} positions; lower --prompt-tokens.")
    ours, other = _opened(source, settings), _other(source, settings)
    models, notes = ([ours], [other]) if isinstance(other, str) else ([other, ours], [])
    for *_, run in progress.track(models, "Warming up"):
        run(min(16, settings.prompt_tokens), 2)
    rounds = [
        [run(settings.prompt_tokens, settings.max_new_tokens) for *_, run in models]
        for _ in progress.track(range(settings.repeats), "Timing")
    ]
    found = [
        Speed(name, size, *map(median, zip(*times, strict=True)))
        for (name, size, _), times in zip(models, zip(*rounds, strict=True), strict=True)
    ]
    return SpeedResult(found, settings.prompt_tokens, settings.max_new_tokens, _hardware(source, settings), notes)
