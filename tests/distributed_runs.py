"""The runs that test_distributed.py makes, alone and under torchrun."""

import json
import os
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from unittest.mock import patch

import tiny
import torch

import sparsexpert
from sparsexpert import SparsexpertError, domains
from sparsexpert.calibration import walk
from sparsexpert.compression import pipeline
from sparsexpert.models import saving
from sparsexpert.storage import run_state
from sparsexpert.training import sharding
from sparsexpert.training.step import TrainingStep

LAUNCHED = "WORLD_SIZE" in os.environ
TEXT, OPTIONS = tiny.documents(count=80), {"seq_len": 32, "dtype": "float32", "device": "cpu"}
#: The last batch of an epoch has fewer examples than there are processes.
TRAINING = {"train_tokens": 9 * 32, "batch_size": 4}
RUNS = {
    "wanda": ("prune", {"method": "wanda"}),
    "copal": ("prune", {"method": "copal"}),
    "refit": ("prune", {}),
    "one batch": ("prune", {"calib_tokens": 200}),
    "mixture": ("prune", {}),
    "dense": ("adapt", TRAINING | {"recipe": "dense"}),
    "adapt": ("adapt", TRAINING),
    "efficientxpert": ("adapt", TRAINING | {"recipe": "efficientxpert"}),
    "sharded": ("adapt", TRAINING | {"stream": LAUNCHED}),
    "sharded width": ("adapt", TRAINING | {"stream": LAUNCHED, "sparsity": "width:25%"}),
    "distilled": ("prune", {"method": "wanda", "distill_tokens": 4096}),
    "store": ("domains", {}),
}


def spy(owner, name):
    return patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


def run(name, model, folder):
    verb, options = RUNS[name]
    if verb == "domains":
        domains.add(folder / "statistics", "health", TEXT, model=model, **OPTIONS)
        return domains.build(folder / "statistics", folder / name, dtype="float32", device="cpu").sparsity
    return getattr(sparsexpert, verb)(model, TEXT, folder / name, **OPTIONS, **options).comparison.loss


def run_all(model, mixture, folder):
    with ExitStack() as stack:
        stack.enter_context(patch("sparsexpert.reports.pages.line_figure", lambda panels: []))
        stack.enter_context(patch("sparsexpert.methods.refit.product_dtype", lambda device: torch.float32))
        watched = (
            (pipeline.Compressor, "solve"),
            (walk.BlockInputs, "watch"),
            (saving, "tensor_file"),
            (sharding, "shard"),
        )
        solves, watches, files, sharded = (stack.enter_context(spy(*pair)) for pair in watched)
        losses = {name: run(name, mixture if name == "mixture" else model, folder) for name in RUNS}
        report = {"losses": losses, "solves": solves.call_count, "files": files.call_count}
        report["sharded"] = sharded.call_count
        report["tokens"] = sum(sum(call.args[0].lengths) for call in watches.call_args_list)
        try:
            run("wanda", model, folder)
        except SparsexpertError as error:
            report["error"] = str(error).removeprefix(str(folder))

        steps, step = iter(range(7)), TrainingStep.__call__

        def interrupted(*arguments):
            if next(steps, None) is None:
                raise KeyboardInterrupt
            return step(*arguments)

        sized = sparsexpert.adapt(
            model, TEXT, folder / "sized", size="28kB", stream=LAUNCHED, distill_tokens=1024, **OPTIONS, **TRAINING
        )
        report["sized"] = [sized.bytes, sized.comparison.loss]

        stack.enter_context(patch.object(run_state, "SECONDS_BETWEEN_SAVES", 0))
        with patch.object(TrainingStep, "__call__", interrupted), suppress(KeyboardInterrupt):
            sparsexpert.adapt(model, TEXT, folder / "resumed", **OPTIONS, **TRAINING)
        assert not (folder / "resumed").exists()
        sparsexpert.adapt(model, TEXT, folder / "resumed", resume=True, **OPTIONS, **TRAINING)
    return report


if __name__ == "__main__":
    *models, folder = map(Path, sys.argv[1:])
    (folder / f"report-{os.environ['RANK']}.json").write_text(json.dumps(run_all(*models, folder)))
