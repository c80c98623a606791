"""One sequence of a request: its tokens become text, reasoning and tool calls."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ferrule import _native
from ferrule.llm._replies.reply import Reply
from ferrule.llm._server.orders import Order
from ferrule.llm._streams import Statistics

if TYPE_CHECKING:
    from ferrule.llm._text.constraint import Constraint
    from ferrule.llm._text.reader import TextReader

Token = tuple[int, int, float, list[tuple[int, float]]]
"""As the native side gives it: the prompt, the id, its log-probability, and the likeliest ids with theirs."""


@dataclass(slots=True)
class Delta:
    """What a choice has gained, or all of it."""

    index: int
    reply: Reply
    tokens: list[Token]
    finish_reason: str | None

    def add(self, more: Delta) -> None:
        self.reply.add(more.reply)
        self.tokens += more.tokens
        self.finish_reason = more.finish_reason


class Choice:
    def __init__(
        self,
        index: int,
        order: Order,
        generation: _native.Generation,
        reader: TextReader | None,
        constraint: Constraint | None,
    ) -> None:
        """Without a reader there is no text."""
        self.index, self.generation, self.constraint = index, generation, constraint
        self._reader, self._most_calls = reader, order.most_calls
        self._parser = order.expected.parser() if order.expected else None
        self.token_count = 0
        self.first_token_time = self.last_token_time = 0.0
        self.last_report = 0.0
        self.is_over = False

    def is_urgent(self) -> bool:
        """Whether its news should not wait for more: the first token, the end, or a token that needs a mask next."""
        return not self.token_count or self.constraint is not None or self.generation.finish_reason(0) is not None

    def cached_tokens(self) -> int:
        statistics = Statistics(*self.generation.statistics())
        # A preempted sequence computes its prompt more than once.
        return max(statistics.prompt_tokens - statistics.computed_prompt_tokens, 0) if self.token_count else 0

    def advance(self) -> Delta:
        """Takes all the tokens that are ready."""
        # The reason is read first, so that no token can come between the two.
        reason, tokens = self.generation.finish_reason(0), self.generation.take()
        if reason == "cancelled":
            # Only a failure cancels it behind our back, and that is raised once no tokens are left.
            self.generation.take()
        reader, text = self._reader, ""
        if reader:
            for count, token in enumerate(tokens, 1):
                text += reader.push(token[1])
                if reader.is_stopped:
                    tokens, reason = tokens[:count], "stop"
                    self.generation.cancel()
                    break
        if tokens:
            self.last_token_time = time.perf_counter()
            self.first_token_time = self.first_token_time or self.last_token_time
        self.token_count += len(tokens)
        if reason:
            return self._last_delta(text, tokens, reason)
        return Delta(self.index, self._parser.push(text) if self._parser else Reply(text), tokens, None)

    def _last_delta(self, text: str, tokens: list[Token], reason: str) -> Delta:
        self.is_over = True
        text += self._reader.finish() if self._reader else ""
        reply = self._parser.push(text).add(self._parser.finish()) if self._parser else Reply(text)
        reply.tool_calls = reply.tool_calls[: self._most_calls]
        return Delta(self.index, reply, tokens, "tool_calls" if reply.tool_calls and reason == "stop" else reason)
