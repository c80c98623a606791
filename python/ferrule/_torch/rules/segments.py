"""The rules for the ATen ops that reduce runs of rows: embedding bags and segments."""

from __future__ import annotations

import math
from typing import Any

from ferrule import ops
from ferrule._errors import ModelError
from ferrule._native import Value
from ferrule._torch.rule import F64, I64, Call, flat, rule, zeros
from ferrule._torch.rules.distances import norm
from ferrule._torch.rules.movement import refusing_negative
from ferrule._torch.rules.selection import search

_SUM, _MEAN, _MAX = range(3)
_IDENTITIES = {"add": 0, "multiply": 1, "minimum": math.inf, "maximum": -math.inf}


def _combined(rows: Value, segments: Value, count: Any, combine: str, start: float | None = None) -> Value:
    """The rows whose segment is `count` are left out."""
    first = rows.graph.scalar(_IDENTITIES[combine] if start is None else start, rows.dtype)
    return ops.narrow(
        ops.scatter_at(ops.broadcast_to(first, [count + 1, *rows.shape[1:]]), [segments], rows, combine), 0, 0, count
    )


def _bags(ids: Value, offsets: Value, count: Any, padding: int) -> tuple[Value, Value]:
    """The bag of each index, which for padding is `count`, and the size of each bag."""
    bags = search(ops.cast(offsets, I64), ids.graph.arange(ids.shape[0]), is_right=True) - 1
    bags = ops.where((ids == padding) | (bags < 0), ids.graph.size(count), bags)
    return bags, _combined(zeros(bags, bags.shape) + 1, bags, count, "add")


@rule("_embedding_bag _embedding_bag_forward_only")
def _embedding_bag(call: Call, table: Value, ids: Value, offsets: Value, *settings: Any) -> tuple[Value, ...]:
    """The other results are for `_embedding_bag_backward`, which needs only the last: the row of each maximum."""
    _, mode, _, weights, _, padding = settings
    count, ids = call.shape[0], refusing_negative(call, ids, table.shape[0])
    bags, sizes = _bags(ids, offsets, count, padding)
    rows, unused = call.value(ops.gather(table, ids)), call.graph.size(0)
    if mode != _MAX:
        sums = _combined(rows if weights is None else rows * call.value(weights)[:, None], bags, count, "add")
        return sums / call.value(ops.maximum(sizes, 1))[:, None] if mode == _MEAN else sums, unused, unused, unused
    largest = _combined(rows, bags, count, "maximum")
    is_largest = rows == ops.gather(ops.pad(largest, 0, 0, 1), bags)
    end = call.value(ids.shape[0], F64)
    first = _combined(
        ops.where(is_largest, call.value(call.graph.arange(ids.shape[0]), F64)[:, None], end), bags, count, "minimum"
    )
    chosen = ops.gather(ops.pad(ids, 0, 0, 1), ops.cast(ops.minimum(first, end), I64))
    return ops.where(sizes[:, None] > 0, largest, 0), unused, unused, chosen


@rule("_embedding_bag_backward")
def _embedding_bag_backward(call: Call, gradient: Value, ids: Value, offsets: Value, *settings: Any) -> Value:
    _, _, chosen, rows, scales_by_frequency, mode, is_sparse, weights, padding = settings
    if scales_by_frequency or is_sparse:
        raise ModelError("scale_grad_by_freq and sparse gradients are not supported")
    gradient, ids = call.value(gradient), ops.cast(ids, I64)
    bags, sizes = _bags(ids, offsets, gradient.shape[0], padding)
    empty = zeros(gradient, [rows, gradient.shape[1]])
    if mode == _MAX:
        return ops.scatter_along(empty, chosen, ops.where(sizes[:, None] > 0, gradient, 0), 0, "add")
    if mode == _MEAN:
        gradient /= call.value(ops.maximum(sizes, 1))[:, None]
    terms = ops.gather(ops.pad(gradient, 0, 0, 1), bags)
    return ops.scatter_at(empty, [ids], terms if weights is None else terms * call.value(weights)[:, None], "add")


@rule("_embedding_bag_per_sample_weights_backward")
def _sample_weights_backward(
    call: Call, gradient: Value, table: Value, ids: Value, offsets: Value, *rest: Any
) -> Value:
    bags, _ = _bags(ops.cast(ids, I64), offsets, gradient.shape[0], rest[-1])
    return ops.sum(call.value(ops.gather(ops.pad(gradient, 0, 0, 1), bags)) * call.value(ops.gather(table, ids)), 1)


@rule("embedding_renorm")
def _renormalize(call: Call, table: Value, ids: Value, largest: float, order: float) -> Value:
    rows = call.value(ops.gather(table, flat(ids)))
    norms = norm(rows, order)[:, None]
    return ops.scatter(
        table, flat(ids), ops.cast(ops.where(norms > largest, rows * (largest / (norms + 1e-7)), rows), table.dtype)
    )


@rule("segment_reduce")
def _segment_reduce(
    call: Call, x: Value, kind: str, lengths: Any, _: Any, offsets: Any, axis: int, *rest: Any
) -> Value:
    """The axes before `axis` have segments of their own. They are numbered through, and flattened."""
    initial, axis = rest[-1], axis % len(x.shape)
    bounds = ops.cast(offsets, I64) if lengths is None else ops.pad(ops.cumsum(ops.cast(lengths, I64), -1), -1, 1, 0)
    outer, count = math.prod(x.shape[:axis]), call.shape[axis]
    bounds = ops.reshape(bounds, [outer, count + 1])
    own = search(bounds, ops.broadcast_to(call.graph.arange(x.shape[axis]), [outer, x.shape[axis]]), is_right=True) - 1
    through = own + call.graph.arange(outer)[:, None] * call.graph.size(count)
    segments = flat(ops.where((own >= 0) & (own < call.graph.size(count)), through, call.graph.size(outer * count)))
    rows = ops.reshape(call.value(x), [outer * x.shape[axis], math.prod(x.shape[axis + 1 :])])
    combine = {"sum": "add", "mean": "add", "prod": "multiply", "min": "minimum", "max": "maximum"}[kind]
    y = _combined(rows, segments, outer * count, combine, initial)
    if kind == "mean":
        sizes = call.value(flat(bounds[:, 1:] - bounds[:, :-1]))[:, None]
        y /= sizes if initial is None else ops.maximum(sizes, 1)
    return ops.reshape(y, call.shape)
