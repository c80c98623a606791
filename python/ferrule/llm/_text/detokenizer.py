"""Tokens to text, as they come. Each token stands for some bytes, and a character may be spread over several."""

from __future__ import annotations

import codecs
import functools
import itertools
import json
import re
from collections.abc import Sequence
from typing import Any

from ferrule._errors import InputError, ModelError
from ferrule.llm._text.vocabulary import Vocabulary

# With these decoders, a token's text depends only on whether it is the first.
_STEPS = ("ByteFallback", "ByteLevel", "Fuse", "Metaspace", "Replace", "Strip", "WordPiece")
# Only bytes outside ASCII can be a part of a character.
_PARTIAL_BYTE = re.compile("<0x([89A-F][0-9A-F])>")
# A byte-level vocabulary spells a visible Latin-1 character as itself, and numbers the other bytes from U+0100.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_INVISIBLE = sorted(set(range(0x100)) - set(_VISIBLE))
_BYTES = {chr(byte): byte for byte in _VISIBLE} | {chr(0x100 + i): byte for i, byte in enumerate(_INVISIBLE)}
_LONGEST_CHARACTER = 4


def _steps_of(decoder: dict[str, Any]) -> set[str]:
    if decoder["type"] == "Sequence":
        return {step for each in decoder["decoders"] for step in _steps_of(each)}
    return {decoder["type"]}


class TokenBytes:
    """What each token of a vocabulary adds to a text. All the streams of a model share one, for its cache."""

    def __init__(self, vocabulary: Vocabulary, keep_special: bool) -> None:
        self._tokenizer = vocabulary.tokenizer
        self._decoder = self._tokenizer.decoder
        self._steps = _steps_of(json.loads(self._decoder.__getstate__())) if self._decoder else set()
        if unknown := self._steps - set(_STEPS):
            raise ModelError(f"the tokenizer's decoder {min(unknown)} is not supported. These are: {', '.join(_STEPS)}")
        self._added = self._tokenizer.get_added_tokens_decoder()
        self._silent = set(vocabulary.unused)
        if not keep_special:
            self._silent |= {number for number, token in self._added.items() if token.special} - vocabulary.shown
        self.within_text = functools.cache(functools.partial(self._bytes_of, is_first=False))

    def at_start(self, token: int) -> bytes:
        return self._bytes_of(token, is_first=True)

    def _bytes_of(self, token: int, is_first: bool) -> bytes:
        try:
            piece: str | None = self._tokenizer.id_to_token(token)
        except (TypeError, OverflowError):
            raise InputError(f"{token!r} is not a token id") from None
        # A model's output may be wider than its vocabulary.
        if piece is None or token in self._silent:
            return b""
        if "ByteLevel" in self._steps:
            if token in self._added or not all(character in _BYTES for character in piece):
                return piece.encode()
            return bytes(_BYTES[character] for character in piece)
        if "ByteFallback" in self._steps and (byte := _PARTIAL_BYTE.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        decode = self._decoder.decode if self._decoder else " ".join
        # A decoder drops the space that starts a text, so any later token is decoded after a letter.
        text: str = decode([piece]) if is_first else decode(["a", piece])[1:]
        return text.encode()


class Detokenizer:
    """One stream of text. It gives whole characters only, and U+FFFD for bytes that make none."""

    def __init__(self, token_bytes: TokenBytes, after: Sequence[int]) -> None:
        self._token_bytes = token_bytes
        # The prompt may end within a character.
        latest_first = filter(None, map(token_bytes.within_text, reversed(after)))
        tail = b"".join(reversed(list(itertools.islice(latest_first, _LONGEST_CHARACTER))))
        self._has_begun = bool(tail)
        self._partial_character = b""
        self._decode(tail, is_final=False)

    def push(self, token: int) -> str:
        """The text that this token completes, which may be empty."""
        data = self._token_bytes.within_text(token)
        if data and not self._has_begun:
            self._has_begun = True
            data = self._token_bytes.at_start(token)
        return self._decode(data, is_final=False)

    def finish(self) -> str:
        """U+FFFD if the tokens end within a character, and otherwise nothing."""
        return self._decode(b"", is_final=True)

    def _decode(self, data: bytes, is_final: bool) -> str:
        data = self._partial_character + data
        text, used = codecs.utf_8_decode(data, "replace", is_final)
        self._partial_character = data[used:]
        return text
