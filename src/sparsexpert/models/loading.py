"""Finding a model, checking it before any work, and loading fresh copies of it."""

import hashlib
import os
from collections.abc import Callable, Iterable
from functools import cached_property, partial, reduce
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.repocard import metadata_load
from transformers import AutoConfig, AutoTokenizer, GenerationConfig
from yaml import YAMLError

from sparsexpert.errors import SparsexpertError, as_user_error
from sparsexpert.models.building import architecture, auto_class, meta_model, positions
from sparsexpert.models.checkpoint import INDEX, SINGLE, Stored, in_files, in_memory, match, shard_files, short_name
from sparsexpert.models.dequantising import reader_for
from sparsexpert.models.folders import ModelFolder, token_ids
from sparsexpert.models.integer_groups import is_integer_groups
from sparsexpert.models.locating import locate, on_hub, quiet_transformers
from sparsexpert.models.merging import CONFIG as ADAPTER_CONFIG
from sparsexpert.models.merging import WEIGHTS as ADAPTER_WEIGHTS
from sparsexpert.models.merging import SavedLora
from sparsexpert.models.offloading import Offloader
from sparsexpert.models.packed_loading import assemble, unpacking
from sparsexpert.models.structure import Network, embedding_and_head
from sparsexpert.storage.packed_bytes import FILE as PACKED_FILE
from sparsexpert.storage.packed_file import read_packed
from sparsexpert.storage.tensor_files import as_bytes

GGUF_FILE = "model.gguf"
_OWN_FILES = {"packed": PACKED_FILE, "gguf": GGUF_FILE}


def weights_digest(tensors: Iterable[torch.Tensor]) -> str:
    """Return a hash of the tensors' bytes."""
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(as_bytes(tensor))
    return digest.hexdigest()[:32]


def _has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json"))


def _read_config(folder: Path, model: Any) -> Any:
    if not (folder / "config.json").is_file():
        if any(folder.glob("*.gguf")):
            raise SparsexpertError(
                f"{model} holds GGUF with no config.json beside it; give the model that it was made from."
            )
        raise SparsexpertError(f"{model} has no config.json; give a whole model, or a peft adapter for one.")
    with as_user_error(f"The config of {model} cannot be read", "use a supported model"), quiet_transformers():
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)


class ModelSource(ModelFolder):
    """A Hub id, a folder or a live model. Whatever it is, it is never changed: `load` gives a copy.

    For a peft adapter, `folder` is that of its base model.
    """

    def __init__(self, model: Any, tokenizer: Any = None, revision: str | None = None) -> None:
        self._live = None if isinstance(model, str | os.PathLike) else model
        self.adapter: SavedLora | None = None
        if self._live is None:
            super().__init__(str(model), *locate(str(model), revision))
            assert self.folder is not None
            if (self.folder / ADAPTER_CONFIG).is_file() and not (self.folder / "config.json").is_file():
                self._turn_to_base(self.folder)
            self.config = _read_config(self.folder, self.adapter.base if self.adapter else model)
        elif not hasattr(model, "config") or hasattr(model, "peft_config") or tokenizer is None or revision:
            raise SparsexpertError(
                "A live model must be a transformers model without adapters, with tokenizer= and no revision."
            )
        else:
            super().__init__(Path(model.config.name_or_path).name or "model in memory", None, None)
            self.config = model.config
        quantization = getattr(self.config, "quantization_config", None)
        self._reader = reader_for(quantization if self.folder else bool(quantization))
        self._has_groups = is_integer_groups(quantization or {})
        for part in (self.config, self.config.get_text_config()) if quantization else ():
            vars(part).pop("quantization_config", None)  # the weights are dequantised as they are read
        auto_class(self.config)
        if self.adapter and (rows := self.adapter.vocabulary(embedding_and_head(self._built().model)[0].name)):
            self.config.get_text_config().vocab_size = rows
        home = self.adapter.folder if self.adapter and _has_tokenizer(self.adapter.folder) else self.folder
        self.has_own_tokenizer = tokenizer is None and home == self.folder
        self.tokenizer = self._read_tokenizer(home) if tokenizer is None else tokenizer
        self.positions = positions(self.config)

    def _turn_to_base(self, folder: Path) -> None:
        self.fetch([ADAPTER_WEIGHTS], ADAPTER_WEIGHTS)
        self.adapter = adapter = SavedLora(folder, self.name)
        hint = f"Set base_model_name_or_path in its {ADAPTER_CONFIG} to a Hub id or a folder."
        if not adapter.base or not isinstance(adapter.base, str):
            raise SparsexpertError(f"The adapter {self.name} names no base model. {hint}")
        try:
            self.folder, revision = locate(
                adapter.base, adapter.config.get("revision") if on_hub(adapter.base) else None
            )
        except SparsexpertError as error:
            raise SparsexpertError(f"The adapter {self.name} needs its base model. {error} {hint}") from None
        self._hub = (adapter.base, revision) if revision else None

    def _read_tokenizer(self, folder: Path | None) -> Any:
        if folder is None or not _has_tokenizer(folder):
            raise SparsexpertError(f"{self.name} has no tokenizer files; save the tokenizer into its folder.")
        with as_user_error(f"The tokenizer of {self.name} cannot be read", "restore its files"), quiet_transformers():
            return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)

    @property
    def folders(self) -> list[Path]:
        """The folders that the model is read from."""
        return [*filter(None, [self.adapter.folder if self.adapter else None, self.folder])]

    @property
    def location(self) -> str | None:
        """The Hub id or absolute path at which to find the model again."""
        if self.folder is None:
            return None
        return self.name if self.revision else str(self.folders[0].resolve())

    @property
    def config_dtype(self) -> torch.dtype:
        """The type that the config states. It is known before the weights are fetched, and may not be theirs."""
        return self._live.dtype if self._live is not None else self.config.dtype or torch.float32

    @property
    def stored_dtype(self) -> torch.dtype:
        """The narrowest type that holds every stored parameter exactly."""
        return self._widest(0)

    def _widest(self, dimensions: int) -> torch.dtype:
        names = (name for name, like in self.meta_model().model.named_parameters() if like.ndim >= dimensions)
        dtypes = (self.stored[name].dtype for name in names)
        return reduce(torch.promote_types, (dtype for dtype in dtypes if dtype.is_floating_point))

    def plain_dtype(self, dtype: torch.dtype, named: bool, fetch: bool = True) -> torch.dtype:
        """Return the narrower of `dtype` and the matrices' type, or `dtype` itself if the user `named` it."""
        stored = self._widest(2) if fetch else self.config_dtype
        return dtype if named or dtype.itemsize <= stored.itemsize else stored

    def architecture(self) -> dict[str, Any]:
        """Return the entries of the config that decide what the weights compute."""
        return architecture(self.config)

    def licence(self) -> dict[str, str]:
        """Return the licence fields of the model's card, as far as it has readable ones."""
        try:
            fields = metadata_load(self.folder / "README.md") if self.folder else None
        except OSError, ValueError, YAMLError:
            fields = None
        return {name: str(value) for name, value in (fields or {}).items() if str(name).startswith("license")}

    def generation_settings(self) -> dict[str, Any]:
        """Return the entries of the model's generation config."""
        if self._live is not None:
            return self._live.generation_config.to_diff_dict()
        return self.read_json("generation_config.json")

    @property
    def vocabulary(self) -> int:
        """The number of logits."""
        return self.config.get_text_config().vocab_size

    @property
    def stop_ids(self) -> list[int]:
        """The tokens at which the model's own settings end an answer."""
        return token_ids((self.generation_settings() or self.config.get_text_config().to_dict()).get("eos_token_id"))

    def _built(self) -> Network:
        with as_user_error(f"The config of {self.name} describes no model", "restore it"), quiet_transformers():
            return Network(meta_model(self.config))

    @cached_property
    def _meta_model(self) -> Network:
        return self._built()

    def meta_model(self) -> Network:
        """Return the model's structure, with no weights in it."""
        return self._meta_model

    @cached_property
    def format(self) -> str:
        """The name of the weights' format. A Hub model's packed or GGUF file is fetched here."""
        if self.folder is None:
            return "hf"
        named = (self.read_json("sparsexpert.json").get("export") or {}).get("format")
        if file := _OWN_FILES.get(str(named)):
            self.fetch([file], file)
        if (self.folder / PACKED_FILE).is_file():
            return "packed"
        if (self.folder / GGUF_FILE).is_file() and not any((self.folder / name).exists() for name in (SINGLE, INDEX)):
            return "gguf"
        return "compressed-tensors" if self._has_groups else "hf"

    @property
    def is_packed(self) -> bool:
        """Whether the weights can be run as they are packed."""
        return self.format == "packed" and not self.adapter

    def assembled(self, dtype: torch.dtype, install: Callable[..., None]) -> Any:
        """Return the model of a packed folder."""
        assert self.folder is not None
        with (
            as_user_error(f"The config of {self.name} does not describe a model", "export it again"),
            quiet_transformers(),
        ):
            return self.with_generation(assemble(self.config, read_packed(self.folder), dtype, install))

    def weight_files(self) -> list[Path]:
        """Return the weight files, fetching them first if they are on the Hub."""
        assert self.folder is not None
        if self.format in _OWN_FILES:
            return [self.folder / _OWN_FILES[self.format]]
        listed = shard_files(self.folder, self.name) if (self.folder / INDEX).exists() else [self.folder / SINGLE]
        self.fetch(listed, "model*.safetensors*")
        return shard_files(self.folder, self.name)

    @cached_property
    def _tensors(self) -> dict[str, Stored]:
        if self._live is not None:
            return in_memory(dict(self._live.named_parameters()))
        if self.folder and self.format == "packed":
            return unpacking(self.meta_model(), read_packed(self.folder), self.config_dtype)
        if self.format == "gguf":
            from sparsexpert.models.gguf_tensors import in_gguf  # gguf is slow to import

            return in_gguf(self.weight_files()[0], self.meta_model(), self.config_dtype)
        found = in_files(self.weight_files(), self.name)
        return self._reader(found, self.config_dtype, self.name) if self._reader else found

    @cached_property
    def stored(self) -> dict[str, Stored]:
        """Each parameter's stored tensor, by name. The first use checks that all are there."""
        model, tensors = self.meta_model().model, self._tensors
        if len(self.tokenizer) > model.get_input_embeddings().num_embeddings + 64:
            raise SparsexpertError(f"The tokenizer of {self.name} has more tokens than the model; use the model's own.")
        return match(model, tensors, self.name, partial(self.adapter.merge_into, model) if self.adapter else None)

    def rows(self, name: str) -> int:
        """Return the number of rows of a tensor, by its name in the checkpoint."""
        return self._tensors[name].shape[0]

    def extra_tensors(self) -> dict[str, Stored]:
        """Return the checkpoint's tensors that are no parameter of the model, such as buffers and further heads."""
        used = {short_name(name) for key, entry in self.stored.items() for name in (key, *entry.names)}
        return {name: entry for name, entry in self._tensors.items() if entry.names and short_name(name) not in used}

    def fingerprint(self) -> str:
        """Return a digest of the weights, the same wherever they lie and however they are sharded."""
        entries = dict.fromkeys(self.stored.values())
        return weights_digest(entry.read().to(self.config_dtype).bfloat16() for entry in entries)

    def stamp(self) -> str:
        """Return a checksum of the config and the weight files, which is cheaper than `fingerprint`."""
        if self.folder is None:
            return self.fingerprint()
        return self._checksum(
            *[self.adapter.folder / name for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS)] if self.adapter else []
        )

    def load(self, device: torch.device, dtype: torch.dtype, offload: bool = False) -> Network:
        """Return a fresh copy of the model. With `offload`, each block is read from disk only while it is in use."""
        with quiet_transformers():
            return Network(self.with_generation(Offloader(self.config, self.stored, device, dtype).take(offload)))

    def with_generation(self, model: Any) -> Any:
        """Give `model` this source's generation config, and return it."""
        if settings := self.generation_settings():
            with (
                as_user_error(f"The generation settings of {self.name} are not valid", "fix or remove them"),
                quiet_transformers(),
            ):
                model.generation_config = GenerationConfig.from_dict(settings)
        return model
