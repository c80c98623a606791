"""What both kinds of model file say about text."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from tokenizers import Tokenizer, decoders

from ferrule._errors import InputError

SPACE = "\u2581"
"""SentencePiece's sign for a space."""
DEFAULT_TEMPLATE, TOOL_TEMPLATE = "default", "tool_use"
# In characters. Only the tokenizer's batch methods let other threads run meanwhile.
_LONG_TEXT = 8192


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Tokenizer
    named_tokens: dict[str, str]
    """Variables of the chat template, such as `bos_token`."""
    chat_templates: dict[str, str]
    """By name: "default", and "tool_use" if the model has another for a chat with tools."""
    unused: frozenset[int] = frozenset()
    """Tokens that only fill the vocabulary up, and have no text."""
    shown: frozenset[int] = frozenset()
    """Special tokens that keep their text in a reply."""


def usable_templates(named: Mapping[str, object]) -> dict[str, str]:
    return {name: source for name in (DEFAULT_TEMPLATE, TOOL_TEMPLATE) if isinstance(source := named.get(name), str)}


def sentence_piece_decoder(adds_space: bool) -> decoders.Decoder:
    """With `adds_space`, it drops the space that encoding puts before a text."""
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence(steps + [decoders.Strip(" ", 1, 0)] * adds_space)


def encode(tokenizer: Tokenizer, text: str, adds_start: bool = False) -> list[int]:
    try:
        if len(text) > _LONG_TEXT:
            return list(tokenizer.encode_batch_fast([text], add_special_tokens=adds_start)[0].ids)
        return list(tokenizer.encode(text, add_special_tokens=adds_start).ids)
    except (TypeError, UnicodeError):
        raise InputError("the prompt is not valid Unicode text") from None
