"""Output folders that appear whole or not at all, and never in place of something that is not ours."""

import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
from filelock import FileLock, Timeout

from sparsexpert.disk import flush
from sparsexpert.errors import SparsexpertError

LOCK = ".lock"


def _nearest_existing(path: Path) -> Path:
    return next(folder for folder in path.parents if os.path.lexists(folder))


def free_space(out: Path) -> int:
    return shutil.disk_usage(_nearest_existing(out.resolve())).free


def check_space(out: Path, size: int, cure: str = "make room") -> None:
    if size > (free := free_space(out)):
        raise SparsexpertError(f"{out} needs {size / 1e6:,.0f} MB and its disk has {free / 1e6:,.0f} MB free; {cure}.")


def _scratch(out: Path, folder: Path, kind: str) -> Path:
    return folder / f".{out.name}.{kind}-{os.getpid()}"


def _draft(name: str) -> str:
    return f".{name}.draft"


def check_output(out: Path, marker: str, overwrite: bool, inputs: Iterable[Path] = (), option: str = "--out") -> None:
    """Refuse an output that cannot be written, or must not be. Only a folder that holds `marker` is replaced."""
    target = out.resolve()
    for path in inputs:
        if path.resolve().is_relative_to(target) or path.absolute().is_relative_to(target):
            raise SparsexpertError(f"Writing {out} would replace the input {path}; choose another {option}.")
    try:
        if target.exists() and (
            target.is_file() or any(entry.name not in (LOCK, _draft(marker)) for entry in target.iterdir())
        ):
            if not (target / marker).is_file():
                raise SparsexpertError(
                    f"{out} exists and is not such an output of sparsexpert; choose another {option}."
                )
            if not overwrite:
                raise SparsexpertError(f"{out} exists; pass --overwrite to replace it, or choose another {option}.")
        probe = _scratch(target, _nearest_existing(target), "probe")
        probe.mkdir()
        probe.rmdir()
    except OSError as error:
        raise SparsexpertError(f"{out} cannot be written ({error.strerror}); choose another {option}.") from None


def check_file(out: Path, ending: str, overwrite: bool, inputs: Iterable[Path], option: str) -> None:
    """Refuse a single output file that cannot be written, or must not be."""
    target = out.expanduser().resolve()
    if target.suffix.lower() != ending or target.is_dir() or target in map(Path.resolve, inputs):
        raise SparsexpertError(f"{option} needs the name of a {ending} file that is not an input; {out} is none.")
    if target.exists() and not overwrite:
        raise SparsexpertError(f"{out} exists; pass --overwrite to replace it, or choose another {option}.")
    check_output(target.with_name(_draft(target.name) + "-folder"), "", False, option=option)


def write_file(out: Path, text: Iterable[str]) -> None:
    try:
        out.expanduser().parent.mkdir(parents=True, exist_ok=True)
        replace_file(out.expanduser(), text)
    except OSError as error:
        raise SparsexpertError(f"{out} cannot be written ({error.strerror}); nothing was replaced.") from None


def replace_file(path: Path, text: Iterable[str]) -> None:
    """Give a file new content in one step."""
    draft = path.with_name(_draft(path.name))
    try:
        with draft.open("w", encoding="utf-8") as stream:
            stream.writelines([text] if isinstance(text, str) else text)
        flush(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    flush(path.parent)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold a folder against other sparsexpert processes. The system frees the lock if the holder is killed."""
    try:
        with FileLock(folder / LOCK, timeout=0):
            yield
    except Timeout:
        raise SparsexpertError(f"{folder} is in use by another run; try again when that has ended.") from None
    except OSError as error:
        raise SparsexpertError(f"{folder} cannot be written ({error.strerror or error}); it is as it was.") from None


def _clear_leftovers(target: Path) -> None:
    """Remove what killed runs left half-written, and put back an output that one had just moved aside."""
    for entry in target.parent.iterdir():
        found = re.fullmatch(rf"\.{re.escape(target.name)}\.(partial|old|probe)-(\d+)", entry.name)
        if found and (int(found[2]) == os.getpid() or not psutil.pid_exists(int(found[2]))):
            if found[1] == "old" and not target.exists():
                entry.rename(target)
            shutil.rmtree(entry, ignore_errors=True)


def remove(folder: Path) -> None:
    """Delete a folder, which is gone under its name at once."""
    _clear_leftovers(folder)
    shutil.rmtree(folder.rename(_scratch(folder, folder.parent, "partial")), ignore_errors=True)


@contextmanager
def staged(out: Path, replace: bool) -> Iterator[Path]:
    """Give a hidden folder to fill, which takes the name `out` if the block ends without an error."""
    target = out.resolve()
    stage, old = _scratch(target, target.parent, "partial"), _scratch(target, target.parent, "old")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        _clear_leftovers(target)
        stage.mkdir()
        yield stage
        flush(*stage.rglob("*"), stage)
        if target.exists() and (replace or not any(target.iterdir())):
            target.rename(old)
        stage.rename(target)
        flush(target.parent)
    except OSError as error:
        raise SparsexpertError(f"{out} cannot be written ({error.strerror or error}); nothing was replaced.") from None
    finally:
        if old.exists() and not target.exists():
            old.rename(target)
        shutil.rmtree(stage, ignore_errors=True)
        shutil.rmtree(old, ignore_errors=True)
