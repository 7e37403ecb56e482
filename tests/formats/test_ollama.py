"""What the real Ollama and llama-server make of an expert's prompt format."""

import json
import os
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress

import pytest
import tiny

import sparsexpert

SYSTEM = 'Say "{{ yes }}" \\ {% no %},\nbriefly.'
TURNS = [{"role": role, "content": text} for role, text in zip(("user", "assistant", "user"), "abc", strict=True)]


def chatml(system, *texts):
    turns = zip(("system", "user", "assistant", "user"), (system, *texts), strict=False)
    return "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in turns) + "<|im_start|>assistant\n"


def post(address, path, **body):
    request = urllib.request.Request(f"http://{address}{path}", json.dumps(body).encode() if body else None)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as response:
        return json.load(response)


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


@contextmanager
def running(command, address, ready, environment=None):
    if not shutil.which(command[0]) and not os.environ.get("CI"):
        pytest.skip(f"needs {command[0]} on the PATH")
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            for _ in range(600):
                with suppress(OSError):
                    post(address, ready)
                    break
                time.sleep(0.1)
            yield
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def expert(tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("gguf"), [{"q": text[:20], "a": "yes"} for text in tiny.documents()]
    base = tiny.save(folder / "base", template=tiny.CHATML, hidden_size=64, intermediate_size=64)
    options = {"system": SYSTEM, "template": 'Q: "{q}"', "completion_column": "a", "no_eval": True, "epochs": 1}
    return sparsexpert.adapt(
        base, rows, folder / "expert", size="8bits", format="gguf", distill_tokens=0, **options
    ).out


def test_llama_server_prompts_as_the_expert_was_trained(expert):
    address = free_address()
    command = ["llama-server", "-m", expert / "model.gguf", "--host", "127.0.0.1", "--port", address.split(":")[1]]
    with running([*command, "--offline"], address, "/health"):
        assert post(address, "/apply-template", messages=TURNS)["prompt"] == chatml(SYSTEM, 'Q: "a"', "b", 'Q: "c"')
        own = [{"role": "system", "content": "s"}, TURNS[0]]
        assert post(address, "/apply-template", messages=own)["prompt"] == chatml("s", 'Q: "a"')


def test_ollama_does_so_too(expert, tmp_path):
    address = free_address()
    environment = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "OLLAMA_HOST": address, "OLLAMA_NO_CLOUD": "1"}
    with running(["ollama", "serve"], address, "/api/version", environment):
        subprocess.run(["ollama", "create", "expert", "-f", "Modelfile"], cwd=expert, env=environment, check=True)
        ask = {"model": "expert", "stream": False, "options": {"num_predict": 2, "temperature": 0}}
        rendered = post(address, "/api/chat", **ask, messages=TURNS, _debug_render_only=True)["_debug_info"]
        assert rendered["rendered_template"] == chatml(SYSTEM, 'Q: "a"', "b", 'Q: "c"')
        answer = post(address, "/api/chat", **ask, messages=TURNS[:1])
        assert answer["prompt_eval_count"] == len(tiny.tokenizer()(chatml(SYSTEM, 'Q: "a"')).input_ids)
