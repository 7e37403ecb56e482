"""Opening a model for an `Engine`: without torch and transformers where its folder allows that."""

import ctypes
import os
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from sparsexpert.errors import as_user_error
from sparsexpert.models.folders import ModelFolder
from sparsexpert.models.locating import RUNTIME_FILE, locate
from sparsexpert.runtime.engine import Model
from sparsexpert.runtime.runtime_file import TOKENIZER_FILE, RuntimeFile, checksum
from sparsexpert.runtime.tokenizer import StandaloneTokenizer
from sparsexpert.schemes.streams import Streams
from sparsexpert.settings.groups import Hardware, ModelOptions
from sparsexpert.storage.packed_bytes import FILE, read_bytes, refusing_damage
lazy from sparsexpert.kernels.cpu_matrix import CpuMatrix
lazy from sparsexpert.models.loading import ModelSource
lazy from sparsexpert.runtime.decoder import Decoder
lazy from sparsexpert.runtime.loading import open_batched


class StandaloneSource(ModelFolder):
    """A packed folder with a current runtime.json."""

    folder: Path

    def __init__(self, located: ModelFolder, content: RuntimeFile) -> None:
        vars(self).update(vars(located))
        self._config, self.positions = content.decoder, content.positions
        self.vocabulary, self.stop_ids = content.vocabulary, content.stop_ids
        with as_user_error(f"The tokenizer of {self.name} cannot be read", "export the model again"):
            self.tokenizer = StandaloneTokenizer(self.folder / TOKENIZER_FILE, content.tokenizer)

    def weight_files(self) -> list[Path]:
        """Return the packed file."""
        return [self.folder / FILE]

    def decoder(self, wide: bool) -> Decoder:
        """Read the weights. A `wide` cache is float32."""
        tensors, header = read_bytes(self.folder)
        with refusing_damage(self.folder):
            streams = {
                name: Streams(**shape, values=tensors.pop(f"{name}.values").data)
                for name, shape in header["matrices"].items()
            }
            weights = {name: tensor.as_float32() for name, tensor in tensors.items()}
            matrices = {name: CpuMatrix(matrix, weights.get(f"{name}.bias")) for name, matrix in streams.items()}
            return Decoder(self._config, matrices, weights, wide)


type Source = ModelSource | StandaloneSource


def _may_have_gpu() -> bool:
    """Say whether torch has to be asked, which is if NVIDIA's driver and Triton are installed."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") != "" and find_spec("triton"):
        with suppress(OSError):
            return bool(ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1"))
    return False


def _standalone(model: str, revision: str | None) -> StandaloneSource | None:
    located = ModelFolder(model, *locate(model, revision))
    assert located.folder
    with suppress(OSError, ValidationError):
        content = RuntimeFile.model_validate_json((located.folder / RUNTIME_FILE).read_bytes())
        located.fetch([FILE], FILE)
        if content.checksum == checksum(located.folder):
            return StandaloneSource(located, content)
    return None


def open_source(model: Any, tokenizer: Any, settings: ModelOptions) -> Source:
    """Return a model to generate with. No weights are read yet."""
    on_cpu = settings.device == "cpu" or (settings.device is None and not _may_have_gpu())
    may_stand_alone = isinstance(model, str | os.PathLike) and tokenizer is None and settings.dtype != "float16"
    found = _standalone(str(model), settings.revision) if on_cpu and may_stand_alone else None
    return found or ModelSource(model, tokenizer, settings.revision)


def open_for_engine(source: Source, settings: Hardware) -> Model:
    """Read a model's weights."""
    if isinstance(source, StandaloneSource):
        return source.decoder(settings.dtype == "float32")
    return open_batched(source, settings)
