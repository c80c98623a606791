"""The rules for the ATen ops that choose elements by their values. Many have results whose size depends on data."""

from __future__ import annotations

import math
from typing import Any

from ferrule import ops
from ferrule._native import Value
from ferrule._torch.rule import F64, I64, RULES, Call, Rule, anywhere, flat, moved, repeated, rule, zeros

# The steps of a binary search whose length is not known yet.
_MOST_HALVINGS = 32


def search(table: Value, x: Value, *, is_right: bool) -> Value:
    """How many entries of a sorted row come before each of `x`. With one row for all, `x` may have any shape."""
    graph, length = x.graph, table.shape[-1]
    count, found = graph.size(length), zeros(x, x.shape, I64)
    table = table if isinstance(length, int) else ops.pad(table, -1, 0, 1)  # It may be empty.
    for power in reversed(range(length.bit_length() if isinstance(length, int) else _MOST_HALVINGS)):
        further = found + 2**power
        place = ops.relu(ops.minimum(further, count) - 1)
        entry = ops.gather(table, place) if len(table.shape) == 1 else ops.gather_along(table, place, -1)
        found = ops.where((further <= count) & ~(entry > x if is_right else entry >= x), further, found)
    return found


@rule("searchsorted")
def _search_sorted(call: Call, table: Value, x: Any, _: bool, is_right: bool, side: Any, sorter: Any) -> Value:
    table = table if sorter is None else ops.gather_along(table, sorter, -1)
    return search(
        call.value(table, call.promoted()), call.value(x, call.promoted()), is_right=is_right or side == "right"
    )


RULES["bucketize"] = lambda call, x, table, narrow, is_right: _search_sorted(
    call, table, x, narrow, is_right, None, None
)


def coordinates(offsets: Value, shape: Any) -> list[Value]:
    """From row-major offsets."""
    sizes = [offsets.graph.size(ops.max_size(size, 1)) for size in shape]
    places = []
    for size in reversed(sizes[1:]):
        places.append(ops.fmod(offsets, size))
        offsets = offsets / size
    return [offsets, *reversed(places)][: len(shape)]


def _stacked_coordinates(offsets: Value, shape: Any) -> Value:
    return ops.stack(coordinates(offsets, shape), 1) if shape else zeros(offsets, [offsets.shape[0], 0])


RULES["nonzero"] = lambda call, x: _stacked_coordinates(ops.flat_nonzero(x), x.shape)


@rule("nonzero_static")
def _nonzero_static(call: Call, x: Value, size: Any, fill: int) -> Value:
    counts = ops.cumsum(ops.cast(ops.cast(flat(x), "bool"), I64), 0)
    offsets = search(counts, call.graph.arange(size), is_right=True)
    is_found = offsets < call.graph.size(counts.shape[0])
    return ops.where(is_found[:, None], _stacked_coordinates(offsets, x.shape), fill)


def _broadcast_mask(x: Value, mask: Value) -> tuple[Value, Value]:
    shape = ops.where(mask, x, x).shape
    return ops.broadcast_to(x, shape), ops.broadcast_to(mask, shape)


@rule("masked_select")
def _masked_select(call: Call, x: Value, mask: Value) -> Value:
    x, mask = _broadcast_mask(x, mask)
    return ops.gather(flat(x), ops.flat_nonzero(mask))


@rule("masked_scatter")
def _masked_scatter(call: Call, x: Value, mask: Value, source: Value) -> Value:
    """The source gains a first element, so that a count is an index. One that is too short fails the run."""
    x, mask = _broadcast_mask(x, mask)
    counts = ops.reshape(ops.cumsum(ops.cast(flat(mask), I64), 0), x.shape)
    return ops.where(mask, ops.gather(ops.pad(flat(source), 0, 1, 0), counts), x)


@rule("masked_scatter_backward")
def _masked_scatter_backward(call: Call, gradient: Value, mask: Value, shape: Any) -> Value:
    gradient, mask = map(flat, _broadcast_mask(gradient, mask))
    counts = ops.where(mask, ops.cumsum(ops.cast(mask, I64), 0), 0)
    return ops.reshape(ops.scatter(zeros(gradient, [math.prod(shape) + 1]), counts, gradient)[1:], shape)


@rule("repeat_interleave")
def _repeat_interleave(call: Call, counts: Value, size: Any) -> Value:
    counts = ops.cast(counts, I64)
    call.refuse_where(counts < 0, "repeats cannot be negative")
    if size is None:
        size = ops.to_size(ops.sum(counts))
    else:
        call.refuse_where(ops.sum(counts) != call.graph.size(size), "output_size is not the sum of the repeats")
    return search(ops.cumsum(counts, 0), call.graph.arange(size), is_right=True)


# Order statistics.


def _at_rank(x: Value, axis: int, keep: bool, rank_of: Any) -> tuple[Value, Value]:
    """`rank_of` takes sorted rows, and gives a position in each."""
    rows = moved(x, axis, -1) if x.shape else x[None]
    ordered, order = ops.top_k(rows, rows.shape[-1], -1, False)
    rank = ops.broadcast_to(rank_of(ordered), [*rows.shape[:-1], 1])
    value, position = (ops.gather_along(each, rank, -1) for each in (ordered, order))
    return (
        (moved(value, -1, axis), moved(position, -1, axis)) if keep and x.shape else (value[..., 0], position[..., 0])
    )


def _median(*, skips_nan: bool) -> Rule:
    def middle(rows: Value) -> Value:
        """NaNs are sorted last."""
        numbers = ops.sum(ops.cast(rows == rows, I64), -1, True)
        lower = ops.relu(numbers - 1) / 2
        return lower if skips_nan else ops.where(numbers < rows.graph.size(rows.shape[-1]), numbers, lower)

    def build(call: Call, x: Value, axis: int | None = None, keep: bool = False) -> Any:
        if axis is None and 0 in x.shape:
            return call.value(math.nan)
        return _at_rank(flat(x), 0, False, middle)[0] if axis is None else _at_rank(x, axis, keep, middle)

    return build


def _run_starts(rows: Value) -> Value:
    """Where an element differs from the one before it, along the last axis."""
    return (rows.graph.arange(rows.shape[-1]) == 0) | (rows != ops.pad(rows, -1, 1, -1))


def _end_of_longest_run(rows: Value) -> Value:
    position = rows.graph.arange(rows.shape[-1])
    return ops.argmax(position - ops.cummax(ops.where(_run_starts(rows), position, 0), -1), -1, True)


RULES |= {
    "median": _median(skips_nan=False),
    "nanmedian": _median(skips_nan=True),
    "kthvalue": lambda call, x, k, axis, keep: _at_rank(x, axis, keep, lambda _: call.graph.size(k - 1)),
    "mode": lambda call, x, axis, keep: _at_rank(x, axis, keep, _end_of_longest_run),
}


def _unique(call: Call, x: Value, axis: int | None, wanted: Any, *, sorts: bool) -> tuple[Value, Value, Value]:
    """Gives the distinct slices, and where `wanted` the number of each slice among those, and their counts."""
    slices = flat(x) if axis is None else moved(x, axis, 0)
    count, width = slices.shape[0], math.prod(slices.shape[1:])
    rows, order = ops.reshape(slices, [count, width]), call.graph.arange(count)
    if sorts:  # Stable sorts from the last column to the first give the lexicographic order.

        def sort_by(step: Value, order: Value) -> list[Value]:
            keys = ops.gather(ops.gather(rows, call.graph.size(width - 1) - step, 1), order)
            return [ops.gather(order, ops.argsort(keys))]

        (order,) = repeated(width, sort_by, order)
    is_first = anywhere(_run_starts(moved(ops.gather(rows, order), 0, 1)), 0)
    starts = ops.flat_nonzero(is_first)
    distinct = ops.gather(slices, ops.gather(order, starts))
    numbers = ops.scatter(zeros(order, [count]), order, ops.cumsum(ops.cast(is_first, I64), 0) - 1)
    counts = ops.pad_with(starts, [-1], [1], call.graph.size(count)) - starts
    results = ops.reshape(numbers, x.shape) if axis is None else numbers, counts
    numbers, counts = (
        each if is_wanted else zeros(order, [0]) for each, is_wanted in zip(results, wanted, strict=True)
    )
    return distinct if axis is None else moved(distinct, 0, axis), numbers, counts


RULES |= {
    "_unique2": lambda call, x, _, *wanted: _unique(call, x, None, wanted, sorts=True),
    "_unique": lambda call, x, _, inverts: _unique(call, x, None, (inverts, False), sorts=True)[:2],
    "unique_dim": lambda call, x, axis, _, *wanted: _unique(call, x, axis, (True, True), sorts=True),
    "unique_consecutive": lambda call, x, *rest: _unique(
        call, x, rest[2], rest[:2] if rest[2] is None else (True, True), sorts=False
    ),
}


# Histograms.


def _tally(bins: Value, is_counted: Value, weights: Value, count: Any) -> Value:
    """What is not counted goes to one more bin."""
    places = flat(ops.where(is_counted, bins, bins.graph.size(count)))
    totals = ops.scatter_at(zeros(weights, [count + 1]), [places], flat(ops.broadcast_to(weights, bins.shape)), "add")
    return ops.narrow(totals, 0, 0, count)


@rule("bincount")
def _bincount(call: Call, x: Value, weights: Value | None, least: Any) -> Value:
    x = ops.cast(x, I64)
    call.refuse_where(x < 0, "bincount takes no negative number")
    count = ops.to_size(ops.maximum(ops.maximum(ops.max(x), -1) + 1, call.graph.size(least)))
    return _tally(x, x >= 0, call.value(1 if weights is None else weights), count)


def _range_of(call: Call, x: Value, ends: Any, margin: float) -> tuple[Value, Value]:
    """By default that of the data. One that is empty is widened."""
    if ends is None and 0 in x.shape:
        ends = (0, 0 if margin == 1 else 1)
    low, high = (ops.min(x), ops.max(x)) if ends is None else (call.value(end, x.dtype) for end in ends)
    call.refuse_where(~((abs(low) < math.inf) & (abs(high) < math.inf)), "a histogram's range must be finite")
    return ops.where(low == high, low - margin, low), ops.where(low == high, high + margin, high)


@rule("histc")
def _histc(call: Call, x: Value, count: Any, *ends: Any) -> Value:
    x = call.value(x, F64 if call.dtype.kind in "iu" else None)
    low, high = _range_of(call, x, None if ends[0] == ends[1] else ends, 1)
    bins = ops.minimum(ops.cast((x - low) * call.value(count, x.dtype) / (high - low), I64), call.graph.size(count - 1))
    return _tally(bins, (x >= low) & (x <= high), call.value(1, I64), count)


@rule("histogram")
def _histogram(call: Call, x: Value, edges: Any, *settings: Any) -> tuple[Value, Value]:
    *ends, weights, is_density = settings
    if not isinstance(edges, Value):
        low, high = _range_of(call, x, ends[0], 0.5)
        steps, step = call.value(call.graph.arange(edges + 1)), (high - low) / call.value(edges)
        is_early = steps < call.value((edges + 1) // 2)  # As `linspace`, which counts the later ones from the end.
        edges = ops.where(is_early, low + steps * step, high - (call.value(edges) - steps) * step)
    count = edges.shape[0] - 1
    bins = ops.minimum(search(edges, x, is_right=True), call.graph.size(count)) - 1
    totals = _tally(bins, (x >= edges[0]) & (x <= edges[-1]), call.value(1 if weights is None else weights), count)
    return totals / ops.sum(totals) / (edges[1:] - edges[:-1]) if is_density else totals, edges
