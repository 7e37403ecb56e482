"""Reporting the training loss to experiment trackers, through transformers' own integrations."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from sparsexpert import distributed
from sparsexpert.errors import SparsexpertError, as_user_error

_LOG: ContextVar[Callable[[Mapping[str, float], bool], None] | None] = ContextVar("trackers", default=None)


def report(values: Mapping[str, float], is_step: bool = True) -> None:
    """Send the figures of a new step, or further ones of the last, to the trackers that are open."""
    if log := _LOG.get():
        log(values, is_step)


@contextmanager
def reporting_to(names: Sequence[str], out: Path) -> Iterator[None]:
    """Open one run in each tracker, for all phases of training. Those that write files do so in OUT.logs."""
    if not names:
        yield
        return
    from transformers import TrainerControl, TrainerState, TrainingArguments  # slow to import
    from transformers.integrations.integration_utils import INTEGRATION_TO_CALLBACK

    if unknown := [name for name in names if name not in INTEGRATION_TO_CALLBACK]:
        raise SparsexpertError(f"--report-to {unknown[0]} is not known; use {', '.join(INTEGRATION_TO_CALLBACK)}.")
    target, state = out.resolve(), TrainerState(is_world_process_zero=not distributed.rank())
    with as_user_error(f"--report-to {' and '.join(names)} cannot start", "install it, and log in if it needs that"):
        trackers = [INTEGRATION_TO_CALLBACK[name]() for name in dict.fromkeys(names) if not distributed.rank()]
        folder = str(target.with_name(f"{target.name}.logs"))
        given = TrainingArguments(folder, run_name=target.name, report_to="none"), state, TrainerControl()
        for tracker in trackers:
            tracker.on_train_begin(*given, model=None)

    def log(values: Mapping[str, float], is_step: bool) -> None:
        state.global_step += is_step
        for tracker in trackers:
            tracker.on_log(*given, model=None, logs=dict(values))

    token = _LOG.set(log)
    try:
        yield
    finally:
        _LOG.reset(token)
        for tracker in trackers:
            tracker.on_train_end(*given, model=None, processing_class=None)
