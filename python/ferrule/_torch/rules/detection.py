"""The rules for torchvision's ops. A row of `regions` is the number of an image, and then a box in it."""

from __future__ import annotations

import functools
import math
from typing import Any

from ferrule import ops
from ferrule._errors import ModelError
from ferrule._native import Value
from ferrule._torch.rule import F64, I64, RULES, Call, gradient_of, rule, truncated, widened, zeros
from ferrule._torch.rules.norms import per_channel, scaled_and_shifted


@rule("torchvision.nms")
def _suppress(call: Call, boxes: Value, scores: Value, threshold: Any) -> Value:
    if boxes.dtype == F64:
        raise ModelError("it compares boxes only in f32")
    # The builder's op would drop scores of minus infinity, and turn around a box whose corners are swapped.
    order = ops.argsort(scores, descending=True)
    boxes = ops.gather(boxes, order)
    boxes = ops.concat([boxes[:, :2], ops.maximum(boxes[:, :2], boxes[:, 2:])], 1)
    ranks = -call.value(call.graph.arange(scores.shape[0]), "float32")
    limits = call.graph.size(scores.shape[0]), call.value(threshold, "float32"), call.value(-math.inf, "float32")
    return ops.gather(order, ops.non_max_suppression(boxes[None], ranks[None, None], *limits)[:, 2])


def _split(regions: Value) -> tuple[Value, Value]:
    return regions[:, 1:], ops.cast(regions[:, 0], I64)


@rule("torchvision.roi_align")
def _align(call: Call, x: Value, regions: Value, scale: float, rows: Any, columns: Any, *settings: Any) -> Value:
    return ops.roi_align(x, *_split(regions), [rows, columns], scale, *settings)


@rule("torchvision.ps_roi_align")
def _align_by_position(call: Call, *arguments: Any) -> tuple[Value, Value]:
    """The second result is the channel that each bin reads."""
    y = _align(call, *arguments, True, True)
    return y, ops.reshape(call.graph.arange(math.prod(y.shape[1:])), y.shape[1:])


@rule("torchvision.roi_pool")
def _pool(call: Call, x: Value, regions: Value, scale: float, rows: int, columns: int) -> Value:
    return ops.roi_pool(x, *_split(regions), [rows, columns], scale)


@rule("torchvision.ps_roi_pool")
def _pool_by_position(call: Call, x: Value, regions: Value, scale: float, *bins: Any) -> tuple[Value, Value]:
    """A masked sum over the columns, and then over the rows, of [regions, channels, bins..., rows, columns]."""
    boxes, images = _split(widened(regions))
    corners = truncated(boxes * scale + ops.sign(boxes) * 0.5)
    y = ops.gather(ops.reshape(widened(x), [x.shape[0], x.shape[1] // math.prod(bins), *bins, *x.shape[2:]]), images)
    for axis in (1, 0):
        start, length = corners[:, 1 - axis, None, None], x.shape[2 + axis]
        step = ops.maximum(corners[:, 3 - axis, None, None] - start, 1) / call.value(bins[axis])
        cells, pixels = call.value(call.graph.arange(bins[axis]))[:, None], call.value(call.graph.arange(length))
        first, end = ops.floor(cells * step) + start, ops.ceil((cells + 1) * step) + start
        is_inside = (pixels >= first) & (pixels < ops.minimum(end, call.value(length - 1)))
        is_inside = is_inside[:, None, None, :, None] if axis else is_inside[:, None, :, None]
        y = ops.sum(ops.where(is_inside, y, 0), -1) / ops.maximum(ops.sum(call.value(is_inside), -1), 1)
    return y, ops.reshape(call.graph.arange(math.prod(y.shape[1:])), y.shape[1:])


def _backward(name: str, call: Call, gradient: Value, regions: Value, *arguments: Any) -> Any:
    """These are linear in the image, of which they get only the shape. That stands before any flags, or else last."""
    arguments = tuple(each for each in arguments if not isinstance(each, Value))
    at = 3 if name == "roi_align" else len(arguments) - 4
    image, settings = zeros(gradient, arguments[at : at + 4]), arguments[:at] + arguments[at + 4 :]
    return gradient_of(RULES[f"torchvision.{name}"])(call, gradient, image, regions, *settings)


for _name in ("roi_align", "ps_roi_align", "ps_roi_pool"):
    RULES[f"torchvision._{_name}_backward"] = functools.partial(_backward, _name)


@rule("torchvision.deform_conv2d")
def _deform(call: Call, x: Value, weights: Value, offsets: Value, mask: Value, bias: Value, *settings: Any) -> Value:
    groups, offset_groups, uses_mask = settings[6:]
    window = {"strides": settings[0:2], "padding": settings[2:4], "dilations": settings[4:6]}
    y = ops.deform_conv(x, weights, offsets, mask if uses_mask else None, offset_groups, groups=groups, **window)
    return scaled_and_shifted(y, None, bias, per_channel(y))


RULES["torchvision._deform_conv2d_backward"] = gradient_of(_deform, 5)
