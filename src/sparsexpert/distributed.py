"""Collectives for the processes of torchrun or accelerate. Outside `process_group`, the world size is one."""

import atexit
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import Any

lazy import torch
lazy import torch.distributed as dist
lazy from torch import Tensor

from sparsexpert.errors import SparsexpertError

#: The others wait while rank zero scores and saves. A process that dies ends the wait at once.
_TIMEOUT = timedelta(days=1)
_in_group = ContextVar("in_group", default=False)


def world_size() -> int:
    """Return the number of processes that share the current work."""
    return dist.get_world_size() if _in_group.get() else 1


def rank() -> int:
    """Return this process's rank among those that share the current work."""
    return dist.get_rank() if _in_group.get() else 0


@contextmanager
def _joined(value: bool) -> Iterator[None]:
    token = _in_group.set(value)
    try:
        yield
    finally:
        _in_group.reset(token)


@contextmanager
def process_group() -> Iterator[None]:
    """Distribute the enclosed work among the launched processes, all of which must enter."""
    launched = int(os.environ.get("WORLD_SIZE", 1)) > 1
    if launched and not dist.is_initialized():
        if torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
        dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo", timeout=_TIMEOUT)
        atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
    with _joined(launched):
        yield


def partition(costs: Sequence[int]) -> list[int]:
    """Return a rank for each job, so that the loads are even."""
    loads, owners = [0] * world_size(), [0] * len(costs)
    for job in sorted(range(len(costs)), key=lambda job: -costs[job]):
        owners[job] = loads.index(min(loads))
        loads[owners[job]] += costs[job]
    return owners


def all_reduce(tensor: Tensor) -> Tensor:
    """Add up a contiguous tensor over the processes, in place."""
    if world_size() > 1:
        dist.all_reduce(tensor)
    return tensor


def broadcast(owner: int, tensor: Tensor) -> None:
    """Copy rank `owner`'s tensor to every process, in place."""
    if world_size() > 1:
        dist.broadcast(tensor, owner)


def all_gather_results[T](work: Callable[[], T]) -> list[T]:
    """Run `work` in every process on its own, and return all results by rank. A user's error is raised in all."""
    if world_size() == 1:
        return [work()]
    outcomes: list[Any] = [None] * world_size()
    try:
        with _joined(False):
            outcome: T | SparsexpertError = work()
    except SparsexpertError as error:
        outcome = error
    dist.all_gather_object(outcomes, outcome)
    for outcome in outcomes:
        if isinstance(outcome, SparsexpertError):
            raise outcome
    return outcomes


def broadcast_result[T](work: Callable[[], T]) -> T:
    """Run `work` on rank zero alone, and return its result in every process."""
    idle: Any = lambda: None  # noqa: E731
    return all_gather_results(idle if rank() else work)[0]
