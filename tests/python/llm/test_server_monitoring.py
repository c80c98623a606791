"""What `/health` and `/metrics` say. The server runs in this process, so that a test can make things go wrong."""

import types

import pytest
from starlette.testclient import TestClient

import ferrule
from ferrule.llm._server import choice
from servers import loaded_or_skip, tiny_model


def lose_the_device(*_):
    raise ferrule.DeviceError("the device is gone")


def assert_health_follows(model, path, body, failing):
    with TestClient(ferrule.llm.asgi_app(model, "m"), raise_server_exceptions=False) as client:

        def statuses():
            return client.post(path, json=body).status_code, client.get("/health").status_code

        assert statuses() == (200, 200)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(*failing, lose_the_device)
            assert statuses() == (500, 503)
        assert statuses() == (200, 200)


def test_health_follows_the_device_of_a_language_model(tmp_path):
    model = ferrule.llm.load(tiny_model(tmp_path))
    assert_health_follows(model, "/v1/completions", {"prompt": "a", "max_tokens": 2}, (choice.Choice, "advance"))


def test_health_follows_the_device_of_an_embedder():
    model = loaded_or_skip(ferrule.Embedder, "Xenova/all-MiniLM-L6-v2")
    assert_health_follows(model, "/v1/embeddings", {"input": "a"}, (ferrule.Model, "run"))


def test_a_choice_that_ends_early_is_timed_to_its_own_last_token(tmp_path, monkeypatch):
    """On this clock each choice has all its tokens at one moment, which is long before the request ends."""
    advance, clock = choice.Choice.advance, types.SimpleNamespace()

    def advance_at_its_own_moment(self):
        clock.perf_counter = lambda: self.index + 1
        return advance(self)

    monkeypatch.setattr(choice, "time", clock)
    monkeypatch.setattr(choice.Choice, "advance", advance_at_its_own_moment)
    with TestClient(ferrule.llm.asgi_app(ferrule.llm.load(tiny_model(tmp_path)), "m")) as client:
        body = {"prompt": "a", "max_tokens": 5, "n": 3, "ignore_eos": True}
        assert client.post("/v1/completions", json=body).status_code == 200
        lines = client.get("/metrics").text.splitlines()
    assert "ferrule_time_per_output_token_seconds_count 3.0" in lines
    assert "ferrule_time_per_output_token_seconds_sum 0.0" in lines
