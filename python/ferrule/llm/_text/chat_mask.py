"""Disguises the untrusted text of a chat, so that no template can make a control token of it."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Collection, Iterable
from typing import Any, Self

from ferrule._errors import InputError
from ferrule.llm._text.chat import Chat, Message

_TRUSTED_ROLES = ("system", "developer", "assistant")
_PRIVATE_USE = range(0xF0000, 0x110000)
_NOTHING = "(?!)"
_NOT_ALPHANUMERIC = re.compile(r"[\W_]+")


def any_of(texts: Iterable[str]) -> str:
    """A pattern that prefers the longest, as a tokenizer does."""
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or _NOTHING


def _name_in(text: str) -> str:
    """What is left if a template trims it, changes its case or replaces its punctuation."""
    return _NOT_ALPHANUMERIC.sub("", text).casefold()


class _Marked(str):
    """Prints with a mark in it, but equals the original, so a template that looks it up still finds it."""

    __slots__ = ("_original",)
    _original: str

    def __new__(cls, printed: str, original: str) -> Self:
        marked = super().__new__(cls, printed)
        marked._original = original
        return marked

    def __eq__(self, other: object) -> bool:
        return self._original == other

    def __ne__(self, other: object) -> bool:
        return self._original != other

    def __hash__(self) -> int:
        return hash(self._original)


class Hazards:
    """The parts of a text that could become one of these control tokens."""

    def __init__(self, control: Collection[str]) -> None:
        # Hiding brackets everywhere also stops a token whose halves are in two strings. Letters are hidden only where
        # a whole token starts, since templates compare keys and types.
        self.edges = {edge for token in control for edge in (token[0], token[-1])}
        brackets = {edge for edge in self.edges if not edge.isalnum() and not edge.isspace() and edge != "_"}
        unbracketed = [token for token in control if token[0] not in brackets]
        self.characters = re.compile(f"{any_of(brackets)}|(?={any_of(unbracketed)}).", re.DOTALL)
        # A template may supply both brackets: Qwen3-Coder's writes each key of a tool's schema as <key>.
        self.names = {_name_in(token) for token in control}


class Mask:
    """Swaps hazardous characters for ones that are not in `text`, marks hazardous names with another, and undoes it."""

    def __init__(self, hazards: Hazards, text: str) -> None:
        self._hazards = hazards
        # The mark stands in for the empty string.
        hidden = ["", *hazards.edges]
        unused = itertools.filterfalse(set(text).__contains__, map(chr, _PRIVATE_USE))
        self._stand_ins = dict(zip(hidden, unused, strict=False))
        if len(self._stand_ins) < len(hidden):
            raise InputError("the chat holds nearly all of Unicode's private-use characters, and some must be left")
        # `tojson` and `repr` may escape a stand-in.
        spellings = (str, lambda character: json.dumps(character)[1:-1], lambda character: repr(character)[1:-1])
        self._originals = {spell(new): spell(old) for old, new in self._stand_ins.items() for spell in spellings}
        self._any_stand_in = re.compile(any_of(self._originals))

    def apply(self, chat: Chat) -> Chat:
        try:
            variables = {name: self._in_value(value) for name, value in chat.variables.items()}
            return Chat(list(map(self._in_message, chat.messages)), self._in_value(chat.tools), variables)
        except RecursionError:
            raise InputError("the chat is nested too deeply") from None

    def remove(self, text: str) -> str:
        return self._any_stand_in.sub(lambda match: self._originals[match[0]], text)

    def _in_message(self, message: Message) -> Message:
        if message["role"] in _TRUSTED_ROLES:
            return message
        # Phi's and GLM's templates are meant to make a control token of the role's name.
        return {**self._in_value(message), "role": self._without_edges(message["role"])}

    def _in_value(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._in_text(key): self._in_value(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._in_value(item) for item in value]
        return self._in_text(value) if isinstance(value, str) else value

    def _in_text(self, text: str) -> str:
        masked = self._without_edges(text)
        body = masked.lstrip()
        if not body or _name_in(text) not in self._hazards.names:
            return masked
        # The mark follows any whitespace, which a template may trim.
        return _Marked(masked.removesuffix(body) + self._stand_ins[""] + body, masked)

    def _without_edges(self, text: str) -> str:
        return self._hazards.characters.sub(lambda match: self._stand_ins[match[0]], text)
