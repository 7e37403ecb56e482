"""The packed format as a transformers quantiser. Importing this registers it.

A packed folder has no file that transformers looks for, so without the quantiser it fails to load. transformers would
only warn of an unknown `quant_method`.
"""

from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from sparsexpert.compat import ignore_unexpected_tensors
from sparsexpert.registry import PACKED_METHOD


@register_quantization_config(PACKED_METHOD)
class PackedConfig(QuantizationConfigMixin):
    """The file describes its own matrices, so there is nothing to configure."""

    def __init__(self, **_: Any) -> None:
        self.quant_method = PACKED_METHOD


@register_quantizer(PACKED_METHOD)
class PackedQuantizer(HfQuantizer):
    """transformers loads the plain parameters, and then the packed matrices take their modules' places."""

    requires_calibration, is_trainable = True, False

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        """`export` converts a packed folder."""
        return False

    def update_device_map(self, device_map: Any) -> Any:
        """Choose the one device. The packed matrices are laid out for it, and cannot be moved."""
        from sparsexpert.runtime.loading import packed_device

        named = set(device_map.values()) if isinstance(device_map, dict) else set()
        if len(named) > 1:
            raise ValueError("A packed model runs on one device; name it in device_map.")
        self._device = packed_device(str(torch.device(named.pop())) if named else None)
        return {"": self._device}

    def update_attn_implementation(self, config: Any) -> Any:
        """Name the weight file. This is the one hook that gets the config before transformers looks for that."""
        from sparsexpert.storage.packed_bytes import FILE

        config.transformers_weights = FILE
        return config

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: list[str], **_: Any) -> None:
        from sparsexpert.models.packed_loading import packed_matrices
        from sparsexpert.models.structure import Network, by_parameter

        self._folder = Path(checkpoint_files[0]).parent
        self._names = [*{name.rpartition(".")[0] for name in by_parameter(packed_matrices(Network(model)))}]
        for name in self._names:
            model.set_submodule(name, stand_in := nn.Module())
            stand_in.weight = torch.empty(0)  # GPT-2 initialises it by name
        for module in model.modules():
            module.all_tied_weights_keys = {}
        ignore_unexpected_tensors(model)  # the file is checked against the model below

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        from sparsexpert.models.packed_loading import assemble
        from sparsexpert.runtime.loading import installer, ready
        from sparsexpert.storage.packed_file import read_packed

        whole = assemble(model.config, read_packed(self._folder), model.config.dtype, installer(self._device))
        for name in self._names:
            model.set_submodule(name, whole.get_submodule(name).to(self._device))
        if torch.accelerator.is_available():  # or `pipeline` would move it there
            model.hf_device_map = {"": self._device}
        return ready(model.requires_grad_(False), self._device)
