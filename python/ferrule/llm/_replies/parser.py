"""Takes a reply apart as it comes: reasoning first, then text, then tool calls."""

from __future__ import annotations

import enum
from typing import NamedTuple

from ferrule.llm._replies.cursor import Cursor
from ferrule.llm._replies.json_calls import CallFormat
from ferrule.llm._replies.markers import split_at_marker
from ferrule.llm._replies.reply import Reply, Tools


class Thinking(NamedTuple):
    """The markers around reasoning."""

    opening: str
    closing: str


class _Part(enum.Enum):
    START = enum.auto()
    REASONING_START = enum.auto()
    REASONING = enum.auto()
    CONTENT_START = enum.auto()
    CONTENT = enum.auto()
    CALLS = enum.auto()
    VERBATIM = enum.auto()


class ReplyParser:
    """The result does not depend on how the text is cut. Calls come at the end, and one that is malformed is text."""

    def __init__(
        self, thinking: Thinking | None, calls: CallFormat | None, tools: Tools, is_reasoning: bool, is_json: bool
    ) -> None:
        """With `is_reasoning` the prompt has opened the reasoning. With `is_json`, markers in the content are text."""
        self._thinking, self._calls, self._tools, self._is_json = thinking, calls, tools, is_json
        self._part = _Part.REASONING_START if is_reasoning else _Part.START
        self._held = ""

    def push(self, text: str) -> Reply:
        if self._part is _Part.VERBATIM:
            return Reply(text)
        self._held += text
        new = Reply()
        while True:
            part = self._part
            self._advance(new)
            if self._part is part:
                return new

    def finish(self) -> Reply:
        if self._part in (_Part.REASONING_START, _Part.REASONING):
            return Reply(reasoning=self._held.rstrip())
        if self._part is _Part.CALLS and self._calls:
            return self._read_calls(self._calls)
        return Reply(self._held)

    def _advance(self, new: Reply) -> None:
        match self._part:
            case _Part.START:
                self._start()
            case _Part.REASONING_START:
                self._held = self._held.lstrip()
                if self._held:
                    self._part = _Part.REASONING
            case _Part.REASONING if self._thinking:
                new.reasoning, is_found = self._text_before(self._thinking.closing)
                if is_found:
                    self._held = self._held.lstrip().removeprefix(self._thinking.closing)
                    self._part = _Part.CONTENT_START
            case _Part.CONTENT_START:
                self._held = self._held.lstrip()
                self._start_content()
            case _Part.CONTENT if self._calls:
                new.content, is_found = self._text_before(self._calls.opening)
                if is_found:
                    self._part = _Part.CALLS
            case _Part.VERBATIM:
                new.content, self._held = self._held, ""

    def _start(self) -> None:
        text = self._held.lstrip()
        if self._thinking and text.startswith(self._thinking.opening):
            self._held, self._part = text.removeprefix(self._thinking.opening), _Part.REASONING_START
        elif not (self._thinking and self._thinking.opening.startswith(text)):
            self._start_content()

    def _start_content(self) -> None:
        if not (text := self._held.lstrip()):
            return
        if not self._calls:
            self._part = _Part.VERBATIM
            return
        opening = self._calls.opening or "{"
        if text.startswith(opening):
            self._part = _Part.CALLS
        elif not opening.startswith(text):
            self._part = _Part.CONTENT if self._calls.opening and not self._is_json else _Part.VERBATIM

    def _text_before(self, marker: str) -> tuple[str, bool]:
        """Whitespace before a marker belongs to it, so it is held too."""
        before, found, _ = split_at_marker(self._held, (marker,))
        text = before.rstrip()
        self._held = self._held[len(text) :]
        return text, found is not None

    def _read_calls(self, calls: CallFormat) -> Reply:
        reply, unread = Reply(), self._held
        while unread.strip():
            text = Cursor(unread)
            try:
                reply.add(Reply(text.through(calls.opening).rstrip(), "", tuple(calls.read(text, self._tools))))
            except (ValueError, RecursionError):
                return reply.add(Reply(unread))
            unread = text.rest()
        return reply
