"""Core ATen, in the builder's ops.

A rule takes a `Call`, which has the type that PyTorch gives the result, and then the op's arguments, with values for
tensors. Rules may give a wider type, or a shape that broadcasts to it.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from ferrule import ops
from ferrule._errors import ModelError
from ferrule._native import Dim, Graph, Value

Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}
_Function = TypeVar("_Function", bound=Rule)


@dataclass(frozen=True)
class Call:
    graph: Graph
    dtype: np.dtype[Any]
    shape: list[Any]
    """Both are of the first result."""
    promoted: Callable[[], np.dtype[Any]]
    """The type in which the first two arguments meet."""

    @property
    def wide(self) -> np.dtype[Any]:
        """PyTorch computes halves in f32."""
        return np.dtype(np.float32) if self.dtype.name in ("float16", "bfloat16") else self.dtype

    def value(self, x: Any, dtype: Any = None) -> Value:
        dtype = dtype or self.wide
        if isinstance(x, Dim):
            x = self.graph.size(x)
        return ops.cast(x, dtype) if isinstance(x, Value) else self.graph.constant(np.asarray(x).astype(dtype))

    def positions(self, shape: Sequence[Any]) -> list[Value]:
        """The coordinates of each element, which broadcast to `shape`."""
        return [along(self.graph.arange(size), axis, len(shape)) for axis, size in enumerate(shape)]


def along(vector: Value, axis: int, rank: int) -> Value:
    return ops.reshape(vector, [vector.shape[0] if each == axis else 1 for each in range(rank)])


def rule(names: str) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def _elementwise(function: Callable[..., Value]) -> Rule:
    return lambda call, *operands: function(*map(call.value, operands))


def _comparison(function: Callable[..., Value]) -> Rule:
    return lambda call, x, y: function(call.value(x, call.promoted()), call.value(y, call.promoted()))


def _remainder(x: Value, y: Value) -> Value:
    rest = ops.fmod(x, y)
    return ops.where((rest != 0) & ((rest < 0) != (y < 0)), rest + y, rest)


def _trunc(x: Value) -> Value:
    return ops.where(x < 0, ops.ceil(x), ops.floor(x))


def _on_floats(function: Callable[[Value], Value]) -> Callable[[Value], Value]:
    return lambda x: x if x.dtype.kind in "iub" else function(x)


def _floor_divide(x: Value, y: Value) -> Value:
    rest = ops.fmod(x, y)
    whole = _on_floats(ops.round)((x - rest) / y) - ops.cast((rest != 0) & ((rest < 0) != (y < 0)), x.dtype)
    return ops.where(y == 0, x / y, whole)


def _log1p(x: Value) -> Value:
    near = 1 + x
    return ops.where(near == 1, x, ops.log(near) * ops.where(x < 1, x / (near - 1), 1))


def _expm1(x: Value) -> Value:
    power = ops.exp(x)
    return ops.where(power == 1, x, (power - 1) * ops.where(abs(x) < 1, x / ops.log(power), 1))


def _in_f64(function: Callable[[Value], Value]) -> Callable[[Value], Value]:
    """For a formula that would cancel, or miss a result that is a whole number."""
    return lambda x: function(ops.cast(x, "f64"))


def _atan2(y: Value, x: Value) -> Value:
    are_infinite = (abs(x) == math.inf) & (abs(y) == math.inf)
    x, y = (ops.where(are_infinite, ops.maximum(ops.minimum(each, 1), -1), each) for each in (x, y))
    half_turn = ops.where((y < 0) | (1 / y < 0), -math.pi, y.graph.scalar(math.pi, y.dtype))
    return ops.where((x == 0) & (y == 0), 0, ops.atan(y / x)) + ops.where((x < 0) | (1 / x < 0), half_turn, 0)


_ELEMENTWISE: dict[str, Callable[..., Value]] = {
    name: getattr(ops, name)
    for names in (
        "exp log sqrt erf sin cos tan asin acos atan",
        "sinh cosh tanh asinh acosh atanh",
        "relu sigmoid silu fmod",
    )
    for name in names.split()
} | {
    "abs": abs,
    "neg": operator.neg,
    "mul": lambda x, y: x & y if x.dtype == bool else x * y,
    "minimum": ops.minimum,
    "maximum": ops.maximum,
    "remainder": _remainder,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / ops.sqrt(x),
    "log2": _in_f64(lambda x: ops.log(x) / math.log(2)),
    "log10": _in_f64(lambda x: ops.log(x) / math.log(10)),
    "log1p": _log1p,
    "expm1": _expm1,
    "exp2": lambda x: 2**x,
    "erfc": _in_f64(lambda x: 1 - ops.erf(x)),
    "atan2": _atan2,
    "sign": lambda x: ops.cast(x > 0, x.dtype) - ops.cast(x < 0, x.dtype),
    "floor": _on_floats(ops.floor),
    "ceil": _on_floats(ops.ceil),
    "round": _on_floats(ops.round),
    "trunc": _on_floats(_trunc),
    **dict.fromkeys(("bitwise_and", "logical_and"), operator.and_),
    **dict.fromkeys(("bitwise_or", "logical_or"), operator.or_),
    **dict.fromkeys(("bitwise_xor", "logical_xor"), operator.xor),
    **dict.fromkeys(("bitwise_not", "logical_not"), operator.invert),
}
RULES |= {name: _elementwise(function) for name, function in _ELEMENTWISE.items()}
RULES |= {name: _comparison(getattr(operator, name)) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


@rule("add")
def _add(call: Call, x: Any, y: Any, alpha: Any = 1) -> Value:
    if call.dtype == bool:
        return call.value(x) | (call.value(y) & call.value(alpha))
    return call.value(x) + (call.value(y) if alpha == 1 else call.value(y) * call.value(alpha))


@rule("sub")
def _sub(call: Call, x: Any, y: Any, alpha: Any = 1) -> Value:
    return call.value(x) - (call.value(y) if alpha == 1 else call.value(y) * call.value(alpha))


@rule("div true_divide")
def _div(call: Call, x: Any, y: Any, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "floor":
        return _floor_divide(call.value(x), call.value(y))
    quotient = call.value(x) / call.value(y)
    return _on_floats(_trunc)(quotient) if rounding_mode else quotient


@rule("pow")
def _pow(call: Call, x: Any, exponent: Any) -> Value:
    most = 3 if call.wide.kind == "f" else 63  # The builder has no power of integers.
    if not isinstance(exponent, Value | Dim) and exponent in range(1, most + 1):
        return functools.reduce(operator.mul, [call.value(x)] * int(exponent))
    return call.value(x) ** call.value(exponent)


@rule("clamp hardtanh")
def _clamp(call: Call, x: Value, low: Any = None, high: Any = None) -> Value:
    x = call.value(x) if low is None else ops.maximum(call.value(x), call.value(low))
    return x if high is None else ops.minimum(x, call.value(high))


@rule("elu")
def _elu(call: Call, x: Value, alpha: float, scale: float, input_scale: float) -> Value:
    x = call.value(x)
    return ops.where(x > 0, x, _expm1(x * input_scale) * alpha) * scale


RULES |= {
    "where": lambda call, condition, x, y: ops.where(condition, call.value(x, call.dtype), call.value(y, call.dtype)),
    "gelu": lambda call, x, approximate: ops.gelu(call.value(x), approximate == "tanh"),
    "leaky_relu": lambda call, x, slope: ops.where(x > 0, call.value(x), call.value(x) * slope),
    "isnan": lambda call, x: x != x,
    "isinf": lambda call, x: abs(ops.cast(x, "f64" if x.dtype == np.float64 else "f32")) == math.inf,
}

# Making and moving.

RULES |= dict.fromkeys(
    ("clone", "alias", "detach", "_to_copy", "convert_element_type", "lift_fresh_copy", "expand"), lambda call, x, *_: x
)
RULES |= dict.fromkeys(("view", "_unsafe_view", "squeeze", "unsqueeze"), lambda call, x, *_: ops.reshape(x, call.shape))
RULES |= dict.fromkeys(("empty", "empty_strided", "empty_permuted"), lambda call, *_: call.value(0, call.dtype))
RULES |= dict.fromkeys(("full", "full_like", "fill"), lambda call, _, fill, *rest: call.value(fill, call.dtype))
RULES |= {
    "scalar_tensor": lambda call, fill, *_: call.value(fill, call.dtype),
    "copy": lambda call, _, source, *rest: source,
    "permute": lambda call, x, order: ops.transpose(x, order),
    "embedding": lambda call, table, ids, *_: ops.gather(table, _refusing_negative(call, ids, table.shape[0])),
    "index_select": lambda call, x, axis, ids: ops.gather(x, ops.reshape(ids, [-1]) if not ids.shape else ids, axis),
}


def _refusing_negative(call: Call, ids: Value, size: Any) -> Value:
    return ops.where(ids < 0, call.value(size, ids.dtype), ids)


@rule("arange")
def _arange(call: Call, start: Any, _: Any, step: Any = 1, *rest: Any) -> Value:
    exact = np.dtype(np.int64 if call.dtype.kind in "iu" else np.float64)
    return call.value(call.graph.arange(call.shape[0]), exact) * call.value(step, exact) + call.value(start, exact)


def _at(axis: int, x: Value, key: Any) -> Value:
    return x[(slice(None),) * (axis % len(x.shape)) + (key,)]


@rule("slice")
def _slice(call: Call, x: Value, axis: int, start: Any, stop: Any, step: int) -> Value:
    # PyTorch has worked the length out, and its form is the one that other shapes have.
    if step == 1 and start in (None, 0):
        return ops.narrow(x, axis, 0, call.shape[axis])
    return _at(axis, x, slice(start, None if isinstance(stop, int) and stop >= 2**62 else stop, step))


@rule("select")
def _select(call: Call, x: Value, axis: int, index: Any) -> Value:
    return _at(axis, x, index) if isinstance(index, int) else ops.gather(x, call.graph.size(index), axis)


@rule("split_with_sizes")
def _split(call: Call, x: Value, sizes: Sequence[Any], axis: int) -> list[Value]:
    return [ops.narrow(x, axis, sum(sizes[:piece]), size) for piece, size in enumerate(sizes)]


@rule("cat")
def _cat(call: Call, pieces: Sequence[Value], axis: int) -> Value:
    return ops.concat([call.value(piece, call.dtype) for piece in pieces if len(piece.shape) == len(call.shape)], axis)


@rule("flip")
def flip(call: Call, x: Value, axes: Sequence[int]) -> Value:
    return functools.reduce(lambda flipped, axis: _at(axis, flipped, slice(None, None, -1)), axes, x)


@rule("repeat")
def _repeat(call: Call, x: Value, counts: Sequence[Any]) -> Value:
    sizes = [1] * (len(counts) - len(x.shape)) + list(x.shape)
    spaced = ops.reshape(x, [each for size in sizes for each in (1, size)])
    return ops.reshape(
        ops.broadcast_to(spaced, [each for pair in zip(counts, sizes, strict=True) for each in pair]), call.shape
    )


@rule("constant_pad_nd")
def _pad(call: Call, x: Value, amounts: Sequence[Any], fill: float) -> Value:
    for back in range(len(amounts) // 2):
        x = ops.pad(x, -1 - back, amounts[2 * back], amounts[2 * back + 1], fill)
    return x


@rule("unfold")
def _unfold(call: Call, x: Value, axis: int, size: int, step: int) -> Value:
    axis %= len(x.shape)
    windows = ops.gather(x, call.graph.arange(call.shape[axis])[:, None] * step + call.graph.arange(size), axis)
    return ops.transpose(windows, [*range(axis + 1), *range(axis + 2, len(call.shape)), axis + 1])


@rule("diagonal")
def _diagonal(call: Call, x: Value, offset: int, first: int, second: int) -> Value:
    steps = call.graph.arange(call.shape[-1])
    picked = ops.gather_at(to_front(x, [first, second]), [steps + max(-offset, 0), steps + max(offset, 0)])
    return ops.transpose(picked, [*range(1, len(call.shape)), 0])


# Indexing.


def _front_order(axes: Sequence[int], rank: int) -> list[int]:
    front = [axis % rank for axis in axes]
    return front + [axis for axis in range(rank) if axis not in front]


def to_front(x: Value, axes: Sequence[int]) -> Value:
    return ops.transpose(x, _front_order(axes, len(x.shape)))


def _from_front(x: Value, axes: Sequence[int]) -> Value:
    return ops.transpose(x, np.argsort(_front_order(axes, len(x.shape))).tolist())


def _given(indices: Sequence[Value | None]) -> tuple[list[int], list[Value], list[int]]:
    """The indexed axes, their indices, and where NumPy's rules put the axes of those indices."""
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    position = [index for index in indices if index is not None]
    if any(index.dtype.itemsize == 1 for index in position):
        raise ModelError("a mask gives a shape that depends on data. Use torch.where")
    first = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    return axes, position, list(range(first, first + max(len(index.shape) for index in position)))


@rule("index _unsafe_index")
def _index(call: Call, x: Value, indices: Sequence[Value | None]) -> Value:
    axes, position, placed = _given(indices)
    return _from_front(ops.gather_at(to_front(x, axes), position), placed)


@rule("index_put _unsafe_index_put")
def _index_put(call: Call, x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool) -> Value:
    mask = indices[-1]
    if mask is not None and mask.dtype == bool and all(index is None for index in indices[:-1]) and not values.shape:
        mask = ops.reshape(mask, [*mask.shape, *[1] * (len(x.shape) - len(mask.shape) - len(indices) + 1)])
        return ops.where(mask, x + values if accumulate else values, x)
    axes, position, placed = _given(indices)
    missing = len(x.shape) - len(axes) + len(placed) - len(values.shape)
    values = to_front(ops.reshape(values, [*[1] * missing, *values.shape[max(-missing, 0) :]]), placed)
    return _from_front(ops.scatter_at(to_front(x, axes), position, values, "add" if accumulate else "replace"), axes)


def _along_axis(call: Call, x: Value, axis: int, index: Value) -> list[Value]:
    position = call.positions(index.shape)
    position[axis] = _refusing_negative(call, index, x.shape[axis])
    return position


@rule("gather")
def _gather(call: Call, x: Value, axis: int, index: Value, *_: Any) -> Value:
    return ops.gather_at(x, _along_axis(call, x, axis, index))


@rule("scatter")
def _scatter(call: Call, x: Value, axis: int, index: Value, source: Any, combine: str = "replace") -> Value:
    source = call.value(source, call.dtype)
    for each, size in enumerate(index.shape if source.shape else ()):
        source = ops.narrow(source, each, 0, size)
    return ops.scatter_at(x, _along_axis(call, x, axis, index), source, combine)


RULES["scatter_add"] = functools.partial(_scatter, combine="add")


@rule("scatter_reduce")
def _scatter_reduce(
    call: Call, x: Value, axis: int, index: Value, source: Value, kind: str, include_self: bool
) -> Value:
    combine = {"sum": "add", "mean": "add", "prod": "multiply", "amin": "minimum", "amax": "maximum"}[kind]
    if not include_self:
        x = _scatter(call, x, axis, index, {"add": 0, "multiply": 1}.get(combine, source))
    result: Value = _scatter(call, x, axis, index, source, combine)
    if kind != "mean":
        return result
    counts = _scatter(call, ops.broadcast_to(call.value(include_self, call.dtype), x.shape), axis, index, 1, "add")
    return _div(call, result, ops.maximum(counts, 1), "floor" if call.dtype.kind in "iu" else None)


@rule("slice_scatter")
def _slice_scatter(call: Call, x: Value, source: Value, axis: int, start: Any, stop: Any, step: int) -> Value:
    rows = call.graph.arange(x.shape[axis])[start : None if isinstance(stop, int) and stop >= 2**62 else stop : step]
    return _from_front(
        ops.scatter_at(to_front(x, [axis]), [rows], to_front(call.value(source, call.dtype), [axis])), [axis]
    )


@rule("select_scatter")
def _select_scatter(call: Call, x: Value, source: Value, axis: int, index: Any) -> Value:
    row = call.value(index, np.dtype(np.int64))
    return _from_front(ops.scatter_at(to_front(x, [axis]), [row], call.value(source, call.dtype)), [axis])


# Along axes.


def _reduction(function: Callable[..., Value]) -> Rule:
    return lambda call, x, axes=None, keep=False, *_: function(
        call.value(x), (axes if x.shape and axes != [] else None), keep
    )


RULES |= {name: _reduction(getattr(ops, name.removeprefix("a"))) for name in ("sum", "mean", "prod", "amin", "amax")}
RULES["cumsum"] = lambda call, x, axis, *_: ops.cumsum(call.value(x), axis)
RULES["_softmax"] = lambda call, x, axis, _: ops.softmax(call.value(x), axis)
RULES["_log_softmax"] = lambda call, x, axis, _: ops.log_softmax(call.value(x), axis)


@rule("any")
def _any(call: Call, x: Value, axes: Any = None, keep: bool = False) -> Value:
    """Unlike the other reductions, it takes an empty list for no axis."""
    return ops.max(ops.cast(ops.cast(x, "bool"), "u8"), axes if x.shape else None, keep)


@rule("argmax")
def _argmax(call: Call, x: Value, axis: int | None, keep: bool) -> Value:
    return ops.argmax(ops.reshape(x, [-1]), 0) if axis is None else ops.argmax(x, axis, keep)


@rule("argmin")
def _argmin(call: Call, x: Value, axis: int | None, keep: bool) -> Value:
    return _argmax(call, ~x if x.dtype.kind in "iub" else -x, axis, keep)


def _extreme(reduce: Callable[..., Value], position: Rule) -> Rule:
    def build(call: Call, x: Value, axis: int | None = None, keep: bool = False) -> Any:
        return reduce(x) if axis is None else (reduce(x, axis, keep), position(call, x, axis, keep))

    return build


RULES |= {"min": _extreme(ops.min, _argmin), "max": _extreme(ops.max, _argmax)}


@rule("var")
def _var(call: Call, x: Value, axes: Any, correction: Any, keep: bool) -> Value:
    x = call.value(x)
    centered = x - ops.mean(x, axes or None, True)
    count = call.value(math.prod(x.shape[axis] for axis in axes or range(len(x.shape))))
    return ops.sum(centered * centered, axes or None, keep) / ops.maximum(
        count - call.value(1 if correction is None else correction), 0
    )


RULES["var_mean"] = lambda call, x, axes, correction, keep: (
    _var(call, x, axes, correction, keep),
    ops.mean(call.value(x), axes or None, keep),
)


@rule("topk")
def _topk(call: Call, x: Value, count: Any, axis: int, largest: bool, *_: Any) -> tuple[Value, Value]:
    order = ops.narrow(ops.argsort(x, axis, largest), axis, 0, count)
    return _gather(call, x, axis, order), order


@rule("sort")
def _sort(call: Call, x: Value, *arguments: Any) -> Any:
    axis, descending = arguments[-2:]
    return _topk(call, x, x.shape[axis], axis, descending)
