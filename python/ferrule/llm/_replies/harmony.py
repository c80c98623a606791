"""GPT-OSS's format. A reply is several messages, and the header of each says its channel and whom it is for:

<|channel|>analysis<|message|>Reasoning<|end|><|start|>assistant<|channel|>commentary to=functions.f<|message|>{}
"""

from __future__ import annotations

import re

from ferrule.llm._replies.cursor import Cursor
from ferrule.llm._replies.grammar import Grammar, literal
from ferrule.llm._replies.json_calls import CallFormat, checked_call
from ferrule.llm._replies.markers import split_at_marker
from ferrule.llm._replies.parser import Thinking
from ferrule.llm._replies.reply import Reply, Schema, ToolCall, Tools

ANALYSIS = Thinking("<|channel|>analysis<|message|>", "<|end|>")
NEXT_MESSAGE = "<|start|>assistant"
FINAL = "<|channel|>final<|message|>"

_RECIPIENT = re.compile(r"\bto=(?:functions\.)?([^\s<]+)")


class HarmonyCalls(CallFormat):
    opening, separator = "<|channel|>commentary to=functions.", None
    markers = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>")

    def read(self, text: Cursor, tools: Tools) -> list[ToolCall]:
        """From the start of a header, in which the recipient may come before the channel too."""
        recipient = _RECIPIENT.search(text.through("<|message|>"))
        return [checked_call(recipient and recipient[1], text.json())]

    def rule(self, grammar: Grammar, name: str, parameters: Schema) -> str:
        return f"{literal(f'{name} <|constrain|>json<|message|>')} {grammar.json(parameters)}"


class HarmonyParser:
    """Has the methods of `ReplyParser`."""

    def __init__(self, tools: Tools, is_json: bool) -> None:
        self._tools, self._is_json = tools, is_json
        self._header: str | None = None
        self._held = ""

    def push(self, text: str) -> Reply:
        self._held += text
        new = Reply()
        while self._read_header() and not self._is_call() and self._read_body(new):
            self._header = None
        return new

    def finish(self) -> Reply:
        if self._header is None:
            # Text without a header is no message, but it is all that the model has said.
            return Reply("" if "<|" in self._held else self._held)
        if self._is_call():
            try:
                whole = Cursor(f"{self._header}<|message|>{self._held}")
                return Reply(tool_calls=tuple(HarmonyCalls().read(whole, self._tools)))
            except (ValueError, RecursionError):
                return Reply(self._held)
        return self._in_channel(self._held)

    def _is_call(self) -> bool:
        return bool(self._tools and self._header and _RECIPIENT.search(self._header))

    def _is_analysis(self) -> bool:
        return "<|channel|>analysis" in (self._header or "")

    def _in_channel(self, text: str) -> Reply:
        return Reply(reasoning=text) if self._is_analysis() else Reply(text)

    def _read_header(self) -> bool:
        if self._header is None and "<|message|>" in self._held:
            self._header, self._held = self._held.split("<|message|>", 1)
        return self._header is not None

    def _read_body(self, new: Reply) -> bool:
        """Whether it has ended."""
        ends = () if self._is_json and not self._is_analysis() else (ANALYSIS.closing,)
        text, found, self._held = split_at_marker(self._held, ends)
        new.add(self._in_channel(text))
        return found is not None
