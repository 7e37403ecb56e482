"""Refusing a run that cannot fit, and the answer of a dry run."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, Protocol, TypeVar, cast, overload

import psutil
import torch

from sparsexpert import distributed
from sparsexpert.data.batches import count_tokens
from sparsexpert.errors import SparsexpertError
from sparsexpert.hardware.devices import free_memory
from sparsexpert.planning.demands import Demand
from sparsexpert.planning.footprint import Footprint, Sizes
from sparsexpert.results import Plan
from sparsexpert.runs.data_splits import DataSplits
from sparsexpert.runs.run import Run
from sparsexpert.settings.groups import DryRunOption
from sparsexpert.storage.atomic import check_space, free_space
from sparsexpert.storage.resuming import resume_folder

R = TypeVar("R", covariant=True)


class Verb(Protocol[R]):
    """A function that returns a `Plan` with `dry_run=True`, and otherwise its result."""

    @overload
    def __call__(self, *args: Any, dry_run: Literal[True], **options: Any) -> Plan: ...
    @overload
    def __call__(self, *args: Any, **options: Any) -> R: ...


def takes_dry_run[R](verb: Callable[..., R | Plan]) -> Verb[R]:
    """Tell type checkers which of its two results a verb returns."""
    return cast(Verb[R], verb)


def _hint(parts: Sizes, excess: int) -> str:
    """Return the hint of the largest part, preferring a setting whose part alone covers the `excess` bytes."""
    return max(parts, key=lambda hint: (parts[hint] > excess and hint.startswith("lower"), parts[hint]))


def _plan(out: Path, device: torch.device, demand: Demand) -> Plan:
    needed, free = sum(demand.memory.values()), free_memory(device)
    done = sum(file.stat().st_size for file in resume_folder(out).rglob("*.safetensors"))
    written, refusal = max(0, sum(demand.disk.values()) - done), None
    if device.type != "cuda":
        held = psutil.Process().memory_info().rss
        needed, free = needed + held, free + held + psutil.swap_memory().free
    try:
        if needed > free:
            raise SparsexpertError(
                f"This run needs about {needed / 1e9:,.1f} GB of memory, and {device} has {free / 1e9:,.1f} GB "
                f"free; {_hint(demand.memory, needed - free)}."
            )
        check_space(out, written, " or ".join(hint for hint, size in demand.disk.items() if size))
    except SparsexpertError as error:
        refusal = str(error)
    return Plan(str(device), demand.streams, needed, free, written, free_space(out), refusal)


def check_plan(settings: DryRunOption, out: Path, device: torch.device, demand: Demand) -> Plan:
    """Return rank zero's plan. Unless this is a dry run, refuse one that does not fit."""
    plan = distributed.broadcast_result(lambda: _plan(out, device, demand))
    if plan.refusal and not settings.dry_run:
        raise SparsexpertError(plan.refusal)
    return plan


def plan_run(run: Run, settings: Any, splits: DataSplits | None, demand: Callable[..., Demand]) -> Plan:
    """Check the plan of a run that writes a model. `demand` is one of the functions in `demands`."""
    sizes = Footprint(run.source.meta_model(), run.device, run.dtype, splits.longest if splits else 0)
    tokens = count_tokens(splits.calibration) if splits else 0
    return check_plan(settings, run.out, run.device, demand(sizes, settings, tokens, run.itemsize))
