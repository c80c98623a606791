"""Generated tokens to text, up to a stop string."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ferrule.llm._replies.markers import split_at_marker
from ferrule.llm._text.detokenizer import Detokenizer


class TextReader:
    """Holds back text that may be the start of a stop string, so that no part of one is ever given out."""

    def __init__(self, detokenizer: Detokenizer, stop: Sequence[str]) -> None:
        self._detokenizer = detokenizer
        self._stop = stop
        self._held = ""
        self.is_stopped = False

    def push(self, token: int) -> str:
        text = self._detokenizer.push(token)
        if not self._stop:
            return text
        if self.is_stopped:
            return ""
        text, found, self._held = split_at_marker(self._held + text, self._stop)
        self.is_stopped = found is not None
        return text

    def finish(self) -> str:
        """What was held back in vain."""
        return "" if self.is_stopped else self._held + self._detokenizer.finish()

    def read_all(self, tokens: Iterable[int]) -> str:
        return "".join(map(self.push, tokens)) + self.finish()
