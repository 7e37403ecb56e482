"""The methods and the output formats, by name. To add one, write its function and enter it here.

Functions are named as in an entry point, "module:function", so that options can be checked without importing torch.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Flag, auto
from pkgutil import resolve_name
from typing import Any

Function = str | Callable[..., Any]
#: The `quant_method` under which the packed format registers with transformers.
PACKED_METHOD = "sparsexpert"


def resolve(function: Function) -> Callable[..., Any]:
    """Return a function, importing it if it is given by name."""
    return resolve_name(f"sparsexpert.{function}") if isinstance(function, str) else function


class Need(Flag):
    """The statistics that a method asks for."""

    NOTHING = 0
    #: D, the sum of squares of each input channel.
    HESSIAN_DIAGONAL = auto()
    #: H = XᵀX.
    HESSIAN = auto()
    #: ForeSight's factor from the next matrix.
    DOWNSTREAM = auto()
    #: G, the Fisher matrix of each output. With it, sparsity is allocated over the whole model.
    FISHER = auto()
    #: How far the compressed model has drifted from the original.
    DRIFT = auto()
    #: COPAL's importance.
    IMPORTANCE = auto()
    #: With DRIFT: keep its correction from disturbing attention sinks, the few tokens with massive activations.
    SINKS_GUARDED = auto()
    #: With DRIFT: the tokens of answers count for more than those of prompts.
    ANSWERS_WEIGHTED = auto()


@dataclass(frozen=True)
class Method:
    """A way to compress one matrix."""

    needs: Need
    #: Takes a `Problem`, and returns a `CompressedWeight` of the problem's scheme.
    solver: Function
    #: It only ranks weights by a score, and so takes --comparison-group.
    ranks: bool = False
    #: It can remove whole channels.
    narrows: bool = False
    #: Each block is calibrated on the output of the compressed blocks before it, and not of the original ones.
    sequential: bool = True


METHODS: dict[str, Method] = {
    "refit": Method(Need.HESSIAN | Need.FISHER | Need.DRIFT, "methods.refit:refit", narrows=True),
    "foresight": Method(Need.HESSIAN_DIAGONAL | Need.DOWNSTREAM, "methods.scores:foresight", ranks=True),
    "copal": Method(Need.IMPORTANCE, "methods.copal:copal", ranks=True, sequential=False),
    "sparsegpt": Method(Need.HESSIAN, "methods.sparsegpt:sparsegpt"),
    "wanda": Method(Need.HESSIAN_DIAGONAL, "methods.scores:wanda", ranks=True),
    "magnitude": Method(Need.NOTHING, "methods.scores:magnitude", ranks=True),
}


@dataclass(frozen=True)
class Format:
    """A kind of folder that holds a model."""

    #: Takes a `SaveRequest`, fills its folder, and returns notes.
    writer: Function
    #: For the model card: the library that loads it, and how, in Markdown.
    library: str
    usage: str
    #: The values that `export --bits` may have, the default first.
    bits: tuple[int, ...] = ()
    #: Takes a `ModelSource`, and refuses one that the format cannot hold.
    checker: Function | None = None
    #: It stores the codes that the compression pipeline chose.
    stores_codes: bool = False
    #: At 16 bits it holds every weight exactly.
    lossless: bool = True
    #: Takes a `ModelSource`, the type of plain parameters, --bits and the prompt format; returns its `BlockLayout`.
    layout: Function | None = None


def _commands(*lines: str) -> str:
    return "\n".join(
        [f"Within its folder, {'either of these' if lines[1:] else 'this'} runs it:", "", "```sh", *lines, "```"]
    )


_PIPELINE = """python -c '{}; print(transformers.pipeline("text-generation", ".")("Hello"))'"""
FORMATS: dict[str, Format] = {
    "packed": Format(
        "formats.writers:write_packed_folder",
        "sparsexpert",
        _commands("sparsexpert serve .", _PIPELINE.format("import sparsexpert, transformers")),
        (16, 8, 4),
        "formats.writers:check_packable",
        stores_codes=True,
    ),
    "hf": Format(
        "formats.writers:write_hf_folder",
        "transformers",
        _commands("sparsexpert serve .", _PIPELINE.format("import transformers")),
    ),
    "gguf": Format(
        "formats.ollama:write_gguf_folder",
        "gguf",
        _commands("ollama create expert -f Modelfile && ollama run expert", "llama-server -m model.gguf"),
        (16, 8),
        "formats.gguf:check_model",
        lossless=False,
        layout="formats.ollama:gguf_layout",
    ),
    "compressed-tensors": Format(
        "formats.compressed_tensors:write_compressed_tensors",
        "transformers",
        _commands("vllm serve ."),
        (8, 4),
        stores_codes=True,
        lossless=False,
        layout="formats.compressed_tensors:integer_layout",
    ),
}
