"""The tokenizer of a Hugging Face folder: tokenizer.json, with the changes that transformers makes to it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, normalizers, pre_tokenizers

from ferrule._errors import ModelError
from ferrule.llm._text.vocabulary import SPACE, Vocabulary, sentence_piece_decoder

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_LLAMA_TOKENS = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
_UNSUPPORTED = (
    "split_special_tokens",
    "fix_mistral_regex",
    "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output",
)


def _text_of(token: str | Mapping[str, Any]) -> str:
    return token if isinstance(token, str) else str(token["content"])


def _added_token(token: str | Mapping[str, Any], **flags: bool) -> AddedToken:
    given = {} if isinstance(token, str) else {flag: token[flag] for flag in _TOKEN_FLAGS if flag in token}
    return AddedToken(_text_of(token), **(given | flags))


def _named_tokens(settings: Mapping[str, Any]) -> dict[str, Any]:
    named = {name: token for name, token in settings.items() if name.endswith("_token")}
    for key in ("model_specific_special_tokens", "extra_special_tokens"):
        if isinstance(settings.get(key), dict):
            named |= settings[key]
    return {name: token for name, token in named.items() if isinstance(token, dict | str)}


def _add_tokens(tokenizer: Tokenizer, settings: Mapping[str, Any], numbered: Mapping[int, Any]) -> None:
    """The settings may list tokens that tokenizer.json lacks, and their flags win over its own."""
    for number, token in sorted(numbered.items()):
        tokenizer.add_tokens([_added_token(token)])
        if tokenizer.token_to_id(_text_of(token)) != number:
            raise ModelError(f"the tokenizer's files disagree on the number of the token {_text_of(token)!r}")
    listed = settings.get("extra_special_tokens") or settings.get("additional_special_tokens")
    special = [*_named_tokens(settings).values(), *(listed if isinstance(listed, list) else ())]
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    tokenizer.add_tokens([_added_token(token, special=True) for token in special if _text_of(token) not in known])


def _mark_spaces_as_llama(tokenizer: Tokenizer, settings: Mapping[str, Any]) -> None:
    """transformers' LlamaTokenizer decides where a space is added from these settings, whatever tokenizer.json says."""
    adds_space = settings.get("add_prefix_space") is not False
    scheme = "always" if settings.get("legacy") else "first"
    tokenizer.normalizer = normalizers.Sequence([])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, scheme if adds_space else "never", split=False)
    tokenizer.decoder = sentence_piece_decoder(adds_space)


def _default_template(template: Any) -> str | None:
    if isinstance(template, list):
        template = {each["name"]: each["template"] for each in template}
    if isinstance(template, dict):
        template = template.get("default")
    return template if isinstance(template, str) else None


def vocabulary_from_folder(files: Mapping[str, str], architecture: str) -> Vocabulary:
    """`files` has the text of each, by its name."""

    def text_of(name: str, otherwise: str = "{}") -> str:
        return files.get(name, otherwise).removeprefix("\ufeff")

    tokenizer = Tokenizer.from_str(text_of("tokenizer.json"))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    settings = json.loads(text_of("tokenizer_config.json"))
    if "added_tokens_decoder" in settings:
        numbered = {int(number): token for number, token in settings["added_tokens_decoder"].items()}
    else:
        # Older folders keep the same in two other files.
        settings |= json.loads(text_of("special_tokens_map.json"))
        added = json.loads(text_of("added_tokens.json"))
        numbered = {number: token for token, number in added.items() if tokenizer.token_to_id(token) is None}

    if refused := [name for name in _UNSUPPORTED if settings.get(name)]:
        raise ModelError(f"tokenizer_config.json: the setting '{refused[0]}' is not supported")
    is_byte_level = isinstance(tokenizer.decoder, decoders.ByteLevel)
    is_llama = settings.get("tokenizer_class") in ("LlamaTokenizer", "LlamaTokenizerFast")
    if is_llama and architecture == "llama" and getattr(tokenizer.model, "byte_fallback", False):
        settings = _LLAMA_TOKENS | settings
        _mark_spaces_as_llama(tokenizer, settings)
    elif is_byte_level and settings.get("add_prefix_space") and not is_llama:
        raise ModelError("tokenizer_config.json: 'add_prefix_space' is not supported with a byte-level vocabulary")
    _add_tokens(tokenizer, settings, numbered)

    named = {name: _text_of(token) for name, token in _named_tokens(settings).items()}
    template = text_of("chat_template.jinja", "") or settings.get("chat_template")
    return Vocabulary(tokenizer, named, _default_template(template))
