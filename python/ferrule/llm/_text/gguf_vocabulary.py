"""Rebuilds a tokenizer from the vocabulary in a GGUF file."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from ferrule._errors import ModelError
from ferrule.llm._text.vocabulary import (
    DEFAULT_TEMPLATE,
    SPACE,
    TOOL_TEMPLATE,
    Vocabulary,
    sentence_piece_decoder,
    usable_templates,
)
from ferrule.llm._text.word_rules import WORD_RULES, isolating

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 1, 2, 3, 4, 5
_PREFIX = "tokenizer.ggml."
# Beside those that name a token.
_READ_KEYS = {
    "model", "pre", "tokens", "token_type", "scores", "merges", "normalizer.nfc", "add_bos_token", "add_eos_token",
    "add_space_prefix", "metaspace.prepend_scheme",
}  # fmt: skip
# llama.cpp tokenizes the same with and without these, for our kinds of vocabulary.
_IDLE_KEYS = {
    "add_sep_token", "clean_spaces", "precompiled_charsmap", "remove_extra_whitespaces", "suppress_tokens",
    "token_type_count",
}  # fmt: skip
_SENTENCE_PIECE_IDS = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_TEMPLATE_NAMES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
# A file has no flags for a token. Phi-3's added tokens swallow the whitespace after them, except for these.
_KEEP_WHITESPACE = ("<unk>", "<s>", "<|endoftext|>")
# GPT-OSS's Harmony format parts the reasoning from the answer with these, so llama.cpp shows them.
_HARMONY_MARKERS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>")


def _listed_merges(settings: Mapping[str, Any]) -> list[tuple[str, ...]]:
    if settings.get("metaspace.prepend_scheme", "never") != "never":
        raise ModelError(f"'{_PREFIX}metaspace.prepend_scheme' is supported only with a SentencePiece vocabulary")
    # A merge that is listed twice has its first rank.
    return [tuple(merge.split(" ", 1)) for merge in dict.fromkeys(settings["merges"])]


def _byte_level(settings: Mapping[str, Any], vocabulary: dict[str, int]) -> Tokenizer:
    name = settings.get("pre")
    if name not in WORD_RULES:
        raise ModelError(f"the pre-tokenizer {name!r} is not supported. These are: {', '.join(sorted(WORD_RULES))}")
    rule = WORD_RULES[name]
    tokenizer = Tokenizer(models.BPE(vocabulary, _listed_merges(settings), ignore_merges=rule.ignores_merges))
    if settings.get("normalizer.nfc"):
        tokenizer.normalizer = normalizers.NFC()
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*map(isolating, rule.patterns), as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _gemma4(settings: Mapping[str, Any], vocabulary: dict[str, int]) -> Tokenizer:
    """SentencePiece's spelling, with a list of merges in place of scores."""
    tokenizer = Tokenizer(models.BPE(vocabulary, _listed_merges(settings), byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", SPACE)
    tokenizer.pre_tokenizer = isolating(r"\n+")
    tokenizer.decoder = sentence_piece_decoder(adds_space=False)
    return tokenizer


def _merges_by_score(scores: Sequence[float], vocabulary: dict[str, int]) -> list[tuple[str, str]]:
    """SentencePiece merges whichever neighbours make the token with the best score, and of equals the leftmost.

    Ranks cannot tie. Runs of spaces do, and the leftmost run is the one that has grown, so longer left halves go first.
    Other ties go by the tokens' numbers.
    """
    ranked = [
        (-scores[number], -cut if token.count(token[0]) == len(token) else 0, number, -cut, left, right)
        for token, number in vocabulary.items()
        for cut in range(1, len(token))
        if (left := token[:cut]) in vocabulary and (right := token[cut:]) in vocabulary
    ]
    return [merge[-2:] for merge in sorted(ranked)]


def _sentence_piece(settings: Mapping[str, Any], vocabulary: dict[str, int]) -> Tokenizer:
    merges = _merges_by_score(settings.get("scores", [0] * len(settings["tokens"])), vocabulary)
    unknown = settings["tokens"][settings["unknown_token_id"]]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    adds_space = settings.get("add_space_prefix", True)
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend(SPACE)] * adds_space + [normalizers.Replace(" ", SPACE)]
    )
    tokenizer.decoder = sentence_piece_decoder(adds_space)
    return tokenizer


def _settings_in(metadata: Mapping[str, Any]) -> dict[str, Any]:
    settings = {key.removeprefix(_PREFIX): value for key, value in metadata.items() if key.startswith(_PREFIX)}
    for key, value in settings.items():
        if value and key not in _READ_KEYS | _IDLE_KEYS and not key.endswith("_token_id"):
            raise ModelError(f"the setting '{_PREFIX}{key}' is not supported, and may change the tokens")
    # llama.cpp composes no characters. A file may record that the model's own tokenizer does, or hold that whole.
    original = json.loads(metadata.get("tokenizer.huggingface.json", "{}")).get("normalizer") or {}
    defaults: dict[str, Any] = {"normalizer.nfc": {"type": "NFC"} in original.get("normalizers", [original])}
    if settings.get("model") == "llama":
        defaults |= _SENTENCE_PIECE_IDS
    elif settings.get("model") == "gemma4" or settings.get("pre") == "gemma4":
        # Early files say that no token starts a text, and the model fails without one.
        settings |= {"model": "gemma4", "add_bos_token": True}
    return defaults | settings


def _surround(tokenizer: Tokenizer, settings: Mapping[str, Any]) -> None:
    """Makes it add the tokens that start and end a text, where the file wants them."""
    usually_starts = settings["model"] != "gpt2" or WORD_RULES[settings["pre"]].adds_bos
    added = {
        name: settings[f"{name}_token_id"]
        for name, is_usual in (("bos", usually_starts), ("eos", False))
        if settings.get(f"add_{name}_token", is_usual) and f"{name}_token_id" in settings
    }
    order = [name for name in ("bos", "$A", "eos") if name == "$A" or name in added]
    tokenizer.post_processor = processors.TemplateProcessing(single=order, special_tokens=list(added.items()))


def _token_types(settings: Mapping[str, Any], vocabulary: Mapping[str, int]) -> dict[int, int]:
    types = dict(enumerate(settings.get("token_type", ())[: len(settings["tokens"])]))
    # In Gemma 4's vocabulary, which has the second, the first is only an HTML tag.
    if "</s>" in vocabulary and "<|tool_response>" in vocabulary:
        types[vocabulary["</s>"]] = _NORMAL
    return types


def _strips_whitespace(name: str, kind: str) -> bool:
    """llama.cpp knows Phi-3 by the model's name. Phi-4 has the same architecture, with a byte-level vocabulary."""
    return kind == "llama" and ("phi3" in name.lower() or "phi-3" in name.lower())


def vocabulary_from_gguf(metadata: Mapping[str, Any], architecture: str) -> Vocabulary:
    settings = _settings_in(metadata)
    kinds = {"gpt2": _byte_level, "llama": _sentence_piece, "gemma4": _gemma4}
    if (kind := settings.get("model")) not in kinds:
        raise ModelError(f"the kind of tokenizer {kind!r} is not supported. These are: {', '.join(kinds)}")
    tokens = settings["tokens"]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    types = _token_types(settings, vocabulary)
    tokenizer = kinds[kind](settings, vocabulary)
    strips = _strips_whitespace(metadata.get("general.name", architecture), kind)
    tokenizer.add_tokens(
        [
            AddedToken(
                tokens[number],
                special=token_type != _USER_DEFINED,
                normalized=False,
                rstrip=strips and tokens[number] not in _KEEP_WHITESPACE,
            )
            for number, token_type in types.items()
            if token_type in (_UNKNOWN, _CONTROL, _USER_DEFINED)
        ]
    )
    _surround(tokenizer, settings)
    named = {
        variable: tokens[number]
        for name, variable in _TEMPLATE_NAMES.items()
        if (number := settings.get(f"{name}_token_id")) in range(len(tokens))
    }
    templates = {
        DEFAULT_TEMPLATE: metadata.get("tokenizer.chat_template"),
        TOOL_TEMPLATE: metadata.get(f"tokenizer.chat_template.{TOOL_TEMPLATE}"),
    }
    unused = frozenset(number for number, token_type in types.items() if token_type == _UNUSED)
    is_harmony = all(marker in vocabulary for marker in _HARMONY_MARKERS)
    shown = frozenset(vocabulary[marker] for marker in _HARMONY_MARKERS if is_harmony)
    return Vocabulary(tokenizer, named, usable_templates(templates), unused, shown)
