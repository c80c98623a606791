"""From PyTorch's symbolic numbers, which are SymPy expressions, to the builder's sizes and scalars."""

from __future__ import annotations

import copy
import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from fractions import Fraction
from typing import Any

import torch

from ferrule import ops
from ferrule._errors import ModelError
from ferrule._native import Dim, Graph, Value
from ferrule._torch.rule import F64, I64, truncated

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
# A size times such a fraction is exact in f64, so integers can compute it.
_LARGEST_EXACT_DENOMINATOR = 2**12


def expression_of(number: Any) -> Any:
    return number.node.expr if isinstance(number, SYMBOLIC) else number


def symbols_in(example: Any) -> set[Any]:
    """In a number, in the shape of a tensor, or in a list of those."""
    if isinstance(example, torch.Tensor | list | tuple):
        parts = example.shape if isinstance(example, torch.Tensor) else example
        return {symbol for part in parts for symbol in symbols_in(part)}
    return set(example.node.expr.free_symbols) if isinstance(example, SYMBOLIC) else set()


def is_of_integers(expression: Any) -> bool:
    """Whether no part of it is a float. A size with such a part may be known only in the middle of a run."""
    return bool(expression.is_integer) and all(map(is_of_integers, expression.args))


def keeping_ones_symbolic(example_sizes: Iterable[int]) -> Any:
    """A context for tracing. Without it, PyTorch takes a size of 1, as of a batch, to be fixed."""
    return torch.fx.experimental._config.patch(backed_size_oblivious=1 in example_sizes)


def require_size(graph: Graph, nonnegative: Any, label: str) -> None:
    """Taking a negative number of elements fails the run before it starts, even though nothing reads them."""
    graph.block(label, "assertion", lambda: ops.narrow(graph.arange(ops.max_size(nonnegative, 0)), 0, 0, nonnegative))


def _folding(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *parts: functools.reduce(function, parts)


def _modulo(x: Any, y: Any) -> Any:
    return x - x // y * y


def _floor_divided(x: Value, y: Value) -> Value:
    return (x - ops.remainder(x, y)) / y


# Both go by the names of SymPy's and PyTorch's classes.
_ON_SIZES: dict[str, Callable[..., Any]] = {
    "Add": _folding(operator.add),
    "Mul": _folding(operator.mul),
    "Min": _folding(ops.min_size),
    "Max": _folding(ops.max_size),
    "Abs": lambda x: ops.max_size(x, -x),
    "Identity": lambda x: x,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": _modulo,
    "PythonMod": _modulo,
}
_ON_SCALARS: dict[str, Callable[..., Value]] = {
    "Add": _folding(operator.add),
    "Mul": _folding(operator.mul),
    "And": _folding(operator.and_),
    "Or": _folding(operator.or_),
    "Not": operator.invert,
    "Min": _folding(ops.minimum),
    "Max": _folding(ops.maximum),
    "Abs": abs,
    "Identity": lambda x: x,
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "LessThan": operator.le,
    "StrictLessThan": operator.lt,
    "GreaterThan": operator.ge,
    "StrictGreaterThan": operator.gt,
    **dict.fromkeys(("FloorDiv", "CleanDiv"), _floor_divided),
    **dict.fromkeys(("Mod", "PythonMod"), ops.remainder),
}
# These compute in f64, as Python does.
_ON_FLOATS: dict[str, Callable[..., Value]] = {
    "ToFloat": lambda x: x,
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), operator.truediv),
    **dict.fromkeys(("FloatPow", "Pow", "PowByNatural"), operator.pow),
    **dict.fromkeys(("FloorToInt", "floor"), ops.floor),
    **dict.fromkeys(("CeilToInt", "ceiling"), ops.ceil),
    **dict.fromkeys(("TruncToInt", "TruncToFloat"), truncated),
    "RoundToInt": ops.round,
    "OpaqueUnaryFn_log2": lambda x: ops.log(x) / math.log(2),
    **{
        f"OpaqueUnaryFn_{name}": getattr(ops, name)
        for name in ("sqrt", "exp", "log", "sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh")
    },
}


class Sizes:
    def __init__(self, graph: Graph, known: Mapping[Any, Any]) -> None:
        self._graph = graph
        self.known = dict(known)
        """The size that each symbol stands for. A whole expression may have one, if its symbols do not."""
        self.items: dict[Any, Value] = {}
        """The symbols that come from `item()`. They stay on the device until a shape needs them."""
        self._may_be_negative: set[Any] = set()

    def nested(self) -> Sizes:
        """For the body of a branch or a loop, whose own sizes mean nothing outside it."""
        inner = copy.copy(self)
        inner.known, inner.items = dict(self.known), dict(self.items)
        return inner

    def is_known(self, symbols: Iterable[Any]) -> bool:
        return all(symbol in self.known or symbol in self.items for symbol in symbols)

    def learn_input(self, number: Any, name: str) -> None:
        """A size of an input gets that name, unless it follows from sizes that are known before a run."""
        if isinstance(number, int) or (expression := number.node.expr) in self.known:
            return
        unknown = [symbol for symbol in expression.free_symbols if symbol not in self.known]
        if not unknown and is_of_integers(expression):
            return
        self.known[expression] = Dim(name)
        # A derived `Dim`, such as 2 * k + 1, gives its root.
        offset, multiple = expression.as_coeff_Add()
        factor, root = multiple.as_coeff_Mul()
        if unknown == [root] and factor > 0:
            self.known[root] = (Dim(name) - int(offset)) // int(factor)

    def check_derived(self, number: Any, name: str) -> None:
        """Fails the runs in which the size that `learn_input` named is not what its root gives."""
        derived = self._computed_size(number.node.expr)
        require_size(self._graph, derived - self.size(number), f"{name} must be {number.node.expr} for a whole number")

    def learn_item(self, number: Any, value: Value) -> None:
        """`number` is what PyTorch made of `value.item()`. A bool becomes a comparison of a symbol with 1."""
        for symbol in symbols_in(number) - self.known.keys() - self.items.keys():
            self.items[symbol] = ops.cast(ops.reshape(value, []), I64 if symbol.is_integer else F64)
            if number.node.shape_env.var_to_range[symbol].lower < 0:
                self._may_be_negative.add(symbol)

    def learn_shape(self, example: Any, shape: Iterable[Any]) -> None:
        """Where PyTorch has a new symbol for a size that depends on data, it is the one that the rule has built."""
        for traced, size in zip(reversed(example.shape), reversed(list(shape)), strict=False):
            if not self.is_known(symbols_in(traced)) and traced.node.expr not in self.known:
                self.known[traced.node.expr] = size

    def size(self, number: Any) -> Any:
        expression = expression_of(number)
        if isinstance(expression, int) or expression.is_Integer:
            return int(expression)
        if expression not in self.known:
            self.known[expression] = self._computed_size(expression) + 0
        return self.known[expression]

    def _computed_size(self, expression: Any) -> Any:
        kind, arguments = type(expression).__name__, expression.args
        if expression.is_Symbol and expression not in self.items:
            raise ModelError(f"no input gives the size {expression}")
        if kind in _ON_SIZES and all(each.is_integer for each in arguments):
            return _ON_SIZES[kind](*map(self.size, arguments))
        if kind in ("Pow", "PowByNatural") and arguments[1].is_Integer and arguments[1] > 0:
            return functools.reduce(operator.mul, [self.size(arguments[0])] * int(arguments[1]))
        if kind in ("FloorToInt", "CeilToInt", "TruncToInt") and (ratio := self._exact_ratio(arguments[0])):
            size, divisor = ratio
            if kind == "TruncToInt" and not arguments[0].is_nonnegative:
                return ops.max_size(size, 0) // divisor - ops.max_size(-size, 0) // divisor
            return -(-size // divisor) if kind == "CeilToInt" else size // divisor
        is_signed = expression in self._may_be_negative or not (expression.is_Symbol or expression.is_nonnegative)
        return ops.to_size(ops.cast(self.scalar(expression), I64), is_signed)

    def _exact_ratio(self, expression: Any) -> tuple[Any, Any] | None:
        """A size and a positive divisor, if rounding their quotient gives what rounding the float would."""
        factor, rest = expression.as_coeff_Mul()
        fraction, kind = Fraction(float(factor)), type(rest).__name__
        if kind == "ToFloat" and fraction.denominator <= _LARGEST_EXACT_DENOMINATOR:
            return self.size(rest.args[0]) * fraction.numerator, fraction.denominator
        if kind == "IntTrueDiv" and fraction == 1 and rest.args[1].is_positive:
            return self.size(rest.args[0]), self.size(rest.args[1])
        return None

    def operand(self, number: Any) -> Value | Dim | int:
        """For arithmetic on tensors, which needs no size, and so never has the host wait for one."""
        if isinstance(number, torch.SymInt) and not symbols_in(number) & self.items.keys():
            return self.size(number)  # type: ignore[no-any-return]
        return self.scalar(expression_of(number))

    def scalar(self, expression: Any) -> Value:
        """In i64, f64 or bool."""
        kind = type(expression).__name__
        if expression in self.items:
            return self.items[expression]
        if expression in self.known or expression.is_Symbol or expression.is_Integer:
            return self._graph.size(self.size(expression))
        if expression.is_Number or kind in ("BooleanTrue", "BooleanFalse"):
            return self._graph.constant(float(expression) if expression.is_Number else bool(expression))
        if kind == "Piecewise":
            (chosen, condition), (otherwise, _) = expression.args
            return ops.where(*map(self.scalar, (condition, chosen, otherwise)))
        if kind not in _ON_SCALARS and kind not in _ON_FLOATS:
            raise ModelError(f"cannot compute {expression}")
        parts = [self.scalar(part) for part in expression.args]
        if kind in _ON_FLOATS or any(part.dtype == F64 for part in parts):
            parts = [ops.cast(part, F64) for part in parts]
        result = (_ON_SCALARS | _ON_FLOATS)[kind](*parts)
        return ops.cast(result, I64) if getattr(expression, "is_integer", False) else result
