"""The life of one POST: its place in the queue, its body, its answer, and its end if the client leaves."""

from __future__ import annotations

import asyncio
import json
import time
from collections.abc import Awaitable, Callable

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ferrule.llm._server import limits
from ferrule.llm._server.errors import HttpError, as_http_error
from ferrule.llm._server.metrics import Metrics

# nginx's status for a request whose client has left. It appears only in the metrics.
_CLIENT_LEFT = 499
_EVENT_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


class Admission:
    """Counts the requests that run or wait."""

    def __init__(self, most: int) -> None:
        self._most = most
        self.count = 0

    def enter(self, count: int) -> None:
        if self.count + count > self._most:
            message = f"the server takes at most {self._most} requests or choices at once, and this would be more"
            raise HttpError(429, message, code="rate_limit_exceeded")
        self.count += count


class Exchange:
    def __init__(self, scope: Scope, receive: Receive, send: Send, admission: Admission) -> None:
        self._scope, self._receive, self._send, self._admission = scope, receive, send, admission
        self._places = 0
        self._is_streaming = False
        self.arrival = time.perf_counter()
        self.body = b""

    def hold_places(self, count: int) -> None:
        """So many in all, from now on."""
        self._admission.enter(count - self._places)
        self._places = count

    async def read_body(self, most_bytes: int) -> None:
        request, body = Request(self._scope, self._receive), bytearray()
        too_large = HttpError(413, f"the body is larger than the limit of {most_bytes} bytes")
        if int(request.headers.get("content-length", 0)) > most_bytes:
            raise too_large
        try:
            async with asyncio.timeout(limits.BODY_SECONDS):
                async for chunk in request.stream():
                    body += chunk
                    if len(body) > most_bytes:
                        raise too_large
        except TimeoutError:
            raise HttpError(408, f"the body did not arrive within {limits.BODY_SECONDS} seconds") from None
        self.body = bytes(body)

    async def while_connected(self, work: Awaitable[None]) -> None:
        """Cancels the work as soon as the client leaves, and then raises ClientDisconnect."""
        # After the body, the only message that can come is the disconnect.
        task, departure = asyncio.ensure_future(work), asyncio.ensure_future(self._receive())
        departure.add_done_callback(lambda _: task.cancel())
        try:
            await task
        except asyncio.CancelledError:
            if departure.done():
                raise ClientDisconnect from None
            raise
        finally:
            departure.cancel()

    async def send_json(self, value: object) -> None:
        await self.send_encoded(json.dumps(value, separators=(",", ":")))

    async def send_encoded(self, text: str) -> None:
        await Response(text, media_type="application/json")(self._scope, self._receive, self._send)

    async def start_events(self) -> None:
        self._is_streaming = True
        await self._send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})

    def send_events(self, events: str, is_last: bool = False) -> Awaitable[None]:
        return self._send({"type": "http.response.body", "body": events.encode(), "more_body": not is_last})

    async def send_error(self, error: HttpError) -> None:
        if self._is_streaming:
            await self.send_events(f"data: {error.as_json()}\n\n", is_last=True)
        else:
            await error.response()(self._scope, self._receive, self._send)


Handler = Callable[[Exchange], Awaitable[None]]


class Endpoint:
    """An ASGI application. Starlette's own responses notice a disconnect only while they stream."""

    def __init__(self, route: str, handler: Handler, body_bytes: int, admission: Admission, metrics: Metrics) -> None:
        self._route, self._handler, self._body_bytes = route, handler, body_bytes
        self._admission, self._metrics = admission, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange, status = Exchange(scope, receive, send, self._admission), 200
        try:
            exchange.hold_places(1)
            await exchange.read_body(self._body_bytes)
            await exchange.while_connected(self._handler(exchange))
        except ClientDisconnect:
            status = _CLIENT_LEFT
        except Exception as error:
            refusal = as_http_error(error)
            status = refusal.status
            await exchange.send_error(refusal)
        finally:
            exchange.hold_places(0)
        self._metrics.count_request(self._route, status, time.perf_counter() - exchange.arrival)
