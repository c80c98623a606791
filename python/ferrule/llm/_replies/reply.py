"""A reply taken apart, and the tools that it may call."""

from __future__ import annotations

import secrets
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ferrule._errors import InputError

Schema = Mapping[str, Any]
Tools = Mapping[str, Schema]
"""The schema of each function's arguments, by its name."""

# Mistral's templates refuse any id but nine letters and digits.
_ID_LENGTH = 9


def _new_id() -> str:
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(_ID_LENGTH))


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    id: str = field(default_factory=_new_id, compare=False)
    """For the `tool_call_id` of the message that answers it."""


@dataclass(slots=True)
class Reply:
    """All of one, or what some more text adds to it."""

    content: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()

    def add(self, more: Reply) -> Reply:
        self.content += more.content
        self.reasoning += more.reasoning
        self.tool_calls += more.tool_calls
        return self

    def as_message(self) -> dict[str, Any]:
        """As chat templates take it."""
        message: dict[str, Any] = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in self.tool_calls
            ]
        return message


def tools_by_name(tools: Sequence[Mapping[str, Any]] | None) -> Tools:
    """Templates take a function's definition with or without OpenAI's wrapper."""
    named: dict[str, Schema] = {}
    for position, tool in enumerate(tools or ()):
        function = tool.get("function", tool)
        if not isinstance(function, Mapping) or not isinstance(name := function.get("name"), str):
            raise InputError(f'tool {position} has no name, as in {{"type": "function", "function": {{"name": "f"}}}}')
        if name in named:
            raise InputError(f"two tools are named {name}")
        named[name] = function.get("parameters") or {"type": "object", "properties": {}, "additionalProperties": False}
        if not isinstance(named[name], Mapping):
            raise InputError(f"the parameters of the tool {name} must be a JSON schema")
    return named
