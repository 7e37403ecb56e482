"""The training step, with sequence packing and split among the processes."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from sparsexpert import distributed
from sparsexpert.compat import divide_all
from sparsexpert.data.batches import Batch, Example, count_targets, pack_all, pack_sequences
from sparsexpert.forward.loss import summed_loss
from sparsexpert.forward.recomputation import BackwardPlan, recomputing
from sparsexpert.forward.sequence_packing import sequence_packing
from sparsexpert.models.structure import Network
from sparsexpert.training.adapters import adapters_of, trained_rows
from sparsexpert.training.lora import fast_lora


class Trained(nn.Module):
    """What Trainer and DDP see of a model: its trained parameters, and the loss of a batch."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.network = Network(model)
        self.trained = nn.ParameterList(parameter for parameter in model.parameters() if parameter.requires_grad)

    def get_base_model(self) -> Any:
        """Return the transformers model, as a peft model does."""
        return self.network.model

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the batch's summed cross-entropy loss and summed entropy."""
        return summed_loss(self.network, batch, entropy=True, trained=trained_rows(self.network))


class TrainingStep:
    """The loss and the gradients of one batch, split into as many passes as memory requires."""

    def __init__(self, model: Any, masked: bool, plan: BackwardPlan) -> None:
        self.module, self.masked, self.plan = Trained(model), masked, plan
        self.adapters = list(adapters_of(self.module.network).values())

    def _passes(self, examples: Sequence[Example]) -> list[tuple[Batch, bool]]:
        """Return this process's passes, and whether each counts: all processes must make equally many."""
        ordered, device = sorted(examples, key=len), self.module.network.device
        by_rank = [
            pack_all(ordered[rank :: distributed.world_size()], self.plan.tokens, device)
            for rank in range(distributed.world_size())
        ]
        own = [(batch, True) for batch in by_rank[distributed.rank()]]
        return own + [(pack_sequences(ordered[:1], device), False) for _ in range(max(map(len, by_rank)) - len(own))]

    @torch.no_grad()
    def evaluate(self, examples: Sequence[Example]) -> float:
        """Return the mean loss, without dropout or gradients. The processes share the work."""
        total = torch.zeros((), device=self.module.network.device)
        with sequence_packing(self.module.network), fast_lora(self.adapters, self.masked):
            for batch, counts in self._passes(examples):
                total += self.module(batch)[0] * counts
        return float(distributed.all_reduce(total)) / count_targets(examples)

    def __call__(self, examples: Sequence[Example], wrapped: Any = None) -> Tensor:
        """Leave the gradient of the mean loss in the parameters, and return (mean loss, mean entropy).

        With several processes, `wrapped` is `module` inside DDP.
        """
        network, count, passes = self.module.network, count_targets(examples), self._passes(examples)
        totals = torch.zeros(2, device=network.device)
        with (
            sequence_packing(network, training=True),
            fast_lora(self.adapters, self.masked),
            recomputing(network, self.plan),
        ):
            for number, (batch, counts) in enumerate(passes, 1):
                with wrapped.no_sync() if distributed.world_size() > 1 and number < len(passes) else nullcontext():
                    loss, entropy = (wrapped or self.module)(batch)
                    (loss * counts).backward()  # of the sum, whose gradients do not underflow in float16
                totals += torch.stack([loss.detach(), entropy]) * counts
        gradients = [parameter.grad for parameter in self.module.parameters() if parameter.grad is not None]
        divide_all(gradients, count / distributed.world_size())  # DDP has taken the mean over the processes
        return distributed.all_reduce(totals) / count
