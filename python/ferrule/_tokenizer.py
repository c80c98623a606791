"""Text to tokens and back, and chat templates, from what a model's files say."""

from __future__ import annotations

import datetime
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.sandbox
import tokenizers

from ferrule._errors import InputError, ModelError
from ferrule._gguf_vocabulary import tokenizer_from_gguf

# Enough to hold a character that is spread over several tokens, and to tell whether a space starts the text.
_CONTEXT_TOKENS = 8


def _refuse(message: str) -> NoReturn:
    raise InputError(f"the chat template refuses these messages: {message}")


def _to_json(value: object, indent: int | None = None) -> str:
    """Jinja's own filter escapes for HTML."""
    return json.dumps(value, ensure_ascii=False, indent=indent)


class Tokenizer:
    def __init__(self, files: Mapping[str, Any]) -> None:
        """`files` has the texts of a Hugging Face folder's files, or else the metadata of a GGUF file."""
        if "tokenizer.json" not in files and "tokenizer.ggml.tokens" not in files:
            raise ModelError("the model has no tokenizer, so it takes only token ids. A folder needs a tokenizer.json")
        try:
            (self._read_folder if "tokenizer.json" in files else self._read_gguf)(files)
        except ModelError:
            raise
        except Exception as error:  # The tokenizers package raises nothing narrower.
            raise ModelError(f"the model's tokenizer is damaged: {error!r}") from error
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

    def _read_folder(self, files: Mapping[str, Any]) -> None:
        def text_of(name: str, otherwise: str = "{}") -> str:
            return str(files.get(name, otherwise)).removeprefix("\ufeff")

        self._tokenizer = tokenizers.Tokenizer.from_str(text_of("tokenizer.json"))
        settings = json.loads(text_of("special_tokens_map.json")) | json.loads(text_of("tokenizer_config.json"))
        self._special = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in settings.items()
            if name.endswith("_token") and isinstance(token, dict | str)
        }
        template = text_of("chat_template.jinja", "") or settings.get("chat_template")
        named = {each["name"]: each["template"] for each in template} if isinstance(template, list) else {}
        self._template = named.get("default", template)

    def _read_gguf(self, metadata: Mapping[str, Any]) -> None:
        self._tokenizer, self._special = tokenizer_from_gguf(metadata)
        self._template = metadata.get("tokenizer.chat_template")

    def encode(self, text: str, adds_start: bool = True) -> list[int]:
        try:
            return list(self._tokenizer.encode(text, add_special_tokens=adds_start).ids)
        except (TypeError, UnicodeError):
            raise InputError("the prompt is not valid Unicode text") from None

    def encode_chat(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        if not isinstance(self._template, str):
            raise ModelError("the model has no chat template. Use generate")
        if isinstance(messages, str) or not all(isinstance(each, Mapping) and "role" in each for each in messages):
            raise InputError('messages must be a list such as [{"role": "user", "content": "Hello"}]')
        # A template is code from the model's file.
        sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = _to_json
        sandbox.globals |= {"raise_exception": _refuse, "strftime_now": datetime.datetime.now().strftime}
        try:
            text = sandbox.from_string(self._template).render(
                messages=messages, add_generation_prompt=True, **self._special
            )
        except (jinja2.TemplateError, TypeError, ArithmeticError, RecursionError) as error:
            raise ModelError(f"the model's chat template failed: {error}") from error
        return self.encode(text, adds_start=False)

    def stream(self, tokens: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """Yields whole characters only. A token's text depends on those before it, so a few are decoded again."""
        window = list(after[-_CONTEXT_TOKENS:])
        shown = self._tokenizer.decode(window)
        text = shown
        for token in tokens:
            window.append(token)
            text = self._tokenizer.decode(window)
            if len(text) > len(shown) and not text.endswith("\ufffd"):
                yield text[len(shown) :]
                window = window[-_CONTEXT_TOKENS:]
                while window and self._tokenizer.decode(window).startswith("\ufffd"):
                    window.pop(0)
                text = shown = self._tokenizer.decode(window)
        if len(text) > len(shown):
            yield text[len(shown) :]
