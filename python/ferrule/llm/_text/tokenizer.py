"""Text to tokens and back, from what a model's files say."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ferrule._errors import ModelError
from ferrule.llm._text.chat import plain_chat
from ferrule.llm._text.chat_encoder import ChatEncoder
from ferrule.llm._text.detokenizer import Detokenizer, TokenBytes
from ferrule.llm._text.folder_vocabulary import vocabulary_from_folder
from ferrule.llm._text.gguf_vocabulary import vocabulary_from_gguf
from ferrule.llm._text.vocabulary import encode


class Tokenizer:
    def __init__(self, files: Mapping[str, Any], architecture: str = "llama") -> None:
        """`files` has the texts of a Hugging Face folder's files, or else the metadata of a GGUF file.

        `architecture` is the folder's `model_type`, or the file's `general.architecture`.
        """
        if "tokenizer.json" not in files and "tokenizer.ggml.tokens" not in files:
            raise ModelError("the model has no tokenizer, so it takes only token ids. A folder needs a tokenizer.json")
        try:
            if "tokenizer.json" in files:
                self._vocabulary = vocabulary_from_folder(files, architecture)
            else:
                self._vocabulary = vocabulary_from_gguf(files, architecture)
        except ModelError:
            raise
        except Exception as error:  # The tokenizers package raises nothing narrower.
            raise ModelError(f"the model's tokenizer is damaged: {error!r}") from error
        self._token_bytes = {keeps: TokenBytes(self._vocabulary, keeps) for keeps in (False, True)}

    @functools.cached_property
    def _chat_encoder(self) -> ChatEncoder:
        return ChatEncoder(self._vocabulary)

    def encode(self, text: str) -> list[int]:
        return encode(self._vocabulary.tokenizer, text, adds_start=True)

    def encode_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """`tools` are JSON schemas, and `variables` are the template's others, such as `enable_thinking`.

        Text in either stays text, as a user's does, even if it spells a control token.
        """
        return self._chat_encoder.encode(plain_chat(messages, tools, variables))

    def detokenizer(self, after: Sequence[int] = (), *, keep_special: bool = False) -> Detokenizer:
        """Takes tokens one at a time, and gives the text that they add to that of `after`."""
        return Detokenizer(self._token_bytes[bool(keep_special)], after)

    def stream(self, tokens: Iterable[int], after: Sequence[int] = (), *, keep_special: bool = False) -> Iterator[str]:
        """Yields the text that `tokens` add to that of `after`, in whole characters."""
        detokenizer = self.detokenizer(after, keep_special=keep_special)
        yield from filter(None, map(detokenizer.push, tokens))
        if rest := detokenizer.finish():
            yield rest
