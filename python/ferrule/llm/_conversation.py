"""`ferrule-llm chat`: a conversation that outlives Ctrl-C and a full context."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from ferrule._errors import InputError
from ferrule._extras import needing_extra
from ferrule.llm._language_model import LanguageModel

# Turns are dropped until this share of the context is free for the reply, or as much as it may need.
_REPLY_SHARE = 1 / 4


def show(pieces: Iterable[str]) -> None:
    try:
        for piece in pieces:
            print(piece, end="", flush=True)
    finally:
        print(flush=True)


def _note(text: str) -> None:
    print(f"[{text}]", file=sys.stderr, flush=True)


class Conversation:
    def __init__(self, model: LanguageModel, system: str | None, sampling: Mapping[str, Any]) -> None:
        self._model, self._sampling = model, sampling
        self._system = [{"role": "system", "content": system}] if system else []
        self._earlier: list[dict[str, Any]] = []
        """Questions and replies, in turns."""

    def answer(self, text: str) -> None:
        """If it is interrupted, the reply so far stays in the conversation. If it is refused, nothing changes."""
        question = {"role": "user", "content": text}
        kept = self._turns_that_fit(question)
        with self._model.chat([*self._system, *kept, question], **self._sampling) as reply:
            if dropped := (len(self._earlier) - len(kept)) // 2:
                _note(f"The context is full. Oldest turns dropped: {dropped}")
            try:
                show(reply)
            finally:
                # Some templates refuse an empty reply.
                self._earlier = [*kept, question, reply.message] if reply.content else kept
        if reply.finish_reason == "length" and len(reply.logprobs) < self._sampling["max_tokens"]:
            _note("The reply has reached the end of the context")

    def _turns_that_fit(self, question: dict[str, Any]) -> list[dict[str, Any]]:
        context = self._model.context
        room = context - min(self._sampling["max_tokens"], int(context * _REPLY_SHARE))
        kept = self._earlier
        while kept and len(self._model._tokenizer.encode_chat([*self._system, *kept, question])) > room:
            kept = kept[2:]
        return kept


def chat_in_terminal(conversation: Conversation) -> None:
    with needing_extra("llm"):
        from ferrule.llm._prompt import turns
    for text in turns():
        try:
            with contextlib.suppress(KeyboardInterrupt):
                conversation.answer(text)
        except InputError as error:
            print(f"error: {error}", file=sys.stderr)


def chat_in_pipe(conversation: Conversation) -> None:
    for line in sys.stdin:
        if line.strip():
            conversation.answer(line.strip())
