"""The rules for ATen's convolutions, pools and grid sampling. `ferrule._torch.rule` says what a rule is."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

from ferrule import ops
from ferrule._errors import ModelError
from ferrule._native import Value
from ferrule._torch.rule import I64, RULES, Call, Rule, along, rule
from ferrule._torch.rules.layers import per_channel, scaled_and_shifted


def _for_each_axis(numbers: Sequence[Any], x: Value) -> list[Any]:
    return list(numbers) * (len(x.shape) - 2) if len(numbers) == 1 else list(numbers)


@rule("convolution")
def _convolution(call: Call, x: Value, weights: Value, bias: Value | None, *settings: Any) -> Value:
    strides, padding, dilations, is_transposed, _, groups = settings
    strides, padding, dilations = (_for_each_axis(each, x) for each in (strides, padding, dilations))
    if is_transposed:
        y = _transposed_convolution(call, x, weights, strides, padding, dilations, groups)
    else:
        y = ops.conv(x, weights, strides=strides, padding=padding, dilations=dilations, groups=groups)
    return scaled_and_shifted(y, None, bias, per_channel(y))


def _transposed_convolution(
    call: Call, x: Value, weights: Value, strides: list[int], padding: list[int], dilations: list[int], groups: int
) -> Value:
    """A matrix product and col2im: each input meets each tap, and the products are added where they land.

    Spreading the input out with zeros would multiply those by the weights.
    """
    batch, _, *positions = x.shape
    inputs, outputs, *kernel = weights.shape
    rank = len(kernel)
    rows = ops.transpose(ops.reshape(x, [batch, groups, inputs // groups, math.prod(positions)]), [0, 1, 3, 2])
    products = rows @ ops.reshape(weights, [groups, inputs // groups, outputs * math.prod(kernel)])
    products = ops.reshape(call.value(products), [batch, groups, *positions, outputs, *kernel])
    # [batch, groups, outputs, position, tap, position, tap, ...]
    pairs = [axis for each in range(rank) for axis in (2 + each, 3 + rank + each)]
    y = ops.transpose(products, [0, 1, 2 + rank, *pairs])
    for each in range(rank):
        axis = 3 + each
        y = _overlap_add(y, axis, strides[each], dilations[each])
        y = ops.pad(y, axis, -padding[each], call.shape[2 + each] + padding[each] - y.shape[axis])
    return ops.reshape(y, call.shape)


def _overlap_add(x: Value, axis: int, stride: int, dilation: int) -> Value:
    """Merges an axis of positions with the next one, of taps: (i, k) is added at i * stride + k * dilation."""
    before, (length, taps), after = x.shape[:axis], x.shape[axis : axis + 2], x.shape[axis + 2 :]
    if not isinstance(taps, int):
        return _overlap_add_by_gather(x, axis, stride, dilation)
    spaced = ops.pad(ops.unsqueeze(x, axis + 2), axis + 2, 0, dilation - 1)
    spaced = ops.reshape(spaced, [*before, length, taps * dilation, *after])
    # Cut into blocks of `stride` taps, the windows no longer overlap within a block.
    blocks = (taps - 1) * dilation // stride + 1
    spaced = ops.pad(spaced, axis + 1, 0, (blocks * stride) - taps * dilation)
    shifted = (
        ops.pad(ops.narrow(spaced, axis + 1, block * stride, stride), axis, block, blocks - 1 - block)
        for block in sorted({tap * dilation // stride for tap in range(taps)})
    )
    return ops.reshape(functools.reduce(operator.add, shifted), [*before, (length + blocks - 1) * stride, *after])


def _overlap_add_by_gather(x: Value, axis: int, stride: int, dilation: int) -> Value:
    """For a number of taps that only a run knows: each output looks at every tap."""
    length, count = x.shape[axis : axis + 2]
    graph, taps = x.graph, x.graph.arange(count)
    reach = graph.arange((length - 1) * stride + (count - 1) * dilation + 1)[:, None] - taps * dilation
    lands = (reach >= 0) & (ops.fmod(reach, stride) == 0) & (reach / stride < graph.size(length))
    merged = ops.reshape(x, [*x.shape[:axis], length * count, *x.shape[axis + 2 :]])
    terms = ops.gather(merged, ops.where(lands, reach / stride * graph.size(count) + taps, 0), axis)
    lands = ops.reshape(lands, [*lands.shape, *[1] * (len(x.shape) - axis - 2)])
    return ops.sum(ops.where(lands, terms, 0), axis + 1)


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
    if divisor is None and not ceil_mode and (counts_padding or not any(padding)):
        return mean
    if call.dtype.kind in "iu":
        raise ModelError("a pool of integers must divide by the size of its whole window")
    if divisor is not None:
        return mean * float(math.prod(kernel) / divisor)
    ones = ops.broadcast_to(call.value(1), [1, 1, *x.shape[2:]])
    for axis, edge in enumerate(padding, 2):
        ones = ops.pad(ones, axis, edge, edge, int(counts_padding))
    return mean / _pooled(call, ops.average_pool, ones, kernel, strides, [], ceil_mode, 0)


def _adaptive_pool(call: Call, x: Value, sizes: Sequence[Any]) -> Value:
    """One axis at a time. Window i spans from floor(i * length / size) to ceil((i + 1) * length / size)."""
    x, rank = call.value(x), len(x.shape)
    counts = call.value(1)
    for axis, size in enumerate(sizes, rank - len(sizes)):
        length = x.shape[axis]
        if length // size * size == length:
            windows = ops.reshape(x, [*x.shape[:axis], size, length // size, *x.shape[axis + 1 :]])
            counts = counts * call.value(length // size)
        else:
            index, old, new = call.graph.arange(size), call.value(length, I64), call.value(size, I64)
            starts, ends = index * old / new, ((index + 1) * old + new - 1) / new
            longest = (length + size - 1) // size + 1
            taps = starts[:, None] + call.graph.arange(longest)
            is_inside = ops.reshape(taps < ends[:, None], [size, longest, *[1] * (rank - 1 - axis)])
            windows = ops.where(is_inside, ops.gather(x, ops.minimum(taps, old - 1), axis), 0)
            counts = counts * along(call.value(ends - starts), axis, rank)
        x = ops.sum(windows, axis + 1)
    return x / counts


for _rank in (2, 3):
    RULES[f"avg_pool{_rank}d"] = _pool_rule(_rank, _average_pool)
    RULES[f"max_pool{_rank}d_with_indices"] = _pool_rule(_rank, _max_pool)
    RULES[f"_adaptive_avg_pool{_rank}d"] = _adaptive_pool

# Grid sampling. ATen gives the modes as numbers.

_BILINEAR, _NEAREST, _BICUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)
_CUBIC_SLOPE = -0.75


def _cubic_weights(fraction: Value) -> list[Value]:
    """Keys' cubic convolution, for the four pixels around a point that lies `fraction` past the second."""
    a = _CUBIC_SLOPE
    inner = [((a + 2) * distance - (a + 3)) * distance * distance + 1 for distance in (fraction, 1 - fraction)]
    outer = [
        ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a for distance in (fraction + 1, 2 - fraction)
    ]
    return [outer[0], *inner, outer[1]]


def _within_image(at: Value, size: Value, padding: int, align_corners: bool) -> Value:
    if padding == _ZEROS:
        return at
    if padding == _REFLECTION:
        edge, span = (0, size - 1) if align_corners else (-0.5, size)
        folded = ops.fmod(abs(at - edge), 2 * span)
        at = ops.minimum(folded, 2 * span - folded) + edge
    return ops.where(at > 0, ops.minimum(at, size - 1), 0)


def _taps(grid: Value, size: Value, mode: int, padding: int, align_corners: bool) -> list[tuple[Value, Value | int]]:
    """Along one axis, the pixels that each point of the grid reads, with their weights."""
    at = (grid + 1) * ((size - 1) / 2) if align_corners else (grid + 1) * (size / 2) - 0.5
    if mode == _BICUBIC:
        pixels = (_within_image(ops.floor(at) + step, size, padding, align_corners) for step in range(-1, 3))
        return list(zip(pixels, _cubic_weights(at - ops.floor(at)), strict=True))
    at = _within_image(at, size, padding, align_corners)
    if mode == _NEAREST:
        return [(ops.round(at), 1)]
    fraction = at - ops.floor(at)
    return [(ops.floor(at), 1 - fraction), (ops.floor(at) + 1, fraction)]


@rule("grid_sampler_2d")
def _grid_sample(call: Call, x: Value, grid: Value, *settings: Any) -> Value:
    height, width = (call.value(size) for size in x.shape[2:])
    grid, pixels = call.value(grid), ops.transpose(call.value(x), [0, 2, 3, 1])
    images = along(call.graph.arange(x.shape[0]), 0, 3)
    terms = []
    for (row, row_weight), (column, column_weight) in itertools.product(
        _taps(grid[..., 1], height, *settings), _taps(grid[..., 0], width, *settings)
    ):
        is_inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
        position = [ops.cast(ops.where(is_inside, each, 0), I64) for each in (row, column)]
        read = ops.where(is_inside[..., None], ops.gather_at(pixels, [images, *position]), 0)
        terms.append(read * call.value(row_weight * column_weight)[..., None])
    return ops.transpose(functools.reduce(operator.add, terms), [0, 3, 1, 2])
