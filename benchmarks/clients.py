"""Several clients at once against a server that speaks OpenAI's protocol."""

import json
import socket
import subprocess
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

import psutil

CLIENTS = 8


class Served(NamedTuple):
    """What the clients got together, with the time of their prompts included, and the server's memory at the end."""

    tokens: int
    seconds: float
    resident_mib: int


def served(command, prompts, tokens=128):
    """Start a command whose last argument is its port, and ask its model "bench" to continue each prompt."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def ask(prompt, tokens=tokens):
        body = json.dumps({"model": "bench", "prompt": prompt, "max_tokens": tokens, "temperature": 1, "seed": 0})
        request = urllib.request.Request(
            f"http://127.0.0.1:{port}/v1/completions", body.encode(), {"Content-Type": "application/json"}
        )
        return json.load(urllib.request.urlopen(request))["usage"]["completion_tokens"]

    with subprocess.Popen(list(map(str, [*command, port])), stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with suppress(OSError):
                    ask("The", 2)
                    break
                time.sleep(0.2)
            started = time.perf_counter()
            with ThreadPoolExecutor(CLIENTS) as pool:
                count = sum(pool.map(ask, prompts))
            return Served(count, time.perf_counter() - started, psutil.Process(server.pid).memory_info().rss >> 20)
        finally:
            server.terminate()
