"""The rules for ATen's convolutions and pools, and for their gradients. `ferrule._torch.rule` says what a rule is."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from ferrule import ops
from ferrule._native import Value
from ferrule._torch.rule import RULES, Call, Rule, gradient_of, moved, rule, widened, zeros
from ferrule._torch.rules.movement import unchecked
from ferrule._torch.rules.norms import per_channel, scaled_and_shifted


def _for_each_axis(numbers: Sequence[Any], x: Value) -> list[Any]:
    return list(numbers) * (len(x.shape) - 2) if len(numbers) == 1 else list(numbers)


@rule("convolution")
def _convolution(call: Call, x: Value, weights: Value, bias: Value | None, *settings: Any) -> Value:
    strides, padding, dilations, is_transposed, output_padding, groups = settings
    options: dict[str, Any] = {
        "strides": _for_each_axis(strides, x),
        "padding": _for_each_axis(padding, x),
        "dilations": _for_each_axis(dilations, x),
        "groups": groups,
    }
    if is_transposed:
        y = ops.conv_transpose(x, weights, output_padding=_for_each_axis(output_padding, x), **options)
    else:
        y = ops.conv(x, weights, **options)
    return scaled_and_shifted(y, None, bias, per_channel(y))


@rule("convolution_backward")
def _convolution_backward(call: Call, gradient: Value, x: Value, weights: Value, _: Any, *settings: Any) -> list[Value]:
    gradients = ops.pull_back(
        lambda operands: [_convolution(call, *operands, None, *settings[:-1])], [x, weights], [gradient]
    )
    return [*gradients, ops.sum(ops.sum(widened(gradient), range(2, len(gradient.shape))), 0)]


def _pool_rule(rank: int, pool: Callable[..., Sequence[Value]]) -> Rule:
    """ATen's pools may lack a batch axis, and take one number for all axes."""

    def build(call: Call, x: Value, kernel: Any, strides: Any, padding: Any, *settings: Any) -> list[Value]:
        is_batched = len(x.shape) == rank + 2
        images = call.value(x if is_batched else x[None])
        window = {"kernel": kernel, "strides": strides or kernel, "padding": padding}
        results = pool(images, {name: _for_each_axis(each, images) for name, each in window.items()}, *settings)
        return [_in_sizes(call.shape, y if is_batched else y[0]) for y in results]

    return build


def _in_sizes(shape: Sequence[Any], y: Value) -> Value:
    """PyTorch spells the same sizes in its own way, and its form is the one that other shapes have."""
    for axis, size in enumerate(shape):
        y = ops.narrow(y, axis, 0, size)
    return y


def _max_pool(x: Value, window: dict[str, Any], dilations: Any, ceil_mode: bool) -> Sequence[Value]:
    return ops.max_pool_with_indices(x, **window, dilations=_for_each_axis(dilations, x), ceil_mode=ceil_mode)


def _average_pool(x: Value, window: dict[str, Any], ceil_mode: bool, counts_padding: bool, divisor: Any) -> list[Value]:
    if divisor is not None:
        return [ops.sum_pool(x, **window, ceil_mode=ceil_mode) / divisor]
    pool = ops.average_pool if counts_padding else ops.average_pool_without_padding
    return [pool(x, **window, ceil_mode=ceil_mode)]


@rule("_adaptive_avg_pool2d _adaptive_avg_pool3d")
def _adaptive_pool(call: Call, x: Value, sizes: Sequence[Any]) -> Value:
    return ops.adaptive_average_pool(x, sizes)


def _adaptive_pool_backward(rank: int) -> Rule:
    return lambda call, gradient, x: gradient_of(_adaptive_pool)(call, gradient, x, gradient.shape[-rank:])


def _maxima(x: Value, windows: Sequence[Value]) -> tuple[Value, Value]:
    """Each of `windows` lists the taps along one of the last axes, as i64[..., results, taps], and may repeat its last.

    One axis goes after the other, from the last. So of equal elements the first wins, but of NaNs the last.
    """
    rank, graph = len(windows), x.graph
    places = ops.broadcast_to(ops.reshape(graph.arange(math.prod(x.shape[-rank:])), x.shape[-rank:]), x.shape)
    for axis, taps in zip(range(-1, -rank - 1, -1), reversed(windows), strict=True):
        others = moved(x, axis, -1).shape[:-1]
        listed = ops.reshape(taps, [*taps.shape[:-2], *[1] * (rank - 1), taps.shape[-2] * taps.shape[-1]])
        listed = ops.broadcast_to(listed, [*others, listed.shape[-1]])
        x, places = (
            ops.reshape(ops.gather_along(moved(each, axis, -1), listed, -1), [*others, *taps.shape[-2:]])
            for each in (x, places)
        )
        last_nan = ops.max(ops.where(x != x, graph.arange(taps.shape[-1]), -1), -1, True)
        best = ops.where(last_nan >= 0, last_nan, ops.argmax(x, -1, True))
        x, places = (moved(ops.gather_along(each, best, -1)[..., 0], -1, axis) for each in (x, places))
    return x, places


def _adaptive_max_pool(call: Call, x: Value, sizes: Sequence[Any]) -> tuple[Value, Value]:
    windows = []
    for old, new in zip(x.shape[-len(sizes) :], sizes, strict=True):
        cells, length, count = call.graph.arange(new)[:, None], call.graph.size(old), call.graph.size(new)
        last = ((cells + 1) * length - 1) / count
        windows.append(ops.minimum(cells * length / count + call.graph.arange((old + 2 * new - 2) // new), last))
    return _maxima(x, windows)


def _fractional_max_pool(call: Call, x: Value, kernel: Any, sizes: Any, samples: Value) -> tuple[Value, Value]:
    """Each image and channel has a random sample for each axis. In two dimensions, the last axis has the first."""
    rank, windows = len(sizes), []
    samples = samples if len(x.shape) == rank + 2 else samples[0]
    for axis, (old, new, size) in enumerate(zip(x.shape[-rank:], sizes, kernel, strict=True)):
        sample = samples[..., 1 - axis if rank == 2 else axis, None]
        cells = call.graph.arange(new)
        step = call.value(old - size, x.dtype) / ops.maximum(call.value(new - 1, x.dtype), 1)
        starts = ops.cast((ops.cast(cells, x.dtype) + sample) * step, "i64") - ops.cast(sample * step, "i64")
        starts = ops.where(cells == call.graph.size(new - 1), call.graph.size(old - size), starts)
        windows.append(starts[..., None] + call.graph.arange(size))
    return _maxima(x, windows)


def _to_maxima(rank: int) -> Rule:
    """The gradient of a max pool, whose last argument is the indices."""

    def build(call: Call, gradient: Value, x: Value, *settings: Any) -> Value:
        def by_channel(y: Value) -> Value:
            return ops.reshape(y, [*y.shape[:-rank], math.prod(y.shape[-rank:])])

        empty = by_channel(zeros(x, x.shape, call.wide))
        places = unchecked(by_channel(settings[-1]), empty.shape[-1])
        summed = ops.scatter_along(empty, places, by_channel(call.value(gradient)), -1, "add")
        return ops.reshape(summed, x.shape)

    return build


for _rank in (2, 3):
    RULES[f"avg_pool{_rank}d"] = _pool_rule(_rank, _average_pool)
    RULES[f"avg_pool{_rank}d_backward"] = gradient_of(RULES[f"avg_pool{_rank}d"])
    RULES[f"max_pool{_rank}d_with_indices"] = _pool_rule(_rank, _max_pool)
    RULES[f"adaptive_max_pool{_rank}d"] = _adaptive_max_pool
    RULES[f"fractional_max_pool{_rank}d"] = _fractional_max_pool
    for _name in (f"max_pool{_rank}d_with_indices", f"adaptive_max_pool{_rank}d", f"fractional_max_pool{_rank}d"):
        RULES[f"{_name}_backward"] = _to_maxima(_rank)
    RULES[f"_adaptive_avg_pool{_rank}d_backward"] = _adaptive_pool_backward(_rank)
