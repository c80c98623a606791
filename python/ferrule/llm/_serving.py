"""Serving a model of any of the three kinds."""

from __future__ import annotations

import os
from collections.abc import Awaitable, Callable
from typing import Any

from ferrule._errors import OptionError
from ferrule._extras import needing_extra
from ferrule._hub import open_files
from ferrule._sentences.models import Embedder, Reranker
from ferrule._sentences.recipe import read_json
from ferrule.llm._language_model import LanguageModel
from ferrule.llm._sampling import integer

MAX_REQUESTS = 1024
_ENCODER_ENDINGS = ("Model", "ForMaskedLM")


def sentence_model_kind(source: str | os.PathLike[str]) -> type[Embedder] | type[Reranker] | None:
    """None for a language model."""
    if not (found := open_files(source)):
        return None
    files = found[0]
    architectures = [str(name) for name in read_json(files, "config.json", {}).get("architectures") or ()]
    if read_json(files, "config_sentence_transformers.json", {}).get("model_type") == "CrossEncoder":
        return Reranker
    if any(name.endswith("ForSequenceClassification") for name in architectures):
        return Reranker
    is_encoder = any(name.endswith(_ENCODER_ENDINGS) and not name.endswith("LMHeadModel") for name in architectures)
    return Embedder if is_encoder or "modules.json" in files.paths else None


def check_settings(api_key: str | None, max_requests: int) -> None:
    is_word = isinstance(api_key, str) and api_key and all("!" <= each <= "~" for each in api_key)
    if api_key is not None and not is_word:
        raise OptionError("the API key must be one or more visible ASCII characters, without spaces")
    if integer("max_requests", max_requests, OptionError) < 1:
        raise OptionError(f"max_requests must be at least 1, not {max_requests}")


def asgi_app(
    model: LanguageModel | Embedder | Reranker,
    name: str,
    *,
    api_key: str | None = None,
    max_requests: int = MAX_REQUESTS,
) -> Callable[[Any, Any, Any], Awaitable[None]]:
    """What `ferrule-llm serve` runs, for another ASGI server such as Ray Serve. It needs the `serve` extra.

    Clients ask for the model by `name`. `max_requests` is how many may run or wait at once. A model has one
    application, on one event loop.
    """
    if not isinstance(model, LanguageModel | Embedder | Reranker):
        raise OptionError(f"the model must be a LanguageModel, an Embedder or a Reranker, not {type(model).__name__}")
    check_settings(api_key, max_requests)
    with needing_extra("serve"):
        from ferrule.llm._server.app import create_app
    return create_app(model, name, api_key, max_requests)
