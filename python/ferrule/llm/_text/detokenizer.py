"""Tokens to text, as they come. Each token stands for some bytes, and a character may be spread over several."""

from __future__ import annotations

import codecs
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ferrule._errors import ModelError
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


class Detokenizer:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._tokenizer = vocabulary.tokenizer
        self._decoder = self._tokenizer.decoder
        self._steps = _steps_of(json.loads(self._decoder.__getstate__())) if self._decoder else set()
        if unknown := self._steps - set(_STEPS):
            raise ModelError(f"the tokenizer's decoder {min(unknown)} is not supported. These are: {', '.join(_STEPS)}")
        self._added = self._tokenizer.get_added_tokens_decoder()
        self._silent = vocabulary.unused | {number for number, token in self._added.items() if token.special}

    def stream(self, tokens: Iterable[int], after: Sequence[int]) -> Iterator[str]:
        """Yields whole characters only. Bytes that make none become U+FFFD."""
        characters = codecs.getincrementaldecoder("utf-8")("replace")
        # The prompt may end within a character.
        before = [token for token in after if self._has_text(token)]
        characters.decode(b"".join(self._bytes_of(token, False) for token in before[-_LONGEST_CHARACTER:]))
        for position, token in enumerate(filter(self._has_text, tokens), len(before)):
            if text := characters.decode(self._bytes_of(token, position == 0)):
                yield text
        if text := characters.decode(b"", final=True):
            yield text

    def _has_text(self, token: int) -> bool:
        """A model's output may be wider than its vocabulary."""
        return token not in self._silent and self._tokenizer.id_to_token(token) is not None

    def _bytes_of(self, token: int, is_first: bool) -> bytes:
        piece: str = self._tokenizer.id_to_token(token)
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
