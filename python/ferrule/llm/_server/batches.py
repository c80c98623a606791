"""Joins the texts of concurrent requests into one run of a model."""

from __future__ import annotations

import asyncio
import collections
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

Item = TypeVar("Item")
Rows = tuple[NDArray[Any], NDArray[Any]]
"""For each item, its result and its number of tokens."""

# Enough for the model to group texts by length, and few enough that a small request does not wait long for a large one.
_ITEMS_AT_ONCE = 256


class Batches(Generic[Item]):
    """A run takes whatever has come during the one before it, so a lone request never waits for company."""

    def __init__(self, run: Callable[[list[Item]], Rows]) -> None:
        self._run = run
        self._waiting: collections.deque[tuple[list[Item], asyncio.Future[Rows]]] = collections.deque()
        self._worker: asyncio.Task[None] | None = None

    async def run(self, items: list[Item]) -> Rows:
        parts = []
        # Each part queues anew, behind the requests that have come meanwhile.
        for first in range(0, len(items), _ITEMS_AT_ONCE):
            done: asyncio.Future[Rows] = asyncio.get_running_loop().create_future()
            self._waiting.append((items[first : first + _ITEMS_AT_ONCE], done))
            if not self._worker or self._worker.done():
                self._worker = asyncio.create_task(self._work())
            parts.append(await done)
        return np.concatenate([part[0] for part in parts]), np.concatenate([part[1] for part in parts])

    async def _work(self) -> None:
        while self._waiting:
            joined: list[Item] = []
            owners = []
            while self._waiting and len(joined) + len(self._waiting[0][0]) <= _ITEMS_AT_ONCE:
                items, done = self._waiting.popleft()
                if not done.cancelled():
                    owners.append((slice(len(joined), len(joined) + len(items)), done))
                    joined += items
            if owners:
                await self._answer(joined, owners)

    async def _answer(self, joined: list[Item], owners: list[tuple[slice, asyncio.Future[Rows]]]) -> None:
        try:
            results, lengths = await asyncio.to_thread(self._run, joined)
        except Exception as error:
            for _, done in owners:
                if not done.cancelled():
                    done.set_exception(error)
            return
        for rows, done in owners:
            if not done.cancelled():
                done.set_result((results[rows], lengths[rows]))
