"""Uploading an output folder to the Hugging Face Hub."""

import json
import re
import tempfile
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import RepositoryNotFoundError

from sparsexpert.errors import SparsexpertError, as_user_error
from sparsexpert.formats.manifest import EXPERT_FOLDER
from sparsexpert.storage.ownership import RECORD, split_files


def _earlier_upload(api: HfApi, settings: Any) -> set[str] | None:
    """Return our files in the repository, or None if there is no repository. Refuses one that must not be written."""
    name = settings.push_to_hub
    try:
        found = api.model_info(name)
    except RepositoryNotFoundError:
        return None
    if bool(found.private) == settings.public:
        state, change = ("private", "leave out") if found.private else ("public", "pass")
        raise SparsexpertError(f"{name} exists and is {state}; {change} --public, or name another repository.")
    present, ours = {file.rfilename for file in found.siblings or ()}, set[str]()
    if RECORD in present:
        with tempfile.TemporaryDirectory() as folder:
            record = json.loads(Path(api.hf_hub_download(name, RECORD, local_dir=folder)).read_bytes())
        ours = present & set(record["files"])
    if taken := sorted(file for file in present - ours if re.fullmatch(EXPERT_FOLDER.names, file)):
        raise SparsexpertError(f"{name} holds {taken[0]}, which sparsexpert did not upload; name another repository.")
    if ours and not settings.overwrite:
        raise SparsexpertError(f"{name} holds an earlier model; pass --overwrite, or name another repository.")
    return ours


def check_repository(settings: Any) -> None:
    """Before the work, refuse an upload that could not be made. Nothing is sent but the login."""
    if not settings.push_to_hub:
        return
    with as_user_error(f"{settings.push_to_hub} cannot be written", "log in with `hf auth login`, and check the name"):
        user, owner = (api := HfApi()).whoami(), settings.push_to_hub.partition("/")[0]
        if owner.casefold() not in (account["name"].casefold() for account in (user, *user.get("orgs", ()))):
            raise SparsexpertError(f"You are {user['name']} on the Hub, and not in {owner}; change --push-to-hub.")
        if user.get("auth", {}).get("accessToken", {}).get("role") == "read":
            raise SparsexpertError("Your token for the Hub can only read; log in with one that can write.")
        _earlier_upload(api, settings)


def push(out: Path, settings: Any) -> list[str]:
    """Upload the files that we wrote into `out` in one commit, if that was asked for. Returns notes."""
    if not (name := settings.push_to_hub):
        return []
    api, (ours, others) = HfApi(), split_files(out, EXPERT_FOLDER)
    with as_user_error(f"{out} is saved, but was not uploaded to {name}", "upload it with `hf upload --private`"):
        if (earlier := _earlier_upload(api, settings)) is None:
            api.create_repo(name, private=not settings.public)
        changes: list[Any] = [CommitOperationAdd(file, out / file) for file in sorted(ours)]
        changes += [CommitOperationDelete(file) for file in sorted((earlier or set()) - set(ours))]
        api.create_commit(name, changes, commit_message="Upload a model made with sparsexpert")
    left = [f"Your own files in {out} were not uploaded: {', '.join(sorted(others)[:8])}."] * bool(others)
    return [f"Uploaded to the {'public' if settings.public else 'private'} repository {api.endpoint}/{name}.", *left]
