"""Checking where an expert will go, and describing it once its weights are there."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from sparsexpert import __version__, team
from sparsexpert.config import ExportSettings, Settings
from sparsexpert.models.loading import ModelSource
from sparsexpert.models.zeros import Zeros
from sparsexpert.reports.card import model_card
from sparsexpert.reports.pages import expert_page
from sparsexpert.results import Comparison, DataSource, ExpertResult
from sparsexpert.storage.atomic import check_output, staged
from sparsexpert.storage.expert import MANIFEST, RUN_FILE, Manifest, read_manifest, run_folder
from sparsexpert.storage.journal import check_journal
from sparsexpert.workflows.planning import INCIDENTAL


def saved_dtype(source: ModelSource, asked: str | None, working: torch.dtype) -> torch.dtype:
    """Return the type to save in: the one asked for, else never wider than the base model's."""
    return source.stored_dtype if not asked and source.stored_dtype.itemsize < working.itemsize else working


def check_destination(out: Path, settings: Any, source: ModelSource, inputs: Iterable[Path]) -> bool:
    """Refuse an expert's folder that cannot be written, and say whether one that is there may be replaced.

    A resumed run may have been killed just after it wrote the folder.
    """

    def check() -> bool:
        guarded = [*inputs, *([source.folder] if source.folder else [])]
        replaces = check_journal(out, settings.resume, settings.overwrite, guarded) or settings.overwrite
        check_output(out, MANIFEST, replaces, guarded)
        if not isinstance(settings, ExportSettings):  # an export has no report beside it
            check_output(run_folder(out), RUN_FILE, replaces, guarded)
        return replaces

    read_manifest(source)
    source.generation_settings()
    return team.leading(check)


def manifest_of(
    zeros: Zeros,
    source: ModelSource,
    command: str,
    settings: Settings,
    data: list[DataSource],
    comparison: Comparison | None,
    **more_settings: Any,
) -> Manifest:
    resolved = settings.model_dump(mode="json", exclude=INCIDENTAL) | more_settings
    earlier = read_manifest(source)
    how = [resolved.get("recipe") or resolved.get("method") or resolved["format"]]
    how += [f"{resolved['bits']} bits"] if resolved.get("bits") else []
    how += [resolved["sparsity"]] if "width" in str(resolved.get("sparsity")) else []
    on = f" on {', '.join(item.name for item in data)}" if data else ""
    step = f"{command} ({', '.join(how)}) of {source.name}{on}: {zeros.share():.1%} zeros"
    return Manifest(
        sparsexpert_version=__version__,
        command=command,
        base_model=source.name,
        base_revision=source.revision,
        settings=resolved,
        data=data,
        sparsity=zeros.share(),
        matrices=zeros.by_matrix,
        comparison=comparison,
        lineage=[*(earlier.lineage if earlier else []), step],
    )


def describe(folder: Path, manifest: Manifest, source: ModelSource) -> None:
    """Write the manifest and the model card."""
    (folder / MANIFEST).write_text(manifest.model_dump_json(indent=2) + "\n", encoding="utf-8")
    form = (manifest.export or {}).get("format", "hf")
    card = model_card(
        manifest.base_model, manifest.base_revision, source.licence(), manifest.lineage, manifest.comparison, form
    )
    (folder / "README.md").write_text(card, encoding="utf-8")


def describe_export(
    folder: Path,
    zeros: Zeros,
    source: ModelSource,
    settings: ExportSettings,
    data: list[DataSource],
    comparison: Comparison | None,
) -> None:
    """Carry over how the model was made. Its earlier scores hold only as long as no weight was rounded."""
    ours, earlier = manifest_of(zeros, source, "export", settings, data, comparison), read_manifest(source)
    changes: dict[str, Any] = {"export": ours.settings, "lineage": ours.lineage}
    if earlier:
        same = settings.format != "gguf" and settings.bits in (None, 16) and not settings.dtype
        changes |= {"comparison": earlier.comparison if same else comparison, "data": earlier.data + data}
    describe(folder, (earlier or ours).model_copy(update=changes), source)


def write_run(result: ExpertResult, matrices: Mapping[str, float]) -> ExpertResult:
    """Keep a run's report, log and samples beside the expert, where an upload of the expert will not take them."""
    result = replace(result, report=run_folder(result.out) / "report.html")
    with staged(run_folder(result.out), replace=True) as folder:
        (folder / RUN_FILE).write_text(json.dumps(asdict(result), indent=1, default=str) + "\n", encoding="utf-8")
        (folder / "report.html").write_text(expert_page(result, matrices), encoding="utf-8")
    return result
