"""From texts to padded batches of tokens."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ferrule._errors import InputError, ModelError, OptionError
from ferrule._extras import needing_extra
from ferrule._sentences.recipe import Recipe

Text = str | tuple[str, str]

# Texts are tokenized and sorted this many at a time, which bounds the memory.
_TEXTS_AT_ONCE = 8192
# A batch ends before its padding would pass this share of the tokens that a batch may hold.
_MOST_PADDING = 1 / 32
# Keys of tokenizer_config.json that transformers lets win over tokenizer.json, with their names in a BertNormalizer.
_BERT_SETTINGS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}


@dataclass(frozen=True)
class Batch:
    rows: list[int]
    """The position of each text among those given."""
    arrays: dict[str, NDArray[np.int64]]
    """By the names that transformers gives to inputs. Padding is on the right."""


def _lowers_case(normalizer: Any) -> bool:
    state = json.loads(normalizer.__getstate__())
    return any(step["type"] == "Lowercase" for step in state.get("normalizers", [state]))


def _groups(lengths: list[int], most_tokens: int, most_rows: int | None) -> Iterator[list[int]]:
    """Longest first, so that the memory of the first batch serves the rest."""
    group: list[int] = []
    padding = 0
    for row in sorted(range(len(lengths)), key=lambda row: -lengths[row]):
        width = lengths[group[0] if group else row]
        padding += width - lengths[row]
        is_full = len(group) == most_rows or (len(group) + 1) * width > most_tokens
        if group and (is_full or padding > _MOST_PADDING * most_tokens):
            yield group
            group, padding = [], 0
        group.append(row)
    if group:
        yield group


class Batcher:
    def __init__(self, definition: str, recipe: Recipe, max_length: int | None, most_tokens: int) -> None:
        with needing_extra("llm"):
            from tokenizers import Tokenizer, normalizers
        try:
            self._tokenizer = tokenizer = Tokenizer.from_str(definition)
        except Exception as error:  # The library has no class for its errors.
            raise ModelError(f"{recipe.files.name}: cannot read its tokenizer: {error}") from None
        if isinstance(tokenizer.normalizer, normalizers.BertNormalizer):
            for key in _BERT_SETTINGS.keys() & recipe.tokenizer_config.keys():
                setattr(tokenizer.normalizer, _BERT_SETTINGS[key], recipe.tokenizer_config[key])
        if recipe.network_settings.get("do_lower_case") and not (
            tokenizer.normalizer and _lowers_case(tokenizer.normalizer)
        ):
            steps = [normalizers.Lowercase(), *([tokenizer.normalizer] if tokenizer.normalizer else [])]
            tokenizer.normalizer = normalizers.Sequence(steps)
        # tokenizer.json holds whatever padding and truncation were last used before it was saved.
        tokenizer.no_padding()
        tokenizer.no_truncation()
        if max_length is not None:
            added = tokenizer.num_special_tokens_to_add(recipe.task == "sequence-classification")
            if max_length <= added:
                raise OptionError(f"max_length is {max_length}, but the tokenizer adds {added} tokens of its own")
            tokenizer.enable_truncation(max_length, direction=recipe.tokenizer_config.get("truncation_side", "right"))
        self._padding_token = recipe.config.get("pad_token_id") or 0
        self._most_tokens = most_tokens

    def prompt_length(self, prompt: str) -> int:
        """With the token that starts a text, but not the one that ends it."""
        ids = self._tokenizer.encode(prompt).ids
        last = self._tokenizer.get_added_tokens_decoder().get(ids[-1]) if ids else None
        return len(ids) - bool(last and last.special)

    def batches(self, texts: Sequence[Text], most_rows: int | None) -> Iterator[Batch]:
        if most_rows is not None and most_rows < 1:
            raise OptionError(f"batch_size must be at least 1, not {most_rows}")
        for first in range(0, len(texts), _TEXTS_AT_ONCE):
            try:
                encodings = self._tokenizer.encode_batch_fast(texts[first : first + _TEXTS_AT_ONCE])
            except (TypeError, UnicodeError):
                raise InputError("a text is not valid Unicode: it holds half of a surrogate pair") from None
            for group in _groups([len(each) for each in encodings], self._most_tokens, most_rows):
                yield Batch([first + row for row in group], self._padded([encodings[row] for row in group]))

    def _padded(self, encodings: list[Any]) -> dict[str, NDArray[np.int64]]:
        lengths = np.array([len(each) for each in encodings])
        positions = np.arange(max(lengths.max(), 1))
        mask = positions < lengths[:, None]
        ids, types = np.full(mask.shape, self._padding_token, np.int64), np.zeros(mask.shape, np.int64)
        ids[mask] = list(itertools.chain.from_iterable(each.ids for each in encodings))
        types[mask] = list(itertools.chain.from_iterable(each.type_ids for each in encodings))
        return {
            "input_ids": ids,
            "attention_mask": mask.astype(np.int64),
            "token_type_ids": types,
            "position_ids": positions * mask,
        }
