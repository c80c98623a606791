"""A small HTTP client for loading a server on loopback. It needs only the standard library."""

from __future__ import annotations

import asyncio
import json
import random
import statistics
import time
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from typing import Any


class Connection:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._length: int | None = None

    @staticmethod
    async def open(port: int) -> Connection:
        return Connection(*await asyncio.open_connection("127.0.0.1", port))

    def send(self, path: str, body: bytes | None = None, declared_length: int | None = None) -> None:
        """A GET if there is no body."""
        head = f"{'GET' if body is None else 'POST'} {path} HTTP/1.1\r\nHost: localhost\r\n"
        self._writer.write(
            f"{head}Content-Length: {declared_length or len(body or b'')}\r\n\r\n".encode() + (body or b"")
        )

    async def status(self) -> int:
        first, *lines = (await self._reader.readuntil(b"\r\n\r\n")).decode().lower().splitlines()
        lengths = [line.partition(":")[2] for line in lines if line.startswith("content-length:")]
        self._length = int(lengths[0]) if lengths else None
        return int(first.split()[1])

    async def chunks(self) -> AsyncIterator[bytes]:
        """Of the body that follows the status."""
        if self._length is not None:
            yield await self._reader.readexactly(self._length)
            return
        while size := int(await self._reader.readline(), 16):
            yield (await self._reader.readexactly(size + 2))[:-2]
        await self._reader.readline()

    async def ask(self, path: str, body: bytes | None = None) -> tuple[int, bytes]:
        self.send(path, body)
        return await self.status(), b"".join([chunk async for chunk in self.chunks()])

    def close(self) -> None:
        self._writer.transport.abort()


def events_in(body: bytes) -> list[Any]:
    """Of a whole stream."""
    *events, done, _ = body.split(b"\n\n")
    if done != b"data: [DONE]":
        raise RuntimeError(f"the stream ends with {done!r}")
    return [json.loads(event.removeprefix(b"data: ")) for event in events]


@dataclass(frozen=True)
class Load:
    """So many users, each of whom sends a new random prompt when the last one has been answered."""

    requests: int
    concurrency: int
    input_tokens: int
    output_tokens: int
    vocabulary: int
    temperature: float
    seed: int

    def prompts(self) -> Iterator[list[int]]:
        """They are all drawn before the clock starts."""
        draw = random.Random(self.seed).choices
        return iter([draw(range(self.vocabulary), k=self.input_tokens) for _ in range(self.requests)])

    def figures(self, seconds: float, times: list[tuple[float, float, float]]) -> dict[str, float]:
        """`times` has for each request when it was sent, and when its first and last tokens came."""
        firsts = sorted(1e3 * (first - sent) for sent, first, _ in times)
        gaps = sorted(1e3 * (last - first) / max(self.output_tokens - 1, 1) for _, first, last in times)
        return {
            "output_tokens_per_second": self.requests * self.output_tokens / seconds,
            "first_token_ms_median": statistics.median(firsts),
            "first_token_ms_p99": firsts[len(firsts) * 99 // 100],
            "between_tokens_ms_median": statistics.median(gaps),
            "between_tokens_ms_p99": gaps[len(gaps) * 99 // 100],
        }


def through_http(load: Load, port: int) -> dict[str, float]:
    settings = {"max_tokens": load.output_tokens, "temperature": load.temperature, "ignore_eos": True}
    settings |= {"stream": True, "return_token_ids": True}
    bodies = iter([json.dumps({"prompt": prompt, **settings}).encode() for prompt in load.prompts()])
    times, streams = [], []

    async def user() -> None:
        connection = await Connection.open(port)
        for body in bodies:
            sent, first, chunks = time.perf_counter(), 0.0, []
            connection.send("/v1/completions", body)
            status = await connection.status()
            async for chunk in connection.chunks():
                first = first or time.perf_counter()
                chunks.append(chunk)
            if status != 200:
                raise RuntimeError(f"the server answers {status}: {chunks[0].decode()}")
            times.append((sent, first, time.perf_counter()))
            streams.append(b"".join(chunks))
        connection.close()

    async def all_users() -> None:
        await asyncio.gather(*(user() for _ in range(load.concurrency)))

    start = time.perf_counter()
    asyncio.run(all_users())
    seconds = time.perf_counter() - start
    for stream in streams:
        if (count := sum(len(event["choices"][0]["token_ids"]) for event in events_in(stream))) != load.output_tokens:
            raise RuntimeError(f"a request got {count} tokens, not {load.output_tokens}")
    return load.figures(seconds, times)
