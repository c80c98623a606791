"""The rules for ATen's distances between rows, and for their gradients."""

from __future__ import annotations

import math
from typing import Any

from ferrule import ops
from ferrule._native import Value
from ferrule._torch.rule import RULES, Call, gradient_of, rule
from ferrule._torch.rules.selection import search


def norm(rows: Value, order: float) -> Value:
    if order == 0:
        return ops.sum(ops.minimum(ops.ceil(abs(rows)), 1), -1)
    if order == math.inf:
        return ops.relu(ops.max(abs(rows), -1))
    if order == 2:
        return ops.sqrt(ops.sum(rows * rows, -1))
    return ops.sum(abs(rows), -1) if order == 1 else ops.sum(abs(rows) ** order, -1) ** (1 / order)


@rule("_cdist_forward")
def _between_all(call: Call, x: Value, y: Value, order: float, *_: Any) -> Value:
    return norm(call.value(x)[..., None, :] - call.value(y)[..., None, :, :], order)


@rule("_pdist_forward")
def _between_pairs(call: Call, x: Value, order: float, *_: Any) -> Value:
    """Row i is paired with each later one."""
    rows, pairs = call.graph.arange(x.shape[0]), call.graph.arange(call.shape[0])
    starts = rows * (call.graph.size(2 * x.shape[0] - 1) - rows) / 2
    first = search(starts, pairs, is_right=True) - 1
    second = pairs - ops.gather(starts, first) + first + 1
    return norm(ops.gather(call.value(x), first) - ops.gather(call.value(x), second), order)


RULES |= {"_cdist_backward": gradient_of(_between_all), "_pdist_backward": gradient_of(_between_pairs)}
