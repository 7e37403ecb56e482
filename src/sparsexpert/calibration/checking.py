"""Checking, on the user's own weights, that our loss and the block walk compute what the model itself does."""

import torch
from torch import Tensor

from sparsexpert.calibration.walk import enter
from sparsexpert.data.batches import Batch, Example, pack_sequences
from sparsexpert.errors import SparsexpertError, as_user_error
from sparsexpert.forward.loss import predictions
from sparsexpert.forward.sequence_packing import hidden_states, sequence_packing
from sparsexpert.models.locating import quiet_transformers
from sparsexpert.models.structure import Network

_SHAPE = 2, 12
#: The difference in log probabilities that rounding explains, relative to their spread, by the bytes of the type.
_TOLERANCE = {4: 1e-3, 2: 0.15}


def _replayed(network: Network, batch: Batch) -> Tensor:
    """Return the input of the head after a walk that stops at each group, as tracking does."""
    inputs = enter(network, batch)
    for block in network.each():
        for group in (group for group in block.groups if not group.is_routed):
            inputs.reach(block, group)
        inputs.advance(block)
    with network.skipping_blocks(inputs.hidden):
        return hidden_states(network, batch)


@torch.no_grad()
def check_network(network: Network, replay: bool) -> None:
    """Refuse a model whose predictions we do not reproduce; with `replay`, when its blocks are run one by one."""
    model, size, was_training = network.model, network.spec.logits.size, network.model.training
    ids = torch.randint(size // 4, size // 2, _SHAPE, generator=torch.Generator().manual_seed(0))
    batch = pack_sequences(list(map(Example.of_text, ids)), network.device)
    what = f"This {model.config.model_type} model cannot be {'compressed' if replay else 'scored or trained'}"
    way = "running its blocks one by one" if replay else "our loss"
    hint = "`adapt --recipe dense`, `eval` and `generate` may take it" if replay else "`generate` takes it"
    with quiet_transformers(), network.offloaded():
        with as_user_error(f"This {model.config.model_type} model does not run", "check its config"):
            own = model.eval()(input_ids=ids.to(network.device), use_cache=False).logits.flatten(0, 1)
        model.train(was_training)
        with as_user_error(f"{what}, since {way} fails", hint), sequence_packing(network):
            hidden = _replayed(network, batch) if replay else hidden_states(network, batch)
            ours = torch.cat([*predictions(network, hidden)])
    own = own.float().log_softmax(-1)
    # The median, since a router's near tie may fall either way at some tokens.
    error = float(((ours - own).square().mean(1) / own.var(1).clamp_min(1e-8)).sqrt().median())
    if error > _TOLERANCE[network.dtype.itemsize]:
        rounding = "try --dtype float32, or " * (network.dtype.itemsize == 2)
        raise SparsexpertError(f"{what}, since {way} does not give its own predictions; {rounding}{hint}.")
