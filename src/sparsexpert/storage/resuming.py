"""The folder that holds a run's state: OUT.resume, which goes when the output is there, or a study's own folder.

Its JSON file has the run's fingerprint under "terms". A study's also keeps, under "values", the results of its runs.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any

from sparsexpert import __version__, distributed
from sparsexpert.errors import NotFiniteError, SparsexpertError, as_user_error
from sparsexpert.settings.base import flag
from sparsexpert.storage.atomic import check_output, locked, remove_output, staged, write_json
from sparsexpert.storage.ownership import OutputKind
from sparsexpert.storage.run_state import RunState

FORMAT_VERSION = 1
RESUME_FOLDER = OutputKind(
    "sparsexpert-resume.json",
    "version of sparsexpert",
    r"sparsexpert-resume\.json|work(/.*)?|(.+/.+|.+\.\d+|outside|rows-\d+|trial-.+)\.safetensors",
    private=True,
    sidecar=True,
    mutable="work/.*",
)
_STUDY_FILES = r"\.?((sparsexpert-study|study|compare)\.json|report\.html)(\.draft)?|(stages|transfer)\.png|work(/.*)?"
STUDY_FOLDER = OutputKind("sparsexpert-study.json", "terms", _STUDY_FILES, private=True, mutable=_STUDY_FILES)
#: Options that change nothing in the result.
INCIDENTAL = {"overwrite", "resume", "dry_run", "stream", "data_dir", "push_to_hub", "public", "report_to"}


def resume_folder(out: Path) -> Path:
    """Return where the unfinished work for an output is kept."""
    return out.resolve().with_name(f"{out.resolve().name}.resume")


def run_id(out: Path) -> str | None:
    """Return a hash of the unfinished run that is to write `out`, if there is one."""
    file = resume_folder(out) / RESUME_FOLDER.marker
    return hashlib.sha256(file.read_bytes()).hexdigest()[:16] if file.is_file() else None


def check_resumable(folder: Path, kind: OutputKind, resume: bool, overwrite: bool, inputs: Iterable[Path]) -> bool:
    """Refuse to lose the work in a folder of either kind, and say whether it is being resumed."""
    if (begun := (folder / kind.marker).exists()) and not resume and not overwrite:
        what = "an unfinished run" if kind.sidecar else "a study"
        raise SparsexpertError(f"{folder} holds {what}; pass --resume, or delete that folder.")
    check_output(folder, kind, True, inputs)
    return begun and resume


def check_answers_file(out: Path, settings: Any, inputs: Sequence[Path], option: str) -> None:
    """Refuse a JSON Lines output, or its unfinished run, that may not be written."""
    if out.suffix.lower() != ".jsonl" or out.is_dir() or out.resolve() in map(Path.resolve, inputs):
        raise SparsexpertError(f"{option} needs the name of a .jsonl file that is not an input; {out} is none.")
    if out.exists() and not settings.overwrite:
        raise SparsexpertError(f"{out} exists; pass --overwrite to replace it, or choose another {option}.")
    check_resumable(resume_folder(out), RESUME_FOLDER, settings.resume, settings.overwrite, inputs)


def read_state_file(folder: Path, kind: OutputKind) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the fingerprint and the results in a folder."""
    with as_user_error(f"{folder / kind.marker} is damaged or from another version", "delete that folder"):
        content = json.loads((folder / kind.marker).read_bytes())
        return dict(content["terms"], format=content["format_version"]), dict(content["values"])


@contextmanager
def open_run_state(folder: Path, kind: OutputKind, fingerprint: Mapping[str, Any], resume: bool) -> Iterator[RunState]:
    """Yield the state in `folder` if `resume`, refusing one with another fingerprint; or else an empty one.

    The work is deleted when the context ends, unless an error ends it that the run can resume from.
    """
    content: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "terms": json.loads(json.dumps(fingerprint)),
        "values": {},
    }

    def begin() -> dict[str, Any]:
        if begun := (folder / kind.marker).exists():
            with locked(folder):  # never replace a run that is going on
                pass
        if not (begun and resume):
            with staged(folder, kind, begun) as stage:
                write_json(stage / kind.marker, content)
        lock.enter_context(locked(folder))
        earlier, results = read_state_file(folder, kind)
        for name, value in dict(content["terms"], format=FORMAT_VERSION).items():
            if earlier.get(name) != value:
                raise SparsexpertError(f"The run in {folder} had another {name}; restore it, or delete that folder.")
        return results

    def finish() -> None:
        if not kind.sidecar:
            write_json(folder / kind.marker, content | {"values": state.results()})
            state.clear()
        lock.close()
        if kind.sidecar:
            remove_output(folder, kind)

    with ExitStack() as lock:
        state = RunState(folder / "work", known=distributed.broadcast_result(begin))
        try:
            yield state
        except BaseException as error:
            if not isinstance(error, NotFiniteError) and any(state.folder.rglob("*.safetensors")):
                error.add_note(f"Finished work is kept in {folder}; run the same command with --resume.")
            elif not distributed.rank():
                finish()
            raise
        distributed.broadcast_result(lambda: None)  # the others have finished reading
        distributed.broadcast_result(finish)


def resumable(out: Path, settings: Any, **inputs: Any) -> AbstractContextManager[RunState]:
    """Open the state beside an output. Its fingerprint is the options, and hashes of the `inputs`."""
    options = {flag(name): value for name, value in settings.model_dump(mode="json", exclude=INCIDENTAL).items()}
    processes = {"count of processes": distributed.world_size()}
    fingerprint = {"version of sparsexpert": __version__, **options, **inputs, **processes}
    return open_run_state(resume_folder(out), RESUME_FOLDER, fingerprint, settings.resume)
