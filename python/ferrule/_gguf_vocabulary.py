"""Rebuilds a tokenizer from the vocabulary in a GGUF file."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from ferrule._errors import ModelError

_UNKNOWN, _CONTROL, _USER_DEFINED = 2, 3, 4
_SPACE = "\u2581"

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
    if patterns[0] in (_QWEN2, _QWEN35):
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentence_piece(settings: Mapping[str, Any], vocabulary: dict[str, int]) -> Tokenizer:
    """SentencePiece merges whichever neighbours make the token with the best score."""
    by_score = sorted(vocabulary, key=lambda token: -settings["scores"][vocabulary[token]])
    halves = ((token[:cut], token[cut:]) for token in by_score for cut in range(1, len(token)))
    merges = [(left, right) for left, right in halves if left in vocabulary and right in vocabulary]
    unknown = settings["tokens"][settings.get("unknown_token_id", 0)]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    adds_space = settings.get("add_space_prefix", True)
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend(_SPACE)] * adds_space + [normalizers.Replace(" ", _SPACE)]
    )
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1, 0)] * adds_space)
    return tokenizer


def tokenizer_from_gguf(metadata: Mapping[str, Any]) -> tuple[Tokenizer, dict[str, str]]:
    """Also gives the special tokens that chat templates name."""
    settings = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    kinds = {"gpt2": _byte_level, "llama": _sentence_piece}
    if (kind := settings.get("model")) not in kinds:
        raise ModelError(f"the kind of tokenizer {kind!r} is not supported. These are: {', '.join(kinds)}")
    tokens = settings["tokens"]
    tokenizer = kinds[kind](settings, {token: number for number, token in enumerate(tokens)})
    tokenizer.add_tokens(
        [
            AddedToken(token, special=token_type != _USER_DEFINED, normalized=False)
            for token, token_type in zip(tokens, settings.get("token_type", ()), strict=False)
            if token_type in (_UNKNOWN, _CONTROL, _USER_DEFINED)
        ]
    )
    special = {
        f"{name}_token": tokens[settings[f"{name}_token_id"]]
        for name in ("bos", "eos")
        if f"{name}_token_id" in settings
    }
    usually_starts = kind == "llama" or _WORD_PATTERNS[settings["pre"]][0] in (_LLAMA3, _TEKKEN)
    if settings.get("add_bos_token", usually_starts) and "bos_token" in special:
        start = {"id": "start", "ids": [settings["bos_token_id"]], "tokens": [special["bos_token"]]}
        tokenizer.post_processor = processors.TemplateProcessing(single="start $A", special_tokens=[start])
    return tokenizer, special
