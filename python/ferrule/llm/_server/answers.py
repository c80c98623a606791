"""The JSON of completions and chat completions, whole or as server-sent events."""

from __future__ import annotations

import collections
import json
import secrets
import time
from collections.abc import Callable
from typing import Any

from ferrule.llm._server.choice import Delta, Token
from ferrule.llm._server.orders import Order

# OpenAI's stand-in for minus infinity, which JSON lacks.
_LEAST_LOGPROB = -9999.0
_encode = json.JSONEncoder(separators=(",", ":")).encode


class Answer:
    """To one request. A subclass says what its route puts in a choice."""

    _id_prefix: str
    _whole_kind: str
    _chunk_kind: str
    _around_text: tuple[str, str]
    """In the choice of a chunk that holds only text."""

    def __init__(self, order: Order, model_name: str, spelling_of: Callable[[int], bytes]) -> None:
        self._order, self._spelling_of = order, spelling_of
        self._head = {"id": self._id_prefix + secrets.token_hex(12), "created": int(time.time()), "model": model_name}
        self._chunk_start = f'data: {_encode(self._head | {"object": self._chunk_kind})[:-1]},"choices":['
        self._offsets: dict[int, int] = collections.defaultdict(int)

    def whole(self, choices: list[Delta], usage: dict[str, Any]) -> str:
        described = [self._choice(each, is_whole=True) for each in choices]
        return _encode(self._head | {"object": self._whole_kind, "choices": described, "usage": usage})

    def first_events(self, choice_count: int) -> str:
        return ""

    def event(self, delta: Delta) -> str:
        """Empty if the delta says nothing."""
        reply = delta.reply
        if delta.finish_reason or reply.reasoning or (self._order.has_logprobs and delta.tokens):
            return self._chunk(self._choice(delta, is_whole=False))
        # Nearly every chunk is one of these, so it is written without a dictionary.
        ids = f',"token_ids":{[token[1] for token in delta.tokens]}' if self._order.has_token_ids else ""
        if not reply.content and not (ids and delta.tokens):
            return ""
        before, after = self._around_text
        return (
            f'{self._chunk_start}{{"index":{delta.index},{before}{_encode(reply.content)}{after}{ids},'
            '"logprobs":null,"finish_reason":null}]}\n\n'
        )

    def last_events(self, usage: dict[str, Any]) -> str:
        counts = f'{self._chunk_start}],"usage":{_encode(usage)}}}\n\n' if self._order.streams_usage else ""
        return f"{counts}data: [DONE]\n\n"

    def _chunk(self, choice: dict[str, Any]) -> str:
        return f"{self._chunk_start}{_encode(choice)}]}}\n\n"

    def _choice(self, delta: Delta, is_whole: bool) -> dict[str, Any]:
        choice = {"index": delta.index, **self._text(delta, is_whole)}
        if self._order.has_token_ids:
            choice["token_ids"] = [token[1] for token in delta.tokens]
        logprobs = self._logprobs(delta) if self._order.has_logprobs else None
        return choice | {"logprobs": logprobs, "finish_reason": delta.finish_reason}

    def _text(self, delta: Delta, is_whole: bool) -> dict[str, Any]:
        raise NotImplementedError

    def _logprobs(self, delta: Delta) -> dict[str, Any]:
        raise NotImplementedError


class Completion(Answer):
    _id_prefix, _whole_kind, _chunk_kind = "cmpl-", "text_completion", "text_completion"
    _around_text = '"text":', ""

    def _text(self, delta: Delta, is_whole: bool) -> dict[str, Any]:
        return {"text": delta.reply.content}

    def _logprobs(self, delta: Delta) -> dict[str, Any]:
        offsets = []
        for token in delta.tokens:
            offsets.append(self._offsets[delta.index])
            # Each character counts for the token that holds its first byte.
            self._offsets[delta.index] += sum(byte & 0xC0 != 0x80 for byte in self._spelling_of(token[1]))
        return {
            "tokens": [self._name_of(token[1]) for token in delta.tokens],
            "token_logprobs": [max(_LEAST_LOGPROB, token[2]) for token in delta.tokens],
            "top_logprobs": [self._likeliest(token) for token in delta.tokens],
            "text_offset": offsets,
        }

    def _likeliest(self, token: Token) -> dict[str, float]:
        """With the chosen one, as OpenAI has it."""
        return {self._name_of(each): max(_LEAST_LOGPROB, logprob) for each, logprob in (*token[3], token[1:3])}

    def _name_of(self, token: int) -> str:
        try:
            return self._spelling_of(token).decode()
        except UnicodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self._spelling_of(token))


class ChatCompletion(Answer):
    _id_prefix, _whole_kind, _chunk_kind = "chatcmpl-", "chat.completion", "chat.completion.chunk"
    _around_text = '"delta":{"content":', "}"

    def first_events(self, choice_count: int) -> str:
        start = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return "".join(self._chunk({"index": index} | start) for index in range(choice_count))

    def _text(self, delta: Delta, is_whole: bool) -> dict[str, Any]:
        reply = delta.reply
        calls = [
            {
                **({} if is_whole else {"index": index}),
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)},
            }
            for index, call in enumerate(reply.tool_calls)
        ]
        parts = {"content": reply.content, "reasoning_content": reply.reasoning, "tool_calls": calls}
        given = {name: part for name, part in parts.items() if part}
        return (
            {"message": {"role": "assistant", "content": None if calls else ""} | given}
            if is_whole
            else {"delta": given}
        )

    def _logprobs(self, delta: Delta) -> dict[str, Any]:
        content = [
            self._described(token, logprob) | {"top_logprobs": [self._described(*each) for each in top]}
            for _, token, logprob, top in delta.tokens
        ]
        return {"content": content}

    def _described(self, token: int, logprob: float) -> dict[str, Any]:
        data = self._spelling_of(token)
        return {"token": data.decode(errors="replace"), "logprob": max(_LEAST_LOGPROB, logprob), "bytes": list(data)}
