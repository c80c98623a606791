"""Finds markers in text that comes in pieces."""

from __future__ import annotations

from collections.abc import Sequence


def split_at_marker(text: str, markers: Sequence[str]) -> tuple[str, str | None, str]:
    """The text before the first marker, that marker, and the text after it.

    Without a marker, the last part is the end of the text that more could turn into one.
    """
    first, start = None, len(text)
    for marker in markers:
        if 0 <= (found := text.find(marker)) < start:
            first, start = marker, found
    if first is not None:
        return text[:start], first, text[start + len(first) :]
    for marker in markers:
        found = text.find(marker[0], max(0, len(text) - len(marker) + 1), start)
        while found >= 0 and not marker.startswith(text[found:]):
            found = text.find(marker[0], found + 1, start)
        if found >= 0:
            start = found
    return text[:start], None, text[start:]
