"""Runs an application on uvicorn."""

from __future__ import annotations

import gc
import ipaddress
import resource
import signal
import socket

import uvicorn
from starlette.types import ASGIApp

from ferrule._errors import OptionError
from ferrule.llm._server import limits

_BACKLOG = 4096
# Longer than clients and proxies keep an idle connection, so that none sends on one that is being closed.
_KEEP_ALIVE_SECONDS = 75


class Listener:
    def __init__(self, host: str, port: int) -> None:
        """Takes the address at once, so that a wrong one is known before a model is loaded."""
        if port not in range(2**16):
            raise OptionError(f"--port must be from 0 to 65535, not {port}")
        try:
            family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            self._socket = socket.socket(family, kind, protocol)
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * limits.STALLED_SECONDS)
            self._socket.bind(address)
            self._socket.listen(_BACKLOG)
        except (OSError, UnicodeError) as error:
            raise OptionError(f"cannot listen on {host}, port {port}: {error}") from None
        bound, port = self._socket.getsockname()[:2]
        self.url = f"http://[{bound}]:{port}" if family == socket.AF_INET6 else f"http://{bound}:{port}"
        self.is_loopback = ipaddress.ip_address(bound).is_loopback

    def serve(self, app: ASGIApp) -> None:
        """Until SIGTERM or SIGINT, and then until the running requests have finished."""
        # Each client is a file, and the usual soft limit is 1024.
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        # A full collection would otherwise walk the whole vocabulary while every stream waits.
        gc.freeze()
        config = uvicorn.Config(
            app,
            log_level="warning",
            access_log=False,
            ws="none",
            proxy_headers=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        server = uvicorn.Server(config)
        # uvicorn raises the signal again at its end, which would otherwise make a clean end look like a kill.
        signal.signal(signal.SIGTERM, server.handle_exit)
        server.run([self._socket])
