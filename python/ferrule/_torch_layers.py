"""The rules for ATen's products, norms, convolutions and pools. `_torch_ops` says what a rule is."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ferrule import ops
from ferrule._errors import ModelError
from ferrule._native import Value
from ferrule._torch_ops import RULES, Call, Rule, flip, rule, to_front


@rule("mm bmm matmul")
def _product(call: Call, x: Value, y: Value) -> Value:
    return x @ y


@rule("_safe_softmax")
def _safe_softmax(call: Call, x: Value, axis: int, *_: Any) -> Value:
    weights = ops.softmax(call.value(x), axis)
    return ops.where(weights != weights, 0, weights)


@rule("linear")
def _linear(call: Call, x: Value, weights: Value, bias: Value | None) -> Value:
    product = x @ (ops.transpose(weights, [1, 0]) if len(weights.shape) == 2 else weights)
    return product if bias is None else product + bias


@rule("addmm")
def _addmm(call: Call, bias: Value, x: Value, y: Value, beta: float, alpha: float) -> Value:
    product = x @ y if alpha == 1 else (x @ y) * alpha
    return product if beta == 0 else product + (bias if beta == 1 else bias * beta)


def _scaled_and_shifted(x: Value, gain: Value | None, bias: Value | None, shape: Sequence[Any]) -> Value:
    x = x if gain is None else x * ops.reshape(ops.cast(gain, x.dtype), shape)
    return x if bias is None else x + ops.reshape(ops.cast(bias, x.dtype), shape)


def _normalised(rows: Value, epsilon: float) -> tuple[Value, Value, Value]:
    """With the mean and the inverse deviation, which only a backward pass reads."""
    mean = ops.mean(rows, -1, True)
    return (
        ops.layer_norm(rows, epsilon),
        mean,
        1 / ops.sqrt(ops.mean((rows - mean) * (rows - mean), -1, True) + epsilon),
    )


@rule("native_layer_norm")
def _layer_norm(
    call: Call, x: Value, shape: Sequence[Any], gain: Value | None, bias: Value | None, epsilon: float
) -> Any:
    outer = x.shape[: -len(shape)]
    y, *moments = _normalised(ops.reshape(call.value(x), [*outer, math.prod(shape)]), epsilon)
    return _scaled_and_shifted(ops.reshape(y, x.shape), gain, bias, shape), *(
        ops.reshape(each, [*outer, *[1] * len(shape)]) for each in moments
    )


@rule("_transformer_encoder_layer_fwd")
def _encoder_layer(call: Call, x: Value, width: int, heads: int, *settings: Any) -> Value:
    """What `nn.TransformerEncoderLayer` becomes in evaluation mode."""
    qkv, qkv_bias, output, output_bias, uses_gelu, norms_first, epsilon, *weights, mask, mask_kind = settings
    if mask is not None:
        mask = ~ops.cast(mask[:, None, None] if mask_kind == 1 else mask, "bool")

    def attend(x: Value) -> Value:
        split = ops.reshape(_linear(call, x, qkv, qkv_bias), [*x.shape[:2], 3, heads, width // heads])
        q, k, v = (ops.transpose(split[:, :, part], [0, 2, 1, 3]) for part in range(3))
        mixed = ops.reshape(ops.transpose(ops.attention(q, k, v, mask=mask), [0, 2, 1, 3]), x.shape)
        return _linear(call, mixed, output, output_bias)

    def feed_forward(x: Value) -> Value:
        return _linear(call, (ops.gelu if uses_gelu else ops.relu)(_linear(call, x, *weights[4:6])), *weights[6:])

    def norm(x: Value, number: int) -> Value:
        return _scaled_and_shifted(ops.layer_norm(x, epsilon), weights[2 * number], weights[2 * number + 1], [width])

    for number, part in enumerate((attend, feed_forward)):
        x = x + part(norm(x, number)) if norms_first else norm(x + part(x), number)
    return x


def _per_channel(x: Value) -> list[Any]:
    return [x.shape[1], *[1] * (len(x.shape) - 2)]


@rule("native_group_norm")
def _group_norm(call: Call, x: Value, gain: Value | None, bias: Value | None, *settings: Any) -> Any:
    batch, channels, area, groups, epsilon = settings
    y, mean, factor = _normalised(ops.reshape(call.value(x), [batch, groups, channels // groups * area]), epsilon)
    return _scaled_and_shifted(ops.reshape(y, x.shape), gain, bias, _per_channel(x)), mean[..., 0], factor[..., 0]


@rule("_native_batch_norm_legit_no_training")
def _batch_norm(
    call: Call, x: Value, gain: Value | None, bias: Value | None, mean: Value, variance: Value, *settings: Any
) -> Any:
    factor = call.value(1 if gain is None else gain) / ops.sqrt(call.value(variance) + settings[-1])
    offset = call.value(0 if bias is None else bias) - call.value(mean) * factor
    return _scaled_and_shifted(call.value(x), factor, offset, _per_channel(x)), call.value(0), call.value(0)


def _for_each_axis(numbers: Sequence[Any], x: Value) -> list[Any]:
    return list(numbers) * (len(x.shape) - 2) if len(numbers) == 1 else list(numbers)


@rule("convolution")
def _convolution(call: Call, x: Value, weights: Value, bias: Value | None, *settings: Any) -> Value:
    strides, padding, dilations, is_transposed, extra, groups = settings
    strides, padding, dilations, extra = (_for_each_axis(each, x) for each in (strides, padding, dilations, extra))
    if is_transposed:
        # A plain convolution, with the kernel turned round, of the input with zeros between its elements.
        inputs, outputs, *kernel = weights.shape
        for axis, (taps, stride, edge, dilation, more) in enumerate(
            zip(kernel, strides, padding, dilations, extra, strict=True), 2
        ):
            spaced = ops.pad(ops.unsqueeze(x, axis + 1), axis + 1, 0, stride - 1)
            x = ops.reshape(spaced, [size * stride if each == axis else size for each, size in enumerate(x.shape)])
            reach = (taps - 1) * dilation - edge
            x = ops.pad(x, axis, reach, reach + more - (stride - 1))
        grouped = to_front(ops.reshape(weights, [groups, inputs // groups, outputs, *kernel]), [0, 2])
        weights = flip(
            call, ops.reshape(grouped, [groups * outputs, inputs // groups, *kernel]), range(2, len(x.shape))
        )
        strides = padding = []
    y = ops.conv(x, weights, strides=strides, padding=padding, dilations=dilations, groups=groups)
    return _scaled_and_shifted(y, None, bias, _per_channel(y))


def _pooled(
    call: Call,
    pool: Rule,
    x: Value,
    kernel: list[int],
    strides: list[int],
    padding: list[int],
    ceil_mode: bool,
    fill: float,
) -> Value:
    """`x` has a batch axis. With `ceil_mode`, windows may hang over the end."""
    for axis, stride in enumerate(strides if ceil_mode else (), 2):
        x = ops.pad(x, axis, 0, stride - 1, fill)
    y: Value = pool(x, kernel, strides=strides, padding=padding)
    for back in range(1, len(kernel) + 1) if ceil_mode else ():
        y = ops.narrow(y, -back, 0, call.shape[-back])
    return y


def _pool_rule(rank: int, build: Rule) -> Rule:
    def with_batch(call: Call, x: Value, kernel: Any, strides: Any, padding: Any, *settings: Any) -> Any:
        images = call.value(x if len(x.shape) == rank + 2 else x[None])
        y = build(
            call, images, *(_for_each_axis(each, images) for each in (kernel, strides or kernel, padding)), *settings
        )
        return ops.reshape(y, call.shape)

    return with_batch


def _max_pool(call: Call, x: Value, kernel: Any, strides: Any, padding: Any, dilations: Any, ceil_mode: bool) -> Value:
    if set(dilations) != {1}:
        raise ModelError("a pool cannot be dilated")
    return _pooled(call, ops.max_pool, x, kernel, strides, padding, ceil_mode, -math.inf)


def _average_pool(
    call: Call, x: Value, kernel: Any, strides: Any, padding: Any, ceil_mode: bool, counts_padding: bool, divisor: Any
) -> Value:
    mean = _pooled(call, ops.average_pool, x, kernel, strides, padding, ceil_mode, 0)
    if divisor is not None:
        return mean * float(math.prod(kernel) / divisor)
    if not ceil_mode and (counts_padding or not any(padding)):
        return mean
    ones = ops.broadcast_to(call.value(1), [1, 1, *x.shape[2:]])
    for axis, edge in enumerate(padding, 2):
        ones = ops.pad(ones, axis, edge, edge, int(counts_padding))
    return mean / _pooled(call, ops.average_pool, ones, kernel, strides, [], ceil_mode, 0)


def _adaptive_pool(call: Call, x: Value, sizes: Sequence[Any]) -> Value:
    """One axis at a time, as a product with the weights of its windows."""
    x = call.value(x)
    for axis, size in enumerate(sizes, len(x.shape) - len(sizes)):
        length, count = (call.value(each, np.dtype(np.int64)) for each in (x.shape[axis], size))
        inputs, outputs = call.graph.arange(x.shape[axis])[:, None], call.graph.arange(size)
        is_inside = call.value((outputs * length / count <= inputs) & (inputs * count < (outputs + 1) * length))
        order = [*range(axis), *range(axis + 1, len(x.shape)), axis]
        x = ops.transpose(ops.transpose(x, order) @ (is_inside / ops.sum(is_inside, 0)), np.argsort(order).tolist())
    return x


for _rank in (2, 3):
    RULES[f"avg_pool{_rank}d"] = _pool_rule(_rank, _average_pool)
    RULES[f"max_pool{_rank}d_with_indices"] = _pool_rule(_rank, _max_pool)
    RULES[f"_adaptive_avg_pool{_rank}d"] = _adaptive_pool
