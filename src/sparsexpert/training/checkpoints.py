"""Resumable training: finished steps are skipped, and the adapters are restored at the steps that were saved."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from transformers import TrainerCallback

from sparsexpert.storage.run_state import RunState, SaveTimer
from sparsexpert.training.trackers import report

_VALIDATIONS = 4


class Checkpoints(TrainerCallback):
    """Saves the adapters and the optimiser periodically, and for good after each of the steps in `permanent`.

    A callback that changes the base weights after such a step does so again in a resumed run, from the same adapters.
    Randomness starts afresh at each step, so it need not be saved.
    """

    def __init__(self, state: RunState, parameters: Sequence[nn.Parameter], permanent: Sequence[int]) -> None:
        self._state, self._parameters, self._permanent, self._timer = state, parameters, permanent, SaveTimer()
        saved = state.value("saved") if state.has("saved") else {"steps": [], "log": []}
        self._saved: list[int] = saved["steps"]
        #: The loss and the entropy of each step that is done.
        self.log: list[list[float]] = saved["log"]

    def _save(self, step: int, optimizer: Any) -> None:
        tensors = {
            f"{number}.{name}": tensor
            for number, parameter in enumerate(self._parameters)
            for name, tensor in {"value": parameter, **optimizer.state[parameter]}.items()
        }
        self._state.put(f"step-{step}", tensors)
        outdated = [earlier for earlier in self._saved if earlier not in self._permanent]
        self._saved = [earlier for earlier in self._saved if earlier in self._permanent] + [step]
        self._state.put("saved", {}, {"steps": self._saved, "log": self.log})
        for earlier in outdated:
            self._state.drop(f"step-{earlier}")

    def _restore(self, step: int, optimizer: Any) -> None:
        for key, tensor in self._state.tensors(f"step-{step}").items():
            number, name = key.split(".")
            parameter = self._parameters[int(number)]
            if name == "value":
                parameter.data.copy_(tensor)
            else:
                optimizer.state[parameter][name] = tensor.to(parameter.device)

    def on_step_end(self, args: Any, state: Any, control: Any, *, optimizer: Any, **_: Any) -> None:
        """Restore this step's checkpoint if it has one, or else save one if that is due; then reseed."""
        step = state.global_step
        if step in self._saved:
            self._restore(step, optimizer)
        elif step == len(self.log) and (step in self._permanent or self._timer.broadcast_due()):
            self._save(step, optimizer)
        torch.manual_seed(args.seed + 7919 * step)


class BestCheckpoint(TrainerCallback):
    """Validates before training and at evenly spaced steps, and ends with the parameters that did best."""

    def __init__(
        self, state: RunState, parameters: Sequence[nn.Parameter], validate: Callable[[], float], steps: int
    ) -> None:
        self._state, self._parameters, self._validate = state, parameters, validate
        self._steps = {steps * part // _VALIDATIONS for part in range(_VALIDATIONS + 1)}
        #: The validation loss by step.
        self.losses: dict[int, float] = {}

    def _measure(self) -> float:
        report({"eval_loss": (loss := self._validate())}, is_step=False)
        if not self.losses or loss < min(self.losses.values()):
            self._state.put("best", {str(number): value.detach() for number, value in enumerate(self._parameters)})
        return loss if math.isfinite(loss) else math.inf

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Validate if that is due. A resumed run has the results of the steps that it skips."""
        if (step := state.global_step) in self._steps:
            self.losses[step] = self._state.once(f"validation {step}", self._measure)

    on_train_begin = on_step_end

    def on_train_end(self, *_: Any, **__: Any) -> None:
        """Restore the best parameters."""
        for number, value in self._state.tensors("best").items():
            self._parameters[int(number)].data.copy_(value)
