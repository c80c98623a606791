"""Errors in OpenAI's form."""

from __future__ import annotations

import json
import logging
import traceback

from starlette.responses import Response

from ferrule._errors import Error, InputError, ModelError, OptionError

_log = logging.getLogger("ferrule.server")


class HttpError(Exception):
    def __init__(self, status: int, message: str, *, parameter: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self._parameter, self._code = status, parameter, code

    def as_json(self) -> str:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return json.dumps({"error": {"message": str(self), "type": kind, "param": self._parameter, "code": self._code}})

    def response(self) -> Response:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(self.status)
        return Response(self.as_json(), self.status, headers, "application/json")


def as_http_error(error: Exception) -> HttpError:
    if isinstance(error, HttpError):
        return error
    # A model's template or tokenizer fails only for some requests, and raises ModelError.
    if isinstance(error, InputError | OptionError | ModelError):
        return HttpError(400, str(error))
    return server_fault(error)


def server_fault(error: Exception) -> HttpError:
    # Another library's message could quote a prompt, so only the place is logged.
    cause = f"{type(error).__name__}: {error}" if isinstance(error, Error) else type(error).__name__
    _log.error("a request failed with %s\n%s", cause, "".join(traceback.format_tb(error.__traceback__)))
    return HttpError(500, f"the server failed with {cause}")
