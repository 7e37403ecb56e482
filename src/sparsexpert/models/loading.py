"""Finding a model, checking it before any work, and loading fresh copies of it."""

import copy
import hashlib
import json
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, reduce
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download, try_to_load_from_cache
from huggingface_hub.repocard import metadata_load
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.utils import logging
from yaml import YAMLError

from sparsexpert.errors import SparsexpertError, as_user_error
from sparsexpert.models.checkpoint import INDEX, SINGLE, Stored, in_files, in_memory, match, shard_files, short_name
from sparsexpert.models.families import family_of
from sparsexpert.models.integer_groups import dequantising, is_integer_groups
from sparsexpert.models.offloading import Offloader
from sparsexpert.models.packed_loading import assemble, unpacking
from sparsexpert.models.structure import Network
from sparsexpert.registry import PACKED_METHOD
from sparsexpert.storage.packed_file import FILE as PACKED_FILE
from sparsexpert.storage.packed_file import read_packed
from sparsexpert.storage.tensor_files import as_bytes

#: These are copied to an expert byte for byte.
TOKENIZER_FILES = (
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "tekken.json",
    "chat_template.*",
    "additional_chat_templates/*",
)
OTHER_FILES = ("*processor_config.json", "LICEN[CS]E*", "NOTICE*", "USE_POLICY*")
GGUF_FILE = "model.gguf"
_OWN_FILES = {"packed": PACKED_FILE, "gguf": GGUF_FILE}
_SMALL_FILES = [*TOKENIZER_FILES, *OTHER_FILES, "*config.json", "*.py", "README.md", "sparsexpert.json"]
#: Entries of a config that change nothing in what the weights compute.
_INCIDENTAL = re.compile(
    r"_.*|.*(_token_ids?|dtype|dropout|pdrop)|transformers_version|architectures|auto_map|use_cache|output_.*|return_dict"
)


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hold back transformers' bars and advice, which are not about anything the user did."""
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


def locate(name: str, revision: str | None, files: Sequence[str] = _SMALL_FILES) -> tuple[Path, str | None]:
    """Return a model's folder and its Hub revision. Of a Hub model, only `files` are fetched here."""
    path = Path(name).expanduser()
    if not name.isprintable():
        raise SparsexpertError(f"The model's name {name!a} is not printable UTF-8; rename its folder.")
    if os.path.isdir(path):  # noqa: PTH112 (it answers, however long the name)
        return path, None
    if os.path.lexists(path) or name.count("/") > 1 or name.startswith((".", "/", "~")):
        raise SparsexpertError(f"The model {name} is not a folder; give a save_pretrained folder or a Hub id.")
    with as_user_error(
        f"The model {name} is neither a folder nor reachable on the Hub", "check the name and your login"
    ):
        try:
            with quiet_transformers():
                folder = Path(snapshot_download(name, revision=revision, allow_patterns=list(files)))
        except FileNotFoundError:  # offline; transformers caches a model without its card or licence
            if not isinstance(cached := try_to_load_from_cache(name, "config.json", revision=revision), str):
                raise
            folder = Path(cached).parent
        return folder, folder.name


def token_ids(*settings: Any) -> list[int]:
    """Return the distinct ids, in order, of settings that are each an id, a list of ids or None."""
    listed = (token for setting in settings for token in (setting if isinstance(setting, list) else [setting]))
    return [token for token in dict.fromkeys(listed) if token is not None]


def weights_digest(tensors: Iterable[torch.Tensor]) -> str:
    """Return a hash of the tensors' bytes."""
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(as_bytes(tensor))
    return digest.hexdigest()[:32]


class ModelSource:
    """A Hub id, a folder or a live model. Whatever it is, it is never changed: `load` gives a copy."""

    def __init__(self, model: Any, tokenizer: Any = None, revision: str | None = None) -> None:
        self._live = None if isinstance(model, str | os.PathLike) else model
        self.has_own_tokenizer = tokenizer is None
        self.folder: Path | None = None
        self.revision: str | None = None
        if self._live is None:
            self.folder, self.revision = locate(str(model), revision)
            self.name = str(model) if self.revision else self.folder.resolve().name
            if any(self.folder.glob("*.gguf")) and not (self.folder / "config.json").is_file():
                raise SparsexpertError(
                    f"{model} holds GGUF with no config.json beside it; give the model that it was made from."
                )
            if not (self.folder / "config.json").is_file():
                raise SparsexpertError(f"{model} has no config.json; give a whole model (merge an adapter first).")
            with as_user_error(f"The config of {model} cannot be read", "use a supported model"), quiet_transformers():
                self.config = AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
        elif not hasattr(model, "config") or hasattr(model, "peft_config") or tokenizer is None:
            raise SparsexpertError("A live model must be a transformers model without adapters, with tokenizer=.")
        else:
            self.config, self.name = model.config, Path(model.config.name_or_path).name or "model in memory"
        quantization = getattr(self.config, "quantization_config", None)
        saved = quantization if self.folder and isinstance(quantization, dict) else {}
        self._has_groups = is_integer_groups(saved)
        if self._has_groups or saved.get("quant_method") == PACKED_METHOD:
            del self.config.quantization_config  # the weights are dequantised as they are read
        elif quantization:
            raise SparsexpertError(
                "This checkpoint is quantised; give the model's 16- or 32-bit weights, or our folder."
            )
        family_of(self.config)
        self.tokenizer = self._read_tokenizer() if tokenizer is None else tokenizer
        self.positions: int = self.config.get_text_config().max_position_embeddings

    def _read_tokenizer(self) -> Any:
        assert self.folder is not None
        if not any((self.folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
            raise SparsexpertError(f"{self.name} has no tokenizer files; save the tokenizer into its folder.")
        with as_user_error(f"The tokenizer of {self.name} cannot be read", "restore its files"), quiet_transformers():
            return AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False)

    @property
    def location(self) -> str | None:
        """The Hub id or absolute path at which to find the model again."""
        if self.folder is None:
            return None
        return self.name if self.revision else str(self.folder.resolve())

    @property
    def config_dtype(self) -> torch.dtype:
        """The type that the config states. It is known before the weights are fetched, and may not be theirs."""
        return self._live.dtype if self._live is not None else self.config.dtype or torch.float32

    @property
    def stored_dtype(self) -> torch.dtype:
        """The narrowest type that holds every stored parameter exactly."""
        return reduce(torch.promote_types, (entry.dtype for entry in self.stored.values()))

    def plain_dtype(self, dtype: torch.dtype, named: bool, fetch: bool = True) -> torch.dtype:
        """Return the narrower of `dtype` and the stored type, or `dtype` itself if the user `named` it."""
        stored = self.stored_dtype if fetch else self.config_dtype
        return dtype if named or dtype.itemsize <= stored.itemsize else stored

    def architecture(self) -> dict[str, Any]:
        """Return the entries of the config that decide what the weights compute."""
        entries = json.loads(self.config.get_text_config().to_json_string(use_diff=False))
        return {name: value for name, value in entries.items() if not _INCIDENTAL.fullmatch(name)}

    def read_json(self, name: str) -> dict[str, Any]:
        """Return a JSON file from beside the weights, or nothing if there is none."""
        if self.folder is None or not (self.folder / name).is_file():
            return {}
        with as_user_error(f"{name} of {self.name} cannot be read", "fix or remove it"):
            return dict(json.loads((self.folder / name).read_bytes()))

    def licence(self) -> dict[str, str]:
        """Return the licence fields of the model's card, as far as it has readable ones."""
        try:
            fields = metadata_load(self.folder / "README.md") if self.folder else None
        except (OSError, ValueError, YAMLError):
            fields = None
        return {name: str(value) for name, value in (fields or {}).items() if str(name).startswith("license")}

    def generation_settings(self) -> dict[str, Any]:
        """Return the entries of the model's generation config."""
        if self._live is not None:
            return self._live.generation_config.to_diff_dict()
        return self.read_json("generation_config.json")

    @cached_property
    def _meta_model(self) -> Network:
        with (
            torch.device("meta"),
            as_user_error(f"The config of {self.name} describes no model", "restore it"),
            quiet_transformers(),
        ):
            return Network(AutoModelForCausalLM.from_config(copy.deepcopy(self.config)))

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
            self._fetch([file], file)
        if (self.folder / PACKED_FILE).is_file():
            return "packed"
        if (self.folder / GGUF_FILE).is_file() and not any((self.folder / name).exists() for name in (SINGLE, INDEX)):
            return "gguf"
        return "compressed-tensors" if self._has_groups else "hf"

    @property
    def is_packed(self) -> bool:
        """Whether the weights are in the packed format."""
        return self.format == "packed"

    def _fetch(self, files: Sequence[str | Path], pattern: str) -> None:
        assert self.folder is not None
        if self.revision and not all((self.folder / file).exists() for file in files):
            with (
                as_user_error(f"The weights of {self.name} cannot be fetched", "check the connection and the disk"),
                quiet_transformers(),
            ):
                snapshot_download(self.name, revision=self.revision, allow_patterns=[pattern])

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
        self._fetch(listed, "model*.safetensors*")
        return shard_files(self.folder, self.name)

    def weight_bytes(self) -> int:
        """Return the size of the weight files."""
        return sum(file.stat().st_size for file in self.weight_files())

    @cached_property
    def _tensors(self) -> dict[str, Stored]:
        if self._live is not None:
            return in_memory(dict(self._live.named_parameters()))
        if self.folder and self.is_packed:
            return unpacking(self.meta_model(), read_packed(self.folder), self.config_dtype)
        if self.format == "gguf":
            from sparsexpert.models.gguf_tensors import in_gguf  # gguf is slow to import

            return in_gguf(self.weight_files()[0], self.meta_model(), self.config_dtype)
        found = in_files(self.weight_files(), self.name)
        return dequantising(found, self.config_dtype, self.name) if self._has_groups else found

    @cached_property
    def stored(self) -> dict[str, Stored]:
        """Each parameter's stored tensor, by name. The first use checks that all are there."""
        model, tensors = self.meta_model().model, self._tensors
        if len(self.tokenizer) > model.get_input_embeddings().num_embeddings + 64:
            raise SparsexpertError(f"The tokenizer of {self.name} has more tokens than the model; use the model's own.")
        return match(model, tensors, self.name)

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
        total = 0
        for file in (self.folder / "config.json", *self.weight_files()):
            with (
                as_user_error(f"{file.name} of {self.name} cannot be read", "fetch or copy it again"),
                file.open("rb") as f,
            ):
                while chunk := f.read(2**20):
                    total = zlib.crc32(chunk, total)
        return f"{total:08x}"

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
