"""/v1/embeddings in OpenAI's form, and /v1/rerank in that of Cohere and Jina."""

from __future__ import annotations

import asyncio
import base64
import json
from collections.abc import Callable
from typing import Any, Generic

import numpy as np
from numpy.typing import NDArray

from ferrule._errors import DeviceError, ModelError
from ferrule._sentences.models import Embedder, Reranker
from ferrule.llm._server import limits
from ferrule.llm._server.batches import Batches, Item, Rows
from ferrule.llm._server.exchange import Exchange, Handler
from ferrule.llm._server.fields import Fields
from ferrule.llm._server.metrics import Metrics


def _check_texts(fields: Fields, name: str, texts: list[Any]) -> None:
    """Before they join a batch, which one bad text would spoil for all."""
    fields.check_length(name, texts, 1, limits.TEXTS)
    if not all(isinstance(text, str) for text in texts):
        fields.refuse(name, "must hold only strings")
    try:
        "".join(texts).encode()
    except UnicodeError:
        fields.refuse(name, "is not valid Unicode: it holds half of a surrogate pair")


class _SentenceRoutes(Generic[Item]):
    body_bytes = limits.SENTENCE_BODY_BYTES
    has_failed = False
    handlers: dict[str, Handler]

    def __init__(self, run: Callable[[list[Item]], Rows], name: str, metrics: Metrics) -> None:
        self._name, self._tokens = name, metrics.prompt_tokens
        runs = metrics.counter("batches", "Runs of the model, each with the texts of one request or more")

        def counted(items: list[Item]) -> Rows:
            runs.inc()
            return run(items)

        self._batches = Batches(counted)

    async def _run(self, items: list[Item]) -> tuple[NDArray[Any], dict[str, int]]:
        try:
            results, lengths = await self._batches.run(items)
        except DeviceError:
            self.has_failed = True
            raise
        self.has_failed = False
        self._tokens.inc(count := int(lengths.sum()))
        return results, {"prompt_tokens": count, "total_tokens": count}


class EmbeddingRoutes(_SentenceRoutes[str]):
    def __init__(self, model: Embedder, name: str, metrics: Metrics) -> None:
        super().__init__(model._encode_counting, name, metrics)
        self._width = model.width
        self.handlers = {"/v1/embeddings": self._embed}

    async def _embed(self, exchange: Exchange) -> None:
        fields = Fields.of_request(exchange.body, self._name)
        given = fields.take("input", str, list)
        _check_texts(fields, "input", texts := [given] if isinstance(given, str) else given)
        is_base64 = fields.take_choice("encoding_format", "float", "base64") == "base64"
        fields.take_choice("dimensions", self._width)
        fields.finish()
        vectors, usage = await self._run(texts)

        def entry(index: int) -> str:
            vector = vectors[index].astype("<f4")
            embedding = base64.b64encode(vector.tobytes()).decode() if is_base64 else vector.tolist()
            return json.dumps({"object": "embedding", "index": index, "embedding": embedding})

        # One call of json.dumps for all would hold the GIL for up to a second.
        data = await asyncio.to_thread(",".join, map(entry, range(len(texts))))
        head = json.dumps({"object": "list", "model": self._name, "usage": usage})
        await exchange.send_encoded(f'{head[:-1]}, "data": [{data}]}}')


class RerankRoutes(_SentenceRoutes[tuple[str, str]]):
    def __init__(self, model: Reranker, name: str, metrics: Metrics) -> None:
        if (scores := model.score("", [""])).ndim > 1:
            raise ModelError(f"{name} gives {scores.shape[1]} scores for each text, and /v1/rerank needs one")
        super().__init__(model._score_counting, name, metrics)
        self.handlers = {"/v1/rerank": self._rerank}

    async def _rerank(self, exchange: Exchange) -> None:
        fields = Fields.of_request(exchange.body, self._name)
        query = fields.take("query", str)
        documents = fields.take("documents", list)
        texts: list[Any] = [each.get("text") if isinstance(each, dict) else each for each in documents]
        _check_texts(fields, "query", [query])
        _check_texts(fields, "documents", texts)
        # The query is tokenized again with each document.
        if len(query) * len(texts) > self.body_bytes:
            fields.refuse("query", f"is too long: its length times the documents may be at most {self.body_bytes}")
        count = fields.take_count("top_n", 1, limits.TEXTS, default=len(texts))
        has_documents = fields.take("return_documents", bool, default=False)
        fields.finish()
        scores, usage = await self._run([(query, text) for text in texts])
        results = [
            {"index": index, "relevance_score": float(scores[index])}
            | ({"document": {"text": texts[index]}} if has_documents else {})
            for index in np.argsort(-scores, kind="stable")[:count].tolist()
        ]
        await exchange.send_json({"model": self._name, "results": results, "usage": usage})
