"""`serve` under eight clients that also cancel, overflow the queue and send too much. Its memory must stay flat.

Usage: soak.py MODEL [MINUTES]
"""

import http.client
import json
import random
import re
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
from harness import SPARSEXPERT, header, row

KINDS = {
    "whole": {},
    "streamed": {"stream": True},
    "left while streaming": {"stream": True, "max_tokens": 200},
    "left at once": {"max_tokens": 200},
    "too many answers": {"n": 8},
    "long prompt": {"prompt": "a b " * 20000},
    "large body": {"user": "a" * 2**21},
}


def ask(port, kind, chance):
    body = {"model": "soak", "prompt": "the dose " * chance.randint(1, 30), "max_tokens": chance.randint(1, 20)}
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
    try:
        connection.request("POST", "/v1/completions", json.dumps(body | KINDS[kind]))
        if kind == "left at once":
            return "sent"
        response = connection.getresponse()
        content = response.readline() if kind == "left while streaming" else response.read()
        unfinished = kind == "streamed" and response.status == 200 and not content.endswith(b"[DONE]\n\n")
        return "UNFINISHED" if unfinished else response.status
    except (OSError, http.client.HTTPException) as error:
        return f"UNANSWERED ({type(error).__name__})"
    finally:
        connection.close()


def client(port, seed, until):
    chance, counts = random.Random(seed), Counter()
    while time.monotonic() < until:
        kind = chance.choice(list(KINDS))
        counts[kind, ask(port, kind, chance)] += 1
        time.sleep(chance.expovariate(2))
    return counts


def main(model, minutes=10):
    command = [*SPARSEXPERT, "serve", model, "--port=0", "--name=soak", "--batch-size=4", "--max-queue=8"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server, ThreadPoolExecutor(8) as pool:
        try:
            port = int(next(filter(None, (re.search(r":(\d+)/v1", line) for line in server.stderr)))[1])
            seconds, memory = 60 * float(minutes), []
            clients = [pool.submit(client, port, seed, time.monotonic() + seconds) for seed in range(8)]
            for _ in range(10):
                time.sleep(seconds / 10)
                memory.append(psutil.Process(server.pid).memory_info().rss // 2**20)
            counts = sum((one.result() for one in clients), Counter())
        finally:
            server.terminate()
        print(f"Resident MiB after each tenth: {memory}. The server logged: {server.stderr.read() or 'nothing'}")
    header("Request", "Status", "Count")
    for key in sorted(counts, key=str):
        row(*key, counts[key])


if __name__ == "__main__":
    main(*sys.argv[1:])
