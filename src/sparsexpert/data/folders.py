"""Finding the data files in a folder."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from sparsexpert.data.documents import DOCUMENTS, INSTALL, can_read_documents
from sparsexpert.data.files import ENDINGS, PLAIN_TEXT, ending
from sparsexpert.data.notes import Notes
from sparsexpert.errors import SparsexpertError

_SKIPPED = "skipped files"
_OWN_FILE = re.compile(r"sparsexpert(-[a-z]+)?\.json")


def _saved_data_set(folder: Path, split: str | None, notes: Notes) -> list[Path]:
    """Return the Arrow files of a `save_to_disk` folder."""
    try:
        if (folder / "dataset_dict.json").is_file():
            splits = json.loads((folder / "dataset_dict.json").read_bytes())["splits"]
            if not split:
                split = splits[0] if len(splits) == 1 else "train"
                notes.name("skipped splits", (other for other in splits if other != split))
            if split not in splits:
                raise SparsexpertError(f"{folder} has no split {split!r}; name one, as in {folder}:{splits[0]}.")
            folder /= split
        state = json.loads((folder / "state.json").read_bytes())
        return [folder / Path(entry["filename"]).name for entry in state["_data_files"]]
    except OSError, ValueError, LookupError, TypeError:
        raise SparsexpertError(f"{folder} is not a whole save_to_disk folder; save it again.") from None


def _walk(folder: Path, split: str | None, visited: set[Path], notes: Notes) -> Iterator[Path]:
    """Yield every file that is neither hidden nor our own output. Links are followed, and each folder is read once."""
    if folder.resolve() in visited:
        return
    visited.add(folder.resolve())
    entries = sorted(folder.iterdir())
    names = {entry.name for entry in entries}
    if "dataset_dict.json" in names or {"state.json", "dataset_info.json"} <= names:
        yield from _saved_data_set(folder, split, notes)
    elif any(map(_OWN_FILE.fullmatch, names)):
        notes.name("skipped as sparsexpert's own output", [f"{folder.absolute().name}/"])
    else:
        for entry in entries:
            if entry.name.startswith((".", "~$")):
                notes.count("skipped folders" if entry.is_dir() else _SKIPPED, "hidden")
            elif entry.is_dir():
                yield from _walk(entry, None, visited, notes)
            else:
                yield entry


def _is_named(file: Path, *stems: str) -> bool:
    return file.stem.lower() in stems and ending(file) in ("", *PLAIN_TEXT)


def files_under(folder: Path, split: str | None, notes: Notes) -> list[Path]:
    """Return the data files in a folder and its subfolders, in a fixed order, and add all others to `notes`.

    A licence is never data. A README is data only among other plain text, or alone.
    """
    try:
        found = list(_walk(folder, split, set(), notes))
    except OSError as error:
        raise SparsexpertError(f"{error.filename} cannot be read ({error.strerror}).") from None
    about = {
        file
        for file in found
        if _is_named(file, "license", "licence", "copying") or file.name in ("dataset_info.json", "dataset_infos.json")
    }
    readmes = {file for file in found if _is_named(file, "readme")}
    kinds = {ending(file) for file in set(found) - about - readmes}
    readable = kinds.intersection(ENDINGS)
    if kinds and not (readable and readable <= set(PLAIN_TEXT)):
        about |= readmes
    files, unreadable = [], () if can_read_documents() else DOCUMENTS
    for file in found:
        if file in about:
            notes.count(_SKIPPED, file.name)
        elif ending(file) in unreadable:
            notes.count(f"skipped until you run {INSTALL}", ending(file))
        elif ending(file) in ENDINGS:
            files.append(file)
        else:
            notes.count(_SKIPPED, ending(file) or "with no ending")
    return files
