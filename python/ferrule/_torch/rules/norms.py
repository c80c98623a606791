"""The rules for ATen's norms. `ferrule._torch.rule` says what a rule is."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ferrule import ops
from ferrule._native import Value
from ferrule._torch.rule import Call, rule, widened
from ferrule._torch.rules.reductions import accumulating


def scaled_and_shifted(x: Value, gain: Value | None, bias: Value | None, shape: Sequence[Any]) -> Value:
    x = x if gain is None else x * ops.reshape(ops.cast(gain, x.dtype), shape)
    return x if bias is None else x + ops.reshape(ops.cast(bias, x.dtype), shape)


def _statistics(x: Value, axes: Sequence[int], epsilon: float) -> tuple[Value, Value]:
    """The mean and the inverse deviation, which only a backward pass reads."""
    mean, variance = ops.moments(x, axes, keepdims=True)
    return mean, 1 / ops.sqrt(variance + epsilon)


@rule("native_layer_norm")
def _layer_norm(
    call: Call, x: Value, shape: Sequence[Any], gain: Value | None, bias: Value | None, epsilon: float
) -> Any:
    outer = x.shape[: -len(shape)]
    rows = ops.reshape(call.value(x), [*outer, math.prod(shape)])
    y = scaled_and_shifted(ops.reshape(ops.layer_norm(rows, epsilon), x.shape), gain, bias, shape)
    return y, *(ops.reshape(each, [*outer, *[1] * len(shape)]) for each in _statistics(rows, [-1], epsilon))


def per_channel(x: Value) -> list[Any]:
    return [x.shape[1], *[1] * (len(x.shape) - 2)]


@rule("native_group_norm")
def _group_norm(call: Call, x: Value, gain: Value | None, bias: Value | None, *settings: Any) -> Any:
    batch, channels, _, groups, epsilon = settings
    x = call.value(x)
    y = scaled_and_shifted(ops.group_norm(x, groups, epsilon), gain, bias, per_channel(x))
    grouped = ops.reshape(x, [batch, groups, channels // groups, *x.shape[2:]])
    statistics = _statistics(grouped, range(2, len(grouped.shape)), epsilon)
    return y, *(ops.reshape(each, [batch, groups]) for each in statistics)


@rule("_native_batch_norm_legit_no_training")
def _batch_norm(
    call: Call, x: Value, gain: Value | None, bias: Value | None, mean: Value, variance: Value, *settings: Any
) -> Any:
    def spread(vector: Value | None, otherwise: int = 0) -> Value:
        return call.value(otherwise) if vector is None else ops.reshape(call.value(vector), per_channel(x))

    y = ops.frozen_batch_norm(
        call.value(x), spread(gain, 1), spread(bias), spread(mean), spread(variance), settings[-1]
    )
    return y, call.value(0), call.value(0)


def _channel_sums(x: Value) -> Value:
    """Positions are summed before the batch, which gives threads more to share."""
    return ops.sum(ops.sum(x, range(2, len(x.shape))) if len(x.shape) > 2 else x, 0)


def _channel_count(x: Value, dtype: Any) -> Value:
    return ops.cast(x.graph.size(x.shape[0] * math.prod(x.shape[2:])), dtype)


@rule("_native_batch_norm_legit")
def _batch_norm_by_moments(call: Call, x: Value, gain: Value | None, bias: Value | None, *settings: Any) -> Any:
    """Gives the result, the mean, the inverse deviation, and the variance that a running one follows."""
    x, shape = call.value(x), per_channel(x)
    terms = accumulating(call, x)
    count = _channel_count(x, terms.dtype)
    mean = _channel_sums(terms) / count
    centered = terms - ops.reshape(mean, shape)
    squares = _channel_sums(centered * centered)
    mean, factor = call.value(mean), call.value(1 / ops.sqrt(squares / count + settings[-1]))
    y = scaled_and_shifted(
        x - ops.reshape(mean, shape), factor if gain is None else factor * call.value(gain), bias, shape
    )
    return y, mean, factor, call.value(squares / (count - 1))


@rule("_native_batch_norm_legit_functional")
def _running_batch_norm(call: Call, x: Value, *arguments: Any) -> Any:
    gain, bias, running_mean, running_variance, trains, momentum, epsilon = arguments
    if not trains:
        y = _batch_norm(call, x, gain, bias, running_mean, running_variance, epsilon)[0]
        return y, call.value(0), call.value(0), running_mean, running_variance
    if call.context.trains:  # The trainer then keeps the statistics, and uses them in its evaluations.
        given = (1 if gain is None else gain, 0 if bias is None else bias, running_mean, running_variance)
        gain, bias, mean, variance = (ops.broadcast_to(call.value(each), [x.shape[1]]) for each in given)
        y = ops.batch_norm(call.value(x), gain, bias, mean, variance, epsilon, momentum)
        return y, None, None, running_mean, running_variance
    y, mean, factor, variance = _batch_norm_by_moments(call, x, gain, bias, epsilon)
    share = call.value(momentum)
    followed = (
        call.value(old) * (1 - share) + new * share for old, new in ((running_mean, mean), (running_variance, variance))
    )
    return y, mean, factor, *followed


@rule("native_batch_norm_backward")
def _batch_norm_backward(call: Call, gradient: Value, x: Value, gain: Value | None, *arguments: Any) -> Any:
    running_mean, running_variance, mean, factor, trains, epsilon, _ = arguments
    gradient, x, shape = widened(gradient), widened(x), per_channel(x)
    if not trains:
        mean, factor = running_mean, 1 / ops.sqrt(ops.cast(running_variance, x.dtype) + epsilon)
    centered, factor = x - ops.reshape(ops.cast(mean, x.dtype), shape), ops.cast(factor, x.dtype)
    total, covariance = _channel_sums(gradient), _channel_sums(gradient * centered)
    if trains:
        count = _channel_count(x, x.dtype)
        gradient -= ops.reshape(total / count, shape) + centered * ops.reshape(
            covariance * factor * factor / count, shape
        )
    scale = factor if gain is None else factor * ops.cast(gain, x.dtype)
    return gradient * ops.reshape(scale, shape), covariance * factor, total


@rule("_weight_norm_interface_backward")
def _weight_norm_backward(call: Call, gradient: Value, direction: Value, gain: Value, norms: Value, axis: int) -> Any:
    gradient, direction, gain, norms = map(call.value, (gradient, direction, gain, norms))
    others = [each for each in range(len(direction.shape)) if each != axis % len(direction.shape)]
    along = ops.sum(gradient * direction, others, True) / norms
    return (gradient - direction * (along / norms)) * (gain / norms), along
