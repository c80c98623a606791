"""Tells the event loop which generations have new tokens. The model itself runs on a native thread."""

from __future__ import annotations

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

from ferrule import _native
from ferrule.llm._server.choice import Choice

# How long the thread may outlive the last request.
_WAIT_SECONDS = 0.1
# Of all streams together. A chunk costs the loop tens of microseconds however many tokens it has, and a loop that is
# always busy is slow to start new requests, which leaves places in the model's batch empty.
_CHUNKS_PER_SECOND = 4000


class Inbox:
    """The choices of one request that have news."""

    def __init__(self) -> None:
        self._choices: dict[int, Choice] = {}
        self._is_filled = asyncio.Event()

    def put(self, choice: Choice) -> None:
        self._choices[choice.index] = choice
        self._is_filled.set()

    async def take(self) -> list[Choice]:
        await self._is_filled.wait()
        self._is_filled.clear()
        choices, self._choices = self._choices, {}
        return [choice for choice in choices.values() if not choice.is_over]


class News:
    """One thread waits for all requests. The more streams there are, the more tokens each gets at a time."""

    def __init__(self, model: _native.LanguageModel) -> None:
        model.run_in_background()
        self._model = model
        self._thread = ThreadPoolExecutor(1, "ferrule-news")
        self._subscribers: dict[int, tuple[Inbox, Choice]] = {}
        self._delivery: asyncio.Task[None] | None = None

    def subscribe(self, inbox: Inbox, choice: Choice) -> None:
        """Must follow the start of its generation with no `await` between them, or news could be lost."""
        self._subscribers[choice.generation.number()] = inbox, choice
        if not self._delivery or self._delivery.done():
            self._delivery = asyncio.create_task(self._deliver())

    def unsubscribe(self, choice: Choice) -> None:
        del self._subscribers[choice.generation.number()]

    async def _deliver(self) -> None:
        loop = asyncio.get_running_loop()
        unreported: set[int] = set()
        while self._subscribers:
            wait = len(unreported) / _CHUNKS_PER_SECOND or _WAIT_SECONDS
            unreported.update(await loop.run_in_executor(self._thread, self._model.wait_for_news, wait))
            unreported &= self._subscribers.keys()
            now = time.perf_counter()
            long_ago = now - len(unreported) / _CHUNKS_PER_SECOND
            for number in list(unreported):
                inbox, choice = self._subscribers[number]
                if choice.last_report < long_ago or choice.is_urgent():
                    choice.last_report = now
                    inbox.put(choice)
                    unreported.remove(number)
