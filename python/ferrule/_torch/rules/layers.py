"""The rules for ATen's products and norms. `ferrule._torch.rule` says what a rule is."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ferrule import ops
from ferrule._native import Value
from ferrule._torch.rule import Call, rule


@rule("mm bmm matmul")
def _product(call: Call, x: Value, y: Value) -> Value:
    return x @ y


@rule("linear")
def _linear(call: Call, x: Value, weights: Value, bias: Value | None) -> Value:
    product = x @ (ops.transpose(weights, [1, 0]) if len(weights.shape) == 2 else weights)
    return product if bias is None else product + bias


@rule("addmm")
def _addmm(call: Call, bias: Value, x: Value, y: Value, beta: float, alpha: float) -> Value:
    """A factor of 0 drops its term, with any NaN in it. A product that is scaled may not overflow a half before."""
    if alpha == 0:
        product = call.value(0)
    elif alpha == 1:
        product = call.value(x @ y)
    else:
        product = (call.value(x) @ call.value(y)) * call.value(alpha)
    return product if beta == 0 else product + call.value(bias) * call.value(beta)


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


@rule("_transformer_encoder_layer_fwd")
def _encoder_layer(call: Call, x: Value, width: int, heads: int, *settings: Any) -> Value:
    """What `nn.TransformerEncoderLayer` becomes in evaluation mode."""
    qkv, qkv_bias, output, output_bias, uses_gelu, norms_first, epsilon, *weights, mask, mask_kind = settings
    if mask is not None:
        mask = ~ops.cast(mask[:, None, None] if mask_kind == 1 else mask, "bool")

    def attend(x: Value) -> Value:
        all_heads = ops.split_heads(_linear(call, x, qkv, qkv_bias), 3 * heads)
        q, k, v = (ops.narrow(all_heads, 1, part * heads, heads) for part in range(3))
        return _linear(call, ops.merge_heads(ops.attention(q, k, v, mask=mask)), output, output_bias)

    def feed_forward(x: Value) -> Value:
        return _linear(call, (ops.gelu if uses_gelu else ops.relu)(_linear(call, x, *weights[4:6])), *weights[6:])

    def norm(x: Value, number: int) -> Value:
        return scaled_and_shifted(ops.layer_norm(x, epsilon), weights[2 * number], weights[2 * number + 1], [width])

    for number, part in enumerate((attend, feed_forward)):
        x = x + part(norm(x, number)) if norms_first else norm(x + part(x), number)
    return x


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
