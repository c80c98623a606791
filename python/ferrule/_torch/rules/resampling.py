"""The rules for ATen's grid sampling, padding from inside and antialiased resizing, and for their gradients."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from ferrule import ops
from ferrule._errors import ModelError
from ferrule._native import Value
from ferrule._torch.rule import I64, RULES, Call, gradient_of, moved, rule, zeros

# ATen gives these as numbers.
_INTERPOLATIONS = ("linear", "nearest", "cubic")
_GRID_PADDINGS = ("zeros", "border", "reflection")


@rule("grid_sampler_2d grid_sampler_3d")
def _grid_sample(call: Call, x: Value, grid: Value, mode: int, padding: int, align_corners: bool, *_: Any) -> Value:
    return ops.grid_sample(x, grid, _INTERPOLATIONS[mode], _GRID_PADDINGS[padding], align_corners)


def _pad(mode: str, call: Call, x: Value, amounts: Sequence[Any]) -> Value:
    """`amounts` are pairs, from the last axis on. A negative one crops what the other side has already read."""
    for pair in range(len(amounts) // 2):
        before, after = amounts[2 * pair : 2 * pair + 2]
        x = ops.pad_from_inside(x, -1 - pair, ops.max_size(before, 0), ops.max_size(after, 0), mode)
        x = ops.narrow(x, -1 - pair, ops.max_size(-before, 0), call.shape[-1 - pair])
    return x


def _triangle(distance: Value) -> Value:
    return ops.relu(1 - distance)


def _cubic(distance: Value) -> Value:
    """Keys' kernel, with the coefficient -0.5."""
    outer = ops.where(distance < 2, (((distance - 5) * distance + 8) * distance - 4) * -0.5, 0)
    return ops.where(distance < 1, (1.5 * distance - 2.5) * distance * distance + 1, outer)


def _resize(kernel: Callable[[Value], Value], radius: int, call: Call, x: Value, *settings: Any) -> Value:
    """Along an axis that shrinks, the kernel widens by the same factor. Each result's weights sum to 1."""
    sizes, align_corners, *scales = settings
    if call.dtype.kind in "iu":
        raise ModelError("it takes only floats. Eager mode resizes integers in fixed point")
    x = call.value(x)
    for axis in (-1, -2):
        old, new, given = x.shape[axis], sizes[axis], scales[axis]
        if old == new and not call.example.is_cuda:
            continue
        if align_corners:
            scale = ops.where(call.value(new) > 1, call.value(old - 1) / call.value(new - 1), 0)
            count = 2 * radius * (old // ops.max_size(new - 1, 1) + 1) + 1
        else:
            scale = call.value(1 / given) if given else call.value(old) / call.value(new)
            count = 2 * radius * (int(1 / given) + 1 if given else ops.max_size(-(-old // new), 1)) + 1
        stretch = ops.maximum(scale, 1)
        center = scale * (call.value(call.graph.arange(new))[:, None] + 0.5)
        taps = ops.relu(ops.cast(center - radius * stretch + 0.5, I64)) + call.graph.arange(ops.min_size(count, old))
        is_used = taps < ops.minimum(ops.cast(center + radius * stretch + 0.5, I64), call.graph.size(old))
        weights = ops.where(is_used, kernel(abs((call.value(taps) - center + 0.5) / stretch)), 0)
        total = ops.sum(weights, 1, True)
        pixels = ops.gather(moved(x, axis, -1), ops.where(is_used, taps, 0), -1)
        x = moved(ops.sum(ops.where(is_used, pixels * (weights / ops.where(total == 0, 1, total)), 0), -1), -1, axis)
    return x


def _resize_backward(name: str, call: Call, gradient: Value, sizes: Any, shape: Any, *settings: Any) -> Any:
    return gradient_of(RULES[name])(call, gradient, zeros(gradient, shape), sizes, *settings)


for _rank in (1, 2, 3):
    for _name, _mode in ((f"reflection_pad{_rank}d", "reflect"), (f"replication_pad{_rank}d", "edge")):
        RULES[_name] = functools.partial(_pad, _mode)
        RULES[f"{_name}_backward"] = gradient_of(RULES[_name])
for _name, _kernel, _radius in (("_upsample_bilinear2d_aa", _triangle, 1), ("_upsample_bicubic2d_aa", _cubic, 2)):
    RULES[_name] = functools.partial(_resize, _kernel, _radius)
    RULES[f"{_name}_backward"] = functools.partial(_resize_backward, _name)
RULES |= dict.fromkeys(("grid_sampler_2d_backward", "grid_sampler_3d_backward"), gradient_of(_grid_sample, 2))
