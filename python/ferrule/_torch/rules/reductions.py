"""The rules for the ATen ops that work along axes. `ferrule._torch.rule` says what a rule is."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from ferrule import ops
from ferrule._native import Value
from ferrule._torch.rule import F64, RULES, Call, Rule, moved, rule, taking_scalars


def _reduction(function: Callable[..., Value]) -> Rule:
    return lambda call, x, axes=None, keep=False, *_: function(
        call.operand(x), (axes if x.shape and axes != [] else None), keep
    )


def accumulating(call: Call, x: Value) -> Value:
    """On a CPU, eager mode keeps running sums and variances of f32 in f64, where they do not overflow."""
    return ops.cast(x, F64) if x.dtype.kind == "f" and not call.example.is_cuda else x


RULES |= {name: _reduction(getattr(ops, name.removeprefix("a"))) for name in ("sum", "mean", "prod", "amin", "amax")}
RULES["cumsum"] = lambda call, x, axis, *_: ops.cumsum(accumulating(call, call.operand(x)), axis)
RULES["cumprod"] = lambda call, x, axis, *_: ops.cumprod(accumulating(call, call.operand(x)), axis)
RULES["_softmax"] = lambda call, x, axis, _: ops.softmax(call.value(x), axis)
RULES["_log_softmax"] = lambda call, x, axis, _: ops.log_softmax(call.value(x), axis)
RULES["_safe_softmax"] = lambda call, x, axis, *_: ops.safe_softmax(call.value(x), axis)


@rule("any")
def _any(call: Call, x: Value, axes: Any = None, keep: bool = False) -> Value:
    """Unlike the other reductions, it takes an empty list for no axis."""
    return ops.max(ops.cast(ops.cast(x, "bool"), "u8"), axes if x.shape else None, keep)


def _position(find: Callable[..., Value]) -> Rule:
    return lambda call, x, axis, keep: find(ops.reshape(x, [-1]), 0) if axis is None else find(x, axis, keep)


def _extreme(reduce: Callable[..., Value], find: Callable[..., Value]) -> Rule:
    def build(call: Call, x: Value, axis: int | None = None, keep: bool = False) -> Any:
        return reduce(x) if axis is None else (reduce(x, axis, keep), find(x, axis, keep))

    return build


RULES |= {"argmin": _position(ops.argmin), "argmax": _position(ops.argmax)}
RULES |= {"min": _extreme(ops.min, ops.argmin), "max": _extreme(ops.max, ops.argmax)}


@rule("var_mean")
def _var_mean(call: Call, x: Value, axes: Any, correction: Any, keep: bool) -> tuple[Value, Value]:
    x = accumulating(call, call.value(x))
    axes = axes if axes and x.shape else list(range(len(x.shape)))
    centered = x - ops.mean(x, axes, True)
    count = call.value(math.prod(x.shape[axis] for axis in axes), x.dtype)
    freedom = ops.maximum(count - call.value(1 if correction is None else correction, x.dtype), 0)
    return ops.sum(centered * centered, axes, keep) / freedom, ops.mean(x, axes, keep)


@rule("std_mean")
def _std_mean(call: Call, *arguments: Any) -> tuple[Value, Value]:
    variance, mean = _var_mean(call, *arguments)
    return ops.sqrt(variance), mean


RULES["var"] = lambda *arguments: _var_mean(*arguments)[0]
RULES["std"] = lambda *arguments: _std_mean(*arguments)[0]


@rule("topk")
def _topk(call: Call, x: Value, count: Any, axis: int, largest: bool, *_: Any) -> tuple[Value, Value]:
    return ops.top_k(x, count, axis, largest)


@rule("sort")
def _sort(call: Call, x: Value, *arguments: Any) -> Any:
    axis, descending = arguments[-2:]
    return _topk(call, x, x.shape[axis], axis, descending)


def _running_extreme(scan: Callable[..., Value]) -> Rule:
    """The position is the latest at which the extreme occurs. From the first NaN on, it is that of the latest NaN."""

    def build(call: Call, x: Value, axis: int) -> tuple[Value, Value]:
        x = ops.cast(x, "u8") if x.dtype == bool else x
        extremes = scan(x, axis)
        position = call.positions(x.shape)[axis]
        return extremes, ops.cummax(ops.where((x == extremes) | (x != x), position, 0), axis)

    return build


RULES |= {"cummin": _running_extreme(ops.cummin), "cummax": _running_extreme(ops.cummax)}


def log_add_exp(x: Value, y: Value) -> Value:
    """Equal infinities give themselves."""
    return ops.maximum(x, y) + ops.where(x == y, math.log(2), ops.log1p(ops.exp(-abs(x - y))))


@rule("logcumsumexp _logcumsumexp")
def _running_log_sum_exp(call: Call, x: Value, axis: int) -> Value:
    """A Hillis-Steele scan: each step adds what lies twice as far back."""
    if not x.shape:
        return x
    length, position = call.graph.size(x.shape[axis]), call.graph.arange(x.shape[axis])

    def step(carried: list[Value]) -> list[Value]:
        reach, y = carried
        earlier = ops.gather(y, ops.maximum(position - reach, 0), -1)
        return [reach * 2, ops.where(position >= reach, log_add_exp(y, earlier), y)]

    rows = moved(accumulating(call, call.value(x)), axis, -1)
    return moved(ops.while_loop(lambda carried: carried[0] < length, step, [call.graph.size(1), rows])[1], -1, axis)


_ALONG_AN_AXIS = "cumsum cumprod cummin cummax _softmax _log_softmax _safe_softmax argmin argmax min max topk sort"
RULES |= {name: taking_scalars(RULES[name]) for name in _ALONG_AN_AXIS.split()}
