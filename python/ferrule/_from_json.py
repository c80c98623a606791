"""Turns the native module's JSON into the dataclasses of `ferrule._records`."""

from __future__ import annotations

import json
from dataclasses import fields
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin

import numpy as np

from ferrule import _native

Record = TypeVar("Record")


def from_json(kind: type[Record], text: str) -> Record:
    record: Record = _converted(kind, json.loads(text))
    return record


def _converted(kind: Any, value: Any) -> Any:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is np.dtype:
        return _native.numpy_dtype(value)
    if isinstance(value, list):
        return tuple(_converted(arguments[0], item) for item in value)
    if not isinstance(value, dict):
        return value
    if origin is dict:
        return {key: _converted(arguments[1], item) for key, item in value.items()}
    record = arguments[0] if origin is UnionType else kind
    return record(
        **{each.name: _converted(each.type, value[each.name]) for each in fields(record) if each.name in value}
    )
