"""Running a batch through a model's own forward pass, an example to a row.

Rows are padded on the right, where no earlier token can see it. So this is exact for any causal model, and nothing
passes from one example to the next through a convolution, a recurrent state or linear attention.
"""

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from sparsexpert.data.batches import Batch
from sparsexpert.models.building import output_head
from sparsexpert.models.patching import StopForward, patched_forwards
from sparsexpert.models.structure import Network

#: Rows are run together if each has this fraction of the longest one's tokens.
_FILLED = 0.75


def head_input(network: Network, ids: Tensor) -> Tensor:
    """Return the (rows, length, width) input of the output head for (rows, length) tokens."""
    seen: list[Tensor] = []

    def stop(hidden: Tensor) -> None:
        seen.append(hidden)
        raise StopForward

    try:
        with patched_forwards({output_head(network.model): stop}):
            network.model(input_ids=ids, use_cache=False)
    except StopForward:
        if not seen:  # the caller has stopped the pass
            raise
    return seen[0]


def _rows(batch: Batch) -> list[Tensor]:
    """Return each row's places in the batch. An example with branches has a row for each, which repeats their stem."""
    rows = []
    for places, branches in zip(torch.arange(len(batch.ids)).split(list(batch.lengths)), batch.branches, strict=True):
        stem, *ends = places.split([len(places) - sum(branches), *branches])
        rows += [torch.cat([stem, end]) for end in ends] or [stem]
    return rows


def padded_hidden_states(network: Network, batch: Batch) -> Tensor:
    """Return the (tokens, width) input of the output head."""
    passes: list[list[Tensor]] = []
    for row in sorted(_rows(batch), key=lambda row: -len(row)):
        # Offloaded blocks are read for each pass, and sharded ones need as many passes in every process.
        if not passes or (len(row) < _FILLED * len(passes[-1][0]) and not network.offloader):
            passes.append([])
        passes[-1].append(row)
    padded = [pad_sequence(rows, batch_first=True, padding_value=-1).to(batch.ids.device) for rows in passes]
    hidden = torch.cat([head_input(network, batch.ids[places]).flatten(0, 1) for places in padded])
    places = torch.cat([places.flatten() for places in padded])
    first = places.new_full((len(batch.ids) + 1,), len(places))  # the padding's place is the last
    first.scatter_reduce_(0, places % len(first), torch.arange(len(places), device=places.device), "amin")
    return hidden[first[:-1]]
