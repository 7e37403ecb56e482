"""Saving a model's folder with its manifest and card, and the report beside it."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from sparsexpert import __version__
from sparsexpert.data.batches import Example, count_tokens
from sparsexpert.data.overlap import SeenData
from sparsexpert.data.prompts import PromptFormat
from sparsexpert.formats.adapter import SUBFOLDER, name_base
from sparsexpert.formats.manifest import (
    EXPERT_FOLDER,
    MANIFEST,
    RUN_FILE,
    RUN_FOLDER,
    Manifest,
    read_manifest,
    run_folder,
    write_held_out,
    write_seen,
)
from sparsexpert.formats.writers import SaveRequest
from sparsexpert.models.loading import ModelSource
from sparsexpert.models.zeros import Zeros
from sparsexpert.registry import FORMATS, resolve
from sparsexpert.reports.card import model_card
from sparsexpert.reports.pages import expert_page
from sparsexpert.results import DISTILLING, Comparison, DataSource, ExpertResult, Trial
from sparsexpert.runs.hub import push
from sparsexpert.runs.run import Run
from sparsexpert.runs.scores import Scoreboard
from sparsexpert.settings.base import Settings
from sparsexpert.settings.commands import PruneSettings
from sparsexpert.storage.atomic import check_vacant, remove_output, staged, write_json
from sparsexpert.storage.resuming import INCIDENTAL, run_id
from sparsexpert.training.executor import Outcome


@contextmanager
def staged_expert(run: Run) -> Iterator[Path]:
    """Yield a hidden folder that becomes the expert's. An earlier output's .run folder is then removed."""
    with staged(run.out, EXPERT_FOLDER, run.replaces, run_id(run.out)) as folder:
        yield folder
        check_vacant(run_folder(run.out), RUN_FOLDER, run.replaces)
    remove_output(run_folder(run.out), RUN_FOLDER)


def manifest_of(
    run: Run, settings: Settings, zeros: Zeros, data: list[DataSource], comparison: Comparison | None, **more: Any
) -> Manifest:
    """Return the manifest of a run's output. `more` are settings that the run resolved."""
    resolved, source, command = settings.model_dump(mode="json", exclude=INCIDENTAL) | more, run.source, run.command
    earlier = read_manifest(source)
    how = [resolved.get("recipe") or resolved.get("method") or resolved["format"]]
    how += [f"{resolved['bits']} bits"] if resolved.get("bits") else []
    how += [resolved["sparsity"]] if "width" in str(resolved.get("sparsity")) else []
    if "size" in resolved and (resolved["size"] or resolved["bits"] or command == "compress"):
        target = f"{resolved['bits']} bits" if resolved["bits"] else resolved["size"]
        how = [
            *filter(None, [target or f"within {resolved['max_loss']:.1%}", resolved["format"], resolved["sparsity"]])
        ]
    how += ["distilled"] * bool(resolved.get("distill_tokens"))
    on = f" on {', '.join(item.name for item in data)}" if data else ""
    step = f"{command} ({', '.join(how)}) of {source.name}{on}: {zeros.sparsity():.1%} zeros"
    return Manifest(
        sparsexpert_version=__version__,
        command=command,
        base_model=source.name,
        base_revision=source.revision,
        settings=resolved,
        data=data,
        sparsity=zeros.sparsity(),
        matrices=zeros.by_matrix,
        comparison=comparison,
        lineage=[*(earlier.lineage if earlier else []), step],
        prompt_format=earlier.prompt_format if earlier else None,
        earlier_data=earlier.earlier_data + earlier.data if earlier else [],
    )


def describe(folder: Path, manifest: Manifest, source: ModelSource) -> None:
    """Write the manifest and the model card."""
    (folder / MANIFEST).write_text(manifest.model_dump_json(indent=2) + "\n", encoding="utf-8")
    form = (manifest.export or {}).get("format", "hf")
    prompts = manifest.prompt_format or PromptFormat()
    prompting = {
        "System prompt": prompts.system,
        "Template of the prompt": prompts.template,
        "Arguments of the chat template": "enable_thinking=True" * (prompts.chat and prompts.reasoning),
    }
    base = manifest.base_model, manifest.base_revision, source.licence()
    card = model_card(*base, manifest.lineage, manifest.comparison, form, {k: v for k, v in prompting.items() if v})
    (folder / "README.md").write_text(card, encoding="utf-8")


def write_model(request: SaveRequest, form: str, notes: list[str]) -> dict[str, Any]:
    """Write a folder in a format, and add to `notes`. Returns what that adds to the manifest."""
    notes += resolve(FORMATS[form].writer)(request)
    return {"export": {"format": form}, "bits": request.packed.bits()} if request.packed else {}


def weight_bytes(folder: Path) -> int:
    """Return the size of the weight files that a format wrote into a folder."""
    return sum(file.stat().st_size for pattern in ("*.safetensors", "*.gguf") for file in folder.glob(pattern))


def publish_expert(
    run: Run, settings: PruneSettings, outcome: Outcome, scores: Scoreboard, trials: list[Trial]
) -> ExpertResult:
    """Save an expert, score the saved files and write the report. It frees the network."""
    splits = scores.splits
    encoder, tokens = splits.encoder, {"calibration": count_tokens(splits.calibration)}
    stops, prompts = set[int](), encoder.format
    if set(outcome.phases) - {DISTILLING}:
        stops, prompts, tokens["training"] = encoder.stop_ids, encoder.trained_format(), count_tokens(splits.training)
    tokens |= {"distillation": count_tokens(outcome.taught)} if outcome.taught else {}
    resolved = {"seq_len": encoder.window, "calib_tokens": splits.calib_tokens, "device": run.device.type}
    with staged_expert(run) as folder:
        form = write_model(
            SaveRequest(folder, outcome.network, run.source, run.saved_dtype, prompts, stops, packed=outcome.packed),
            outcome.format,
            outcome.notes,
        )
        if outcome.adapter:
            shutil.copytree(outcome.adapter, folder / SUBFOLDER)
            revision = None if run.source.adapter else run.source.revision  # peft takes no adapter as a base
            name_base(folder / SUBFOLDER, run.source.name if revision else None, revision)
        zeros, size = Zeros.of(outcome.network), weight_bytes(folder)
        del outcome.network  # before the saved model is loaded
        scores.add_saved(folder)
        comparison = scores.comparison()
        manifest = manifest_of(
            run, settings, zeros, splits.sources, comparison, dtype=str(run.dtype).removeprefix("torch."), **resolved
        )
        manifest = manifest.model_copy(update={"prompt_format": prompts, "tokens": tokens, **form})
        describe(folder, manifest, run.source)
    stored = [f"The expert stores {part} as its default; its card shows it." for part in prompts.describe()]
    notes, report = splits.notes + scores.notes + outcome.notes + stored, run_folder(run.out) / "report.html"
    met = None if settings.max_loss is None or comparison is None else comparison.loss <= settings.max_loss
    made = trials, outcome.log, notes, scores.samples(), report, size, manifest.bits, outcome.phases
    result = ExpertResult(run.out, manifest.sparsity, run.seconds, comparison, met, *made)
    write_run(run.out, result, splits.seen, scores.held_out, expert_page(result, manifest.matrices))
    if settings.push_to_hub and (result.collapsed or met is False):
        return replace(result, notes=[*notes, "The model has collapsed or missed --max-loss, so it was not uploaded."])
    return replace(result, notes=notes + push(run.out, settings))


def write_run(
    out: Path, result: Any, seen: SeenData | None, held_out: Mapping[str, Sequence[Example]], page: str | None = None
) -> None:
    """Write the .run folder: all that reveals the user's data, kept apart so that uploading the expert omits it."""
    with staged(run_folder(out), RUN_FOLDER, True) as folder:
        write_json(folder / RUN_FILE, asdict(result))
        if page:
            (folder / "report.html").write_text(page, encoding="utf-8")
        if seen:
            write_seen(folder, seen)
        if held_out:
            write_held_out(folder, held_out)
