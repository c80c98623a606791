"""The server's key, limits, disconnects and shutdown, with a tiny random model."""

import http.client
import json
import subprocess
import sys

import pytest

from servers import BENCH, COMMAND, KEY, QUESTION, TOOLS, serving, tiny_model, wait_until

pytestmark = pytest.mark.unsanitized
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
MOST_REQUESTS = 128
# With one sequence at a time, this is 65,000 steps.
LONG = {"prompt": "a", "max_tokens": 510, "n": MOST_REQUESTS, "ignore_eos": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    with serving(
        model, tmp_path_factory.mktemp("server"), "--sequences", 1, "--max-requests", MOST_REQUESTS
    ) as running:
        yield running


def sent(server, body, declared_length=None):
    connection = http.client.HTTPConnection(*server.address)
    headers = {"Authorization": f"Bearer {KEY}", "Content-Length": declared_length or len(body)}
    connection.request("POST", COMPLETIONS, body, headers)
    return connection


def schema_of(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}}


def test_the_key_guards_every_route_but_health(server):
    assert server.ask("/health", key=None)[0] == 200
    for path, body in (CHAT, {}), (COMPLETIONS, {}), ("/v1/models", None), ("/metrics", None), ("/health/x", None):
        assert [server.ask(path, body, key)[0] for key in (None, "wrong", KEY[:-1], "é")] == [401] * 4


REFUSED = [
    (b"{", "not JSON"),
    (b'{"top_p": NaN}', "not JSON"),
    (b"[" * 100 + b"]" * 100, "nested more than 64"),
    (b"[" * 100_000, "nested more than 64"),
    (b"[]", "must be an object"),
    ({"messages": []}, "from 1 to 2048"),
    ({"messages": [{"role": "king", "content": "a"}]}, "messages[0].role"),
    ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content[0].type"),
    ({"messages": [{"role": "user", "content": "\ud800"}]}, "not valid Unicode"),
    ({"messages": [{"role": "user", "content": "private " * 2000}]}, "the context holds 512"),
    ({"temperature": "hot"}, "temperature must be a number"),
    ({"temperature": -1}, "temperature"),
    ({"top_k": 10**30}, "top_k must be an integer"),
    ({"max_tokens": 0}, "max_tokens"),
    ({"n": 129}, "from 1 to 128"),
    ({"stop": [""]}, "stop"),
    ({"stop": ["a"] * 17}, "stop"),
    ({"logit_bias": {"a": 1}}, "logit_bias"),
    ({"logit_bias": {"9999": 1}}, "9999"),
    ({"top_logprobs": 2}, "needs logprobs"),
    ({"prediction": {}}, "prediction is not supported"),
    ({"store": True}, "store can only be false"),
    ({"reasoning_effort": "low"}, "not used by this model"),
    ({"tools": TOOLS}, "no place for tools"),
    ({"tool_choice": "required"}, "tool_choice"),
    ({"chat_template_kwargs": {"messages": []}}, "cannot be given"),
    (schema_of({"type": "nothing"}), "cannot be used"),
    (schema_of({"const": "\ud800"}), "schema"),
    (schema_of({"description": "a" * 70_000}), "larger than the limit"),
    (schema_of({}) | {"stop": "}"}, "cannot have stop strings"),
]


def test_bad_requests_are_named_and_not_logged(server):
    for body, message in REFUSED:
        status, text = server.ask(CHAT, body if isinstance(body, bytes) else {"messages": QUESTION} | body)
        assert (status, message in json.loads(text)["error"]["message"]) == (400, True), (message, text)
    for prompt in [], [[]], [1.5], [9999], 3:
        assert server.ask(COMPLETIONS, {"prompt": prompt})[0] == 400
    assert server.ask(CHAT, {"messages": QUESTION, "model": "other"})[0] == 404
    assert server.ask(CHAT)[0] == 405
    assert sent(server, b"{", declared_length=2 << 20).getresponse().status == 413
    assert server.ask(CHAT, {"messages": QUESTION, "max_tokens": 2, "user": "me", "stop": None})[0] == 200
    assert not server.log.read_text()


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_full_queue_refuses_and_a_disconnect_empties_it(server, is_streamed):
    wait_until(lambda: not server.metric("open_requests"))
    before = server.metric("generated_tokens_total")
    connection = sent(server, json.dumps(LONG | {"stream": is_streamed}))
    wait_until(lambda: server.metric("waiting_sequences"))
    assert server.ask(COMPLETIONS, {"prompt": "a"})[0] == 429
    connection.close()
    held = "open_requests", "running_sequences", "waiting_sequences", "used_cache_pages"
    wait_until(lambda: not any(map(server.metric, held)))
    assert server.metric("generated_tokens_total") - before < LONG["max_tokens"] * LONG["n"]
    assert server.ask(COMPLETIONS, {"prompt": "a"})[0] == 200


def test_sigterm_lets_a_request_finish_and_token_ids_need_no_tokenizer(tmp_path):
    (model := tmp_path / "model").mkdir()
    (tiny_model(model) / "tokenizer.json").unlink()
    with serving(model, tmp_path, "--sequences", 1) as server:
        assert "no tokenizer" in server.ask(CHAT, {"messages": QUESTION})[1]
        assert "return_token_ids" in server.ask(COMPLETIONS, {"prompt": [1]})[1]
        request = LONG | {"prompt": [1], "n": 8, "stream": True, "return_token_ids": True}
        response = sent(server, json.dumps(request)).getresponse()
        server.process.terminate()
        *events, done = response.read().decode().removesuffix("\n\n").split("\n\n")
        assert done == "data: [DONE]"
        counts = [len(json.loads(event.removeprefix("data: "))["choices"][0]["token_ids"]) for event in events]
        assert sum(counts) == 8 * LONG["max_tokens"]
        assert server.process.wait() == 0


def test_bad_flags_are_refused_before_loading(server):
    for flags, message in (["--port", str(server.address[1])], "cannot listen"), (["--api-key", ""], "API key"):
        result = subprocess.run([*COMMAND, "serve", "absent", *flags], capture_output=True, text=True, check=False)
        assert (result.returncode, message in result.stderr) == (2, True)


@pytest.mark.parametrize("script", ["serving_load", "serving_throughput"])
def test_the_benchmarks_check_their_own_results(script, model):
    flags = {
        "serving_load": ["--requests", "200", "--clients", "20"],
        "serving_throughput": [model, "--concurrency", "4"],
    }
    command = [sys.executable, BENCH / f"{script}.py", *flags[script]]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
