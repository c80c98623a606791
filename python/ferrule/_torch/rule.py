"""What a rule is: the translation of one ATen op into the builder's ops.

A rule takes a `Call`, which has the type that PyTorch gives the result, and then the op's arguments, with values for
tensors. Rules may give a wider type, or a shape that broadcasts to it. They follow eager mode on every value, so none
may multiply by a zero of its own making: that would turn a user's infinity into NaN.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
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
_Function = TypeVar("_Function", bound=Rule)

F64 = np.dtype(np.float64)
I64 = np.dtype(np.int64)


@dataclass(frozen=True)
class Call:
    graph: Graph
    example: Any
    """The first result as PyTorch traced it: a tensor with a type and a device, but no elements."""
    shape: list[Any]
    promoted: Callable[[], np.dtype[Any]]
    """The type in which the first two arguments meet."""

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
            return self.graph.constant(to_numpy(torch.full([2], x, dtype=self.example.dtype, device="cpu")[0]))

    def positions(self, shape: Sequence[Any]) -> list[Value]:
        """The coordinates of each element, which broadcast to `shape`."""
        ones = [1] * len(shape)
        return [
            ops.reshape(self.graph.arange(size), [*ones[:axis], size, *ones[axis + 1 :]])
            for axis, size in enumerate(shape)
        ]


def rule(names: str) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def rule_name(target: Any) -> str:
    if target is torch.ops.aten.view.dtype:  # It shares only its name with the other overload.
        return str(target)
    return str(target._opname) if getattr(target, "namespace", "") in ("aten", "prims") else str(target)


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
    name = str(dtype).removeprefix("torch.")
    if "complex" in name:
        raise ModelError("complex numbers are not supported")
    try:
        return np.dtype(getattr(ml_dtypes, name, name))
    except TypeError:
        raise ModelError(f"the type {dtype} is not supported") from None


def to_numpy(tensor: Any) -> NDArray[Any]:
    """A copy."""
    dtype = numpy_type(tensor.dtype)
    if tensor.layout != torch.strided or tensor.is_meta:
        raise ModelError(f"a weight must be dense and have elements, but one is {tensor.layout} on {tensor.device}")
    dense = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
    dense.view(tensor.shape).copy_(tensor.detach().resolve_neg())
    return np.asarray(dense.view(torch.uint8).numpy()).view(dtype).reshape(tensor.shape)
