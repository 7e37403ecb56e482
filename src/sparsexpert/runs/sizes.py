"""From --size, --bits and --format to the step that fits the model, or to a refusal."""

from typing import NamedTuple

import torch

from sparsexpert.compression.size_allocation import size_limits
from sparsexpert.compression.sizing import Compress
from sparsexpert.compression.type_allocation import layout_limits
from sparsexpert.data.prompts import PromptFormat
from sparsexpert.errors import SparsexpertError
from sparsexpert.methods.width import channels_kept
from sparsexpert.models.loading import ModelSource
from sparsexpert.models.structure import Network
from sparsexpert.models.width import channels_key, mlp_channels
from sparsexpert.registry import FORMATS, resolve
from sparsexpert.runs.run import Run
from sparsexpert.schemes.blocks import BlockLayout
from sparsexpert.schemes.patterns import Pattern
from sparsexpert.schemes.sizes import Size, format_bytes
from sparsexpert.settings.commands import AdaptSettings, BuildSettings, CompressSettings


class Fit(NamedTuple):
    """The step that fits a model, the least size that it could have, and notes."""

    step: Compress
    least: int
    notes: list[str]


def _other_ways(meta: Network, layout: BlockLayout, dtype: torch.dtype, asked: int) -> str:
    """Say what width pruning and the packed format would give."""
    channels = mlp_channels(meta)
    patterns = [Pattern(percent / 100, width=True) for percent in (15, 25, 35, 50)]
    found = [(p, layout_limits(meta, layout, p)[0]) for p in patterns if channels_kept(channels, p) < channels]
    packed = size_limits(meta, dtype)[0]
    reach = "reaches it" if packed <= asked else f"goes down to {format_bytes(packed)}"
    try:
        channels_key(meta)
    except SparsexpertError:
        return f" --format packed {reach}."
    pattern, size = next((pair for pair in found if pair[1] <= asked), found[-1])
    return f" With --sparsity {pattern} it is {format_bytes(size)}, and --format packed {reach}."


def checked_fit(
    source: ModelSource,
    dtype: torch.dtype,
    size: Size | None,
    form: str = "packed",
    bits: int | None = None,
    sparsity: Pattern | None = None,
    prompts: PromptFormat | None = None,
) -> Fit:
    """Refuse a size that cannot be reached. Without a size, the step has the largest that is of use."""
    if checker := FORMATS[form].checker:
        resolve(checker)(source)
    meta, maker = source.meta_model(), FORMATS[form].layout
    layout = resolve(maker)(source, dtype, bits, prompts) if maker else None
    least, most = layout_limits(meta, layout, sparsity) if layout else size_limits(meta, dtype)
    if (asked := size.nbytes(meta.model.num_parameters()) if size else most) < least:
        where, ways = (f" in {form}", _other_ways(meta, layout, dtype, asked)) if layout else ("", "")
        raise SparsexpertError(
            f"--size {size} cannot be reached{where}; the least for this model is {format_bytes(least)}.{ways}"
        )
    notes = [f"--size {size} is more than is of use, so the file takes at most {format_bytes(most)}."] * (asked > most)
    return Fit(Compress(min(asked, most), dtype, layout), least, notes)


def fit_of(
    run: Run, settings: CompressSettings | AdaptSettings | BuildSettings, prompts: PromptFormat | None = None
) -> Fit:
    """Return what a run's options ask for. A size that the config shows to be too small fetches no weights.

    A GGUF file holds the prompt format, so there the answer is exact only once that is known.
    """
    asked = settings.size, settings.format or "packed", settings.bits, settings.sparsity, prompts
    found = checked_fit(run.source, run.plain_dtype(fetch=False), *asked)
    return found if settings.dry_run else checked_fit(run.source, run.plain_dtype(), *asked)
