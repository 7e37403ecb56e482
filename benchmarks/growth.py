"""Every command, on the command line and in Python, on a small input and on one ten times as large."""

import multiprocessing
import pkgutil
import resource
import shutil
import sys
import time
from functools import cache, partial, reduce

from clients import served
from harness import SPARSEXPERT, Bench, header, measure, mebibytes, row
from shapes import WORDS, random_model, random_rows

import sparsexpert
from sparsexpert import workflows
from sparsexpert.settings.base import flag

VERBS = [module.name for module in pkgutil.iter_modules(workflows.__path__)]


def _cases(work):
    """Yield a command, what grows, and a function from the factor to the command's arguments and options."""
    out, text, quick = work / "grown", random_rows(work, 400), {"no_eval": True, "overwrite": True}

    def model(factor=1):
        return random_model(work, "tiny", 2 * factor)

    @cache
    def expert(factor=1, seed=0, recipe="lora-then-prune"):
        folder, budget = work / f"expert-{factor}-{seed}-{recipe}", {"train_tokens": 512, "calib_tokens": 512}
        return sparsexpert.adapt(model(factor), text, folder, recipe=recipe, seed=seed, epochs=1, **budget, **quick).out

    @cache
    def packed(factor=1):
        return sparsexpert.export(expert(factor), work / f"packed-{factor}", overwrite=True).out

    @cache
    def filled(count, factor):
        shutil.rmtree(folder := work / f"store-{count}-{factor}", ignore_errors=True)
        for number in range(count):
            sparsexpert.domains.add(folder, f"d{number}", text, model=model(factor), calib_tokens=1024)
        return folder

    def store(count=1, factor=1):
        shutil.rmtree(work / "store-copy", ignore_errors=True)
        return shutil.copytree(filled(count, factor), work / "store-copy")

    def making(tokens=1, blocks=1, data=text, **more):
        return [model(blocks)], {"data": data, "out": out, "calib_tokens": 4096 * tokens, **more}

    def answers(factor):
        return {"data": random_rows(work, 100 * factor, pairs=True), "max_new_tokens": 8}

    yield "prune", "tokens", lambda n: making(tokens=n)
    yield "prune", "blocks", lambda n: making(blocks=n)
    yield "prune", "rows", lambda n: making(data=random_rows(work, 5000 * n))
    yield "adapt", "tokens", lambda n: making(train_tokens=4096 * n, **quick)
    yield "adapt", "blocks", lambda n: making(blocks=n, train_tokens=4096, **quick)
    yield "adapt", "tokens, to a size", lambda n: making(train_tokens=4096 * n, size="3bits", **quick)
    yield "compress", "tokens", lambda n: making(tokens=n, size="3bits")
    yield "compress", "blocks", lambda n: making(blocks=n, size="3bits")
    yield "compress", "blocks, to GGUF", lambda n: making(blocks=n, size="4bits", format="gguf")
    yield "compress", "blocks, for vLLM", lambda n: making(blocks=n, bits=4, format="compressed-tensors")
    yield "compress", "distilled tokens", lambda n: making(size="3bits", distill_tokens=4096 * n)
    yield "compare", "tokens", lambda n: making(tokens=n)
    yield "domains add", "tokens", lambda n: ([store(), "new"], {"data": text, "calib_tokens": 4096 * n})
    yield "domains add", "blocks", lambda n: ([store(1, n), "new"], {"data": text, "calib_tokens": 4096})
    yield "domains add", "domains", lambda n: ([store(n), "new"], {"data": text, "calib_tokens": 4096})
    yield "domains build", "blocks", lambda n: ([store(1, n)], {"out": out})
    yield "domains build", "domains", lambda n: ([store(n)], {"out": out})
    yield "domains build", "blocks, to a size", lambda n: ([store(1, n)], {"out": out, "size": "3bits"})
    yield "domains list", "domains", lambda n: ([store(n)], {})
    yield "domains remove", "domains", lambda n: ([store(n), "d0"], {})
    yield "domains study", "tokens", lambda n: making(n, 1, [text, random_rows(work, 400, seed=1)], method="copal")
    yield "data", "rows", lambda n: ([random_rows(work, 5000 * n)], {"model": model()})
    yield "eval", "tokens", lambda n: ([expert()], {"data": text, "eval_tokens": 8192 * n})
    yield "eval", "rows", lambda n: ([expert()], {"task": "generation", **answers(n)})
    yield "analyze", "blocks", lambda n: ([expert(n, s, "dense") for s in (0, 1)], {"out": out, "model": model(n)})
    yield "export", "blocks", lambda n: ([expert(n)], {"out": out})
    yield "export", "blocks, to GGUF", lambda n: ([expert(n)], {"out": out, "format": "gguf", "bits": 8})
    yield "export", "tokens, at 4 bits", lambda n: making(tokens=n, bits=4)
    yield "generate", "rows", lambda n: ([packed()], {"out": out / "answers.jsonl", **answers(n)})
    yield "chat", "turns", lambda n: ([packed()], {"max_new_tokens": 16, "typed": "Why not?\n" * 5 * n})
    yield "serve", "requests", lambda n: ([packed()], {"requests": 64 * n})
    yield "speed", "tokens", lambda n: ([packed()], {"prompt_tokens": 256 * n})
    yield "inspect", "blocks", lambda n: ([packed(n)], {})


def _from_python(command, arguments, options, typed):
    verb = reduce(getattr, command.replace("data", "preview").split(), sparsexpert)
    started = time.perf_counter()
    result = verb(*arguments, **options)
    for line in typed.splitlines():
        result.reply(line)
    return time.perf_counter() - started, mebibytes(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


def _serving(model, requests, in_python):
    """A server has no end, so these are its clients' time and its memory after them."""
    call = "import sparsexpert, sys; sparsexpert.serve(sys.argv[1], name='bench', port=int(sys.argv[2]))"
    line = (
        [sys.executable, "-c", call, model] if in_python else [*SPARSEXPERT, "serve", model, "--name=bench", "--port"]
    )
    return served(line, [" ".join(WORDS[first : first + 20]) for first in range(requests)], 32)[1:]


def _flags(options):
    for name, value in options.items():
        for one in value if isinstance(value, list) else [value]:
            yield flag(name) if one is True else f"{flag(name)}={one}"


def commands(verb, bench):
    """Python's times are without the imports: each call is made in a fresh fork of a process that has them."""
    forks = multiprocessing.get_context("forkserver")
    forks.set_forkserver_preload(["__main__", *(f"sparsexpert.workflows.{name}" for name in VERBS)])

    def run(command, case, factor, in_python):
        for folder in bench.work.glob("grown*"):
            shutil.rmtree(folder)
        arguments, options = case(factor)
        if command == "serve":
            return _serving(*arguments, **options, in_python=in_python)
        typed = options.pop("typed", "")
        if in_python:
            with forks.Pool(1) as pool:
                return pool.apply(_from_python, (command, arguments, options, typed))
        line = [*SPARSEXPERT, *command.split(), *arguments, *_flags(options)]
        cost = measure(line, bench.work / "growth.log", typed=typed)
        return cost["seconds"], cost["peak_mib"]

    header("Command", "Ten times the", "CLI, s", "Python, s", "CLI, peak MiB", "Python, peak MiB")
    for command, grows, case in (found for found in _cases(bench.work) if found[0].split()[0] == verb):
        cli, api = ([run(command, case, factor, in_python) for factor in (1, 10)] for in_python in (False, True))
        seconds = (f"{small[0]:.1f} → {large[0]:.1f}" for small, large in (cli, api))
        row(f"`{command}`", grows, *seconds, *(f"{small[1]:,} → {large[1]:,}" for small, large in (cli, api)))


if __name__ == "__main__":
    verbs = "prune adapt compress compare domains data eval analyze export generate chat serve speed inspect"
    Bench(__doc__, {verb: partial(commands, verb) for verb in verbs.split()}, needs_data=False).main()
