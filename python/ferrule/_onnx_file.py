"""What an ONNX file declares about itself, read in place: no weight is touched, and the package `onnx` is not needed.

The field numbers are those of onnx.proto.
"""

from __future__ import annotations

import mmap
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ferrule._errors import ModelError

_VARINT, _FIXED64, _BYTES, _FIXED32 = 0, 1, 2, 5

# By TensorProto.DataType, in ONNX Runtime's spelling.
_ELEMENT_TYPES = (
    *(
        "undefined",
        "float",
        "uint8",
        "int8",
        "uint16",
        "int16",
        "int32",
        "int64",
        "string",
        "bool",
        "float16",
        "double",
    ),
    *("uint32", "uint64", "complex64", "complex128", "bfloat16", "float8e4m3fn", "float8e4m3fnuz", "float8e5m2"),
    *("float8e5m2fnuz", "uint4", "int4", "float4e2m1", "float8e8m0", "uint2", "int2"),
)

# For each kind of message, the fields through which a tensor can be reached.
_WAYS_TO_TENSORS = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", 5: "tensor", 15: "sparse tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse tensor", 23: "sparse tensor"},
    "sparse tensor": {1: "tensor", 2: "tensor"},
    "tensor": {},
}


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    """The number, and the position after it."""
    number = 0
    for count, byte in enumerate(data[at : at + 10]):
        number |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return number, at + count + 1
    raise ModelError("it is truncated, or not an ONNX file")


class _Message:
    """One level of a protobuf message."""

    def __init__(self, data: memoryview) -> None:
        self.data = data
        self.integers: dict[int, int] = {}
        self.parts: dict[int, list[memoryview]] = defaultdict(list)
        at = 0
        while at < len(data):
            key, at = _varint(data, at)
            field, kind = divmod(key, 8)
            if kind == _VARINT:
                number, at = _varint(data, at)
                self.integers[field] = number - 2**64 if number >= 2**63 else number
                continue
            size, at = _varint(data, at) if kind == _BYTES else ({_FIXED64: 8, _FIXED32: 4}.get(kind, -1), at)
            if not 0 <= size <= len(data) - at:
                raise ModelError("it is truncated, or not an ONNX file")
            self.parts[field].append(data[at : at + size])
            at += size

    def each(self, field: int) -> Iterator[_Message]:
        return map(_Message, self.parts[field])

    def one(self, field: int) -> _Message:
        return _Message(self.parts[field][-1] if self.parts[field] else memoryview(b""))

    def text(self, field: int) -> str:
        return str(self.parts[field][-1], errors="replace") if self.parts[field] else ""

    def entries(self, field: int) -> dict[str, str]:
        return {entry.text(1): entry.text(2) for entry in self.each(field)}


def _encoded(field: int, content: bytes | memoryview) -> bytes:
    """A field that holds bytes. Its number is below 16."""
    digits = [len(content) >> shift & 0x7F for shift in range(0, max(len(content).bit_length(), 1), 7)]
    return bytes([field << 3 | _BYTES, *(digit | 0x80 for digit in digits[:-1]), digits[-1]]) + content


@dataclass(frozen=True)
class NodeArg:
    """An input or an output, as ONNX Runtime describes one."""

    name: str
    type: str
    """Such as "tensor(float)" or "seq(map(string,tensor(float)))"."""
    shape: list[int | str | None]
    """A size that varies is its symbol, or None if it has none."""


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


def _element_type(message: _Message) -> str:
    code = message.integers.get(1, 0)
    return _ELEMENT_TYPES[code if 0 <= code < len(_ELEMENT_TYPES) else 0]


def _type_name(type_: _Message) -> str:
    if type_.parts[4]:
        return f"seq({_type_name(type_.one(4).one(1))})"
    if type_.parts[5]:
        return f"map({_element_type(type_.one(5))},{_type_name(type_.one(5).one(2))})"
    if type_.parts[9]:
        return f"optional({_type_name(type_.one(9).one(1))})"
    return f"tensor({_element_type(type_.one(1))})"


def _node_arg(info: _Message) -> NodeArg:
    type_ = info.one(2)
    tensor = (type_.one(9).one(1) if type_.parts[9] else type_).one(1)
    sizes = ((axis.integers.get(1, -1), axis.text(2)) for axis in tensor.one(2).each(1))
    return NodeArg(info.text(1), _type_name(type_), [size if size >= 0 else symbol or None for size, symbol in sizes])


def _locations(message: _Message, kind: str) -> Iterator[str]:
    if kind == "tensor" and message.integers.get(14):
        yield message.entries(13).get("location", "")
    for field, inner_kind in _WAYS_TO_TENSORS[kind].items():
        for inner in message.each(field):
            yield from _locations(inner, inner_kind)


class OnnxFile:
    def __init__(self, source: Path | bytes) -> None:
        try:
            self._model = _Message(memoryview(source if isinstance(source, bytes) else _mapped(source)))
            self._graph = self._model.one(7)
        except (ModelError, OSError, ValueError) as error:
            raise ModelError(f"cannot read {'the model' if isinstance(source, bytes) else source}: {error}") from None

    def inputs(self) -> list[NodeArg]:
        return [_node_arg(info) for info in self._graph.each(11)]

    def outputs(self) -> list[NodeArg]:
        return [_node_arg(info) for info in self._graph.each(12)]

    def initializer_names(self) -> set[str]:
        return {tensor.text(8) for tensor in (*self._graph.each(5), *(each.one(1) for each in self._graph.each(15)))}

    def ir_version(self) -> int:
        return self._model.integers.get(1, 0)

    def metadata(self) -> ModelMetadata:
        model, graph = self._model, self._graph
        version = model.integers.get(5, 2**63 - 1)  # ONNX Runtime's number for none.
        return ModelMetadata(
            model.text(2), graph.text(2), graph.text(10), model.text(4), model.text(6), version, model.entries(14)
        )

    def external_files(self) -> set[str]:
        """Relative to the model's folder."""
        return set(_locations(self._model, "model"))

    def with_only_its_inputs(self) -> bytes:
        """A model that takes the same tensors, and gives them back."""
        tensors = [info.data for info in self._graph.each(11) if info.one(2).parts[1]]
        graph = b"".join(_encoded(field, info) for field in (11, 12) for info in tensors)
        ir_version_8, opset_17 = b"\x08\x08", _encoded(8, b"\x10\x11")
        return ir_version_8 + opset_17 + _encoded(7, graph)


def _mapped(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
