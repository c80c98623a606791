"""Chat templates, with the variables, filters and tags that transformers gives them."""

from __future__ import annotations

import datetime
import json
from collections.abc import Mapping
from typing import NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox

from ferrule._errors import Error, InputError, ModelError
from ferrule.llm._text.chat import Chat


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
        self._variables: dict[str, object] = {**named_tokens, "documents": None, "add_generation_prompt": True}

    def render(self, chat: Chat) -> str:
        try:
            return str(
                self._template.render(self._variables | chat.variables, messages=chat.messages, tools=chat.tools)
            )
        except Error:
            raise
        except Exception as error:  # Its expressions raise whatever Python's do.
            raise ModelError(f"the model's chat template failed: {error}") from error
