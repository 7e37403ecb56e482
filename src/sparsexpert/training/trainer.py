"""Training in transformers' Trainer, with our own step."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate.data_loader import prepare_data_loader
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

from sparsexpert import distributed, progress
from sparsexpert.data.batches import Example
from sparsexpert.errors import NotFiniteError
from sparsexpert.forward.recomputation import BackwardPlan, plan_backward
from sparsexpert.models.locating import quiet_transformers
from sparsexpert.models.structure import Network
from sparsexpert.storage.run_state import RunState
from sparsexpert.training.adapters import attach, merge, save_adapter
from sparsexpert.training.checkpoints import BestCheckpoint, Checkpoints
from sparsexpert.training.recipes import Schedule
from sparsexpert.training.step import TrainingStep
from sparsexpert.training.trackers import report

WEIGHT_DECAY = 0.01
Log = list[dict[str, float]]


class _SequencePackingTrainer(Trainer):
    def __init__(
        self, step: TrainingStep, done: list[list[float]], advance: Callable[[], None], **arguments: Any
    ) -> None:
        super().__init__(model=step.module, **arguments)
        self.accelerator.device_placement = False  # the model is where the user wants it
        self.remove_callback(PrinterCallback)
        self._step, self._done, self._advance = step, done, advance

    def get_train_dataloader(self) -> Any:
        """Every process gets the whole of every batch, so that the batches do not depend on how many there are."""
        size, seed = self.args.per_device_train_batch_size, self.args.seed
        loader = DataLoader(self.train_dataset, size, shuffle=True, collate_fn=lambda examples: {"examples": examples})
        return prepare_data_loader(loader, num_processes=1, process_index=0, use_seedable_sampler=True, data_seed=seed)

    def training_step(self, model: Any, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        if self.state.global_step == len(self._done):
            self._done.append(self._step(inputs["examples"], model).tolist())
            rate = self.lr_scheduler.get_last_lr()[0]
            report(dict(zip(("loss", "entropy", "learning_rate"), (*self._done[-1], rate), strict=True)))
        loss, entropy = self._done[self.state.global_step]
        if not math.isfinite(loss):
            raise NotFiniteError("The training loss is no longer finite; lower --lr, or try --dtype float32.")
        self.log({"loss": loss, "entropy": entropy})
        self._advance()
        return torch.tensor(loss, device=self.args.device)


class _OneDevice(TrainingArguments):
    n_gpu = 1
    place_model_on_device = False

    def __post_init__(self) -> None:
        super().__post_init__()
        # Our step runs in the model's type with float32 adapters, and needs neither autocast nor a loss scaler.
        self.mixed_precision = "no"


def fit(
    network: Network,
    attach_parameters: Callable[[Network], Any],
    examples: Sequence[Example],
    schedule: Schedule,
    state: RunState,
    label: str,
    callbacks: Sequence[TrainerCallback] = (),
    validation: Sequence[Example] = (),
    warmup_steps: int = 0,
) -> tuple[Any, Log]:
    """Train the parameters that `attach_parameters` adds, and return the model that it gave, and the log.

    An offloaded network is sharded among the processes. With `validation`, the checkpoint that is best on it is kept.
    """
    with quiet_transformers():
        arguments = _OneDevice(
            output_dir=str(state.folder),
            num_train_epochs=schedule.epochs,
            per_device_train_batch_size=schedule.batch_size,
            learning_rate=schedule.lr,
            warmup_steps=warmup_steps,
            weight_decay=WEIGHT_DECAY,
            seed=schedule.seed,
            use_cpu=network.device.type == "cpu",
            report_to="none",
            save_strategy="no",
            logging_strategy="no",
            disable_tqdm=True,
            ddp_find_unused_parameters=False,
        )
        worker = Network(network.offloader.twin()) if network.offloader else network
        torch.manual_seed(schedule.seed)
        model = attach_parameters(worker)
        if network.offloader:
            from sparsexpert.training.sharding import shard  # FSDP is slow to import

            shard(model)
        plan = state.once("plan", lambda: asdict(plan_backward(network, max(map(len, [*examples, *validation])))))
        step = TrainingStep(model, schedule.masked, BackwardPlan(**plan))
        each = math.ceil(len(examples) / schedule.batch_size)
        ends = range(each, each * schedule.epochs + 1, each)
        checkpoints = Checkpoints(state, parameters := list(step.module.parameters()), ends if callbacks else ends[-1:])
        best = BestCheckpoint(state, parameters, partial(step.evaluate, validation), ends[-1])
        callbacks = [checkpoints, *callbacks, *[best] * bool(validation)]
        with progress.task(label, ends[-1]) as advance:
            given = {"args": arguments, "train_dataset": list(examples), "callbacks": callbacks}
            trainer = _SequencePackingTrainer(step, checkpoints.log, advance, **given)
            trainer.train()
    log = [entry for entry in trainer.state.log_history if "train_runtime" not in entry]
    for number, loss in best.losses.items():
        log[max(0, number - 1)]["validation_loss" if number else "initial_validation_loss"] = loss
    return model, log


def train(
    network: Network,
    examples: Sequence[Example],
    schedule: Schedule,
    state: RunState,
    new_tokens: Collection[int] = (),
    callbacks: Sequence[TrainerCallback] = (),
    adapter: Path | None = None,
) -> tuple[Network, Log]:
    """Train LoRA adapters and merge them. Returns the network, which replaces the one given, and the log.

    With `adapter`, they are first saved in that folder.
    """
    lora = partial(attach, rank=schedule.rank, new_tokens=new_tokens)
    model, log = fit(network, lora, examples, schedule, state, schedule.phase, callbacks)
    if adapter:
        distributed.broadcast_result(lambda: save_adapter(model, adapter))
    return merge(model, schedule.masked, (network, state.within("merged")) if network.offloader else None), log
