"""Text to tokens and back, from what a model's files say."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ferrule._errors import ModelError
from ferrule.llm._text.chat_encoder import ChatEncoder
from ferrule.llm._text.detokenizer import Detokenizer
from ferrule.llm._text.folder_vocabulary import vocabulary_from_folder
from ferrule.llm._text.gguf_vocabulary import vocabulary_from_gguf
from ferrule.llm._text.vocabulary import encode


class Tokenizer:
    def __init__(self, files: Mapping[str, Any], architecture: str = "llama") -> None:
        """`files` has the texts of a Hugging Face folder's files, or else the metadata of a GGUF file."""
        if "tokenizer.json" not in files and "tokenizer.ggml.tokens" not in files:
            raise ModelError("the model has no tokenizer, so it takes only token ids. A folder needs a tokenizer.json")
        try:
            if "tokenizer.json" in files:
                self._vocabulary = vocabulary_from_folder(files, architecture)
            else:
                self._vocabulary = vocabulary_from_gguf(files)
        except ModelError:
            raise
        except Exception as error:  # The tokenizers package raises nothing narrower.
            raise ModelError(f"the model's tokenizer is damaged: {error!r}") from error
        self._detokenizer = Detokenizer(self._vocabulary)

    @functools.cached_property
    def _chat_encoder(self) -> ChatEncoder:
        return ChatEncoder(self._vocabulary)

    def encode(self, text: str) -> list[int]:
        return encode(self._vocabulary.tokenizer, text, adds_start=True)

    def encode_chat(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        return self._chat_encoder.encode(messages)

    def stream(self, tokens: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """Yields the text that `tokens` add to that of `after`, in whole characters."""
        return self._detokenizer.stream(tokens, after)
