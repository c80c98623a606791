"""Text to tokens and back, from what a model's files say."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ferrule._errors import InputError, ModelError
from ferrule.llm._replies.markup import ExpectedReply, Markup
from ferrule.llm._replies.reply import Schema, tools_by_name
from ferrule.llm._text.chat import plain_chat
from ferrule.llm._text.chat_encoder import ChatEncoder
from ferrule.llm._text.detokenizer import Detokenizer, TokenBytes
from ferrule.llm._text.folder_vocabulary import vocabulary_from_folder
from ferrule.llm._text.gguf_vocabulary import vocabulary_from_gguf
from ferrule.llm._text.reader import TextReader
from ferrule.llm._text.vocabulary import encode

# Enough to hold a marker that opens or closes reasoning, even byte by byte.
_PROMPT_END_TOKENS = 24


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

    @functools.cached_property
    def _template_text(self) -> str:
        return "\n".join(self._vocabulary.chat_templates.values())

    @functools.cached_property
    def _markup(self) -> Markup:
        added = self._vocabulary.tokenizer.get_added_tokens_decoder().values()
        return Markup.of(self._template_text, [token.content for token in added])

    @functools.cached_property
    def _marked_bytes(self) -> TokenBytes:
        """Of the special tokens, it shows only those that mark the parts of a reply."""
        added = self._vocabulary.tokenizer.get_added_tokens_decoder()
        markers = frozenset(number for number, token in added.items() if self._markup.has_marker(token.content))
        return TokenBytes(dataclasses.replace(self._vocabulary, shown=markers), keep_special=False)

    def template_mentions(self, word: str) -> bool:
        return word in self._template_text

    def warm_up(self) -> None:
        """Builds now what the first chats would otherwise wait for."""
        if self._vocabulary.chat_templates:
            self._chat_encoder.warm_up()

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

    def start_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None,
        variables: Mapping[str, Any] | None,
        schema: Schema | None,
    ) -> tuple[list[int], ExpectedReply]:
        """The tokens of `encode_chat`, and how to read what follows them."""
        chat = plain_chat(messages, tools or None, variables)
        named = tools_by_name(chat.tools)
        if named and self._vocabulary.chat_templates and not self._markup.takes_tools:
            raise InputError("the model's chat template has no place for tools")
        tokens = self._chat_encoder.encode(chat)
        end = self.reader(keep_markers=True).read_all(tokens[-_PROMPT_END_TOKENS:])
        return tokens, ExpectedReply(self._markup, end, named, schema)

    def bytes_of(self, token: int) -> bytes:
        """Within a reply. Special tokens have none, unless they mark its parts."""
        return self._marked_bytes.within_text(token)

    def spelling_of(self, token: int) -> bytes:
        """Special tokens have theirs too."""
        return self._token_bytes[True].within_text(token)

    def reader(self, stop: Sequence[str] = (), after: Sequence[int] = (), *, keep_markers: bool = False) -> TextReader:
        """A detokenizer that ends at a stop string. `keep_markers` is for text that a reply's parser will read."""
        return TextReader(Detokenizer(self._marked_bytes if keep_markers else self._token_bytes[False], after), stop)

    def detokenizer(self, after: Sequence[int] = (), *, keep_special: bool = False) -> Detokenizer:
        """Takes tokens one at a time, and gives the text that they add to that of `after`."""
        return Detokenizer(self._token_bytes[bool(keep_special)], after)

    def stream(self, tokens: Iterable[int], after: Sequence[int] = (), *, keep_special: bool = False) -> Iterator[str]:
        """Yields the text that `tokens` add to that of `after`, in whole characters."""
        detokenizer = self.detokenizer(after, keep_special=keep_special)
        yield from filter(None, map(detokenizer.push, tokens))
        if rest := detokenizer.finish():
            yield rest
