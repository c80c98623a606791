"""What a caller gives to a chat template, with only JSON's types.

A template is code from the model's file, and could call the methods of any other object.
"""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ferrule._errors import InputError

Message = dict[str, Any]

# These are arguments of transformers' apply_chat_template. As variables they would clash, or silently do nothing.
_NOT_VARIABLES = ("messages", "tools", "chat_template", "continue_final_message")
# Templates differ in what they call an assistant's reasoning.
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


@dataclasses.dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: list[dict[str, Any]] | None
    variables: dict[str, Any]


def _as_json(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    raise TypeError(f"it holds a {type(value).__name__}")


def _normalized(message: Message) -> Message:
    message = {key: value for key, value in message.items() if value is not None}
    reasoning = [message[key] for key in _REASONING_KEYS if key in message]
    return {"thinking": reasoning[0]} | message | {"reasoning_content": reasoning[0]} if reasoning else message


def _plain(name: str, value: object) -> Any:
    try:
        return json.loads(json.dumps(value, default=_as_json))
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{name} must be made of what JSON can hold: {error}") from None


def _is_list_of_objects(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(each, dict) for each in value)


def plain_chat(
    messages: Sequence[Mapping[str, Any]],
    tools: Sequence[Mapping[str, Any]] | None,
    variables: Mapping[str, Any] | None,
) -> Chat:
    said = _plain("messages", list(messages) if isinstance(messages, Iterable) else messages)
    if not said or not _is_list_of_objects(said) or not all(isinstance(each.get("role"), str) for each in said):
        raise InputError('messages must be a list such as [{"role": "user", "content": "Hello"}]')
    schemas = _plain("tools", tools)
    if schemas is not None and not _is_list_of_objects(schemas):
        raise InputError('tools must be a list such as [{"type": "function", "function": {"name": "search"}}]')
    others = _plain("variables", {} if variables is None else variables)
    if not isinstance(others, dict):
        raise InputError('variables must be a mapping such as {"enable_thinking": False}')
    if refused := [name for name in _NOT_VARIABLES if name in others]:
        raise InputError(f"'{refused[0]}' cannot be given as a variable of the chat template")
    return Chat([_normalized(message) for message in said], schemas, others)
