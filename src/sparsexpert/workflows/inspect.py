"""`inspect`: what a folder holds."""

from pathlib import Path
from typing import Any

import torch

from sparsexpert.formats.manifest import read_manifest
from sparsexpert.models.loading import ModelSource
from sparsexpert.models.zeros import Zeros, pattern_of
from sparsexpert.results import Inspection
from sparsexpert.settings.base import validate
from sparsexpert.settings.commands import InspectSettings


def inspect(model: str | Path, *, config: str | Path | None = None, **options: Any) -> Inspection:
    """Count a model's zeros and bytes from its weights, and read its lineage from its manifest."""
    source = ModelSource(model, None, validate(InspectSettings, options, config).revision)
    manifest = read_manifest(source)
    network = source.load(torch.device("cpu"), source.stored_dtype, offload=True)
    zeros = Zeros.of(network)
    kinds = ", ".join(sorted({entry.kind for entry in source.stored.values() if entry.kind}))
    return Inspection(
        model=source.name,
        family=source.config.model_type,
        dtype=f"{source.format} {kinds}".removeprefix("hf ") if kinds else str(network.dtype).removeprefix("torch."),
        parameters=sum(parameter.numel() for parameter in network.model.parameters()),
        prunable=sum(zeros.sizes.values()),
        zeros=sum(zeros.counts.values()),
        sparsity=zeros.sparsity(),
        pattern=pattern_of(network),
        weight_bytes=source.weight_bytes(),
        matrices=zeros.by_matrix,
        lineage=manifest.lineage if manifest else [],
    )
