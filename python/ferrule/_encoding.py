"""Strings, sequences, optionals and maps, to and from the numeric tensors that compiled code carries them in.

`src/import/onnx/boundary.hpp` says which tensors those are.
"""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ferrule import _native
from ferrule._errors import InputError
from ferrule._records import Manifest, TensorInfo


class _Strings:
    """The codes of one run: those of the model's strings, and later ones for any others that its inputs bring."""

    def __init__(self, codes: dict[str, int], table: NDArray[Any]) -> None:
        self._codes = codes
        self._table = table
        self._others: dict[str, int] = {}

    def encode(self, strings: Any) -> NDArray[np.int64]:
        array = np.asarray(strings, dtype=object)
        known = self._codes
        codes = [known[each] if type(each) is str and each in known else self._code_of(each) for each in array.flat]
        return np.array(codes, np.int64).reshape(array.shape)

    def decode(self, codes: NDArray[Any]) -> NDArray[Any]:
        table = np.concatenate([self._table, _objects(list(self._others))]) if self._others else self._table
        return np.reshape(table[codes.ravel()], codes.shape)

    def _code_of(self, element: object) -> int:
        # As in ONNX Runtime, an element that is no string counts as its text, such as a category that is missing.
        string = element.decode() if isinstance(element, bytes) else str(element)
        if string in self._codes:
            return self._codes[string]
        return self._others.setdefault(string, len(self._codes) + len(self._others))


def _objects(strings: list[str]) -> NDArray[Any]:
    return np.array(strings, dtype=object)


def _on_host(array: Any) -> NDArray[Any]:
    if not isinstance(array, np.ndarray):
        raise InputError("a model that gives strings, sequences, optionals or maps takes its inputs from the host")
    return array


@dataclass(frozen=True)
class _Value:
    """An input or an output that is more than a numeric tensor."""

    name: str
    optional: bool
    sequence: bool
    keys: str | None
    dtype: str
    shape: list[int | str]

    def other_carriers(self) -> list[str]:
        """The tensors beside the one that has its name."""
        if self.keys:
            return [f"{self.name}:keys"]
        suffixes = ["ranks", "sizes"] if self.optional or self.sequence else []
        return [f"{self.name}:{suffix}" for suffix in suffixes + ["present"] * (self.optional and self.sequence)]

    def describe(self, carrier: TensorInfo) -> TensorInfo:
        container = f"map({'string' if self.keys == 'string' else 'int64'},tensor({{}}))" if self.keys else "tensor({})"
        shape = tuple(self.shape) if self.optional else carrier.shape
        if self.sequence:
            container = f"seq({container})"
        return TensorInfo(
            self.name,
            np.dtype(object) if self.dtype == "string" else carrier.dtype,
            () if self.sequence or self.keys else shape,
            f"optional({container})" if self.optional else container,
        )

    def encode(self, value: Any, strings: _Strings) -> list[NDArray[Any]]:
        is_absent = value is None and self.optional
        if self.sequence and not is_absent and (isinstance(value, str) or not isinstance(value, Sequence)):
            raise TypeError(f"it must be a list, not {type(value).__name__}")
        if self.keys:
            return self._encode_maps(value, strings)
        if not self.sequence and not self.optional:
            return [self._encode_tensor(value, strings)]
        elements = [self._encode_tensor(each, strings) for each in ([] if is_absent else self._listed(value))]
        return [
            np.concatenate([np.empty(0, self._stored_type()), *(each.ravel() for each in elements)]),
            np.array([each.ndim for each in elements], np.int64),
            np.array([size for each in elements for size in each.shape], np.int64),
            np.ones(0 if is_absent else 1, bool),
        ]

    def decode(self, tensor: Any, others: list[Any], strings: _Strings) -> Any:
        tensor = strings.decode(_on_host(tensor)) if self.dtype == "string" else _on_host(tensor)
        if self.keys:
            keys = (strings.decode(others[0]) if self.keys == "string" else others[0]).tolist()
            if self.sequence and self.dtype == "f32":
                return _native.rows_as_dicts(keys, tensor)
            maps = [dict(zip(keys, row, strict=True)) for row in self._listed(tensor.tolist())]
            return maps if self.sequence else maps[0]
        if not others:
            return tensor
        ranks, sizes = others[0].tolist(), iter(others[1].tolist())
        elements, start = [], 0
        for rank in ranks:
            shape = [next(sizes) for _ in range(rank)]
            elements.append(tensor[start : start + math.prod(shape)].reshape(shape))
            start += math.prod(shape)
        if self.sequence:
            return None if self.optional and others[2].size == 0 else elements
        return elements[0] if elements else None

    def _listed(self, value: Any) -> Any:
        return value if self.sequence else [value]

    def _stored_type(self) -> np.dtype[Any]:
        return _native.numpy_dtype("i64" if self.dtype == "string" else self.dtype)

    def _encode_tensor(self, value: Any, strings: _Strings) -> NDArray[Any]:
        if self.dtype == "string":
            if value is None or (isinstance(value, np.ndarray) and value.dtype.kind not in "OUST"):
                raise TypeError(f"it must hold strings, not {getattr(value, 'dtype', None)}")
            return strings.encode(value)
        array = np.asarray(value)
        if array.dtype != self._stored_type():
            raise TypeError(f"its elements must be {self._stored_type()}, not {array.dtype}")
        return array

    def _encode_maps(self, value: Any, strings: _Strings) -> list[NDArray[Any]]:
        # ONNX Runtime also takes a lone map in a list.
        maps = value if isinstance(value, list | tuple) and (self.sequence or len(value) == 1) else [value]
        if not all(isinstance(each, Mapping) and each.keys() == maps[0].keys() for each in maps):
            raise TypeError("it must be a list of dicts with the same keys" if self.sequence else "it must be a dict")
        keys = list(maps[0]) if maps else []
        if not all(isinstance(key, str if self.keys == "string" else int | np.integer) for key in keys):
            raise TypeError(f"its keys must be {'strings' if self.keys == 'string' else 'integers'}")
        rows = [[each[key] for key in keys] for each in maps]
        values = strings.encode(rows) if self.dtype == "string" else np.array(rows, self._stored_type())
        return [
            values.reshape((len(maps), len(keys)) if self.sequence else len(keys)),
            strings.encode(keys) if self.keys == "string" else np.array(keys, np.int64),
        ]


class Encoding:
    """Stands between a caller and a model whose manifest has an `encoding`."""

    def __init__(self, carriers: Manifest) -> None:
        description = json.loads(carriers.encoding)
        self._inputs, self._outputs = (
            [(value, value.other_carriers()) for value in (_Value(**each) for each in description[side])]
            for side in ("inputs", "outputs")
        )
        self._table = _objects(description["strings"])
        self._codes = {string: code for code, string in enumerate(description["strings"])}
        self.manifest = replace(
            carriers,
            inputs=_described(carriers.inputs, self._inputs),
            outputs=_described(carriers.outputs, self._outputs),
        )

    def encode(self, feeds: dict[str, Any]) -> tuple[dict[str, Any], _Strings]:
        """The feeds as tensors, and what `decode` needs. An optional that is left out is empty."""
        strings = _Strings(self._codes, self._table)
        tensors = dict(feeds) if self._inputs else feeds
        for value, others in self._inputs:
            if value.name not in feeds and not value.optional:
                names = ", ".join(repr(info.name) for info in self.manifest.inputs)
                raise InputError(f"the input {value.name!r} is missing. The model takes {names}")
            try:
                tensors.update(zip([value.name, *others], value.encode(feeds.get(value.name), strings), strict=False))
            except (TypeError, ValueError, OverflowError) as error:
                raise InputError(f"input {value.name!r}: {error}") from error
        return tensors, strings

    def decode(self, results: dict[str, Any], strings: _Strings) -> dict[str, Any]:
        """Changes `results`, and keeps their order."""
        for value, others in self._outputs:
            results[value.name] = value.decode(results[value.name], [results.pop(name) for name in others], strings)
        return results


def _described(carriers: tuple[TensorInfo, ...], values: list[tuple[_Value, list[str]]]) -> tuple[TensorInfo, ...]:
    by_name = {value.name: value for value, _ in values}
    hidden = {name for _, others in values for name in others}
    return tuple(
        by_name[info.name].describe(info) if info.name in by_name else info
        for info in carriers
        if info.name not in hidden
    )


def encoded(carriers: Manifest, feeds: dict[str, Any]) -> dict[str, Any]:
    """For what runs a model and gives none of its outputs."""
    return Encoding(carriers).encode(feeds)[0] if carriers.encoding else feeds
