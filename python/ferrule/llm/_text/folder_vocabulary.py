"""The tokenizer of a Hugging Face folder: tokenizer.json, with the changes that transformers makes to it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken, Tokenizer, normalizers, pre_tokenizers, processors

from ferrule._errors import ModelError
from ferrule.llm._text.tokenizer_classes import DEFAULT_TOKENS, PLAIN, tokenizer_class
from ferrule.llm._text.vocabulary import DEFAULT_TEMPLATE, SPACE, Vocabulary, sentence_piece_decoder, usable_templates
from ferrule.llm._text.word_rules import TEKKEN, isolating

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_UNSUPPORTED = ("split_special_tokens", "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output")
# `fix_mistral_regex` counts only for these, and only with a vocabulary that is too large to be SentencePiece's.
_MISTRALS = ("mistral", "mistral3", "ministral", "pixtral", "voxtral")
_LARGE_VOCABULARY = 100_000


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
    # All at once, since each call builds the matcher anew, and Gemma 3 has thousands.
    tokenizer.add_tokens([_added_token(numbered[number]) for number in sorted(numbered)])
    for number, token in numbered.items():
        if tokenizer.token_to_id(_text_of(token)) != number:
            raise ModelError(f"the tokenizer's files disagree on the number of the token {_text_of(token)!r}")
    listed = settings.get("extra_special_tokens") or settings.get("additional_special_tokens")
    special = [*_named_tokens(settings).values(), *(listed if isinstance(listed, list) else ())]
    known = {token.content: token for token in tokenizer.get_added_tokens_decoder().values()}
    tokenizer.add_tokens([_added_token(token, special=True) for token in special if _text_of(token) not in known])
    # A named token is special, whatever its own flag says.
    named = [known[text] for text in map(_text_of, _named_tokens(settings).values()) if text in known]
    tokenizer.add_tokens([_added_token(token.__getstate__(), special=True) for token in named if not token.special])


def _mark_spaces_as_llama(tokenizer: Tokenizer, settings: Mapping[str, Any]) -> None:
    """transformers' LlamaTokenizer decides where a space is added from these settings, whatever tokenizer.json says."""
    adds_space = settings.get("add_prefix_space") is not False
    scheme = "always" if settings.get("legacy") else "first"
    tokenizer.normalizer = normalizers.Sequence([])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, scheme if adds_space else "never", split=False)
    tokenizer.decoder = sentence_piece_decoder(adds_space)


def _mark_spaces_as_gemma(tokenizer: Tokenizer) -> None:
    """transformers' GemmaTokenizer adds no space and cuts no words, whatever tokenizer.json says."""
    tokenizer.normalizer = normalizers.Replace(" ", SPACE)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([])
    tokenizer.decoder = sentence_piece_decoder(adds_space=False)


def _apply_class(name: str, tokenizer: Tokenizer, settings: Mapping[str, Any]) -> None:
    """A byte-level class also has a rule for words. That of tokenizer.json stays, as the model was trained with it."""
    if name == "LlamaTokenizer":
        _mark_spaces_as_llama(tokenizer, settings)
    elif name == "GemmaTokenizer":
        _mark_spaces_as_gemma(tokenizer)
    elif name != PLAIN:
        if settings.get("add_prefix_space"):
            raise ModelError(f"tokenizer_config.json: 'add_prefix_space' is not supported with {name}")
        tokenizer.normalizer = normalizers.Sequence([]) if name == "GPT2Tokenizer" else normalizers.NFC()
    if name == "GPTNeoXTokenizer":
        # It puts no token before or after a text.
        tokenizer.post_processor = processors.Sequence([])


def _fix_mistral_regex(tokenizer: Tokenizer) -> None:
    """Some of Mistral's folders were published with another model's pattern in place of Tekken's."""
    if not isinstance(tokenizer.pre_tokenizer, pre_tokenizers.Sequence):
        raise ModelError("tokenizer_config.json: 'fix_mistral_regex' is set, but tokenizer.json has no pattern to fix")
    tokenizer.pre_tokenizer[0] = isolating(TEKKEN)


def _templates(given: Any) -> dict[str, str]:
    if isinstance(given, list):
        given = {each["name"]: each["template"] for each in given}
    return usable_templates(given if isinstance(given, dict) else {DEFAULT_TEMPLATE: given})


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
    class_name = tokenizer_class(settings, architecture)
    # DeepSeek's folders, among others, name Llama's class for a byte-level vocabulary.
    if class_name == "LlamaTokenizer" and not getattr(tokenizer.model, "byte_fallback", False):
        class_name = PLAIN
    settings = DEFAULT_TOKENS[class_name] | settings
    _apply_class(class_name, tokenizer, settings)
    _add_tokens(tokenizer, settings, numbered)
    if (
        settings.get("fix_mistral_regex")
        and architecture in _MISTRALS
        and tokenizer.get_vocab_size() > _LARGE_VOCABULARY
    ):
        _fix_mistral_regex(tokenizer)

    named = {name: _text_of(token) for name, token in _named_tokens(settings).items()}
    template = text_of("chat_template.jinja", "") or settings.get("chat_template")
    # A model that also takes images may keep its template with the processor alone.
    template = template or json.loads(text_of("chat_template.json")).get("chat_template")
    return Vocabulary(tokenizer, named, _templates(template))
