"""How a single workload is written: seeded operands, a small ONNX graph over them, and the same in PyTorch."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

OPSET = 23
IR_VERSION = 11
# Ops whose later outputs are not optional.
REQUIRED_OUTPUTS = {"TopK": 2}


@dataclass(frozen=True)
class Operand:
    draw: Callable[[np.random.Generator], NDArray[Any]]
    is_constant: bool = False


def normal(*shape: int, dtype: Any = np.float32) -> Operand:
    return Operand(lambda random: random.standard_normal(shape, dtype=dtype))


def uniform(low: float, high: float, *shape: int, dtype: Any = np.float32) -> Operand:
    return Operand(lambda random: low + (high - low) * random.random(shape, dtype=dtype))


def distinct(*shape: int) -> Operand:
    """No two are equal, so every engine must give the same indices."""
    return Operand(lambda random: random.permutation(math.prod(shape)).astype(np.float32).reshape(shape) / 1024 - 9)


def indices(limit: int, *shape: int) -> Operand:
    return Operand(lambda random: random.integers(limit, size=shape))


def flags(share: float, *shape: int) -> Operand:
    return Operand(lambda random: random.random(shape, dtype=np.float32) < share)


def constant(operand: Operand) -> Operand:
    return replace(operand, is_constant=True)


def weight(*shape: int) -> Operand:
    return constant(uniform(-0.05, 0.05, *shape))


@dataclass(frozen=True, eq=False)
class Node:
    kind: str
    inputs: tuple[Any, ...]  # Values, names of operands, numbers, lists of numbers, or None for an absent one.
    attributes: dict[str, Any]


@dataclass(frozen=True)
class Value:
    node: Node
    number: int = 0

    def output(self, number: int) -> Value:
        """Another output of the same node."""
        return Value(self.node, number)

    def with_next(self) -> tuple[Value, Value]:
        return self, self.output(self.number + 1)


class _Ops:
    def __getattr__(self, kind: str) -> Callable[..., Value]:
        return lambda *inputs, **attributes: Value(Node(kind, inputs, attributes))


# `op.Conv(x, w, strides=[2, 2])` is the first output of that ONNX node.
op = _Ops()


def as_tuple(results: Any) -> tuple[Any, ...]:
    return tuple(results) if isinstance(results, tuple) else (results,)


@dataclass(frozen=True)
class Workload:
    """`graph` and `eager` both take the operands, and give one result or a tuple."""

    name: str
    operands: list[Operand]
    graph: Callable[..., Value | tuple[Value, ...]]
    eager: Callable[..., Any]
    # Turns the operands into the arguments of `eager`, once, where PyTorch wants them in another form.
    prepare: Callable[..., tuple[Any, ...]] = lambda *tensors: tensors

    def draw(self) -> dict[str, NDArray[Any]]:
        random = np.random.default_rng(0)
        return {f"x{place}": operand.draw(random) for place, operand in enumerate(self.operands)}

    def inputs_among(self, operands: dict[str, Any]) -> dict[str, Any]:
        pairs = zip(operands.items(), self.operands, strict=True)
        return {name: array for (name, array), operand in pairs if not operand.is_constant}

    def to_onnx(self, arrays: dict[str, NDArray[Any]]) -> bytes:
        inputs = self.inputs_among(arrays)
        constants = [numpy_helper.from_array(array, name) for name, array in arrays.items() if name not in inputs]
        nodes: dict[Node, onnx.NodeProto] = {}

        def name_of(value: Any) -> str:
            if value is None or isinstance(value, str):
                return value or ""
            if not isinstance(value, Value):
                array = np.asarray(value)
                array = array.astype(np.float32) if array.dtype == np.float64 else array
                constants.append(numpy_helper.from_array(array, f"c{len(constants)}"))
                return str(constants[-1].name)
            node = value.node
            if node not in nodes:
                names = [name_of(each) for each in node.inputs]
                nodes[node] = helper.make_node(node.kind, names, [], f"{node.kind}{len(nodes)}", **node.attributes)
            made = nodes[node]
            while len(made.output) < max(value.number + 1, REQUIRED_OUTPUTS.get(node.kind, 1)):
                made.output.append(f"{made.name}_{len(made.output)}")
            return str(made.output[value.number])

        outputs = [helper.make_empty_tensor_value_info(name_of(value)) for value in as_tuple(self.graph(*arrays))]
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in inputs.items()
        ]
        graph = helper.make_graph(list(nodes.values()), self.name, declared, outputs, constants)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION)
        return bytes(model.SerializeToString())
