"""Writes grammars in llguidance's dialect of Lark. They describe text, so a marker may be one token or several."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping

from ferrule._errors import InputError
from ferrule.llm._replies.reply import Schema

ANY_TEXT = "/(?s:.*)/"
# Free whitespace would let a model write nothing else until it runs out of tokens.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def one_of(choices: Iterable[str]) -> str:
    return f"({' | '.join(choices)})"


class Grammar:
    """Each method adds a rule, and gives its name."""

    def __init__(self) -> None:
        self._rules: list[str] = []

    def rule(self, body: str, attributes: str = "") -> str:
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{attributes}: {body}")
        return name

    def text_through(self, marker: str) -> str:
        """Any text, up to and with the first such marker."""
        return self.rule(f"{ANY_TEXT} {literal(marker)}", "[lazy]")

    def json(self, schema: Schema) -> str:
        if not isinstance(schema, Mapping):
            raise InputError(f"json_schema must be a mapping such as {{'type': 'object'}}, not {type(schema).__name__}")
        try:
            return self.rule(f"%json {json.dumps({**schema, 'x-guidance': _JSON_STYLE}, allow_nan=False)}")
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(f"a JSON schema must be made of what JSON can hold: {error}") from None

    def starting_with(self, body: str) -> str:
        """The finished grammar."""
        return "\n".join([f"start: {body}", *self._rules])


def json_grammar(schema: Schema | None) -> str | None:
    grammar = Grammar()
    return None if schema is None else grammar.starting_with(grammar.json(schema))
