"""The commands, as data. Each calls the Python function of its name; its options come from its settings class."""

from dataclasses import dataclass, field
from typing import Any

Arguments = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Command:
    """One command of the command line."""

    summary: str
    #: The name of its class in `settings.commands`, which is imported only when the command is run.
    settings: str | None
    #: For each argument that is not a setting, its argparse keywords. A config file may also give a "required" option.
    arguments: Arguments = field(default_factory=dict)
    #: It may run under torchrun or accelerate.
    distributed: bool = False
    #: Its function in the package, if that has another name.
    function: str | None = None


def _option(name: str, metavar: str, text: str, **details: Any) -> Arguments:
    return {name: {"metavar": metavar, "help": text, **details}}


_SOURCE = "A file, folder, glob or Hub data set, as SRC or SRC=WEIGHT; repeatable."
_MODEL = _option("model", "MODEL", "A Hub id or a folder.")
_DATA = _option("--data", "SRC", _SOURCE, action="append", required=True)
_OUT = _option("--out", "DIR", "The folder to write.", required=True)
_EVAL_DATA = _option("--eval-data", "SRC", "Your own held-out data; repeatable.", action="append")
_EXPERT = _MODEL | _DATA | _OUT | _EVAL_DATA
_STORE, _NAME = _option("store", "STORE", "The store's folder."), _option("name", "NAME", "The domain's name.")
_BASE = _option("--model", "MODEL", "The base model: needed on first use, and if it has moved.")
_SOURCES = _option("data", "SRC", _SOURCE, nargs="+")
_SOURCES |= _option("--model", "MODEL", "Count with this model's tokenizer.")
_ADAPTERS = _option("subjects", "ADAPTER", "A peft adapter or an expert.", nargs="+")
_ADAPTERS |= _option("--model", "MODEL", "The adapters' base model. Default: the one that they name.")
_ROUNDING_DATA = _option("--data", "SRC", "Data with which to compensate for rounding.", action="append")
_PROMPTS = _option("--prompt", "TEXT", "The one prompt.")
_PROMPTS |= _option("--data", "SRC", "Rows of prompts.", action="append")
_PROMPTS |= _option("--out", "FILE", "With --data: the JSON Lines file to write.")
_DEMO_OUT = _option("--out", "DIR", "The folder to write. Default: sparsexpert-demo.")
_MODELS = _option("models", "MODEL", "Hub ids or folders.", nargs="+")

COMMANDS = {
    "demo": Command("compress a small model for the Python reference, in a few minutes", "DemoSettings", _DEMO_OUT),
    "adapt": Command(
        "fine-tune a model on your data, and prune it or fit a size", "AdaptSettings", _EXPERT, distributed=True
    ),
    "prune": Command("prune a model for your data, without training", "PruneSettings", _EXPERT, distributed=True),
    "compress": Command("fit a model into a size, without training", "CompressSettings", _EXPERT, distributed=True),
    "domains": Command("add domains without forgetting: add, list, remove, build, study", None),
    "data": Command("show how data will be read, and what is trained", "PreviewSettings", _SOURCES, function="preview"),
    "eval": Command("score models on your data, a task or a suite", "EvalSettings", _MODELS | _DATA),
    "compare": Command("compare methods or recipes, by sparsities, ranks and seeds", "CompareSettings", _EXPERT),
    "analyze": Command("measure adapters' subspaces and experts' masks", "AnalyzeSettings", _ADAPTERS | _OUT),
    "export": Command("save a model in another format", "ExportSettings", _MODEL | _OUT | _ROUNDING_DATA | _EVAL_DATA),
    "generate": Command("answer a prompt, or every row of a file", "GenerateSettings", _MODEL | _PROMPTS),
    "chat": Command('talk with a model; """ encloses lines, /new starts again, Ctrl-D leaves', "ChatSettings", _MODEL),
    "serve": Command("answer over HTTP, by OpenAI's protocol", "ServeSettings", _MODEL),
    "speed": Command("time prefill and decoding beside the dense model", "SpeedSettings", _MODEL),
    "inspect": Command("show a model's zeros, pattern, size and lineage", "InspectSettings", _MODEL),
}
DOMAINS_COMMANDS = {
    "add": Command("gather a domain's statistics into a store", "AddSettings", _STORE | _NAME | _BASE | _DATA, True),
    "list": Command("show what a store holds", None, _STORE),
    "remove": Command("delete a domain's statistics", None, _STORE | _NAME),
    "build": Command("build an expert from a store, reading no data", "BuildSettings", _STORE | _BASE | _OUT, True),
    "study": Command("measure forgetting over every order of the --data sets", "StudySettings", _EXPERT),
}
