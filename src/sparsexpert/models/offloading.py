"""Building a model from stored parameters: whole, or with each block in memory only while it is in use."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sparsexpert.errors import NotFiniteError
from sparsexpert.models.building import blocks_name, empty_model, saved_buffers, working_dtype
from sparsexpert.models.checkpoint import Stored
from sparsexpert.schemes.masks import cast_keeping_zeros


def _absent(shape: tuple[int, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
    """Return a tensor that has a shape but takes no memory. It cannot be written, and reads as NaN."""
    return torch.full((), torch.nan if dtype.is_floating_point else 0, device=device, dtype=dtype).expand(shape)


class Offloader:
    """Loads a model's blocks on demand. What lies outside the blocks stays in memory unless it is released."""

    def __init__(self, config: Any, stored: Mapping[str, Stored], device: torch.device, dtype: torch.dtype) -> None:
        self._stored, self._device, self._dtype = dict(stored), device, dtype
        self._held: set[int] = set()
        self._checked: set[str] = set()
        model = empty_model(config, dtype)
        buffers, self._dtypes = saved_buffers(model), dict[str, torch.dtype]()
        made: dict[Stored, Tensor] = {}
        for name, entry in stored.items():
            owner, _, attribute = name.rpartition(".")
            like = getattr(module := model.get_submodule(owner), attribute)
            own = self._dtypes[name] = working_dtype(model, name, like, like.dtype if name in buffers else dtype)
            if entry not in made:
                made[entry] = (
                    entry.read().to(own) if name in buffers else nn.Parameter(_absent(entry.shape, device, own), False)
                )
            setattr(module, attribute, made[entry])
        self.config, self._model, path = model.config, model.to(device).eval(), blocks_name(model)
        self._blocks = [
            dict(block.named_parameters(f"{path}.{index}")) for index, block in enumerate(model.get_submodule(path))
        ]
        self._offloaded = {name for block in self._blocks for name in block}
        self._resident = {name: value for name, value in model.named_parameters() if name not in self._offloaded}
        self.fill(self._resident)

    def take(self, offload: bool) -> Any:
        """Return the model, once: whole, or with `offload` without its blocks and with this as its `offloader`."""
        model = vars(self).pop("_model")
        if offload:
            model.offloader = self
        else:
            for block in self._blocks:
                self.fill(block)
        return model

    def read(self, name: str) -> Tensor:
        """Read a parameter in the working type, and refuse one that is not finite."""
        tensor, dtype = self._stored[name].read().to(self._device), self._dtypes[name]
        tensor = cast_keeping_zeros(tensor, dtype) if name in self._offloaded else tensor.to(dtype)
        if name not in self._checked and not torch.stack(tensor.aminmax()).isfinite().all():
            raise NotFiniteError(f"{name} holds weights that are not finite; use a sound model, or a wider --dtype.")
        self._checked.add(name)
        return tensor

    def fill(self, parameters: Mapping[str, nn.Parameter]) -> None:
        """Load the data of parameters, given by name."""
        for name, parameter in parameters.items():
            parameter.data = self.read(name)

    def release(self, parameters: Mapping[str, nn.Parameter]) -> None:
        """Free the data of parameters, until they are filled again."""
        for parameter in parameters.values():
            parameter.data = _absent(tuple(parameter.shape), self._device, parameter.dtype)

    def is_offloaded(self, name: str) -> bool:
        """Say whether a parameter belongs to a block."""
        return name in self._offloaded

    @contextmanager
    def holding(self, index: int) -> Iterator[None]:
        """Keep block `index` in memory for the length of the context."""
        if index in self._held:
            yield
            return
        try:
            self._held.add(index)
            self.fill(self._blocks[index])
            yield
        finally:
            self._held.remove(index)
            self.release(self._blocks[index])

    def redirect(self, index: int, read: Callable[[str], Tensor]) -> None:
        """From now on, get a block's parameters from `read`, by name."""
        for name in self._blocks[index]:
            self._stored[name] = replace(self._stored[name], read=partial(read, name))

    def twin(self) -> Any:
        """Return a second offloaded model with the same weights. The two share the memory of all but the blocks."""
        now = {name: parameter for block in self._blocks for name, parameter in block.items()}
        changed = {self._stored[name]: replace(self._stored[name], shape=tuple(now[name].shape)) for name in now}
        changed |= {self._stored[n]: replace(self._stored[n], read=p.detach) for n, p in self._resident.items()}
        stored = {name: changed.get(entry, entry) for name, entry in self._stored.items()}
        return Offloader(self.config, stored, self._device, self._dtype).take(offload=True)
