"""What every command that writes a model checks first."""

import time
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from sparsexpert import distributed
from sparsexpert.formats.manifest import EXPERT_FOLDER, RUN_FOLDER, read_manifest, run_folder
from sparsexpert.hardware.devices import choose_device, choose_dtype
from sparsexpert.models.loading import ModelSource
from sparsexpert.models.structure import Network
from sparsexpert.runs.hub import check_repository
from sparsexpert.settings.base import Settings
from sparsexpert.storage.atomic import check_output, output_path
from sparsexpert.storage.ownership import written_by
from sparsexpert.storage.resuming import RESUME_FOLDER, check_resumable, resumable, resume_folder, run_id
from sparsexpert.storage.run_state import RunState


@dataclass(frozen=True)
class Run:
    """A command that has a model to read and a folder that it may write."""

    command: str
    source: ModelSource
    out: Path
    device: torch.device
    #: The type to compute in, and the one to save in if the user named one.
    dtype: torch.dtype
    saved_dtype: torch.dtype | None
    #: An output that is there may be replaced.
    replaces: bool
    started: float

    @property
    def itemsize(self) -> int:
        """The bytes of a saved weight, as far as the config tells."""
        return (self.saved_dtype or self.source.config_dtype).itemsize

    def plain_dtype(self, fetch: bool = True) -> torch.dtype:
        """Return the type of what a packed file holds unpacked. Without `fetch`, as far as the config tells."""
        return self.source.plain_dtype(self.dtype, self.saved_dtype is not None, fetch)

    @property
    def seconds(self) -> float:
        """The time since the run began."""
        return time.perf_counter() - self.started

    def load(self, offload: bool) -> Network:
        """Return a fresh copy of the base model."""
        return self.source.load(self.device, self.dtype, offload)

    def resumable(self, settings: Settings, data: Any) -> AbstractContextManager[RunState]:
        """Open the run's state. `data` is a hash of what the run learns from."""
        model, hardware = distributed.broadcast_result(self.source.stamp), [self.device.type, str(self.dtype)]
        return resumable(self.out, settings, model=model, data=data, hardware=hardware)


def start_run(command: str, source: ModelSource, settings: Any, out: str | Path | None, inputs: Iterable[Path]) -> Run:
    """Refuse a device that is not there, or an output that would replace one of the `inputs`. Nothing is written."""
    started, folder, device = time.perf_counter(), output_path(out), choose_device(settings.device)
    guarded = [*inputs, *source.folders]

    def check() -> bool:
        resuming = check_resumable(resume_folder(folder), RESUME_FOLDER, settings.resume, settings.overwrite, guarded)
        # A resumed run may have been killed just after it wrote the folder.
        replaces = settings.overwrite or (resuming and written_by(folder) == run_id(folder))
        check_output(folder, EXPERT_FOLDER, replaces, guarded)
        check_output(run_folder(folder), RUN_FOLDER, replaces, guarded)
        check_repository(settings)
        return replaces

    read_manifest(source)
    source.generation_settings()
    dtype = choose_dtype(settings.dtype, device)
    replaces = distributed.broadcast_result(check)
    return Run(command, source, folder, device, dtype, dtype if settings.dtype else None, replaces, started)
