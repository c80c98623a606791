"""Rebuilds a tokenizer from the vocabulary in a GGUF file."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from ferrule._errors import ModelError
from ferrule.llm._text.vocabulary import SPACE, Vocabulary, sentence_piece_decoder

_UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 2, 3, 4, 5
_PREFIX = "tokenizer.ggml."
# Beside those that name a token.
_READ_KEYS = {
    "model", "pre", "tokens", "token_type", "scores", "merges", "normalizer.nfc", "add_bos_token", "add_eos_token",
    "add_space_prefix", "metaspace.prepend_scheme",
}  # fmt: skip
# llama.cpp generates the same with and without these, for our two kinds of vocabulary.
_IDLE_KEYS = {"add_sep_token", "clean_spaces", "precompiled_charsmap", "remove_extra_whitespaces", "token_type_count"}
_SENTENCE_PIECE_IDS = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_TEMPLATE_NAMES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_WHITESPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = "|".join([_CONTRACTIONS, _LEAD + r"\p{L}+", r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", _WHITESPACE])
_QWEN2 = _LLAMA3.replace("{1,3}", "")
_QWEN35 = "|".join([_CONTRACTIONS, _LEAD + r"[\p{L}\p{M}]+", r"\p{N}", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", _WHITESPACE])
_TEKKEN = "|".join(
    [f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*", r"\p{N}", r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _WHITESPACE]
)
# The file holds only a name for how text is cut into words.
_WORD_PATTERNS = {
    "gpt-2": [_GPT2],
    "smollm": [r"\p{N}", _GPT2],
    "tekken": [_TEKKEN],
    "qwen35": [_QWEN35],
    **{name: [_LLAMA3] for name in ("llama3", "llama-v3", "llama-bpe", "falcon3")},
    **{name: [_QWEN2] for name in ("qwen2", "deepseek-r1-qwen")},
}


def _byte_level(settings: Mapping[str, Any], vocabulary: dict[str, int]) -> Tokenizer:
    name = settings.get("pre")
    if name not in _WORD_PATTERNS:
        raise ModelError(f"the pre-tokenizer {name!r} is not supported. These are: {', '.join(_WORD_PATTERNS)}")
    patterns = _WORD_PATTERNS[name]
    merges = [tuple(merge.split(" ", 1)) for merge in settings["merges"]]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=patterns[0] in (_LLAMA3, _TEKKEN)))
    if settings.get("metaspace.prepend_scheme", "never") != "never":
        raise ModelError(f"'{_PREFIX}metaspace.prepend_scheme' is not supported with a byte-level vocabulary")
    if settings.get("normalizer.nfc"):
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentence_piece(settings: Mapping[str, Any], vocabulary: dict[str, int]) -> Tokenizer:
    """SentencePiece merges whichever neighbours make the token with the best score."""
    scores = settings.get("scores", [0] * len(settings["tokens"]))
    by_score = sorted(vocabulary, key=lambda token: -scores[vocabulary[token]])
    halves = ((token[:cut], token[cut:]) for token in by_score for cut in range(1, len(token)))
    merges = [(left, right) for left, right in halves if left in vocabulary and right in vocabulary]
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
    return defaults | settings


def _surround(tokenizer: Tokenizer, settings: Mapping[str, Any]) -> None:
    """Makes it add the tokens that start and end a text, where the file wants them."""
    usually_starts = settings["model"] == "llama" or _WORD_PATTERNS[settings["pre"]][0] in (_LLAMA3, _TEKKEN)
    added = {
        name: settings[f"{name}_token_id"]
        for name, is_usual in (("bos", usually_starts), ("eos", False))
        if settings.get(f"add_{name}_token", is_usual) and f"{name}_token_id" in settings
    }
    order = [name for name in ("bos", "$A", "eos") if name == "$A" or name in added]
    tokenizer.post_processor = processors.TemplateProcessing(single=order, special_tokens=list(added.items()))


def vocabulary_from_gguf(metadata: Mapping[str, Any]) -> Vocabulary:
    settings = _settings_in(metadata)
    kinds = {"gpt2": _byte_level, "llama": _sentence_piece}
    if (kind := settings.get("model")) not in kinds:
        raise ModelError(f"the kind of tokenizer {kind!r} is not supported. These are: {', '.join(kinds)}")
    tokens, types = settings["tokens"], settings.get("token_type", ())
    tokenizer = kinds[kind](settings, {token: number for number, token in enumerate(tokens)})
    tokenizer.add_tokens(
        [
            AddedToken(token, special=token_type != _USER_DEFINED, normalized=False)
            for token, token_type in zip(tokens, types, strict=False)
            if token_type in (_UNKNOWN, _CONTROL, _USER_DEFINED)
        ]
    )
    _surround(tokenizer, settings)
    named = {
        variable: tokens[number]
        for name, variable in _TEMPLATE_NAMES.items()
        if (number := settings.get(f"{name}_token_id")) in range(len(tokens))
    }
    unused = frozenset(number for number, token_type in enumerate(types) if token_type == _UNUSED)
    template = metadata.get("tokenizer.chat_template")
    return Vocabulary(tokenizer, named, template if isinstance(template, str) else None, unused)
