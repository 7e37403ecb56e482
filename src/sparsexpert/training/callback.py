"""The EfficientXpert loop (arXiv 2511.19935) as a callback for transformers' Trainer or TRL's SFTTrainer."""

import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import TrainerCallback

from sparsexpert import distributed
from sparsexpert.calibration.checking import check_network
from sparsexpert.calibration.statistics import Statistics, calibration_budget, subset
from sparsexpert.compression.allocation import Allocation
from sparsexpert.compression.pipeline import Compressor
from sparsexpert.data.batches import Example, count_tokens
from sparsexpert.errors import SparsexpertError
from sparsexpert.methods.base import Problem
from sparsexpert.methods.scores import foresight_root, keep_highest, wanda_score
from sparsexpert.methods.surgeon import partial_brain_surgeon
from sparsexpert.models.patching import patched_forwards
from sparsexpert.models.structure import Block, Matrix, Network
from sparsexpert.registry import METHODS, Method
from sparsexpert.schemes.scheme import CompressedWeight
from sparsexpert.settings.base import validate
from sparsexpert.settings.commands import CallbackSettings
from sparsexpert.training.adapters import adapters_of

#: The fraction of the calibration data for each mask after the first, which hardly differs from the one before it.
LATER_FRACTION = 0.25


def _sample_dataset(dataset: Any, tokens: int) -> list[Example]:
    """Take about `tokens` tokens from a tokenised data set, without touching the training run's random state."""
    rows = dataset
    if hasattr(dataset, "__len__"):
        rows = (dataset[i] for i in torch.randperm(len(dataset), generator=torch.Generator().manual_seed(0)).tolist())
    examples: list[Example] = []
    for row in rows:
        if "input_ids" not in row:
            raise SparsexpertError("The training rows have no input_ids; tokenise them, or pass calibration=.")
        ids = torch.as_tensor(row["input_ids"])
        if "attention_mask" in row:
            ids = ids[torch.as_tensor(row["attention_mask"]).bool()]
        examples += map(Example.of_text, ids.split(list(row.get("seq_lengths", [len(ids)]))))
        if (tokens := tokens - len(ids)) <= 0:
            break
    return examples


class EfficientXpertCallback(TrainerCallback):
    """Prune a peft LoRA model between epochs, and once more when training ends.

    Before each epoch but the first: score the merged weights, average with the earlier scores, select a mask, apply
    Partial Brain Surgeon, merge, zero the pruned weights and restart the adapters. At the end: select once more, with
    no averaging or surgeon, and merge. The adapters are then zero, and `merge_and_unload()` gives the sparse model.

    `calibration` is token sequences; by default they are drawn from the training data. Masks after the first use a
    quarter of them, and at least 4,096 tokens. The options are `sparsity`, `foresight`, `averaging`, `pbs`, `kappa`,
    `comparison_group`, `only` and `calib_tokens`, as for `adapt`.
    """

    def __init__(self, calibration: Sequence[Any] | None = None, **options: Any) -> None:
        self.settings = validate(CallbackSettings, options)
        self._examples = [Example.of_text(torch.as_tensor(ids)) for ids in (() if calibration is None else calibration)]

    def on_train_begin(
        self, args: Any, state: Any, control: Any, *, model: Any, train_dataloader: Any, **_: Any
    ) -> None:
        """Check the Trainer's setup, and choose the calibration examples."""
        if state.global_step or args.load_best_model_at_end:
            raise SparsexpertError(
                "The loop changes the base weights, which adapter checkpoints lack; "
                "train without resume_from_checkpoint and load_best_model_at_end."
            )
        if args.world_size > distributed.world_size():
            raise SparsexpertError("The loop runs in one process; start the script without a distributed launcher.")
        self._network = Network(model)
        self._adapters = adapters_of(self._network)
        if not self._adapters:
            raise SparsexpertError("The model has no LoRA adapters; wrap it with peft.get_peft_model first.")
        self._allocation = Allocation.of_sparsity(self._network, self.settings)
        budget = calibration_budget(self._network, self.settings.calib_tokens)
        self._examples = self._examples or _sample_dataset(train_dataloader.dataset, budget)
        with self._without_adapters():
            check_network(self._network, replay=True)
        Path(args.output_dir).mkdir(parents=True, exist_ok=True)
        self._disk = tempfile.TemporaryDirectory(prefix=".scores-", dir=args.output_dir)
        self._masks = 0

    def on_epoch_begin(self, args: Any, state: Any, control: Any, *, optimizer: Any, **_: Any) -> None:
        """Prune before each epoch but the first, and clear the adapters' optimiser state."""
        if state.global_step:
            self._prune(state, final=False)
            for adapter in self._adapters.values():
                for parameter in (adapter.a, adapter.b):
                    optimizer.state.pop(parameter, None)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Select the final mask, and merge."""
        with self._disk:
            self._prune(state, final=True)

    def _without_adapters(self) -> Any:
        return patched_forwards({a.matrix.module: a.matrix.layer.forward for a in self._adapters.values()})

    def _merge(self, block: Block) -> dict[Matrix, Tensor]:
        """Merge a block's adapters into its weights, and return those in float32."""
        merged = {
            m: self._adapters[m.name].merged() if m.name in self._adapters else m.weight.to(torch.float32, copy=True)
            for m in block.matrices
        }
        for matrix, weight in merged.items():
            matrix.write(weight)
        return merged

    def _solve(self, final: bool, tokens: int, overlap: Tensor, problem: Problem) -> CompressedWeight:
        """Add to `overlap` the kept weights that the last mask kept too, and all of them. Scores wait on disk."""
        assert problem.inputs is not None
        score_file, mask_file = (Path(self._disk.name) / f"{problem.name}.{kind}.npy" for kind in ("score", "mask"))
        score = foresight_root(problem) if self.settings.foresight else wanda_score(problem)
        if self.settings.averaging and not final:
            score *= tokens**-0.5  # D is a sum over the tokens
            if self._masks:
                score.lerp_(torch.from_numpy(np.load(score_file)).to(score), self.settings.averaging)
            np.save(score_file, score.cpu().numpy())
        pruned = keep_highest(problem, score, within_rows=True)
        assert pruned.mask is not None
        bits = np.packbits(pruned.mask.cpu().numpy())
        counts = [np.bitwise_count(b).sum() for b in (bits & np.load(mask_file) if self._masks else 0, bits)]
        overlap += torch.tensor(counts, dtype=overlap.dtype)
        np.save(mask_file, bits)
        if (adapter := self._adapters.get(problem.name)) and self.settings.pbs and not final:
            a, squares = adapter.a.detach().float() * adapter.scale, problem.inputs.hessian
            pruned.codes.addmm_(partial_brain_surgeon(pruned.codes, a, pruned.mask, squares, self.settings.kappa), a)
        return pruned

    def _prune(self, state: Any, final: bool) -> None:
        overlap = torch.zeros(2, dtype=torch.int64)
        needs = METHODS["foresight" if self.settings.foresight else "wanda"].needs
        examples = subset(self._examples, LATER_FRACTION) if self._masks else self._examples
        # After the first mask the weights are sparse already, so one pass both measures a block and feeds the next.
        method = Method(needs, partial(self._solve, final, count_tokens(examples), overlap), sequential=not self._masks)
        calibration = Statistics(examples), self.settings.comparison_group
        # Each block is merged before it is run, so the adapters can be skipped.
        with self._without_adapters():
            Compressor(self._network, method, self._allocation, *calibration, self._merge).run(None)
        for adapter in self._adapters.values():
            adapter.restart()
        if self._masks:
            shared, kept = distributed.all_reduce(overlap).tolist()
            state.log_history.append({"mask_overlap": shared / kept, "epoch": state.epoch, "step": state.global_step})
        self._masks += 1
