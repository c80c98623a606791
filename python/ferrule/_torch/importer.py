"""From a graph of ATen ops, as `torch.export` and `torch.compile` trace them, to the builder."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.fx import Node

from ferrule import ops
from ferrule._errors import ModelError
from ferrule._native import Dim, Graph, Value
from ferrule._torch.rule import Call, numpy_type, rule_name, to_numpy, zero_unless
from ferrule._torch.rules import RULES
from ferrule._torch.strides import base_of, dense_order, inverse, is_dense

# All but the first are on sizes and types, which the guards of torch.compile or `ferrule._torch.export` check.
_ASSERTIONS = (
    "_assert_async",
    "_assert_tensor_metadata",
    "_assert_scalar",
    "sym_constrain_range",
    "sym_constrain_range_for_size",
)


def _is_size(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.SymInt | torch.SymBool | int)


def check_ops(graph: Any) -> None:
    """Names every op that has no rule, at once."""
    missing: dict[str, str] = {}
    for node in graph.nodes:
        is_known = rule_name(node.target) in (*RULES, *_ASSERTIONS, "as_strided") or node.target is operator.getitem
        if node.op == "call_function" and not is_known and not _is_size(node):
            missing.setdefault(str(node.target), node.name)
    if missing:
        raise ModelError("Ferrule lacks these ops: " + ", ".join(f"{op} (at {name})" for op, name in missing.items()))


class Importer:
    def __init__(self, module: Any, symbols: Mapping[str, Any] | None = None) -> None:
        """`symbols` gives some of PyTorch's symbols other names, or sizes."""
        self.graph = Graph("torch")
        self.values: dict[Node, Any] = {}
        self._module = module
        self._symbols = symbols or {}

    def size(self, size: Any) -> Any:
        expression = size.node.expr if isinstance(size, torch.SymInt) else size
        if isinstance(expression, int) or expression.is_Integer:
            return int(expression)
        if expression.is_Symbol:
            return Dim(self._symbols.get(expression.name, expression.name)) + 0
        parts = [self.size(part) for part in expression.args]
        kind = type(expression).__name__
        if kind in ("Add", "Mul", "FloorDiv", "CleanDiv"):
            return functools.reduce({"Add": operator.add, "Mul": operator.mul}.get(kind, operator.floordiv), parts)
        if kind in ("Pow", "PowByNatural") and isinstance(parts[1], int) and parts[1] > 0:
            return functools.reduce(operator.mul, [parts[0]] * parts[1])
        if kind in ("Mod", "PythonMod"):
            return parts[0] - parts[0] // parts[1] * parts[1]
        if kind in ("Min", "Max"):
            return functools.reduce(ops.min_size if kind == "Min" else ops.max_size, parts)
        raise ModelError(f"the size {expression} is not a sum, a product or a quotient of the inputs' sizes")

    def shape(self, tensor: Any) -> list[Any]:
        return [self.size(size) for size in tensor.shape]

    def add_input(self, node: Node, name: str, order: Sequence[int] = ()) -> None:
        """With `order`, a run gives the tensor with its axes in that order."""
        example = node.meta["val"]
        if example.layout != torch.strided or example.is_nested:
            raise ModelError(f"{node.name} is a sparse or nested tensor, and only dense ones are supported")
        shape, order = self.shape(example), order or range(example.dim())
        given = self.graph.input(name, [shape[axis] for axis in order], numpy_type(example.dtype))
        self.values[node] = ops.transpose(given, inverse(order))

    def add_constant(self, node: Node, array: NDArray[Any]) -> None:
        self.values[node] = self.graph.constant(array)

    def value(self, node: Node) -> Any:
        return self.size(node.meta["val"]) if _is_size(node) else self.values[node]

    def add_ops(self) -> None:
        for node in self._module.graph.nodes:
            if node.op == "get_attr":
                self.add_constant(node, to_numpy(operator.attrgetter(node.target)(self._module)))
            elif node.op == "call_function" and not _is_size(node) and rule_name(node.target) not in _ASSERTIONS:
                with _naming(node):
                    self.values[node] = self._call(node)

    def add_assertions(self) -> None:
        """As the last outputs."""
        for node in self._module.graph.nodes:
            if rule_name(node.target) == "_assert_async":
                label = str(node.args[1]) if len(node.args) > 1 else node.name
                self.graph.output(node.name, zero_unless(~ops.cast(self.value(node.args[0]), "bool"), label))

    def _call(self, node: Node) -> Any:
        if node.target is operator.getitem:
            results, position = self.values[node.args[0]], node.args[1]
            if position >= len(results) and node.users:
                raise ModelError(f"result {position} of {node.args[0].target} is not supported")
            return results[position] if position < len(results) else None
        examples = node.meta["val"] if isinstance(node.meta["val"], list | tuple) else [node.meta["val"]]
        arguments = torch.fx.node.map_arg(_in_order(node), self.value)
        operands = (each.meta["val"] if isinstance(each, Node) else each for each in node.args[:2])
        call = Call(self.graph, examples[0], self.shape(examples[0]), functools.cache(lambda: _common_type(*operands)))
        name = rule_name(node.target)
        built = self._as_strided(call, node, *arguments[1:3]) if name == "as_strided" else RULES[name](call, *arguments)
        results = [
            self._fitted(value, example)
            for value, example in zip(built if isinstance(built, list | tuple) else [built], examples, strict=False)
        ]
        return results if examples is node.meta["val"] else results[0]

    def _fitted(self, value: Value, example: Any) -> Value:
        value, shape = ops.cast(value, numpy_type(example.dtype)), self.shape(example)
        return value if value.shape == tuple(shape) else ops.broadcast_to(value, shape)

    def _as_strided(self, call: Call, node: Node, sizes: Sequence[Any], strides: Sequence[Any]) -> Value:
        """`check_as_strided` has made sure that the traced layout is eager mode's."""
        base = base_of(node)
        example = base.meta["val"]
        if not is_dense(example):
            raise ModelError("it reads a tensor with gaps in memory. Use unfold or other views")
        memory = ops.reshape(ops.transpose(self.values[base], dense_order(example)), [-1])
        start = self.size(node.meta["val"].storage_offset()) - self.size(example.storage_offset())
        steps = (
            position * self.graph.size(stride) for position, stride in zip(call.positions(sizes), strides, strict=True)
        )
        index = sum(steps, self.graph.size(start))
        return ops.gather(memory, ops.where(index < 0, self.graph.size(memory.shape[0]), index))


def _common_type(*operands: Any) -> np.dtype[Any]:
    stand_ins = (
        torch.empty([1][: each.dim()], dtype=each.dtype, device="meta")
        if isinstance(each, torch.Tensor)
        else 0
        if isinstance(each, torch.SymInt)
        else each
        for each in operands
    )
    return numpy_type(torch.result_type(*stand_ins))


def _in_order(node: Node) -> list[Any]:
    """Every argument of the op's schema, but those that only choose the result's type and place."""
    settled = ("dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking")
    rest = node.target._schema.arguments[len(node.args) :]
    return [*node.args, *(node.kwargs.get(each.name, each.default_value) for each in rest if each.name not in settled)]


@contextlib.contextmanager
def _naming(node: Node) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise ModelError(f"{node.name} ({node.target}): {error}") from None
    except (TypeError, IndexError, ZeroDivisionError) as error:
        raise ModelError(f"{node.name}: this form of {node.target} is not supported") from error
