"""`domains study`: COPAL's protocol, over every order of some data sets."""

import itertools
import re
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from sparsexpert import progress
from sparsexpert.compression.allocation import chosen_matrices
from sparsexpert.compression.domain_statistics import statistics_bytes
from sparsexpert.data.sources import IN_MEMORY, as_sources
from sparsexpert.errors import SparsexpertError
from sparsexpert.evaluation.perplexity import fingerprint, protocol_of
from sparsexpert.evaluation.transfer import summarise
from sparsexpert.experiments.continual import ACCUMULATING, Stages
from sparsexpert.hardware.devices import choose_device, choose_dtype
from sparsexpert.models.loading import ModelSource
from sparsexpert.registry import METHODS
from sparsexpert.reports.pages import study_page
from sparsexpert.reports.plots import study_figures
from sparsexpert.results import StudyResult
from sparsexpert.runs.data_splits import DataInputs, load_splits
from sparsexpert.settings.base import narrowed, validate
from sparsexpert.settings.commands import StudySettings
from sparsexpert.settings.groups import SparsityOptions, SplitOptions
from sparsexpert.storage.atomic import check_space, output_path, replace_file, write_json
from sparsexpert.storage.resuming import STUDY_FOLDER, check_resumable, open_run_state

#: Five data sets already have 120 orders.
MOST_PERMUTED = 5


def _named(data: Any) -> dict[str, Any]:
    """Return data sets by name: a mapping as it is, paths by their file names."""
    if isinstance(data, Mapping):
        return dict(data)
    sources = as_sources(data)
    names = [re.sub(r"[-_.]train$", "", Path(source.name.removesuffix(".gz")).stem) for source in sources]
    if IN_MEMORY in names or len(set(names)) < len(names):
        raise SparsexpertError("Each data set needs a name of its own; rename the files, or pass a dict in Python.")
    return dict(zip(names, sources, strict=True))


def _paired(data: Any, eval_data: Any, one_order: bool) -> dict[str, DataInputs]:
    """Return each data set's sources for calibration and for scoring."""
    named = _named(data)
    if len(named) < 2 or (len(named) > MOST_PERMUTED and not one_order):
        raise SparsexpertError(f"A study takes 2 to {MOST_PERMUTED} --data sets, or more with --one-order.")
    held = [eval_data.get(name) for name in named] if isinstance(eval_data, Mapping) else as_sources(eval_data)
    if held and len(held) != len(named):
        raise SparsexpertError("Give one --eval-data for each --data, in the same order, or none.")
    return {name: DataInputs(as_sources(named[name]), as_sources(h)) for name, h in itertools.zip_longest(named, held)}


def _courses(settings: StudySettings) -> list[tuple[str, str]]:
    baselines = ["restarted", "continued"] if settings.baselines == "both" else [settings.baselines]
    methods = dict.fromkeys(settings.method)
    return [(method, mode) for method in methods for mode in (["accumulated"] if method in ACCUMULATING else baselines)]


def study(
    model: Any,
    data: Any,
    out: str | Path,
    *,
    eval_data: Any = None,
    tokenizer: Any = None,
    config: str | Path | None = None,
    **options: Any,
) -> StudyResult:
    """Prune for the data sets one after another, in every order, and measure what each method forgets.

    `data` is a list of paths or a dict from names to data; `eval_data` matches it. `options` are those of
    `StudySettings`. The folder `out` receives study.json, plots and report.html.
    """
    settings, folder = validate(StudySettings, options, config), output_path(out)
    pairs, source = _paired(data, eval_data, settings.one_order), ModelSource(model, tokenizer, settings.revision)
    device, meta = choose_device(settings.device), source.meta_model()
    dtype = choose_dtype(settings.dtype, device)
    for sparsity in settings.sparsity:
        chosen_matrices(meta, SparsityOptions(sparsity=sparsity))
    inputs = [file for given in pairs.values() for file in given.files]
    if not check_resumable(folder, STUDY_FOLDER, settings.resume, settings.overwrite, [*inputs, *source.folders]):
        check_space(
            folder, len(pairs) * sum(statistics_bytes(meta, METHODS[m]) for m in settings.method if m in ACCUMULATING)
        )
    sets = {name: load_splits(source, pair, narrowed(SplitOptions, settings)) for name, pair in pairs.items()}
    if unscored := [name for name, splits in sets.items() if not splits.test]:
        raise SparsexpertError(f"{unscored[0]} is too small to hold any of it out; give --eval-data.")
    identity = {
        "model": source.fingerprint(),
        "dtype": str(dtype),
        "data or window": {name: [fingerprint(m.calibration), fingerprint(m.test)] for name, m in sets.items()},
    }

    orders = [tuple(sets)] if settings.one_order else list(itertools.permutations(sets))
    prefixes = list(dict.fromkeys(order[:count] for order in orders for count in range(1, len(order) + 1)))
    plan = [
        (method, mode, sparsity) for sparsity in dict.fromkeys(settings.sparsity) for method, mode in _courses(settings)
    ]
    with (
        open_run_state(folder, STUDY_FOLDER, identity, settings.resume) as state,
        progress.task("Study", len(plan) * len(prefixes)) as advance,
    ):
        stages, courses = Stages(source, device, dtype, sets, state), []
        dense = {name: stages.dense(name) for name in sets}
        for method, mode, sparsity in plan:
            found = []
            for order in prefixes:
                found.append(stages.stage(method, mode, sparsity, order))
                advance()
            courses.append(summarise(method, mode, str(sparsity), found))
        protocols = {name: protocol_of(m.test, m.encoder.window) for name, m in sets.items()}
        result = StudyResult(
            folder, source.name, dense, protocols, courses, [n for m in sets.values() for n in m.notes]
        )
        for name, figure in study_figures(result).items():
            figure.savefig(folder / f"{name}.png", dpi=120)
        replace_file(folder / "report.html", study_page(result))
        write_json(folder / "study.json", asdict(result) | {"out": folder.name})
    return result
