"""What the methods that generate return: iterators that also say how it went."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self, TypeVar

from ferrule import _native
from ferrule.llm._replies.reply import Reply, ToolCall

if TYPE_CHECKING:
    from ferrule.llm._text.constraint import Constraint
    from ferrule.llm._text.reader import TextReader

Piece = TypeVar("Piece")


@dataclass(frozen=True)
class Statistics:
    prompt_tokens: int = 0
    computed_prompt_tokens: int = 0
    """The others were in the cache, or shared with another prompt."""
    generated_tokens: int = 0
    drafts: int = 0
    accepted_drafts: int = 0
    prefill_seconds: float = 0
    decode_seconds: float = 0


@dataclass(frozen=True)
class Logprob:
    """A generated token. Its log-probability is the model's own, before penalties, temperature and the like."""

    token: int
    logprob: float
    top: tuple[tuple[int, float], ...]
    """The `top_logprobs` likeliest tokens in its place, with theirs."""


class Stream(Iterator[Piece]):
    """Yields token ids or text as they come. Closing it, or dropping it, ends the generation and frees its pages."""

    def __init__(
        self, generation: _native.Generation, reader: TextReader | None = None, constraint: Constraint | None = None
    ) -> None:
        self._generation = generation
        self._reader = reader
        self._constraint = constraint
        self._unread: collections.deque[tuple[int, int, float, list[tuple[int, float]]]] = collections.deque()
        self.finish_reason: str | None = None
        """None until the end. Then "stop", "length" at `max_tokens` or the end of the context, or "cancelled"."""
        self.logprobs: list[Logprob] = []
        """One for each token so far."""
        if constraint:
            constraint.allow_next(generation)

    @property
    def statistics(self) -> Statistics:
        """So far."""
        return Statistics(*self._generation.statistics())

    def __next__(self) -> Piece:
        while self.finish_reason is None:
            if (piece := self._next_piece()) not in ("", None):
                return piece  # type: ignore[return-value]
        raise StopIteration

    def close(self) -> None:
        self._end("cancelled")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        # The model keeps its latest generation for `statistics`, so dropping ours is not enough.
        self.close()

    def _next_piece(self) -> int | str | None:
        if not self._unread:
            self._unread.extend(self._generation.next())
        if not self._unread:
            rest = self._reader.finish() if self._reader else None
            self._end(self._generation.finish_reason(0))
            return rest
        _, token, logprob, top = self._unread.popleft()
        self.logprobs.append(Logprob(token, logprob, tuple(top)))
        if self._constraint:
            self._constraint.allow_next(self._generation, after=token)
        if not self._reader:
            return token
        text = self._reader.push(token)
        if self._reader.is_stopped:
            self._end("stop")
        return text

    def _end(self, reason: str | None) -> None:
        if self.finish_reason is None:
            self.finish_reason = reason or "cancelled"
            self._generation.cancel()


class ChatStream(Stream[str]):
    """Yields the reply as the model writes it, with any markup. Its properties take what has come so far apart."""

    def __init__(
        self,
        generation: _native.Generation,
        reader: TextReader,
        constraint: Constraint | None,
        parse: Callable[[Sequence[int]], Reply],
    ) -> None:
        super().__init__(generation, reader, constraint)
        self._parse = parse
        self._parsed = 0, Reply()

    @property
    def content(self) -> str:
        """Without the reasoning and the tool calls."""
        return self._reply().content

    @property
    def reasoning(self) -> str:
        return self._reply().reasoning

    @property
    def tool_calls(self) -> list[ToolCall]:
        return list(self._reply().tool_calls)

    @property
    def message(self) -> dict[str, Any]:
        """The whole reply, to append to the messages of the next turn."""
        return self._reply().as_message()

    def _reply(self) -> Reply:
        # Each parse gives the calls new ids, so it is kept.
        if self._parsed[0] != len(self.logprobs):
            self._parsed = len(self.logprobs), self._parse([each.token for each in self.logprobs])
        return self._parsed[1]
