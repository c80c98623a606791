"""Chat templates, with the variables, filters and tags that transformers gives them."""

from __future__ import annotations

import dataclasses
import datetime
import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox
import numpy as np

from ferrule._errors import Error, InputError, ModelError

Message = dict[str, Any]

# Templates differ in what they call an assistant's reasoning.
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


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


def plain_messages(messages: Sequence[Mapping[str, Any]]) -> list[Message]:
    """A copy with only JSON's types. A template is code from the model's file, and could call any object's methods."""
    try:
        plain = json.loads(json.dumps(list(messages), default=_as_json))
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"messages must be a list of what JSON can hold: {error}") from None
    if not all(isinstance(each, dict) and isinstance(each.get("role"), str) for each in plain):
        raise InputError('messages must be a list such as [{"role": "user", "content": "Hello"}]')
    return [_normalized(message) for message in plain]


class _GenerationTag(jinja2.ext.Extension):  # type: ignore[misc]
    """`{% generation %}` marks the assistant's part for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _refuse(message: str) -> NoReturn:
    raise InputError(f"the chat template refuses these messages: {message}")


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes for HTML, and takes other arguments."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


class ChatTemplate:
    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
        )
        sandbox.filters["tojson"] = _to_json
        sandbox.globals["raise_exception"] = _refuse
        sandbox.globals["strftime_now"] = lambda format: datetime.datetime.now().strftime(format)
        try:
            self._template = sandbox.from_string(source)
        except (jinja2.TemplateError, RecursionError) as error:
            raise ModelError(f"the model's chat template is damaged: {error}") from error
        self._variables = {**named_tokens, "tools": None, "documents": None, "add_generation_prompt": True}

    def render(self, messages: list[Message]) -> str:
        try:
            return str(self._template.render(self._variables, messages=messages))
        except Error:
            raise
        except Exception as error:  # Its expressions raise whatever Python's do.
            raise ModelError(f"the model's chat template failed: {error}") from error
