"""Cutting out the MLP channels that pruning has emptied, which leaves a smaller ordinary model."""

import copy
from contextlib import suppress
from typing import Any

from torch import Tensor

from sparsexpert.errors import SparsexpertError
from sparsexpert.models.building import meta_model
from sparsexpert.models.structure import Matrix, Network
from sparsexpert.storage.run_state import RunState

#: What configs call the number of MLP channels.
CHANNEL_KEYS = (
    "intermediate_size",
    "n_inner",
    "ffn_dim",
    "decoder_ffn_dim",
    "ffn_hidden_size",
    "shared_intermediate_size",
)
#: With this entry, LFM2 takes two thirds of that number and rounds it.
ADJUSTS_CHANNELS = "block_auto_adjust_ff_dim"


def _set_channels(config: Any, key: str, channels: int) -> None:
    setattr(config, key, channels)
    if hasattr(config, ADJUSTS_CHANNELS):
        setattr(config, ADJUSTS_CHANNELS, False)


def _keep(matrix: Matrix, indices: Tensor, dimension: int) -> None:
    layer, weight = matrix.layer, matrix.weight.index_select(dimension, indices)
    layer.weight.data = (weight.T if matrix.is_transposed else weight).contiguous()
    if dimension == 0 and layer.bias is not None:
        layer.bias.data = layer.bias.detach()[indices]
    names = ("nf", "nx") if matrix.is_transposed else ("out_features", "in_features")
    vars(layer).update(zip(names, weight.shape, strict=True))


def mlp_channels(network: Network) -> int:
    """Return the number of channels in a block's MLP."""
    return max((last.channels for block in network.blocks for _, last in block.mlps), default=0)


def channels_key(network: Network) -> str:
    """Return the entry of the config that narrows every MLP and changes nothing else, or refuse."""
    kept = mlp_channels(network) - 1
    wanted = {name: parameter.numel() for name, parameter in network.model.named_parameters()}
    for first, last in (pair for block in network.blocks for pair in block.mlps):
        for name in (
            *(m.parameter_name for m in last.matrices + first.matrices),
            *(f"{m.name}.bias" for m in first.matrices),
        ):
            if name in wanted:
                wanted[name] = wanted[name] * kept // last.channels
    same = {last.channels for block in network.blocks for _, last in block.mlps} == {mlp_channels(network)}
    for key in (key for key in CHANNEL_KEYS if key in vars(network.config) and same and not network.is_mixture):
        config = copy.deepcopy(network.model.config)
        _set_channels(config.get_text_config(), key, kept)
        with suppress(ValueError):
            if all(wanted.get(name) == value.numel() for name, value in meta_model(config).named_parameters()):
                return key
    kind = "mixtures of experts" if network.is_mixture else "models whose config has no one width for all MLPs"
    raise SparsexpertError(f"--sparsity width: does not serve {kind}; use a fraction, an N:M pattern or --size.")


def cut_channels(network: Network, state: RunState) -> str:
    """Remove the channels whose column of the MLP's output matrix is zero, and return a note that says so."""
    before, channels = network.model.num_parameters(), mlp_channels(network)
    key = channels_key(network)
    for block in network.each():
        for first, last in block.mlps:
            used = last.matrices[0].weight.bool().any(0)
            for matrix in first.matrices:
                _keep(matrix, used.repeat(len(matrix.weight) // channels).nonzero()[:, 0], 0)
            _keep(last.matrices[0], used.nonzero()[:, 0], 1)
        network.keep(block, state)
    _set_channels(network.config, key, kept := mlp_channels(network))
    return (
        f"Each block keeps {kept:,} of its {channels:,} MLP channels, which leaves "
        f"{network.model.num_parameters():,} of {before:,} parameters and no zeros."
    )
