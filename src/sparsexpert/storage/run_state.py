"""Where finished work waits for --resume, and where a run puts what does not fit in memory."""

import hashlib
import json
import shutil
import tempfile
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save
lazy import torch
lazy from torch import Tensor

from sparsexpert import distributed
from sparsexpert.errors import as_user_error
from sparsexpert.storage.atomic import atomic_file
from sparsexpert.storage.tensor_files import tensor_file

type Tensors = dict[str, Tensor]
#: Work that goes in small steps is saved this often.
SECONDS_BETWEEN_SAVES = 60.0
#: The value is a tensor of bytes, since a file's header has a size limit.
_VALUE = "__value__"


@dataclass(frozen=True)
class RunState:
    """Named entries, each some tensors and a JSON value, which are there whole or not at all.

    Rank zero writes them and all ranks read them, so `has`, `put`, `once`, `drop` and `clear` wait for every process.
    """

    folder: Path
    #: Entries outlast a power cut.
    durable: bool = True
    #: Results of `once` from an earlier run that has ended.
    known: Mapping[str, Any] = field(default_factory=dict)
    _shared: bool = True
    _parent: RunState | None = None

    @classmethod
    def temporary(cls, parent: Path | None = None) -> RunState:
        """Return a state that is deleted when nothing refers to it."""
        if parent:
            parent.mkdir(parents=True, exist_ok=True)
        state = cls(Path(tempfile.mkdtemp(dir=parent)), durable=False)
        weakref.finalize(state, shutil.rmtree, state.folder, ignore_errors=True)
        return state

    def within(self, name: str) -> RunState:
        """Return a nested state, in a subfolder."""
        return replace(self, folder=self.folder / name, known={}, _parent=self)

    def local(self, durable: bool) -> RunState:
        """Return a nested state that only this process writes and reads."""
        return RunState(self.folder / f"process-{distributed.rank()}", durable and self.durable, {}, False, self)

    def _do[T](self, work: Callable[[], T]) -> T:
        return distributed.broadcast_result(work) if self._shared else work()

    def _file(self, name: str) -> Path:
        return self.folder / f"{name}.safetensors"

    def has(self, name: str) -> bool:
        """Say whether an entry is there."""
        return self._do(self._file(name).exists)

    def put(self, name: str, tensors: Mapping[str, Tensor], value: Any = None) -> None:
        """Save an entry."""

        def write_entry() -> None:
            text = np.frombuffer(bytearray(json.dumps(value).encode()), np.uint8)
            with atomic_file(self._file(name), durable=self.durable) as draft:
                if not tensors:  # needs no torch
                    draft.write_bytes(save({_VALUE: text}))
                    return
                with tensor_file(draft, entry := {**tensors, _VALUE: torch.from_numpy(text)}, {}) as write:
                    for key, tensor in entry.items():
                        write(key, tensor)

        self._do(write_entry)

    @contextmanager
    def _opened(self, name: str, framework: str = "pt") -> Iterator[Any]:
        with (
            as_user_error(f"{self._file(name)} cannot be read", "start the run again"),
            safe_open(self._file(name), framework, backend="pread") as opened,
        ):
            yield opened

    def tensor(self, name: str, key: str) -> Tensor:
        """Read one tensor of an entry."""
        with self._opened(name) as opened:
            return opened.get_tensor(key)

    def keys(self, name: str) -> list[str]:
        """Return the names of an entry's tensors."""
        with self._opened(name) as opened:
            return [key for key in opened.keys() if key != _VALUE]  # noqa: SIM118

    def tensors(self, name: str) -> Tensors:
        """Read all the tensors of an entry."""
        with self._opened(name) as opened:
            return {key: opened.get_tensor(key) for key in self.keys(name)}

    def value(self, name: str) -> Any:
        """Read an entry's JSON value."""
        with self._opened(name, "np") as opened:
            return json.loads(opened.get_tensor(_VALUE).tobytes())

    def has_result(self, key: str) -> bool:
        """Say whether `once` has a result under `key`."""
        return key in self.known or self.has(_result_name(key))

    def once(self, key: str, compute: Callable[[], Any]) -> Any:
        """Return the JSON result under `key`, computing it only if it is not here."""
        if not self.has_result(key):
            self.put(_result_name(key), {}, [key, compute()])
        return self.known[key] if key in self.known else self.value(_result_name(key))[1]

    def results(self) -> dict[str, Any]:
        """Return all the results of `once`."""
        return {**self.known, **dict(self.value(file.stem) for file in sorted(self.folder.glob("result-*")))}

    def drop(self, name: str) -> None:
        """Delete an entry."""
        self._do(lambda: self._file(name).unlink(missing_ok=True))

    def clear(self) -> None:
        """Delete every entry and nested state."""
        self._do(lambda: shutil.rmtree(self.folder, ignore_errors=True))


def _result_name(key: str) -> str:
    return f"result-{hashlib.sha256(key.encode()).hexdigest()[:16]}"


class SaveTimer:
    """Says when it is time to save."""

    def __init__(self) -> None:
        self._last = time.monotonic()

    def broadcast_due(self) -> bool:
        """Say whether a save is due by rank zero's clock, and if so start timing again."""
        if due := distributed.broadcast_result(lambda: time.monotonic() - self._last >= SECONDS_BETWEEN_SAVES):
            self._last = time.monotonic()
        return due
