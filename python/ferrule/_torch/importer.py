"""From a graph of ATen ops, as `torch.export` and `torch.compile` trace them, to the builder."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.fx import Node

from ferrule import ops
from ferrule._errors import ModelError
from ferrule._native import Dim, Value
from ferrule._torch.names import node_names, op_name
from ferrule._torch.rule import (
    COMPLEX_RULES,
    RULES,
    Call,
    Complex,
    Context,
    anywhere,
    numpy_type,
    rule_name,
    to_numpy,
    zero_unless,
)
from ferrule._torch.rules import RANDOM_RULES, REGION_RULES
from ferrule._torch.sizes import SYMBOLIC, Sizes, expression_of
from ferrule._torch.strides import STRIDED_OPS, base_of, dense_order, inverse, is_dense, is_view, span_of

# These are on types, or repeat what `_assert_scalar` says.
_HINTS = ("_assert_tensor_metadata", "sym_constrain_range", "sym_constrain_range_for_size")
_SETTLED_BY_THE_TRACE = ("dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking")
_MOST_LISTED = 20


def is_size(node: Node) -> bool:
    """Whether it is a number that the trace has an expression for."""
    is_number = isinstance(node.meta.get("val"), (*SYMBOLIC, int, float))
    if not is_number or node.op != "call_function" or node.target is operator.getitem:
        return False
    reads_tensor = any(isinstance(each.meta.get("val"), torch.Tensor) for each in node.all_input_nodes)
    return not reads_tensor or rule_name(node.target).startswith("sym_")


def draws(module: Any, nodes: Iterable[Node] | None = None) -> bool:
    """Whether any of its nodes, or of these, draws random numbers."""
    for node in module.graph.nodes if nodes is None else nodes:
        body = operator.attrgetter(node.target)(module) if node.op == "get_attr" else None
        if rule_name(node.target) in RANDOM_RULES or (isinstance(body, torch.fx.GraphModule) and draws(body)):
            return True
    return False


class UnsupportedError(ModelError):
    """Names every node that cannot be compiled, at once."""

    def __init__(self, reasons: Mapping[Node, str], names: Mapping[Node, str]) -> None:
        self.nodes = list(reasons)
        places: dict[tuple[str, str], list[str]] = {}
        for node, reason in reasons.items():
            places.setdefault((op_name(node), reason), []).append(names[node])
        lines = [
            f"  {first}{f' and {len(others)} more' if others else ''} ({op}): {reason}"
            for (op, reason), (first, *others) in places.items()
        ]
        count = f"{len(reasons)} node{'s' * (len(reasons) > 1)}"
        super().__init__("\n".join([f"{count} cannot be compiled", *lines[:_MOST_LISTED]]))


class Importer:
    def __init__(self, module: Any, context: Context, sizes: Sizes, prefix: str = "") -> None:
        self.graph = context.graph
        self.sizes = sizes
        self.values: dict[Node, Any] = {}
        self._module = module
        self._context = context
        self._prefix = prefix
        self._failures: list[tuple[Value, str]] = []

    def shape(self, tensor: Any) -> list[Any]:
        return [self.sizes.size(size) for size in tensor.shape]

    def add_input(self, node: Node, name: str, order: Sequence[int] = ()) -> None:
        """With `order`, a run gives the tensor with its axes in that order."""
        self.values[node] = self._input(node.meta["val"], name, order)

    def add_strided_input(self, node: Node, strides: Sequence[int]) -> None:
        """A run gives all the memory that the tensor spans. Its sizes are fixed."""
        example = node.meta["val"]
        memory = self.graph.input(node.name, [span_of(example.shape, strides)], numpy_type(example.dtype))
        shape = list(example.shape)
        places = ops.broadcast_to(self.graph.scalar(0, "i64"), shape)
        for axis, stride in enumerate(strides):
            along = ops.reshape(self.graph.arange(shape[axis]), [shape[axis], *[1] * (len(shape) - 1 - axis)])
            places = places + ops.broadcast_to(along, shape) * stride
        self.values[node] = ops.gather(memory, places)  # The compiler makes a view of it.

    def _input(self, example: Any, name: str, order: Sequence[int] = ()) -> Value | Complex:
        _check_dense(example)
        for axis, size in enumerate(example.shape):
            self.sizes.learn_input(size, f"{name}:{axis}")
        shape, order = self.shape(example), order or range(example.dim())
        pair = [2] * example.is_complex()
        given = self.graph.input(name, [shape[axis] for axis in order] + pair, numpy_type(example.dtype))
        value = ops.transpose(given, inverse(order) + [example.dim()] * len(pair))
        return Complex.unpacked(value) if pair else value

    def add_weight(self, node: Node, value: Value) -> None:
        self.values[node] = Complex.unpacked(value) if _is_complex(node.meta.get("val")) else value

    def bind(self, node: Node, argument: Any) -> None:
        """For an input that the graph has already."""
        self.values[node] = argument
        if isinstance(argument, Value):
            self._fitted(argument, node.meta.get("val"))

    def value(self, node: Node) -> Any:
        """An integer is a size, and any other number a scalar."""
        number = node.meta.get("val")
        if isinstance(number, torch.SymInt):
            return self.sizes.size(number)
        return self._operand(node)

    def _operand(self, node: Node) -> Any:
        number = node.meta.get("val")
        if isinstance(number, SYMBOLIC):
            return self.sizes.operand(number)
        return number if isinstance(number, int | float) else self.values[node]

    def result(self, node: Any) -> Value:
        """As an output holds it."""
        value = self._operand(node) if isinstance(node, Node) else node
        if isinstance(value, Complex):
            return value.packed()
        if isinstance(value, Dim):
            return self.graph.size(value)
        return value if isinstance(value, Value) else self.graph.constant(value)

    def add_ops(self, nodes: Iterable[Node] | None = None) -> None:
        """By default all. A node that is refused gets inputs for its results, so that later ones are checked too."""
        reasons, names = {}, node_names(self._module.graph.nodes)
        for node in self._module.graph.nodes if nodes is None else nodes:
            if node.op not in ("get_attr", "call_function") or is_size(node) or rule_name(node.target) in _HINTS:
                continue
            ops.name_nodes(self.graph, self._prefix + names[node])
            try:
                self._add(node, self._prefix + names[node])
            except (ModelError, TypeError, IndexError, ZeroDivisionError) as error:
                reasons[node.args[0] if node.target is operator.getitem else node] = (
                    str(error) if isinstance(error, ModelError) else "this form of it is not supported"
                )
                self.values[node] = self._stand_in(node.meta.get("val"), f"({self._prefix}{node.name})")
        ops.name_nodes(self.graph, "")
        if reasons:
            raise UnsupportedError(reasons, names)

    def add_assertions(self) -> None:
        """As the last outputs."""
        for number, (fails, label) in enumerate(self._failures):
            self.graph.output(f"assertion_{number}", zero_unless(fails, label))

    def refuse_where(self, fails: Value, label: str) -> None:
        self._failures.append((anywhere(fails), label))

    def _stand_in(self, example: Any, name: str) -> Any:
        if isinstance(example, list | tuple):
            return [self._stand_in(each, f"{name}{position}") for position, each in enumerate(example)]
        if isinstance(example, SYMBOLIC):
            self.sizes.learn_item(example, self.graph.input(name, [], "f64"))
        try:
            return self._input(example, name) if isinstance(example, torch.Tensor) else None
        except ModelError:
            return None

    def _add(self, node: Node, name: str) -> None:
        example = node.meta.get("val")
        if node.op == "get_attr":
            attribute = operator.attrgetter(node.target)(self._module)
            if isinstance(attribute, torch.Tensor):
                self.add_weight(node, self.graph.constant(to_numpy(attribute)))
            else:
                self.values[node] = attribute
        elif node.target is operator.getitem:
            results, position = self.values[node.args[0]], node.args[1]
            self.values[node] = results[position] if position < len(results) else None
            if self.values[node] is None and isinstance(example, torch.Tensor) and node.users:
                raise ModelError(f"Ferrule lacks result {position} of this op")
        elif rule_name(node.target) == "with_effects":
            token, op, *arguments = node.args
            self._call(node, op, arguments, [None])
            self.values[node] = [self.values[token], None]
        elif rule_name(node.target) == "_assert_scalar":
            # Dynamo's guards, or `ferrule._torch.conditions`, see to the conditions on the inputs' sizes.
            condition = node.args[0].meta["val"] if isinstance(node.args[0], Node) else node.args[0]
            if torch.fx.experimental.symbolic_shapes.free_unbacked_symbols(condition):
                self.refuse_where(~self.sizes.scalar(expression_of(condition)), str(node.args[1]))
        elif rule_name(node.target) in REGION_RULES:
            arguments = torch.fx.node.map_arg(node.args, self._operand)
            bodies = [each for each in node.all_input_nodes if each.op == "get_attr"]
            if rule_name(node.target) != "cond" and draws(self._module, bodies):
                raise ModelError("its body draws random numbers")
            built = REGION_RULES[rule_name(node.target)](self.graph, functools.partial(self._region, name), *arguments)
            self.values[node] = [self._fitted(*pair) for pair in zip(built, example, strict=True)]
        else:
            is_list = isinstance(example, list | tuple)
            results = self._call(node, node.target, node.args, example if is_list else [example])
            self.values[node] = results if is_list else results[0]

    def _call(self, node: Node, op: Any, given: Sequence[Any], examples: Sequence[Any]) -> list[Any]:
        name = rule_name(op)
        traced = torch.fx.node.map_arg((given, node.kwargs), lambda each: each.meta.get("val"))
        leaves = torch.utils._pytree.tree_leaves([examples, traced])
        for leaf in leaves:
            _check_dense(leaf)
        is_complex = any(map(_is_complex, leaves))
        build = (COMPLEX_RULES if is_complex else RULES).get(name)
        if name in STRIDED_OPS and not is_complex:
            build = functools.partial(self._as_strided if name == "as_strided" else self._as_strided_scatter, node)
        if build is None:
            raise ModelError("it has no form for complex numbers" if name in RULES else "Ferrule lacks this op")
        first = next((each for each in leaves if isinstance(each, torch.Tensor)), None)
        call = Call(
            self._context,
            first,
            functools.cache(lambda: self.shape(first)),
            functools.cache(lambda: _common_type(*traced[0][:2])),
            self.refuse_where,
        )
        built = build(call, *self._arguments(op, given, node.kwargs))
        return list(map(self._fitted, built if isinstance(built, list | tuple) else [built], examples))

    def _arguments(self, op: Any, given: Sequence[Any], keywords: Mapping[str, Any]) -> list[Any]:
        """Every argument of the op's schema, but those that only choose the result's type and place."""
        arguments = []
        for position, parameter in enumerate(op._schema.arguments):
            if position >= len(given) and parameter.name in _SETTLED_BY_THE_TRACE:
                continue
            argument = (
                given[position] if position < len(given) else keywords.get(parameter.name, parameter.default_value)
            )
            arguments.append(
                torch.fx.node.map_arg(argument, self.value if "int" in str(parameter.type) else self._operand)
            )
        return arguments

    def _fitted(self, value: Any, example: Any) -> Any:
        if isinstance(example, SYMBOLIC):
            self.sizes.learn_item(example, value)
        if value is None or not isinstance(example, torch.Tensor):
            return None
        if isinstance(value, Complex):
            return value.map(lambda part: self._fitted(part, example))
        self.sizes.learn_shape(example, value.shape)
        value, shape = ops.cast(value, numpy_type(example.dtype)), self.shape(example)
        return value if value.shape == tuple(shape) else ops.broadcast_to(value, shape)

    def _region(self, name: str, module: Any) -> Callable[..., list[Value]]:
        """The body of a branch or a loop, as a function of values and numbers."""

        def build(*arguments: Any) -> list[Value]:
            inner = Importer(module, self._context, self.sizes.nested(), f"{name}/")
            for node, argument in zip(module.graph.find_nodes(op="placeholder"), arguments, strict=True):
                inner.bind(node, argument)
            inner.add_ops()
            results = torch.utils._pytree.tree_leaves(module.graph.output_node().args[0])
            if inner._failures or any(isinstance(inner.values.get(each), Complex) for each in results):
                raise ModelError("its body has an assertion, or a complex result")
            ops.name_nodes(self.graph, name)
            return list(map(inner.result, results))

        return build

    def _as_strided(self, node: Node, call: Call, *_: Any) -> Value:
        """`check_as_strided` has made sure that the traced layout is eager mode's."""
        base, view = base_of(node), node.meta["val"]
        memory = self._memory(base, view)
        if not _covers(view, base.meta["val"]):
            return ops.gather(memory, self._places(call, view, base))
        return _from_memory(memory, call.shape, dense_order(view))

    def _as_strided_scatter(self, node: Node, call: Call, _: Value, source: Value, *rest: Any) -> Value:
        base, example = node.args[0], node.args[0].meta["val"]
        with example.fake_mode:
            view = example.as_strided(*torch.fx.node.map_arg(node.args[2:], lambda each: each.meta["val"]))
        if is_view(base):
            raise ModelError("it writes through a view")
        memory = self._memory(base, view)
        if _covers(view, example):
            memory = ops.transpose(source, dense_order(view))
        else:
            memory = ops.scatter_at(memory, [self._places(call, view, base)], source)
        return _from_memory(memory, call.shape, dense_order(example))

    def _memory(self, base: Node, view: Any) -> Value:
        example = base.meta["val"]
        if not is_dense(example) or example.dtype != view.dtype:
            raise ModelError("it reads a tensor with gaps in memory, or of another type. Use unfold or other views")
        return ops.reshape(ops.transpose(self.values[base], dense_order(example)), [-1])

    def _places(self, call: Call, view: Any, base: Node) -> Value:
        """Of each element of the view in the base's memory. One before its start is sent past its end, and fails."""
        size, example = self.sizes.size, base.meta["val"]
        pairs = zip(call.positions(self.shape(view)), view.stride(), strict=True)
        start = self.graph.size(size(view.storage_offset()) - size(example.storage_offset()))
        index = sum((position * self.graph.size(size(stride)) for position, stride in pairs), start)
        return ops.where(index < 0, self.graph.size(size(example.numel())), index)


def _from_memory(memory: Value, shape: Sequence[Any], order: Sequence[int]) -> Value:
    """The tensor whose elements lie there, with its axes in that order."""
    return ops.transpose(ops.reshape(memory, [shape[axis] for axis in order]), inverse(order))


def _covers(view: Any, base: Any) -> bool:
    """Whether, at every size, the view shows each element of the dense base once."""
    is_same = torch.fx.experimental.symbolic_shapes.statically_known_true
    step = 1
    for axis in reversed(dense_order(view)):
        if not is_same(view.shape[axis] == 1) and not is_same(view.stride()[axis] == step):
            return False
        step *= view.shape[axis]
    return bool(is_same(step == base.numel()) and is_same(view.storage_offset() == base.storage_offset()))


def _is_complex(example: Any) -> bool:
    return isinstance(example, complex) or (isinstance(example, torch.Tensor) and example.is_complex())


def _check_dense(example: Any) -> None:
    if isinstance(example, torch.Tensor) and (example.layout != torch.strided or example.is_nested):
        raise ModelError("a tensor is sparse or nested, and only dense ones are supported")


def _common_type(*operands: Any) -> np.dtype[Any]:
    numbers = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}
    stand_ins = (
        torch.empty([1][: each.dim()], dtype=each.dtype, device="meta")
        if isinstance(each, torch.Tensor)
        else numbers.get(type(each), each)
        for each in operands
    )
    return numpy_type(torch.result_type(*stand_ins))
