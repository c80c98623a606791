"""What a rule is: the translation of one ATen op into the builder's ops.

A rule takes a `Call`, which has the type that PyTorch gives the result, and then the op's arguments, with values for
tensors. Rules may give a wider type, or a shape that broadcasts to it. They follow eager mode on every value, so none
may multiply by a zero of its own making: that would turn a user's infinity into NaN.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import ml_dtypes
import numpy as np
import torch
from numpy.typing import NDArray

from ferrule import ops
from ferrule._errors import ModelError
from ferrule._native import Dim, Graph, Value

Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}
COMPLEX_RULES: dict[str, Rule] = {}
"""For the calls that have a complex argument or result."""
_Function = TypeVar("_Function", bound=Rule)

F64 = np.dtype(np.float64)
I64 = np.dtype(np.int64)
_UNROLLED_STEPS = 4


@dataclass(frozen=True)
class Complex:
    """The builder has no complex type, so such a tensor is two."""

    real: Value
    imag: Value

    @property
    def shape(self) -> tuple[Any, ...]:
        return self.real.shape

    def map(self, function: Callable[[Value], Value]) -> Complex:
        return Complex(function(self.real), function(self.imag))

    def packed(self) -> Value:
        """As `torch.view_as_real` has it."""
        return ops.stack([self.real, self.imag], -1)

    @staticmethod
    def unpacked(pairs: Value) -> Complex:
        return Complex(pairs[..., 0], pairs[..., 1])


@dataclass
class Context:
    """What the rules of one model share."""

    graph: Graph
    seed: Value | None
    """u32[2], which differs from run to run. Only a model that draws random numbers has one."""
    can_fall_back: bool = False
    """Whether PyTorch runs what a rule refuses."""
    trains: bool = False
    """Whether the model is for a `Trainer`."""
    streams: Iterator[int] = field(default_factory=itertools.count)


@dataclass(frozen=True)
class Call:
    context: Context
    example: Any
    """The first result as PyTorch traced it: a tensor with a type and a device, but no elements."""
    traced_shape: Callable[[], list[Any]]
    promoted: Callable[[], np.dtype[Any]]
    """The type in which the first two arguments meet."""
    refuse_where: Callable[[Value, str], None]
    """Fails the run with that message, if the condition holds anywhere."""

    @property
    def graph(self) -> Graph:
        return self.context.graph

    @property
    def shape(self) -> list[Any]:
        """Of the first result, unless the op's data decide it."""
        return self.traced_shape()

    @property
    def dtype(self) -> np.dtype[Any]:
        return numpy_type(self.example.dtype)

    @property
    def wide(self) -> np.dtype[Any]:
        """PyTorch computes halves in f32."""
        return np.dtype(np.float32) if self.dtype.name in ("float16", "bfloat16") else self.dtype

    def value(self, x: Any, dtype: Any = None) -> Value:
        dtype = dtype or self.wide
        if isinstance(x, Dim):
            x = self.graph.size(x)
        if isinstance(x, Value):
            return ops.cast(x, dtype)
        with np.errstate(over="ignore"):
            return self.graph.constant(np.asarray(x).astype(dtype))

    def operand(self, x: Any) -> Value:
        """An operand of an elementwise op is rounded to the result's type before it is widened."""
        return self.value(self.value(x, self.dtype))

    def checked(self, x: Any) -> Value:
        """In the result's type. A number that does not fit is an error here, where an operand would wrap."""
        if isinstance(x, Value | Dim):
            return self.value(x, self.dtype)
        with as_in_eager():
            return self.graph.constant(
                to_numpy(torch.full([2], x, dtype=self.example.dtype.to_real(), device="cpu")[0])
            )

    def positions(self, shape: Sequence[Any]) -> list[Value]:
        """The coordinates of each element, which broadcast to `shape`."""
        ones = [1] * len(shape)
        return [
            ops.reshape(self.graph.arange(size), [*ones[:axis], size, *ones[axis + 1 :]])
            for axis, size in enumerate(shape)
        ]


def rule(names: str, table: dict[str, Rule] = RULES) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        table.update(dict.fromkeys(names.split(), function))
        return function

    return register


def rule_name(target: Any) -> str:
    if target is torch.ops.aten.view.dtype:  # It shares only its name with the other overload.
        return str(target)
    if not isinstance(target, torch._ops.OpOverload):
        return str(target)
    return str(target._opname if target.namespace in ("aten", "prims") else target.overloadpacket)


def taking_scalars(build: Rule) -> Rule:
    """For an op along an axis, to which PyTorch lets a tensor without axes count as one element."""

    def lifted(call: Call, x: Value, *arguments: Any) -> Any:
        if x.shape:
            return build(call, x, *arguments)
        built = build(
            call, *(each[None] if isinstance(each, Value) and not each.shape else each for each in (x, *arguments))
        )
        return [ops.reshape(each, call.shape) for each in (built if isinstance(built, list | tuple) else [built])]

    return lifted


def gradient_of(forward: Rule, count: int = 1) -> Rule:
    """For a backward op, which takes the gradient and `forward`'s arguments. It differentiates the first `count`."""

    def build(call: Call, gradient: Value, *arguments: Any) -> list[Value]:
        forward_call = replace(call, traced_shape=lambda: list(gradient.shape))

        def function(operands: list[Value]) -> list[Value]:
            results = forward(forward_call, *operands, *arguments[count:])
            return [ops.broadcast_to(results[0] if isinstance(results, list | tuple) else results, gradient.shape)]

        return ops.pull_back(function, [widened(each) for each in arguments[:count]], [widened(gradient)])

    return build


def truncated(x: Value) -> Value:
    return ops.where(x < 0, ops.ceil(x), ops.floor(x))


def flat(x: Value) -> Value:
    return ops.reshape(x, [math.prod(x.shape)])


def moved(x: Value, source: int, destination: int) -> Value:
    """As `torch.movedim`."""
    order = list(range(len(x.shape)))
    order.insert(destination % len(x.shape), order.pop(source))
    return ops.transpose(x, order)


def zeros(like: Value, shape: Sequence[Any], dtype: Any = None) -> Value:
    return ops.broadcast_to(like.graph.scalar(0, dtype or like.dtype), shape)


def anywhere(condition: Value, axes: Any = None, keep: bool = False) -> Value:
    return ops.max(ops.cast(ops.cast(condition, "bool"), "u8"), axes, keep) != 0


def widened(x: Value) -> Value:
    return ops.cast(x, "f32") if x.dtype.name in ("float16", "bfloat16") else x


def repeated(count: Any, step: Callable[..., Sequence[Value]], *initial: Value) -> list[Value]:
    """Applies `step(k, *values)` for k from 0 to `count`, which may be a value. Only a few steps are unrolled."""
    graph, values = initial[0].graph, list(initial)
    if isinstance(count, int) and count <= _UNROLLED_STEPS:
        for k in range(count):
            values = list(step(graph.size(k), *values))
        return values
    end = count if isinstance(count, Value) else graph.size(count)
    return ops.while_loop(
        lambda carried: carried[0] < end, lambda carried: [carried[0] + 1, *step(*carried)], [graph.size(0), *values]
    )[1:]


@contextlib.contextmanager
def as_in_eager() -> Iterator[None]:
    """For a rule that has PyTorch itself convert a number: what eager mode refuses, the rule refuses."""
    try:
        yield
    except (RuntimeError, OverflowError) as error:
        raise ModelError(str(error)) from None


def zero_unless(fails: Value, label: str) -> Value:
    """Zeros. Where `fails` holds, they are read from out of range, which ends the run with an error naming `label`."""
    graph = fails.graph
    return graph.block(label, "assertion", lambda: ops.gather(graph.constant([0, 1]), 2 * ops.cast(fails, I64)))


def numpy_type(dtype: Any) -> np.dtype[Any]:
    """Of a complex type, that of its parts."""
    name = str(dtype.to_real()).removeprefix("torch.")
    try:
        return np.dtype(getattr(ml_dtypes, name, name))
    except TypeError:
        raise ModelError(f"the type {dtype} is not supported") from None


def digits_of(dtype: Any) -> int:
    """The bits of a float type's significand."""
    return int(ml_dtypes.finfo(dtype).nmant) + 1  # type: ignore[no-untyped-call]


def to_numpy(tensor: Any) -> NDArray[Any]:
    """A copy. Complex numbers become pairs along a last axis."""
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    dtype = numpy_type(tensor.dtype)
    if tensor.layout != torch.strided or tensor.is_meta:
        raise ModelError(f"a weight must be dense and have elements, but one is {tensor.layout} on {tensor.device}")
    dense = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
    dense.view(tensor.shape).copy_(tensor.detach().resolve_neg())
    return np.asarray(dense.view(torch.uint8).numpy()).view(dtype).reshape(tensor.shape)
