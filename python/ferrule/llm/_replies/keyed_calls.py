"""The formats of tool calls that write each argument in a syntax of their own."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from ferrule._errors import InputError
from ferrule.llm._replies.cursor import JSON, Cursor
from ferrule.llm._replies.grammar import Grammar, literal, one_of
from ferrule.llm._replies.json_calls import CallFormat, checked_call
from ferrule.llm._replies.reply import Schema, ToolCall, Tools

_ANNOTATIONS = {"title", "description", "default", "examples", "$schema", "$comment"}
_DEFINITIONS = ("$defs", "definitions")
_PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties", *_DEFINITIONS, *_ANNOTATIONS}
# Templates print these with Python's `str`.
_PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}
_TYPE_NAMES = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}


def _is_free_text(schema: Any) -> bool:
    return isinstance(schema, Mapping) and schema.get("type") == "string" and schema.keys() <= {"type", *_ANNOTATIONS}


def _words_of(schema: Any) -> list[str]:
    """If it is a choice among strings."""
    words = schema.get("enum") if isinstance(schema, Mapping) else None
    return words if isinstance(words, list) and all(isinstance(word, str) and word for word in words) else []


def _types_of(schema: Any) -> set[str]:
    if not isinstance(schema, Mapping):
        return set()
    named = schema.get("type")
    types = {name for name in (named if isinstance(named, list) else [named]) if isinstance(name, str)}
    for choices in schema.get("anyOf"), schema.get("oneOf"):
        if isinstance(choices, list):
            types.update(*map(_types_of, choices))
    return types


def _arguments_rule(
    grammar: Grammar, name: str, parameters: Schema, separator: str, rule_of: Callable[[str, Any], str]
) -> str:
    """The properties in their order, with the optional ones or without."""
    properties, required = parameters.get("properties", {}), parameters.get("required", [])
    if others := parameters.keys() - _PLAIN_OBJECT:
        raise InputError(f"this model's calls cannot be made to follow '{min(others)}' in the parameters of {name}")
    if not isinstance(properties, Mapping) or not isinstance(required, list):
        raise InputError(f"in the parameters of {name}, properties must be an object, and required a list")
    if missing := [key for key in required if not isinstance(key, str) or key not in properties]:
        raise InputError(f"the tool {name} requires {missing[0]!r}, which is not among its properties")
    # Built from the end: `first` matches the remaining arguments if none came before them, and `later` if some did.
    first = later = '""'
    for key, schema in reversed(list(properties.items())):
        argument = grammar.rule(rule_of(key, schema))
        if key in required:
            first, later = f"{argument} {later}", f"{literal(separator)} {argument} {later}"
        else:
            first, later = f"{argument} {later} | {first}", f"({literal(separator)} {argument})? {later}"
        first, later = grammar.rule(first), grammar.rule(later)
    return first


def _json_rule(grammar: Grammar, schema: Any, parameters: Schema) -> str:
    definitions = {key: parameters[key] for key in _DEFINITIONS if key in parameters}
    return grammar.json({"allOf": [schema], **definitions})


def _typed(text: str, schema: Any) -> Any:
    """Strings have no quotes, so only the schema tells 1 from "1"."""
    if _is_free_text(schema) or text in _words_of(schema):
        return text
    try:
        value = _PYTHON_CONSTANTS[text] if text in _PYTHON_CONSTANTS else JSON.decode(text)
    except ValueError:
        return text
    types = _types_of(schema)
    return value if isinstance(value, str) or "string" not in types or types & _TYPE_NAMES[type(value)] else text


class QwenXml(CallFormat):
    """Qwen3-Coder and Qwen3.5: `<tool_call><function=f><parameter=x>1</parameter></function></tool_call>`"""

    opening, separator = "<tool_call>", "\n"
    markers = ("<tool_call>", "</tool_call>")

    def read(self, text: Cursor, tools: Tools) -> list[ToolCall]:
        text.expect("<function=")
        name, arguments = text.through(">"), {}
        properties = tools.get(name, {}).get("properties")
        while text.skip("<parameter="):
            key, value = text.through(">"), text.through("</parameter>").removeprefix("\n").removesuffix("\n")
            arguments[key] = _typed(value, properties.get(key) if isinstance(properties, Mapping) else None)
        text.expect("</function>")
        text.skip("</tool_call>")
        return [checked_call(name, arguments)]

    def rule(self, grammar: Grammar, name: str, parameters: Schema) -> str:
        def argument(key: str, schema: Any) -> str:
            head = literal(f"<parameter={key}>\n")
            if _is_free_text(schema):
                return rf'{head} {grammar.text_through("</parameter>")} "\n"'
            if words := _words_of(schema):
                return head + one_of(literal(f"{word}\n</parameter>\n") for word in words)
            return rf'{head} {_json_rule(grammar, schema, parameters)} "\n</parameter>\n"'

        head = literal(f"\n<function={name}>\n")
        return rf'{head} {_arguments_rule(grammar, name, parameters, "", argument)} "</function>\n</tool_call>"'


_QUOTE = '<|"|>'


def _gemma_value(text: Cursor) -> Any:
    if text.skip(_QUOTE):
        return text.through(_QUOTE)
    if text.skip("{"):
        return _gemma_members(text)
    if text.skip("["):
        items = []
        while not text.skip("]"):
            items.append(_gemma_value(text))
            text.skip(",")
        return items
    for spelling, constant in _PYTHON_CONSTANTS.items():
        if text.skip(spelling):
            return constant
    return text.json()


def _gemma_members(text: Cursor) -> dict[str, Any]:
    members = {}
    while not text.skip("}"):
        if text.sees(_QUOTE) or text.sees('"'):
            key = _gemma_value(text)
            text.expect(":")
        else:
            key = text.through(":").strip()
        members[key] = _gemma_value(text)
        text.skip(",")
    return members


class Gemma(CallFormat):
    """Gemma 4: `<|tool_call>call:f{x:1,y:<|"|>text<|"|>}<tool_call|>`"""

    opening, separator = "<|tool_call>", ""
    markers = ("<|tool_call>", "<tool_call|>", _QUOTE)

    def read(self, text: Cursor, tools: Tools) -> list[ToolCall]:
        text.expect("call:")
        call = checked_call(text.through("{"), _gemma_members(text))
        text.skip("<tool_call|>")
        return [call]

    def rule(self, grammar: Grammar, name: str, parameters: Schema) -> str:
        def argument(key: str, schema: Any) -> str:
            head = literal(f"{key}:")
            if _is_free_text(schema):
                return f"{head} {literal(_QUOTE)} {grammar.text_through(_QUOTE)}"
            if words := _words_of(schema):
                return head + one_of(literal(_QUOTE + word + _QUOTE) for word in words)
            return f"{head} {_json_rule(grammar, schema, parameters)}"

        head = literal(f"call:{name}{{")
        return f'{head} {_arguments_rule(grammar, name, parameters, ",", argument)} "}}<tool_call|>"'
