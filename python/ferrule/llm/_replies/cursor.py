"""Reads the text of tool calls from left to right."""

from __future__ import annotations

import json
from typing import Any, NoReturn


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"JSON has no {name}")


# Models put raw line breaks in strings.
JSON = json.JSONDecoder(strict=False, parse_constant=_refuse_constant)


class Cursor:
    """What does not fit raises ValueError."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._position = 0

    def rest(self) -> str:
        return self._text[self._position :]

    def sees(self, expected: str) -> bool:
        """After any whitespace, which it passes."""
        while self._text[self._position : self._position + 1].isspace():
            self._position += 1
        return self._text.startswith(expected, self._position)

    def skip(self, expected: str) -> bool:
        if found := self.sees(expected):
            self._position += len(expected)
        return found

    def expect(self, expected: str) -> None:
        if not self.skip(expected):
            raise ValueError(f"{expected} is missing")

    def through(self, marker: str) -> str:
        """The text before the next such marker, which it passes."""
        start, end = self._position, self._text.index(marker, self._position)
        self._position = end + len(marker)
        return self._text[start:end]

    def json(self) -> Any:
        self.sees("")
        value, self._position = JSON.raw_decode(self._text, self._position)
        return value
