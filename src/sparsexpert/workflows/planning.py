"""What every long command does first: join the team, work out what it needs, and refuse if that is not there."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, Protocol, TypeVar, overload

import psutil
import torch

from sparsexpert import team
from sparsexpert.config import Planning, Settings, flag
from sparsexpert.errors import SparsexpertError
from sparsexpert.models.hardware import free_memory
from sparsexpert.pruning.footprint import Parts
from sparsexpert.results import Plan
from sparsexpert.storage.atomic import check_file, check_space, free_space
from sparsexpert.storage.journal import check_journal, journal_bytes

R = TypeVar("R", covariant=True)
#: A model is held whole only if that leaves the rest of the free memory.
_COMFORTABLE = 0.8
#: Options that change nothing in the result.
INCIDENTAL = {"overwrite", "resume", "dry_run", "stream", "data_dir"}


class _Planned(Exception):
    """Ends a dry run."""


class Verb(Protocol[R]):
    @overload
    def __call__(self, *args: Any, dry_run: Literal[True], **options: Any) -> Plan: ...
    @overload
    def __call__(self, *args: Any, **options: Any) -> R: ...


def planned(verb: Callable[..., R]) -> Verb[R]:
    """Make a verb return its plan when `dry_run` is set."""

    @functools.wraps(verb)
    def run(*args: Any, **options: Any) -> Any:
        try:
            return verb(*args, **options)
        except _Planned as stop:
            return stop.args[0]

    return run


def added(*parts: Parts) -> Parts:
    return {cure: sum(part.get(cure, 0) for part in parts) for some in parts for cure in some}


def largest(*phases: Parts) -> Parts:
    return max(phases, key=lambda parts: sum(parts.values()))


def fits(size: int, device: torch.device) -> bool:
    return team.leading(lambda: size < _COMFORTABLE * free_memory(device))


def _cure(parts: Parts, excess: int) -> str:
    """Name the largest part that could make up the excess, and a setting sooner than the model."""
    return max(parts, key=lambda cure: (parts[cure] > excess and cure.startswith("lower"), parts[cure]))


def settle_plan(settings: Planning, out: Path, device: torch.device, memory: Parts, disk: Parts, streams: bool) -> None:
    """Refuse a run that cannot fit. A dry run ends here, with its plan."""

    def look() -> Plan:
        needed, free, written = sum(memory.values()), free_memory(device), sum(disk.values()) - journal_bytes(out)
        if device.type != "cuda":
            held = psutil.Process().memory_info().rss
            needed, free = needed + held, free + held + psutil.swap_memory().free
        refusal = None
        try:
            if needed > free:
                raise SparsexpertError(
                    f"This run needs about {needed / 1e9:,.1f} GB of memory, and {device} has {free / 1e9:,.1f} GB "
                    f"free; {_cure(memory, needed - free)}."
                )
            check_space(out, written, max(disk, key=lambda cure: len(cure) * bool(disk[cure])))
        except SparsexpertError as error:
            refusal = str(error)
        return Plan(str(device), streams, needed, free, max(written, 0), free_space(out), refusal)

    plan = team.leading(look)
    if settings.dry_run:
        raise _Planned(plan)
    if plan.refusal:
        raise SparsexpertError(plan.refusal)


def check_lines_file(out: Path, settings: Any, inputs: Sequence[Path], option: str) -> None:
    resuming = check_journal(out, settings.resume, settings.overwrite, inputs)
    check_file(out, ".jsonl", settings.overwrite or resuming, inputs, option)


def terms_of(settings: Settings, **others: Any) -> dict[str, Any]:
    """Return what must not change before a run is resumed."""
    options = settings.model_dump(mode="json", exclude=INCIDENTAL)
    return {flag(name): value for name, value in options.items()} | others
