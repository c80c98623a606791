"""From OpenAI's messages and tools to those that chat templates take."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ferrule.llm._server import limits
from ferrule.llm._server.errors import HttpError
from ferrule.llm._server.fields import Fields, parse_json

_ROLES = ("user", "assistant", "system", "developer", "tool")
_TEXT_FIELDS = ("name", "tool_call_id", "reasoning_content", "reasoning")


@dataclass(frozen=True)
class OfferedTools:
    definitions: list[dict[str, Any]]
    required: list[str]
    """The reply must call one of these."""
    is_strict: bool
    is_parallel: bool


def _text_of_part(value: Any, path: str) -> str:
    part = Fields(value, path)
    part.take_choice("type", "text")
    return str(part.take("text", str))


def _call(value: Any, path: str) -> dict[str, Any]:
    call = Fields(value, path)
    call.take_choice("type", "function")
    function = call.take_object("function")
    name, arguments = function.take("name", str), function.take("arguments", str, dict, default="")
    if isinstance(arguments, str):
        arguments = parse_json(arguments or "{}", f"{path}.function.arguments")
    if not isinstance(arguments, dict):
        function.refuse("arguments", "must hold an object")
    return {"id": call.take("id", str), "type": "function", "function": {"name": name, "arguments": arguments}}


def _message(value: Any, path: str, knows_developer: bool) -> dict[str, Any]:
    """Clients send replies back with fields of their own, such as `parsed`, so unknown ones are let through."""
    fields = Fields(value, path)
    if (role := fields.take("role", str)) not in _ROLES:
        fields.refuse("role", f"must be one of {', '.join(_ROLES)}")
    for name in fields.take_all("audio", "function_call"):
        fields.refuse(name, "is not supported")
    content = (
        fields.take("content", str, list, default="") if role == "assistant" else fields.take("content", str, list)
    )
    if isinstance(content, list):
        content = "\n".join(_text_of_part(part, f"{path}.content[{at}]") for at, part in enumerate(content))
    message = {"role": "system" if role == "developer" and not knows_developer else role, "content": content}
    if calls := fields.take("tool_calls", list, default=[]):
        message["tool_calls"] = [_call(call, f"{path}.tool_calls[{at}]") for at, call in enumerate(calls)]
    return message | {name: fields.take(name, str, default=None) for name in _TEXT_FIELDS}


def take_messages(fields: Fields, knows_developer: bool) -> list[dict[str, Any]]:
    """For a template that does not know the role of developer, that is a system message."""
    messages = fields.take("messages", list)
    fields.check_length("messages", messages, 1, limits.MESSAGES)
    return [_message(message, f"messages[{at}]", knows_developer) for at, message in enumerate(messages)]


def _definition(value: Any, path: str) -> tuple[dict[str, Any], bool]:
    """And whether it is strict."""
    tool = Fields(value, path)
    tool.take_choice("type", "function")
    function = tool.take_object("function")
    # Some templates fail without a description.
    definition = {"name": function.take("name", str), "description": function.take("description", str, default="")}
    if not definition["name"] or not all(each.isalnum() or each in "_-." for each in definition["name"]):
        function.refuse("name", "must be made of letters, digits, underscores, dashes and dots")
    if (parameters := function.take_schema("parameters", default=None)) is not None:
        definition["parameters"] = parameters
    is_strict = function.take("strict", bool, default=False)
    function.finish()
    tool.finish()
    return {"type": "function", "function": definition}, is_strict


def _required_names(choice: str | dict[str, Any], names: list[str]) -> list[str]:
    if choice in ("auto", "none"):
        return []
    if choice == "required" and names:
        return names
    if isinstance(choice, dict):
        fields = Fields(choice, "tool_choice")
        fields.take_choice("type", "function")
        if (name := fields.take_object("function").take("name", str)) in names:
            return [name]
    message = 'tool_choice must be "auto" or "none", or with tools, "required" or one of them'
    raise HttpError(400, message, parameter="tool_choice")


def take_tools(fields: Fields) -> OfferedTools:
    tools = fields.take("tools", list, default=[])
    fields.check_length("tools", tools, 0, limits.TOOLS)
    checked = [_definition(tool, f"tools[{at}]") for at, tool in enumerate(tools)]
    choice = fields.take("tool_choice", str, dict, default="auto")
    offered = [] if choice == "none" else checked
    return OfferedTools(
        [definition for definition, _ in offered],
        _required_names(choice, [definition["function"]["name"] for definition, _ in offered]),
        any(is_strict for _, is_strict in offered),
        fields.take("parallel_tool_calls", bool, default=True),
    )
