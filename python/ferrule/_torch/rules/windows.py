"""The rules for ATen's convolutions, pools and grid sampling. `ferrule._torch.rule` says what a rule is."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ferrule import ops
from ferrule._native import Value
from ferrule._torch.rule import RULES, Call, Rule, rule
from ferrule._torch.rules.layers import per_channel, scaled_and_shifted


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


def _pool_rule(rank: int, pool: Callable[..., Sequence[Value]]) -> Rule:
    """ATen's pools may lack a batch axis, and take one number for all axes."""

    def build(call: Call, x: Value, kernel: Any, strides: Any, padding: Any, *settings: Any) -> list[Value]:
        is_batched = len(x.shape) == rank + 2
        images = call.value(x if is_batched else x[None])
        window = {"kernel": kernel, "strides": strides or kernel, "padding": padding}
        results = pool(images, {name: _for_each_axis(each, images) for name, each in window.items()}, *settings)
        return [_in_traced_sizes(call, y if is_batched else y[0]) for y in results]

    return build


def _in_traced_sizes(call: Call, y: Value) -> Value:
    """PyTorch spells the same sizes in its own way, and its form is the one that other shapes have."""
    for axis, size in enumerate(call.shape):
        y = ops.narrow(y, axis, 0, size)
    return y


def _max_pool(x: Value, window: dict[str, Any], dilations: Any, ceil_mode: bool) -> Sequence[Value]:
    return ops.max_pool_with_indices(x, **window, dilations=_for_each_axis(dilations, x), ceil_mode=ceil_mode)


def _average_pool(x: Value, window: dict[str, Any], ceil_mode: bool, counts_padding: bool, divisor: Any) -> list[Value]:
    if divisor is not None:
        return [ops.sum_pool(x, **window, ceil_mode=ceil_mode) / divisor]
    pool = ops.average_pool if counts_padding else ops.average_pool_without_padding
    return [pool(x, **window, ceil_mode=ceil_mode)]


for _rank in (2, 3):
    RULES[f"avg_pool{_rank}d"] = _pool_rule(_rank, _average_pool)
    RULES[f"max_pool{_rank}d_with_indices"] = _pool_rule(_rank, _max_pool)


@rule("_adaptive_avg_pool2d _adaptive_avg_pool3d")
def _adaptive_pool(call: Call, x: Value, sizes: Sequence[Any]) -> Value:
    return ops.adaptive_average_pool(x, sizes)


# ATen gives these as numbers.
_INTERPOLATIONS = ("linear", "nearest", "cubic")
_GRID_PADDINGS = ("zeros", "border", "reflection")


@rule("grid_sampler_2d")
def _grid_sample(call: Call, x: Value, grid: Value, mode: int, padding: int, align_corners: bool) -> Value:
    return ops.grid_sample(x, grid, _INTERPOLATIONS[mode], _GRID_PADDINGS[padding], align_corners)
