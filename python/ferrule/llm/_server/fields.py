"""Reads a request's JSON. A field that nothing takes is refused, so that none is silently ignored."""

from __future__ import annotations

import json
import reprlib
from collections.abc import Sized
from typing import Any, NoReturn

from ferrule.llm._server import limits
from ferrule.llm._server.errors import HttpError

_KINDS = {str: "a string", int: "an integer", bool: "true or false", list: "an array", dict: "an object"}
_REQUIRED: Any = object()
# These only label a request, and change no result.
_LABELS = ("user", "metadata", "safety_identifier", "prompt_cache_key")


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"JSON has no {name}")


def parse_json(text: str | bytes, name: str) -> Any:
    too_deep = HttpError(400, f"{name} is nested more than {limits.NESTING} deep")
    try:
        whole = json.loads(text, parse_constant=_refuse_constant)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise HttpError(400, f"{name} is not JSON: {error}") from None
    level = [whole] if type(whole) in (list, dict) else []
    for _ in range(limits.NESTING):
        children = (each.values() if type(each) is dict else each for each in level)
        if not (level := [child for each in children for child in each if type(child) in (list, dict)]):
            return whole
    raise too_deep


class Fields:
    """Of one object. Null stands for a missing field."""

    def __init__(self, value: Any, path: str = "") -> None:
        if not isinstance(value, dict):
            raise HttpError(400, f"{path or 'the body'} must be an object", parameter=path or None)
        self._left = {name: each for name, each in value.items() if each is not None}
        self._prefix = f"{path}." if path else ""

    @staticmethod
    def of_request(body: bytes, model_name: str) -> Fields:
        fields = Fields(parse_json(body, "the body"))
        if (asked := fields.take("model", str, default=model_name)) != model_name:
            message = f"this server has no model {reprlib.repr(asked)}. It has '{model_name}'"
            raise HttpError(404, message, parameter="model", code="model_not_found")
        fields.take_all(*_LABELS)
        return fields

    def refuse(self, name: str, problem: str) -> NoReturn:
        raise HttpError(400, f"{self._prefix}{name} {problem}", parameter=self._prefix + name)

    def take(self, name: str, *kinds: type, default: Any = _REQUIRED) -> Any:
        if name not in self._left:
            return self.refuse(name, "is missing") if default is _REQUIRED else default
        if type(value := self._left.pop(name)) not in kinds:
            self.refuse(name, f"must be {' or '.join(_KINDS[kind] for kind in kinds)}")
        return value

    def take_all(self, *names: str) -> dict[str, Any]:
        """Those that are there, unchecked."""
        return {name: self._left.pop(name) for name in names if name in self._left}

    def take_object(self, name: str) -> Fields:
        return Fields(self.take(name, dict), self._prefix + name)

    def take_choice(self, name: str, *choices: object) -> Any:
        """The first is the default."""
        if (value := self._left.pop(name, choices[0])) not in choices:
            self.refuse(name, f"can only be {' or '.join(map(json.dumps, choices))}")
        return value

    def take_count(self, name: str, least: int, most: int, default: int | None) -> Any:
        if (count := self.take(name, int, default=default)) is not None and not least <= count <= most:
            self.refuse(name, f"must be from {least} to {most}")
        return count

    def check_length(self, name: str, items: Sized, least: int, most: int) -> None:
        if not least <= len(items) <= most:
            self.refuse(name, f"must have from {least} to {most} items, not {len(items)}")

    def take_schema(self, name: str, default: Any = _REQUIRED) -> Any:
        schema = self.take(name, dict, default=default)
        if len(json.dumps(schema, separators=(",", ":"))) > limits.SCHEMA_BYTES:
            self.refuse(name, f"is larger than the limit of {limits.SCHEMA_BYTES} bytes")
        return schema

    def finish(self) -> None:
        for name in self._left:
            self.refuse(name[:100], "is not supported")
