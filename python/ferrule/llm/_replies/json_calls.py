"""The formats of tool calls whose arguments are JSON, and what every format provides."""

from __future__ import annotations

import json
from typing import Any

from ferrule.llm._replies.cursor import JSON, Cursor
from ferrule.llm._replies.grammar import Grammar, literal, one_of
from ferrule.llm._replies.reply import Schema, ToolCall, Tools


class CallFormat:
    opening: str
    """What a call starts with, wherever in a reply. Empty if nothing marks one."""
    markers: tuple[str, ...]
    """Those that may be special tokens."""
    separator: str | None
    """Between calls. None if a reply has at most one."""

    def read(self, text: Cursor, tools: Tools) -> list[ToolCall]:
        """What follows one `opening`."""
        raise NotImplementedError

    def rule(self, grammar: Grammar, name: str, parameters: Schema) -> str:
        """For what follows `opening` in a call of this function."""
        raise NotImplementedError

    def rule_for_all(self, grammar: Grammar, tools: Tools, is_parallel: bool) -> str:
        """For what follows the first `opening` in a reply."""
        call = grammar.rule(one_of(self.rule(grammar, name, parameters) for name, parameters in tools.items()))
        if not is_parallel or self.separator is None:
            return call
        return f"{call} ({literal(self.separator + self.opening)} {call})*"


def checked_call(name: Any, arguments: Any) -> ToolCall:
    if isinstance(arguments, str):
        arguments = JSON.decode(arguments)
    if not isinstance(name, str) or not name.strip() or not isinstance(arguments, dict):
        raise ValueError("a call has a name, and an object of arguments")
    return ToolCall(name.strip(), arguments)


def _call_in(value: Any) -> ToolCall:
    if not isinstance(value, dict):
        raise ValueError("a call is an object")
    return checked_call(value.get("name"), value.get("arguments", value.get("parameters", {})))


def _object_rule(grammar: Grammar, name: str, key: str, parameters: Schema) -> str:
    head = f'{{"name": {json.dumps(name)}, "{key}": '
    return f'{literal(head)} {grammar.json(parameters)} "}}"'


class Hermes(CallFormat):
    """Qwen2.5 and Qwen3: `<tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>`"""

    opening, separator = "<tool_call>", "\n"
    markers = ("<tool_call>", "</tool_call>")

    def read(self, text: Cursor, tools: Tools) -> list[ToolCall]:
        call = _call_in(text.json())
        text.skip("</tool_call>")
        return [call]

    def rule(self, grammar: Grammar, name: str, parameters: Schema) -> str:
        return rf'"\n" {_object_rule(grammar, name, "arguments", parameters)} "\n</tool_call>"'


class Llama(CallFormat):
    """A whole reply such as `{"name": "f", "parameters": {"x": 1}}`, perhaps after `<|python_tag|>`."""

    opening, separator = "", None
    markers = ()

    def read(self, text: Cursor, tools: Tools) -> list[ToolCall]:
        value = text.json()
        call = _call_in(value)
        # Nothing else tells a call from an answer in JSON.
        if call.name not in tools or not value.keys() <= {"type", "name", "parameters", "arguments"}:
            raise ValueError("it is not a call")
        text.skip(";")
        return [call]

    def rule(self, grammar: Grammar, name: str, parameters: Schema) -> str:
        return _object_rule(grammar, name, "parameters", parameters)


class MistralList(CallFormat):
    """Mistral 7B and Nemo: `[TOOL_CALLS][{"name": "f", "arguments": {"x": 1}}]`"""

    opening, separator = "[TOOL_CALLS]", ", "
    markers = ("[TOOL_CALLS]",)

    def read(self, text: Cursor, tools: Tools) -> list[ToolCall]:
        calls = text.json()
        if not isinstance(calls, list) or not calls:
            raise ValueError("the calls are a list")
        return [_call_in(each) for each in calls]

    def rule(self, grammar: Grammar, name: str, parameters: Schema) -> str:
        return _object_rule(grammar, name, "arguments", parameters)

    def rule_for_all(self, grammar: Grammar, tools: Tools, is_parallel: bool) -> str:
        call = super().rule_for_all(grammar, tools, is_parallel=False)
        return f'"[" {call} (", " {call})* "]"' if is_parallel else f'"[" {call} "]"'


class Mistral(CallFormat):
    """Later models of Mistral's: `[TOOL_CALLS]f[ARGS]{"x": 1}`, where some put `[CALL_ID]` and an id after the name."""

    opening, separator = "[TOOL_CALLS]", ""
    markers = ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]")

    def read(self, text: Cursor, tools: Tools) -> list[ToolCall]:
        name = text.through("[ARGS]").partition("[CALL_ID]")[0]
        return [checked_call(name, text.json())]

    def rule(self, grammar: Grammar, name: str, parameters: Schema) -> str:
        return f'{literal(name)} ("[CALL_ID]" /[a-zA-Z0-9]{{9}}/)? "[ARGS]" {grammar.json(parameters)}'
