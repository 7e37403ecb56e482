import http.client
import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import openai
import pytest
import tiny
import torch
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

import sparsexpert
from sparsexpert import SparsexpertError
from sparsexpert.runtime.decoder import Decoder
from sparsexpert.settings.commands import ServeSettings
from sparsexpert.workflows.serve import open_server

ASK = {"model": "expert", "messages": [{"role": "user", "content": "the dose"}], "max_tokens": 12}
CHAT = "/v1/chat/completions"


@contextmanager
def serving(model, **options):
    with open_server(model, None, ServeSettings(port=0, dtype="float32", **options)) as (server, run, url):
        (thread := threading.Thread(target=run)).start()
        try:
            key = options.get("api_key", "none")
            with openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, timeout=60) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


def sent(client, body=ASK, path=CHAT, method="POST", **headers):
    connection = http.client.HTTPConnection("127.0.0.1", client.base_url.port, timeout=60)
    connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers)
    return connection


def call(*arguments, **named):
    response = sent(*arguments, **named).getresponse()
    return response.status, json.loads(response.read())


@pytest.fixture(scope="module")
def expert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    base, options = tiny.save(folder / "base", template=tiny.CHATML), {"method": "magnitude", "dtype": "bfloat16"}
    sparsexpert.prune(base, [{"prompt": "a", "completion": "b"}], folder / "sparse", system="Be brief.", **options)
    return sparsexpert.export(folder / "sparse", folder / "expert").out


@pytest.fixture(scope="module")
def client(expert):
    with serving(expert) as client:
        yield client


@pytest.fixture
def slow(monkeypatch):
    """Each decoding step takes a while. Yields the size of each step's batch."""
    sizes, verify = [], Decoder.verify

    def slowly(self, contexts, drafts):
        time.sleep(0.02)
        sizes.append(len(contexts))
        return verify(self, contexts, drafts)

    monkeypatch.setattr(Decoder, "verify", slowly)
    return sizes


def test_answers_are_those_of_generate_under_the_experts_format(client, expert):
    options = {"max_new_tokens": 12, "dtype": "float32"}
    expected = sparsexpert.generate(expert, "the dose", **options)
    found = ChatCompletion.model_validate(call(client, ASK | {"temperature": 0})[1])
    assert (found.choices[0].message.content, found.usage.completion_tokens) == (expected.text, expected.tokens)
    assert expected.text != sparsexpert.generate(expert, "the dose", system="", **options).text
    drawn = client.chat.completions.create(**ASK, seed=3, top_p=0.8, frequency_penalty=0, stop=None).choices[0]
    assert (
        drawn.message.content
        == sparsexpert.generate(expert, "the dose", temperature=1, top_p=0.8, seed=3, **options).text
    )
    ask = {"model": "expert", "max_tokens": 12, "temperature": 0}
    assert client.completions.create(**ask, prompt="the dose").choices[0].text == expected.text
    raw, ids = (
        sparsexpert.generate(expert, "the dose", raw=True, **options).text,
        tiny.tokenizer()("the dose").input_ids,
    )
    assert client.completions.create(**ask, prompt="the dose", extra_body={"raw": True}).choices[0].text == raw
    both = client.completions.create(**ask, prompt=[ids, [7]], n=2)
    assert [choice.text == raw for choice in both.choices] == [True, True, False, False]
    assert both.usage.prompt_tokens == len(ids) + 1
    assert [model.id for model in client.models.list()] == [client.models.retrieve("expert").id] == ["expert"]


def test_a_stream_adds_up_to_the_whole_answer_and_ends_before_a_stop_string(client):
    ask = ASK | {"seed": 1, "max_tokens": 40}
    whole = client.chat.completions.create(**ask).choices[0].message.content
    stop = next(whole[n : n + 3] for n in range(5, 30) if "\ufffd" not in whole[n : n + 3])
    *chunks, last = client.chat.completions.create(
        **ask, stop=stop, stream=True, stream_options={"include_usage": True}
    )
    choices = [ChatCompletionChunk.model_validate(chunk.to_dict()).choices[0] for chunk in chunks]
    assert "".join(choice.delta.content for choice in choices) == whole[: whole.index(stop)]
    assert [choice.finish_reason for choice in choices] == [None] * (len(choices) - 1) + ["stop"]
    assert (choices[0].delta.role, last.choices, last.usage.completion_tokens) == ("assistant", [], len(chunks))


def test_log_probabilities_are_the_models(client, expert):
    ask = {"model": "expert", "prompt": [9, 10, 11], "max_tokens": 1, "temperature": 0, "logprobs": 0}
    found = Completion.model_validate(call(client, ask, "/v1/completions")[1]).choices[0]
    top = sparsexpert.load(expert, dtype="float32")(torch.tensor([[9, 10, 11]])).logits[0, -1].log_softmax(0).max()
    assert found.logprobs.token_logprobs == [pytest.approx(float(top), abs=1e-4)] and found.logprobs.tokens == [
        found.text
    ]
    chat = ChatCompletion.model_validate(call(client, ASK | {"temperature": 0, "logprobs": True, "top_logprobs": 3})[1])
    assert len(tokens := chat.choices[0].logprobs.content) == 12
    assert all(t.logprob == t.top_logprobs[0].logprob > t.top_logprobs[2].logprob for t in tokens)


def test_eight_clients_at_once_get_what_each_gets_alone(client, slow):
    def ask(number):
        messages = [{"role": "user", "content": [{"type": "text", "text": tiny.documents()[number]}]}]
        return client.chat.completions.create(**ASK | {"messages": messages}, seed=number).choices[0].message.content

    alone = list(map(ask, range(8)))
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, range(8))) == alone and len(set(alone)) == 8
    assert max(slow) > 2


@pytest.mark.parametrize(
    ("body", "status", "code"),
    [
        (ASK | {"frequency_penalty": 0.5}, 400, "unsupported_parameter"),
        (ASK | {"tools": [{"type": "function"}]}, 400, "unsupported_parameter"),
        (ASK | {"top_k": 5}, 400, "unsupported_parameter"),
        (ASK | {"temperature": "hot"}, 400, "invalid_value"),
        (ASK | {"top_logprobs": 2}, 400, "invalid_value"),
        (ASK | {"stop": ""}, 400, "invalid_value"),
        (ASK | {"n": 100}, 400, "invalid_value"),
        (ASK | {"messages": [{"role": "assistant", "content": "a"}]}, 400, "invalid_value"),
        (ASK | {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "invalid_value"),
        (ASK | {"messages": [{"role": "user", "content": "\ud800"}]}, 400, None),
        (ASK | {"max_tokens": 1024}, 400, "context_length_exceeded"),
        (ASK | {"model": "another"}, 404, "model_not_found"),
        (ASK | {"user": "a" * 2**20}, 413, "request_too_large"),
        ([b" " * 2**19] * 3, 413, "request_too_large"),
        (b"[" * 10000, 400, None),
        (b"[]", 400, "invalid_value"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_what_cannot_be_honoured_is_refused_in_openais_shape(client, body, status, code):
    found, content = call(client, body)
    assert (found, content["error"]["code"]) == (status, code)
    assert content["error"].keys() == {"message", "type", "param", "code"}


def test_only_this_machine_or_a_key_gets_in(client, base, monkeypatch):
    assert call(client, Host="example.test")[0] == call(client, Origin="http://example.test")[0] == 403
    assert call(client, Host=f"localhost:{client.base_url.port}")[0] == 200
    assert (call(client, None, "/docs", "GET")[0], call(client, None, CHAT, "GET")[0]) == (404, 405)
    with pytest.raises(SparsexpertError, match="another --port"):
        sparsexpert.serve(base, port=client.base_url.port)
    with serving(base, api_key="secret", name="expert") as guarded:
        assert call(guarded)[0] == call(guarded, Authorization="Bearer wrong")[0] == 401
        assert call(guarded, None, "/health", "GET") == (200, {"status": "ok"})
        assert guarded.chat.completions.create(**ASK, seed=0).usage.completion_tokens
        with pytest.raises(openai.BadRequestError, match="no chat template"):
            guarded.chat.completions.create(**ASK | {"messages": ASK["messages"] * 2})
        with pytest.raises(openai.BadRequestError, match="token ids below 320"):
            guarded.completions.create(model="expert", prompt=[320])
    monkeypatch.delenv("SPARSEXPERT_API_KEY", raising=False)
    monkeypatch.delattr(socket, "create_server")  # it is refused before anything listens
    with pytest.raises(SparsexpertError, match="--api-key"):
        sparsexpert.serve(base, host="0.0.0.0")


def until(client, status):
    deadline = time.monotonic() + 10
    while (found := call(client, ASK | {"n": 2, "max_tokens": 1})[0]) != status and time.monotonic() < deadline:
        time.sleep(0.01)
    return found == status


def test_a_full_queue_refuses_and_a_client_that_leaves_frees_its_place(expert, slow, monkeypatch, capfd):
    monkeypatch.setattr("sparsexpert.server.service.stop_tokens", lambda *_: [])
    with serving(expert, batch_size=1, max_queue=1) as client:
        for stream in (True, False):
            slow.clear()
            connection = sent(client, ASK | {"max_tokens": 900, "temperature": 2, "stream": stream})
            while 1 not in slow:
                time.sleep(0.01)
            assert call(client, ASK | {"n": 2})[0] == 429
            connection.close()
            assert until(client, 200) and len(slow) < 450
        with monkeypatch.context() as patch:
            patch.setattr(Decoder, "prefill", lambda *_: [].pop("the dose"))
            with pytest.raises(openai.InternalServerError, match="TypeError"):
                client.chat.completions.create(**ASK)
            with pytest.raises(openai.APIError, match="TypeError"):
                list(client.chat.completions.create(**ASK, stream=True))
        assert until(client, 200)
    assert "dose" not in "".join(capfd.readouterr())
