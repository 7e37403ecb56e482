"""The command line: it turns arguments into a call of the Python API. Nothing else prints."""

import io
import os
import sys
from collections.abc import Sequence
from functools import partial
from operator import attrgetter
from pathlib import Path

import sparsexpert
from sparsexpert.cli.commands import COMMANDS, DOMAINS_COMMANDS
from sparsexpert.cli.parsing import Parser
from sparsexpert.errors import SparsexpertError, first_line, printable


def _run(arguments: Sequence[str]) -> int:
    parser = Parser("", "Turn a language model and your own data into a sparse domain expert.")
    parser.add_argument("--version", action="version", version=sparsexpert.__version__)
    name, rest = parser.choose(COMMANDS, arguments)
    command = COMMANDS[name]
    if name == "domains":
        name, rest = Parser(name, "Add domains without forgetting.").choose(DOMAINS_COMMANDS, rest)
        name, command = f"domains {name}", DOMAINS_COMMANDS[name]
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not command.distributed:
        raise SparsexpertError(f"{name} does not run under a launcher; start it alone.")
    given, as_json = Parser(name, f"{command.summary[0].upper()}{command.summary[1:]}.").read(command, rest)
    from sparsexpert.cli import chat, display, terminal  # rich is slow to import

    if name == "chat":
        return chat.converse(sparsexpert.chat(**given), as_json)
    if name == "generate" and not as_json:
        given["on_text"] = terminal.stream
    function = attrgetter(command.function or name.replace(" ", "."))(sparsexpert)
    return display.present(partial(function, *given.pop("models", ()), *given.pop("subjects", ()), **given), as_json)


def _with_notes(message: str, error: BaseException) -> str:
    return printable(" ".join(" ".join([message, *getattr(error, "__notes__", ())]).split()))


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status. A user's error is printed as one line."""
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if Path("/sys/kernel/mm/transparent_hugepage").exists():  # page faults on large tensors take a tenth of the time
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return _run(sys.argv[1:] if arguments is None else arguments)
    except SparsexpertError as error:
        message = _with_notes(str(error), error)
    except KeyboardInterrupt as error:
        print(_with_notes("Stopped. No output was left half-written.", error), file=sys.stderr)
        return 130
    except (MemoryError, RuntimeError) as error:
        exhausted = isinstance(error, MemoryError) or "out of memory" in str(error) or "can't allocate" in str(error)
        if not exhausted:
            raise
        hint = "free some, lower --calib-tokens or --seq-len, or use a smaller model"
        message = _with_notes(f"Out of memory ({first_line(error)[:80]}); {hint}.", error)
    print(f"error: {message}", file=sys.stderr)
    return 1
