"""Messages to tokens, such that what a user or a tool says stays text.

A template gives one string, in which a user's "<|im_end|>" looks like its own. So it is also rendered with those
messages masked: the characters that could start or end a control token are swapped for unused ones. The control tokens
in that string are the template's own. If the plain string has just those, it is tokenized as usual. Otherwise they get
secret spellings, and a tokenizer that knows only these reads the rest as text.
"""

from __future__ import annotations

import functools
import itertools
import json
import re
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tokenizers import Tokenizer

from ferrule._errors import ModelError
from ferrule.llm._text.chat_template import ChatTemplate, plain_messages
from ferrule.llm._text.vocabulary import Vocabulary, encode

_TRUSTED_ROLES = ("system", "developer", "assistant")
_PRIVATE_USE = range(0xF0000, 0x110000)
_NOTHING = "(?!)"


def _map_strings(function: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, dict):
        return {function(key): _map_strings(function, item) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_strings(function, item) for item in value]
    return function(value) if isinstance(value, str) else value


def _any_of(texts: Iterable[str]) -> str:
    """A pattern that prefers the longest, as a tokenizer does."""
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or _NOTHING


class _Mask:
    """Swaps characters for ones that are not in `text`, and back."""

    def __init__(self, hidden: re.Pattern[str], characters: Iterable[str], text: str) -> None:
        unused = itertools.filterfalse(set(text).__contains__, map(chr, _PRIVATE_USE))
        self._hidden = hidden
        self._stand_ins = dict(zip(characters, unused, strict=False))
        # `tojson` and `repr` may escape a stand-in.
        spellings = (str, lambda character: json.dumps(character)[1:-1], lambda character: repr(character)[1:-1])
        self._originals = {spell(new): spell(old) for old, new in self._stand_ins.items() for spell in spellings}

    def apply(self, text: str) -> str:
        return self._hidden.sub(lambda match: self._stand_ins[match[0]], text)

    def remove(self, text: str) -> str:
        return re.sub(_any_of(self._originals), lambda match: self._originals[match[0]], text)


def _respelt(tokenizer: Tokenizer, spellings: Mapping[str, str]) -> Tokenizer:
    """A copy in which these tokens keep their numbers and flags, and nothing but their new spellings gives them."""
    whole = json.loads(tokenizer.to_str())
    model = whole["model"]
    for token in whole["added_tokens"]:
        token["content"] = spellings.get(token["content"], token["content"])
    if model["type"] == "Unigram":
        model["vocab"] = [[spellings.get(piece, piece), score] for piece, score in model["vocab"]]
    else:
        model["vocab"] = {spellings.get(piece, piece): number for piece, number in model["vocab"].items()}
        model["unk_token"] = spellings.get(model["unk_token"], model["unk_token"])
    if model["type"] == "BPE":
        model["merges"] = [pair for pair in model["merges"] if spellings.keys().isdisjoint([*pair, "".join(pair)])]
    return Tokenizer.from_str(json.dumps(whole))


class ChatEncoder:
    def __init__(self, vocabulary: Vocabulary) -> None:
        source = vocabulary.chat_template
        if source is None:
            raise ModelError("the model has no chat template. Use generate")
        self._template = ChatTemplate(source, vocabulary.named_tokens)
        self._tokenizer = vocabulary.tokenizer
        # Markers such as <tool_response> are not special, since they show in replies, but the template relies on them.
        self._control = {
            token.content: number
            for number, token in self._tokenizer.get_added_tokens_decoder().items()
            if (token.special or token.content in source) and not token.content.isspace()
        }
        self._control_pattern = re.compile(f"({_any_of(self._control)})")
        # Hiding brackets everywhere also stops a token whose halves are in two strings. Letters are hidden only where
        # a whole token starts, since templates compare keys and types.
        self._edges = {edge for token in self._control for edge in (token[0], token[-1])}
        brackets = [edge for edge in self._edges if not edge.isalnum() and not edge.isspace() and edge != "_"]
        self._hidden = re.compile(f"{_any_of(brackets)}|(?={_any_of(self._control)}).", re.DOTALL)

    @functools.cached_property
    def _secret_spellings(self) -> dict[str, str]:
        secret = secrets.token_hex(16)
        return {token: f"<{secret}:{number}>" for token, number in self._control.items()}

    @functools.cached_property
    def _secret_tokenizer(self) -> Tokenizer:
        return _respelt(self._tokenizer, self._secret_spellings)

    def encode(self, given: Sequence[Mapping[str, Any]]) -> list[int]:
        messages = plain_messages(given)
        text = self._template.render(messages)
        tokens = encode(self._tokenizer, text)

        mask = _Mask(self._hidden, self._edges, text + json.dumps(messages, ensure_ascii=False))
        masked = [each if each["role"] in _TRUSTED_ROLES else _map_strings(mask.apply, each) for each in messages]
        # Text and control tokens take turns.
        pieces = self._control_pattern.split(self._template.render(masked))
        control_numbers = set(self._control.values())
        if [token for token in tokens if token in control_numbers] == [self._control[each] for each in pieces[1::2]]:
            return tokens
        pieces[0::2] = map(mask.remove, pieces[0::2])
        pieces[1::2] = [self._secret_spellings[each] for each in pieces[1::2]]
        return encode(self._secret_tokenizer, "".join(pieces))
