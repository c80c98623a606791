"""How a byte-level BPE cuts text into words before it merges. A GGUF file holds only a name for that."""

from __future__ import annotations

from dataclasses import dataclass

from tokenizers import Regex, pre_tokenizers


@dataclass(frozen=True)
class WordRule:
    patterns: list[str]
    """Each cuts up the pieces that the one before it left."""
    ignores_merges: bool = False
    """A word that is in the vocabulary is one token, even if no merges lead to it."""
    adds_bos: bool = False
    """For a file that does not say."""


def isolating(pattern: str) -> pre_tokenizers.PreTokenizer:
    """Each match is a piece, and so is the text between two."""
    return pre_tokenizers.Split(Regex(pattern), "isolated")


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_DIGIT = r"\p{N}"
_THREE_DIGITS = r"\p{N}{1,3}"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_SYMBOLS_AND_SLASHES = r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
_WHITESPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _cased_word(upper: str, lower: str, suffix: str = "") -> str:
    """A word that ends where lower case turns to upper."""
    return f"{_LEAD}{upper}*{lower}+{suffix}|{_LEAD}{upper}+{lower}*{suffix}"


def _pattern(word: str, number: str, symbols: str) -> str:
    return f"{word}|{number}|{symbols}|{_WHITESPACE}"


_WORD = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = _pattern(_WORD, _THREE_DIGITS, _SYMBOLS)
_QWEN2 = _pattern(_WORD, _DIGIT, _SYMBOLS)
_QWEN35 = _pattern(rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+", _DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*")
_SEED = _pattern(_WORD, _DIGIT, r" ?[^\s\p{L}\p{N}\r\n]+")
# In these rules llama.cpp knows the case of ASCII letters only, and any other letter counts as both.
_ASCII_CASES = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
_GPT4O = _pattern(_cased_word(*_ASCII_CASES, f"{_CONTRACTION}?"), _THREE_DIGITS, _SYMBOLS_AND_SLASHES)
_TEKKEN = _pattern(_cased_word(*_ASCII_CASES), _DIGIT, _SYMBOLS_AND_SLASHES)
_THOUSANDS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}"
_TEKKEN_THOUSANDS = _pattern(_cased_word(*_ASCII_CASES), _THOUSANDS, _SYMBOLS_AND_SLASHES)
_UNICODE_CASES = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
TEKKEN = _pattern(_cased_word(*_UNICODE_CASES), _DIGIT, _SYMBOLS_AND_SLASHES)
"""As Mistral's own tokenizer has it."""
_BAILING = rf"{_WORD}|{_DIGIT}|{_SYMBOLS}|\s*[\r\n]|\s+(?!\S)|\s+"
_BLOOM = " ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"
_FALCON = [r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}"]
_KIMI = _pattern(rf"\p{{Han}}+|{_LEAD}[\p{{L}}&&[^\p{{Han}}]]+{_CONTRACTION}?", _THREE_DIGITS, _SYMBOLS)
# Its words run on across single spaces.
_EXAONE_MOE = (
    rf"{_CONTRACTION}|{_LEAD}(?:\p{{L}}\p{{M}}*(?: \p{{L}}\p{{M}}*)*)+"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]?|\s*[\r\n]|\s+(?!\S)|\s+"
)

# The letters that had a case when DeepSeek listed them. Unicode's own classes have grown since.
_DEEPSEEK_LETTERS = (
    "A-Za-z\xb5\xc0-\xd6\xd8-\xf6\xf8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373\u0376\u0377"
    "\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f\u0531-\u0556"
    "\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a"
    "\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4"
    "\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc"
    "\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139\u213c-\u213f"
    "\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b"
    "\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a"
    "\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2\U00010cc0-\U00010cf2"
    "\U000118a0-\U000118df\U0001e900-\U0001e943"
)
# llama.cpp matches whitespace outside ASCII, such as U+3000, only with \s, and never within a range.
_DEEPSEEK_PUNCTUATION = "!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3001\u3002"
_ASIAN_SCRIPTS = "[\u0800-\u9fa5\uac00-\ud7ff&&\\S]+"
_DEEPSEEK_V2 = [
    r"[\r\n]", rf"\s?[{_DEEPSEEK_LETTERS}]+", rf"\s?[{_DEEPSEEK_PUNCTUATION}]+", r"\s+$", _ASIAN_SCRIPTS, r"\p{N}+",
]  # fmt: skip
_DEEPSEEK_CODER = [r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _ASIAN_SCRIPTS, _DIGIT]
_HAN_AND_KANA = "[\u4e00-\u9fa5\u3040-\u30ff]+"
_DEEPSEEK_V3 = [
    _THREE_DIGITS,
    _HAN_AND_KANA,
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _WHITESPACE,
]

# A name is that of the first model with the rule. Phi-4, OLMo 2 and 3 and Granite 4 have "dbrx", Granite 3 "refact",
# SmolLM3 "smaug-bpe", and GPT-OSS and Phi-4-mini "gpt-4o".
_RULES_BY_NAMES = {
    "gpt-2 phi-2 mpt olmo exaone4 granite-docling jais trillion gigachat a.x-4.0 mellum": WordRule([_GPT2]),
    "smollm starcoder refact command-r exaone codeshell minerva-7b mellum2": WordRule([_DIGIT, _GPT2]),
    "llama3 llama-v3 llama-bpe falcon3 falcon-h1 midm-2.0 lfm2": WordRule(
        [_LLAMA3], ignores_merges=True, adds_bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": WordRule([_LLAMA3]),
    "glm4 glm5": WordRule([_LLAMA3], ignores_merges=True),
    "qwen2 deepseek-r1-qwen hunyuan stablelm2 megrez kormo solar-open grok-2 domyn-edge": WordRule([_QWEN2]),
    "qwen35": WordRule([_QWEN35]),
    "laguna": WordRule([r"\n+", _QWEN2]),
    "seed-coder": WordRule([_SEED]),
    "bailingmoe bailingmoe2 llada-moe": WordRule([_BAILING]),
    "tekken pixtral": WordRule([_TEKKEN], ignores_merges=True, adds_bos=True),
    "tekken-num3": WordRule([_TEKKEN_THOUSANDS], ignores_merges=True, adds_bos=True),
    "gpt-4o llama4 minimax-m2 kanana2 talkie": WordRule([_GPT4O]),
    "inkling2": WordRule([_GPT4O], ignores_merges=True),
    "kimi-k2": WordRule([_KIMI]),
    "exaone-moe": WordRule([_EXAONE_MOE]),
    "falcon": WordRule(_FALCON),
    "bloom poro-chat gpt3-finnish": WordRule([_BLOOM]),
    "viking": WordRule([_BLOOM, _DIGIT]),
    "deepseek-llm": WordRule(_DEEPSEEK_V2),
    "deepseek-coder": WordRule(_DEEPSEEK_CODER),
    "deepseek-v3 hunyuan-dense hy_v4 joyai-llm": WordRule(_DEEPSEEK_V3),
}
WORD_RULES = {name: rule for names, rule in _RULES_BY_NAMES.items() for name in names.split()}
"""By the value of `tokenizer.ggml.pre`."""
