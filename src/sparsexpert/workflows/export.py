"""`export`: a model as a packed, an ordinary or a GGUF folder."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from sparsexpert.batches import Example, count_tokens
from sparsexpert.config import ExportSettings, PruneSettings, fill_template, narrowed, read_config, settle
from sparsexpert.data.chats import Renderer
from sparsexpert.data.sources import as_sources
from sparsexpert.data.tokens import Encoder
from sparsexpert.errors import SparsexpertError
from sparsexpert.evaluation.perplexity import fingerprint, perplexity, protocol_of
from sparsexpert.formats import gguf, ollama
from sparsexpert.formats.packed import write_packed
from sparsexpert.models.families import refuse_mixture
from sparsexpert.models.hardware import choose_device, choose_dtype
from sparsexpert.models.loading import ModelSource, token_ids
from sparsexpert.models.structure import Network
from sparsexpert.models.zeros import Zeros, sparsity
from sparsexpert.patterns import SPARSE_FROM
from sparsexpert.pruning.footprint import Footprint
from sparsexpert.pruning.packing import pack_network
from sparsexpert.pruning.pruner import calibration_budget
from sparsexpert.results import Comparison, ExportResult, Score
from sparsexpert.shelf import Shelf
from sparsexpert.storage.atomic import staged
from sparsexpert.storage.expert import read_manifest, save_companions, save_model
from sparsexpert.storage.journal import resumable
from sparsexpert.workflows.material import Given, prepare
from sparsexpert.workflows.planning import planned, settle_plan, terms_of
from sparsexpert.workflows.publishing import check_destination, describe_export
from sparsexpert.workflows.sizing import for_export

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class _Export:
    folder: Path
    source: ModelSource
    network: Network
    zeros: Zeros
    bits: int
    examples: list[Example]
    shelf: Shelf


def _packed(job: _Export) -> list[str]:
    parts, notes = pack_network(job.network, job.bits, job.examples, job.shelf)
    write_packed(job.folder, parts)
    save_companions(job.folder, job.network, job.source, job.network.dtype)
    if job.bits == 4 and not job.examples:
        notes.append("The weights were rounded without data, which loses far more at 4 bits; pass --data.")
    return notes


def _ordinary(job: _Export) -> list[str]:
    save_model(job.folder, job.network, job.source, job.network.dtype)
    return []


def _trained_template(source: ModelSource) -> tuple[str, ...]:
    """Return what stood before and after the one column of the --template that the model's prompts came from."""
    manifest = read_manifest(source)
    settings = manifest.settings if manifest else {}
    template = settings.get("template") or "" if settings.get("completion_column") else ""
    pieces = fill_template(template, lambda column: "\0").split("\0")
    return tuple(pieces) if len(pieces) == 2 else ()


def _for_llama_cpp(job: _Export) -> list[str]:
    tokenizer, model = job.source.tokenizer, job.network.model
    stops = token_ids(tokenizer.eos_token_id, job.source.generation_settings().get("eos_token_id"))
    if tokenizer.chat_template:
        renderer, start = Renderer(tokenizer), tokenizer.decode(Encoder(tokenizer, 4).start)
        template = ollama.chat_template(lambda messages: renderer.render(messages, prompt=True), start)
        renderer.transcripts([("user", "a"), ("assistant", "a")])
        stops = token_ids(stops, tokenizer.convert_tokens_to_ids(sorted(renderer.stops)))
    else:
        template = ollama.plain_template(*_trained_template(job.source))
    text = ollama.modelfile(
        gguf.FILE, template, tokenizer.convert_ids_to_tokens(stops), gguf.context_length(model.config)
    )
    (job.folder / "Modelfile").write_text(text, encoding="utf-8", newline="\n")
    notes = gguf.write_gguf(
        job.folder / gguf.FILE, model, job.network.each_parameter(), tokenizer, job.source.name, job.bits, stops
    )
    if job.zeros.share() > SPARSE_FROM:
        notes.append("llama.cpp stores and multiplies zeros like any other weight; --sparsity width:25% helps there.")
    return notes


#: Each fills a folder, and returns notes.
FORMATS: dict[str, Callable[[_Export], list[str]]] = {"packed": _packed, "hf": _ordinary, "gguf": _for_llama_cpp}


@planned
def export(
    model: Any,
    out: str | Path,
    *,
    data: Any = None,
    eval_data: Any = None,
    tokenizer: Any = None,
    config: str | Path | None = None,
    **options: Any,
) -> ExportResult:
    """Write `model` to the folder `out` in another format. `options` are those of `ExportSettings`.

    `data` lets 8- and 4-bit packing make up for its rounding, and some of it is held out to show the result.
    """
    started, settings = time.perf_counter(), settle(ExportSettings, read_config(config) | options)
    source, folder = ModelSource(model, tokenizer), Path(out).expanduser()
    given, outline, bits = Given(as_sources(data), as_sources(eval_data)), source.outline(), settings.bits or 16
    if (given.data or given.eval_data) and (settings.format != "packed" or bits == 16):
        raise SparsexpertError("--data serves only --format packed with --bits 8 or 4; leave it out.")
    if settings.format == "gguf":
        gguf.check_model(source.config, source.tokenizer)
    if settings.format == "packed":
        refuse_mixture(source.config, "--format packed")
    replaces, material, examples = check_destination(folder, settings, source, given.files), None, []
    if given.data or given.eval_data:
        budget, device = calibration_budget(outline, settings.calib_tokens), choose_device(settings.device)
        material = prepare(source, given, narrowed(PruneSettings, settings, calib_tokens=budget), budget)
        dtype, examples = choose_dtype(settings.dtype, device), material.calibration
    else:
        device, dtype = _CPU, getattr(torch, settings.dtype) if settings.dtype else source.stored_dtype
    sizes = Footprint(outline, device, dtype, max(map(len, examples), default=0))
    settle_plan(settings, folder, device, for_export(sizes, settings, count_tokens(examples)))
    network, held = source.load(device, dtype, paged=True), material.reporting if material else []
    zeros, comparison = Zeros.of(network), None
    with (
        resumable(
            folder, terms_of(settings, model=source.stamp(), data=fingerprint(examples)), settings.resume
        ) as shelf,
        staged(folder, replaces) as stage,
    ):
        notes = FORMATS[settings.format](_Export(stage, source, network, zeros, bits, examples, shelf))
        if material and held:
            scores = [Score(source.name, zeros.share(), perplexity(network, held))]
            del network
            network = ModelSource(stage, source.tokenizer).load(device, dtype, paged=True)
            scores.append(Score(folder.resolve().name, sparsity(network), perplexity(network, held)))
            comparison = Comparison(scores, protocol_of(held, material.encoder.window))
        size = sum(file.stat().st_size for pattern in ("*.safetensors", "*.gguf") for file in stage.glob(pattern))
        describe_export(stage, zeros, source, settings, material.sources if material else [], comparison)
    before, seconds = outline.model.num_parameters() * source.stored_dtype.itemsize, time.perf_counter() - started
    notes = [*(material.notes if material else ()), *notes]
    return ExportResult(folder, settings.format, zeros.share(), size, before, seconds, comparison, notes)
