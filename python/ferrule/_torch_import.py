"""From a graph of ATen ops, as `torch.export` and `torch.compile` trace them, to the builder."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import torch
from numpy.typing import NDArray
from torch.fx import Node

from ferrule import _torch_layers, ops  # noqa: F401 (it adds to RULES)
from ferrule._errors import ModelError
from ferrule._native import Dim, Graph, Value
from ferrule._torch_ops import RULES, Call

aten = torch.ops.aten
# All but the first are on sizes and types, which the guards of torch.compile or `_torch_export` check.
_ASSERTIONS = (
    "_assert_async",
    "_assert_tensor_metadata",
    "_assert_scalar",
    "sym_constrain_range",
    "sym_constrain_range_for_size",
)


@functools.cache
def decompositions() -> dict[Any, Any]:
    """PyTorch's own, down to Core ATen and a little further, for the ops that have no rule."""
    further = """_native_batch_norm_legit _native_batch_norm_legit_functional native_batch_norm _batch_norm_no_update
        cudnn_batch_norm grid_sampler_2d upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d
        upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d reflection_pad1d reflection_pad2d reflection_pad3d
        replication_pad1d replication_pad2d replication_pad3d linalg_vector_norm native_layer_norm_backward"""
    table = dict(torch._decomp.core_aten_decompositions())
    table |= torch._decomp.get_decompositions([getattr(aten, name) for name in further.split()])
    return {
        op: function
        for op, function in table.items()
        if _name_of(op) not in RULES or _name_of(op) in ("arange", "sum", "var", "fill")
    }


def plain_attention() -> contextlib.AbstractContextManager[None]:
    """Traces attention as its products and softmax, which the compiler fuses again, and not as a vendor's kernel."""
    return torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH)  # type: ignore[no-any-return]


def numpy_type(dtype: Any) -> np.dtype[Any]:
    name = str(dtype).removeprefix("torch.")
    if "complex" in name:
        raise ModelError("complex numbers are not supported")
    return np.dtype(getattr(ml_dtypes, name, name))


def to_numpy(tensor: Any) -> NDArray[Any]:
    as_bytes = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8)
    return np.asarray(as_bytes.numpy()).view(numpy_type(tensor.dtype)).reshape(tensor.shape)


def _name_of(target: Any) -> str:
    if target is aten.view.dtype:  # It shares only its name with the other overload.
        return str(target)
    return str(target._opname) if getattr(target, "namespace", "") in ("aten", "prims") else str(target)


def _is_size(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.SymInt | torch.SymBool | int)


def is_view(node: Node) -> bool:
    source = node.args[0] if node.target is operator.getitem else node
    return bool(getattr(source.target, "is_view", False))


def check_ops(graph: Any) -> None:
    """Names every op that has no rule, at once."""
    missing: dict[str, str] = {}
    for node in graph.nodes:
        is_known = _name_of(node.target) in (*RULES, *_ASSERTIONS, "as_strided") or node.target is operator.getitem
        if node.op == "call_function" and not is_known and not _is_size(node):
            missing.setdefault(str(node.target), node.name)
    if missing:
        raise ModelError("Ferrule lacks these ops: " + ", ".join(f"{op} (at {name})" for op, name in missing.items()))


def dense_order(tensor: Any) -> list[int]:
    """The axes, from the outermost in memory."""
    strides = [stride if isinstance(stride, int) else stride.node.hint for stride in tensor.stride()]
    return sorted(range(tensor.dim()), key=lambda axis: -strides[axis])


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

    def add_input(self, node: Node, name: str) -> None:
        self.values[node] = self.graph.input(name, self.shape(node.meta["val"]), numpy_type(node.meta["val"].dtype))

    def add_constant(self, node: Node, tensor: Any) -> None:
        self.values[node] = self.graph.constant(to_numpy(tensor))

    def value(self, node: Node) -> Any:
        return self.size(node.meta["val"]) if _is_size(node) else self.values[node]

    def add_ops(self) -> None:
        for node in self._module.graph.nodes:
            if node.op == "get_attr":
                self.add_constant(node, operator.attrgetter(node.target)(self._module))
            elif node.op == "call_function" and not _is_size(node) and _name_of(node.target) not in _ASSERTIONS:
                with _naming(node):
                    self.values[node] = self._call(node)

    def add_assertions(self) -> None:
        """As the last outputs. Each reads out of range if its condition is false, which fails the run."""
        for node in self._module.graph.nodes:
            if _name_of(node.target) == "_assert_async":
                self.graph.output(node.name, self._checked(node))

    def _checked(self, node: Node) -> Value:
        position = ops.cast(~ops.cast(self.value(node.args[0]), "bool"), "i64")
        label = str(node.args[1]) if len(node.args) > 1 else node.name
        return self.graph.block(label, "assertion", lambda: ops.gather(self.graph.constant([0, 1]), 2 * position))

    def _call(self, node: Node) -> Any:
        if node.target is operator.getitem:
            results, position = self.values[node.args[0]], node.args[1]
            if position >= len(results) and node.users:
                raise ModelError(f"result {position} of {node.args[0].target} is not supported")
            return results[position] if position < len(results) else None
        examples = node.meta["val"] if isinstance(node.meta["val"], list | tuple) else [node.meta["val"]]
        arguments = torch.fx.node.map_arg(_in_order(node), self.value)
        operands = (each.meta["val"] if isinstance(each, Node) else each for each in node.args[:2])
        call = Call(
            self.graph,
            numpy_type(examples[0].dtype),
            self.shape(examples[0]),
            functools.cache(lambda: _common_type(*operands)),
        )
        name = _name_of(node.target)
        built = self._as_strided(call, node, *arguments) if name == "as_strided" else RULES[name](call, *arguments)
        results = [
            self._fitted(value, example)
            for value, example in zip(built if isinstance(built, list | tuple) else [built], examples, strict=False)
        ]
        return results if examples is node.meta["val"] else results[0]

    def _fitted(self, value: Value, example: Any) -> Value:
        value, shape = ops.cast(value, numpy_type(example.dtype)), self.shape(example)
        return value if value.shape == tuple(shape) else ops.broadcast_to(value, shape)

    def _as_strided(
        self, call: Call, node: Node, x: Value, sizes: Sequence[Any], strides: Sequence[Any], offset: Any
    ) -> Value:
        example = node.args[0].meta["val"]
        if self.size(example.storage_offset()) != 0 or not example.permute(dense_order(example)).is_contiguous():
            raise ModelError("it reads the memory behind a view")
        memory = ops.reshape(ops.transpose(x, dense_order(example)), [-1])
        steps = (
            position * self.graph.size(stride) for position, stride in zip(call.positions(sizes), strides, strict=True)
        )
        return ops.gather(memory, sum(steps, self.graph.size(offset or 0)))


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
