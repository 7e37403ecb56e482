"""`analyze`: the geometry of adapters, and the masks and training entropy of experts."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsexpert.analysis.measures import against_base, between_adapters, between_masks
from sparsexpert.analysis.subspaces import compact
from sparsexpert.errors import SparsexpertError
from sparsexpert.formats.adapter import SUBFOLDER, SavedAdapter, read_adapter
from sparsexpert.formats.manifest import read_run_log
from sparsexpert.models.loading import ModelSource
from sparsexpert.models.locating import locate, on_hub
from sparsexpert.models.merging import CONFIG, WEIGHTS
from sparsexpert.models.structure import Matrix
from sparsexpert.models.zeros import sparsity
from sparsexpert.reports.pages import analysis_page
from sparsexpert.results import AnalysisResult, Measure
from sparsexpert.schemes.patterns import SPARSE_FROM
from sparsexpert.settings.base import validate
from sparsexpert.settings.commands import AnalyzeSettings
from sparsexpert.storage.atomic import check_output, output_path, staged, write_json
from sparsexpert.storage.ownership import OutputKind

RESULT = "sparsexpert-analysis.json"
_FOLDER = OutputKind(RESULT, "measures", r"sparsexpert-analysis\.json|report\.html")
_CPU = torch.device("cpu")


def _names(subjects: Sequence[Any]) -> list[str]:
    """Name each by as many of the last parts of its path as tell them all apart."""
    paths = [Path(subject).expanduser().resolve().parts for subject in subjects]
    if len(set(paths)) < len(paths):
        raise SparsexpertError("A folder is given twice; give each once.")
    depth = next(n for n in range(1, 1 + max(map(len, paths))) if len({path[-n:] for path in paths}) == len(paths))
    return ["/".join(path[-depth:]) for path in paths]


def _same_shapes(shapes: Sequence[dict[str, Any]], what: str, whole: bool = False) -> None:
    seen: dict[str, Any] = {}
    differ = any(seen.setdefault(name, shape) != shape for found in shapes for name, shape in found.items())
    if differ or (whole and any(len(found) != len(seen) for found in shapes)):
        raise SparsexpertError(f"{what} have matrices of different shapes; give ones of the same base model.")


def _base(adapters: dict[str, SavedAdapter], model: Any, tokenizer: Any) -> ModelSource:
    if model is not None:
        return ModelSource(model, tokenizer)
    first, hint = next(iter(adapters.values())), "Give the base model with --model, or pass --no-base."
    if not first.base or len({adapter.base for adapter in adapters.values()}) > 1:
        raise SparsexpertError(f"The adapters do not name one base model. {hint}")
    try:
        return ModelSource(first.base, revision=first.revision if on_hub(first.base) else None)
    except SparsexpertError as error:
        raise SparsexpertError(f"{error} {hint}") from None


def _adapter_measures(
    adapters: dict[str, SavedAdapter], base: ModelSource | None, settings: AnalyzeSettings
) -> list[Measure]:
    shapes = [{name: (len(b), a.shape[1]) for name, (b, a) in found.factors.items()} for found in adapters.values()]
    _same_shapes(shapes, "The adapters")
    output = settings.side == "output"
    updates = {
        name: {matrix: compact(b, a) if output else compact(a.T, b.T) for matrix, (b, a) in adapter.factors.items()}
        for name, adapter in adapters.items()
    }
    measures = list(between_adapters(updates))
    if base:
        modules = dict(base.load(_CPU, base.stored_dtype).model.named_modules())
        weights = {name: Matrix(name, modules[name]).weight for found in shapes for name in found if name in modules}
        wanted = {name: shape for found in shapes for name, shape in found.items()}
        _same_shapes(
            [wanted, {name: tuple(w.shape) for name, w in weights.items()}], f"{base.name} and the adapters", True
        )

        def weight(name: str) -> Tensor:
            return weights[name] if output else weights[name].T

        measures += against_base(updates, weight, settings.top)
    return measures


def _masks(experts: dict[str, ModelSource]) -> dict[str, dict[str, np.ndarray]]:
    masks, shapes = {}, []
    for name, source in experts.items() if len(experts) > 1 else ():
        network = source.load(_CPU, source.stored_dtype, offload=True)
        if sparsity(network) >= SPARSE_FROM:
            masks[name] = {matrix.name: np.packbits(matrix.weight.bool().numpy()) for matrix in network.each_matrix()}
            shapes.append({matrix.name: matrix.weight.shape for matrix in network.matrices})
    _same_shapes(shapes, "The experts", whole=True)
    return masks


def analyze(
    *subjects: str | Path,
    out: str | Path,
    model: Any = None,
    tokenizer: Any = None,
    config: str | Path | None = None,
    **options: Any,
) -> AnalysisResult:
    """Measure peft adapters and experts, given as folders or Hub ids. `options` are those of `AnalyzeSettings`."""
    settings, folder = validate(AnalyzeSettings, options, config), output_path(out)
    if not subjects:
        raise SparsexpertError("analyze needs at least one adapter or expert.")
    places = [locate(str(subject), None, [CONFIG, WEIGHTS])[0] for subject in subjects]
    check_output(folder, _FOLDER, settings.overwrite, places)
    adapters, experts, entropy, notes = {}, {}, {}, []
    for name, subject, place in zip(_names(subjects), subjects, places, strict=True):
        if found := next((path for path in (place, place / SUBFOLDER) if (path / CONFIG).is_file()), None):
            adapters[name] = read_adapter(found, name)
        if found != place:
            experts[name] = ModelSource(subject)
            if values := [entry["entropy"] for entry in read_run_log(place) if "entropy" in entry]:
                entropy[name] = values
            else:
                notes.append(f"{name} has no training log beside it, so it has no entropy.")
    base = _base(adapters, model, tokenizer) if adapters and not settings.no_base else None
    measures = [*_adapter_measures(adapters, base, settings), *between_masks(_masks(experts))]
    if not measures and not entropy:
        raise SparsexpertError(
            "There is nothing to measure; give an adapter with its base model, two adapters of the same matrices, "
            "two sparse experts, or a trained one."
        )
    if adapters:
        notes.append(f"Subspaces are those of the {settings.side} side of each update.")
    result = AnalysisResult(folder, measures, entropy, notes)
    with staged(folder, _FOLDER, settings.overwrite) as stage:
        write_json(stage / RESULT, asdict(result) | {"out": folder.name})
        (stage / "report.html").write_text(analysis_page(result), encoding="utf-8")
    return result
