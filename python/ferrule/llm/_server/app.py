"""The routes of one model, behind its key."""

from __future__ import annotations

import hashlib
import hmac
import time

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from ferrule._sentences.models import Embedder, Reranker
from ferrule.llm._language_model import LanguageModel
from ferrule.llm._server.errors import HttpError
from ferrule.llm._server.exchange import Admission, Endpoint
from ferrule.llm._server.metrics import Metrics
from ferrule.llm._server.sentence_routes import EmbeddingRoutes, RerankRoutes
from ferrule.llm._server.text_routes import TextRoutes


def _digest(key: str) -> bytes:
    """Digests have one length, so comparing them does not even tell the key's."""
    return hashlib.sha256(key.encode()).digest()


class _KeyCheck:
    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app, self._digest = app, _digest(key)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["path"].removeprefix(scope.get("root_path", "")) != "/health":
            scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
            if not hmac.compare_digest(_digest(key.strip()), self._digest) or scheme.lower() != "bearer":
                message = "the API key is wrong or missing. Send it as 'Authorization: Bearer KEY'"
                return await HttpError(401, message, code="invalid_api_key").response()(scope, receive, send)
        return await self._app(scope, receive, send)


def _routes_of(
    model: LanguageModel | Embedder | Reranker, name: str, metrics: Metrics
) -> TextRoutes | EmbeddingRoutes | RerankRoutes:
    if isinstance(model, LanguageModel):
        return TextRoutes(model, name, metrics)
    return EmbeddingRoutes(model, name, metrics) if isinstance(model, Embedder) else RerankRoutes(model, name, metrics)


def create_app(model: LanguageModel | Embedder | Reranker, name: str, key: str | None, max_requests: int) -> Starlette:
    metrics, admission = Metrics(), Admission(max_requests)
    metrics.open_requests.set_function(lambda: admission.count)
    served = _routes_of(model, name, metrics)
    described = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "ferrule"}
    if isinstance(model, LanguageModel):
        described["max_model_len"] = model.context

    async def health(_: Request) -> Response:
        return (
            HttpError(503, "the device has failed").response() if served.has_failed else JSONResponse({"status": "ok"})
        )

    async def models(_: Request) -> Response:
        return JSONResponse({"object": "list", "data": [described]})

    async def one_model(request: Request) -> Response:
        if request.path_params["name"] == name:
            return JSONResponse(described)
        return HttpError(404, f"this server has only the model '{name}'", code="model_not_found").response()

    async def prometheus(_: Request) -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def no_route(_: Request, error: Exception) -> Response:
        routes = f"POST {' and '.join(served.handlers)}, and GET /v1/models, /health and /metrics"
        return HttpError(getattr(error, "status_code", 404), f"with this model, the routes are {routes}").response()

    posts = [
        Route(path, Endpoint(path, handler, served.body_bytes, admission, metrics), methods=["POST"])
        for path, handler in served.handlers.items()
    ]
    gets = {"/v1/models": models, "/v1/models/{name:path}": one_model, "/health": health, "/metrics": prometheus}
    return Starlette(
        routes=[*posts, *(Route(path, handler) for path, handler in gets.items())],
        middleware=[Middleware(_KeyCheck, key)] if key is not None else [],
        exception_handlers={HTTPException: no_route},
    )
