"""The rules for the ATen ops that make, move and index tensors. `ferrule._torch.rule` says what a rule is."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ferrule import ops
from ferrule._errors import ModelError
from ferrule._native import Dim, Value
from ferrule._torch.rule import F64, I64, RULES, Call, as_in_eager, rule, taking_scalars, to_numpy
from ferrule._torch.rules.elementwise import converted
from ferrule._torch.rules.selection import coordinates

# Making and moving.

RULES |= dict.fromkeys(("clone", "alias", "detach", "lift_fresh_copy", "expand", "_lazy_clone"), lambda call, x, *_: x)
RULES |= dict.fromkeys(("view", "_unsafe_view", "squeeze", "unsqueeze"), lambda call, x, *_: ops.reshape(x, call.shape))
RULES |= dict.fromkeys(
    ("empty", "empty_strided", "empty_permuted", "new_empty_strided"), lambda call, *_: call.value(0, call.dtype)
)
RULES |= {
    "copy": lambda call, _, source, *rest: converted(call, source),
    "permute": lambda call, x, order: ops.transpose(x, order),
    "embedding": lambda call, table, ids, *_: ops.gather(table, refusing_negative(call, ids, table.shape[0])),
}


@rule("full full_like fill")
def _full(call: Call, _: Any, fill: Any, *rest: Any) -> Value:
    if isinstance(fill, Value | Dim) or any(size != 1 for size in call.shape):
        return call.checked(fill)
    with as_in_eager():  # A lone element may overflow to infinity on a CPU, where several may not.
        scalar = torch.scalar_tensor(fill, dtype=call.example.dtype.to_real(), device=call.example.device)
    return call.graph.constant(to_numpy(scalar))


RULES["scalar_tensor"] = lambda call, fill, *_: _full(call, [], fill)


@rule("arange")
def _arange(call: Call, start: Any, _: Any, step: Any = 1, *rest: Any) -> Value:
    exact = I64 if call.dtype.kind in "iu" else F64
    return call.value(call.graph.arange(call.shape[0]), exact) * call.value(step, exact) + call.value(start, exact)


def _at(axis: int, x: Value, key: Any) -> Value:
    return x[(slice(None),) * (axis % len(x.shape)) + (key,)]


@rule("slice")
def _slice(call: Call, x: Value, axis: int, start: Any, stop: Any, step: int) -> Value:
    # PyTorch has worked the length out, and its form is the one that other shapes have.
    if step == 1 and start in (None, 0):
        return ops.narrow(x, axis, 0, call.shape[axis])
    return _at(axis, x, slice(start, None if isinstance(stop, int) and stop >= 2**62 else stop, step))


@rule("select")
def _select(call: Call, x: Value, axis: int, index: Any) -> Value:
    return _at(axis, x, index) if isinstance(index, int) else ops.gather(x, call.graph.size(index), axis)


@rule("split_with_sizes")
def _split(call: Call, x: Value, sizes: Sequence[Any], axis: int) -> list[Value]:
    return [ops.narrow(x, axis, sum(sizes[:piece]), size) for piece, size in enumerate(sizes)]


@rule("cat")
def _cat(call: Call, pieces: Sequence[Value], axis: int) -> Value:
    return ops.concat([call.value(piece, call.dtype) for piece in pieces if len(piece.shape) == len(call.shape)], axis)


@rule("flip")
def _flip(call: Call, x: Value, axes: Sequence[int]) -> Value:
    return functools.reduce(ops.flip, axes, x)


@rule("repeat")
def _repeat(call: Call, x: Value, counts: Sequence[Any]) -> Value:
    return ops.tile(ops.reshape(x, [*[1] * (len(counts) - len(x.shape)), *x.shape]), counts)


@rule("constant_pad_nd")
def _pad(call: Call, x: Value, amounts: Sequence[Any], fill: float) -> Value:
    """`amounts` are pairs, from the last axis on."""
    unpadded = [0] * (len(x.shape) - len(amounts) // 2)
    before, after = ([*unpadded, *reversed(amounts[side::2])] for side in (0, 1))
    if fill != 0:  # As a tensor, since a double cannot hold every integer, and does not convert as in eager mode.
        return ops.pad_with(x, before, after, call.checked(fill))
    for axis in range(len(unpadded), len(x.shape)):
        x = ops.pad(x, axis, before[axis], after[axis])
    return x


@rule("unfold")
def _unfold(call: Call, x: Value, axis: int, size: int, step: int) -> Value:
    return ops.unfold(x, axis, size, step)


@rule("diagonal")
def _diagonal(call: Call, x: Value, offset: int, first: int, second: int) -> Value:
    steps = call.graph.arange(call.shape[-1])
    picked = ops.gather_at(_to_front(x, [first, second]), [steps + max(-offset, 0), steps + max(offset, 0)])
    return ops.transpose(picked, [*range(1, len(call.shape)), 0])


@rule("diagonal_scatter")
def _diagonal_scatter(call: Call, x: Value, source: Value, offset: int, first: int, second: int) -> Value:
    steps = call.graph.arange(source.shape[-1])
    places, values = [steps + max(-offset, 0), steps + max(offset, 0)], _to_front(call.value(source, call.dtype), [-1])
    return _from_front(ops.scatter_at(_to_front(x, [first, second]), places, values), [first, second])


@rule("aten.view.dtype")
def _view_as(call: Call, x: Value, *_: Any) -> Value:
    """Elements are little-endian. Those of another size are joined or split along the last axis."""
    old, new = x.dtype.itemsize, call.dtype.itemsize
    words = ops.cast(x, "u8") if x.dtype == bool else ops.bitcast(x, f"u{8 * old}")
    wide = f"u{8 * max(old, new)}"
    shifts = call.value(call.graph.arange(max(old, new) // min(old, new)) * (8 * min(old, new)), wide)
    if new > old:
        words = ops.sum(ops.shift_left(ops.cast(ops.reshape(words, [*call.shape, new // old]), wide), shifts), -1)
    elif new < old:
        words = ops.reshape(ops.cast(ops.shift_right(words[..., None], shifts), f"u{8 * new}"), call.shape)
    return words if call.dtype == bool else ops.bitcast(words, call.dtype)


# Indexing.


def refusing_negative(call: Call, ids: Value, size: Any) -> Value:
    """The builder counts a negative index from the end, which few ATen ops do. The others get one past the end."""
    return ops.where(ids < 0, call.value(size, I64), ops.cast(ids, I64))


def unchecked(ids: Value, size: Any) -> Value:
    """For indices that PyTorch does not check either. A run waits for a GPU only if some index may be bad."""
    ids = ops.cast(ids, I64)
    return ops.minimum(ops.maximum(ids, 0), ids.graph.size(size - 1))


@rule("index_select")
def _index_select(call: Call, x: Value, axis: int, ids: Value) -> Value:
    x = x if x.shape else x[None]
    return ops.reshape(ops.gather(x, refusing_negative(call, ids, x.shape[axis]), axis), call.shape)


def _front_order(axes: Sequence[int], rank: int) -> list[int]:
    front = [axis % rank for axis in axes]
    return front + [axis for axis in range(rank) if axis not in front]


def _to_front(x: Value, axes: Sequence[int]) -> Value:
    return ops.transpose(x, _front_order(axes, len(x.shape)))


def _from_front(x: Value, axes: Sequence[int]) -> Value:
    return ops.transpose(x, np.argsort(_front_order(axes, len(x.shape))).tolist())


def _mask_as_indices(index: Value | None) -> Sequence[Value | None]:
    if index is None or index.dtype.itemsize > 1:
        return [index]
    if not index.shape:
        raise ModelError("a mask needs an axis")
    return coordinates(ops.flat_nonzero(index), index.shape)


def _given(indices: Sequence[Value | None]) -> tuple[list[int], list[Value], list[int]]:
    """The indexed axes, their indices, and where NumPy's rules put the axes of those indices."""
    indices = [each for index in indices for each in _mask_as_indices(index)]
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    position = [index for index in indices if index is not None]
    first = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    return axes, position, list(range(first, first + max(len(index.shape) for index in position)))


@rule("index _unsafe_index")
def _index(call: Call, x: Value, indices: Sequence[Value | None]) -> Value:
    axes, position, placed = _given(indices)
    return _from_front(ops.gather_at(_to_front(x, axes), position), placed)


@rule("index_put")
def _index_put(call: Call, x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool) -> Value:
    mask = indices[-1]
    if mask is not None and mask.dtype == bool and all(index is None for index in indices[:-1]) and not values.shape:
        mask = ops.reshape(mask, [*mask.shape, *[1] * (len(x.shape) - len(mask.shape) - len(indices) + 1)])
        return ops.where(mask, x + values if accumulate else values, x)
    axes, position, placed = _given(indices)
    missing = len(x.shape) - len(axes) + len(placed) - len(values.shape)
    values = _to_front(ops.reshape(values, [*[1] * missing, *values.shape[max(-missing, 0) :]]), placed)
    return _from_front(ops.scatter_at(_to_front(x, axes), position, values, "add" if accumulate else "replace"), axes)


@rule("_unsafe_index_put")
def _unsafe_index_put(call: Call, x: Value, indices: Sequence[Value | None], *arguments: Any) -> Value:
    """As an embedding's gradient has it, whose indices the forward pass has checked."""
    if all(each is None or each.dtype.itemsize > 1 for each in indices):
        indices = [
            None if each is None else unchecked(ops.where(each < 0, each + call.value(size, each.dtype), each), size)
            for each, size in zip(indices, x.shape, strict=False)
        ]
    return _index_put(call, x, indices, *arguments)


@rule("gather")
def _gather(call: Call, x: Value, axis: int, index: Value, *_: Any) -> Value:
    if 0 in index.shape:
        return call.value(0, call.dtype)
    places = refusing_negative(call, index if index.shape else index[None], x.shape[axis])
    return ops.reshape(ops.gather_along(x, places, axis), index.shape)


def _updates(call: Call, source: Any, index: Value) -> Value:
    """A source may be a number, or larger than the index."""
    updates = call.checked(source)
    for axis, size in enumerate(index.shape if updates.shape else ()):
        updates = ops.narrow(updates, axis, 0, size)
    return updates


@rule("scatter")
def _scatter(call: Call, x: Value, axis: int, index: Value, source: Any, combine: str = "replace") -> Value:
    indices = refusing_negative(call, index, x.shape[axis])
    return ops.scatter_along(x, indices, _updates(call, source, index), axis, combine)


RULES["scatter_add"] = functools.partial(_scatter, combine="add")


@rule("scatter_reduce")
def _scatter_reduce(
    call: Call, x: Value, axis: int, index: Value, source: Value, kind: str, include_self: bool
) -> Value:
    if kind == "mean":
        indices = refusing_negative(call, index, x.shape[axis])
        return ops.scatter_mean(x, indices, _updates(call, source, index), axis, include_self)
    combine = {"sum": "add", "prod": "multiply", "amin": "minimum", "amax": "maximum"}[kind]
    if not include_self:
        x = _scatter(call, x, axis, index, {"add": 0, "multiply": 1}.get(combine, source))
    return _scatter(call, x, axis, index, source, combine)


@rule("slice_scatter")
def _slice_scatter(call: Call, x: Value, source: Value, axis: int, start: Any, stop: Any, step: int) -> Value:
    rows = call.graph.arange(x.shape[axis])[start : None if isinstance(stop, int) and stop >= 2**62 else stop : step]
    return _from_front(
        ops.scatter_at(_to_front(x, [axis]), [rows], _to_front(call.value(source, call.dtype), [axis])), [axis]
    )


@rule("select_scatter")
def _select_scatter(call: Call, x: Value, source: Value, axis: int, index: Any) -> Value:
    row = call.value(index, I64)
    return _from_front(ops.scatter_at(_to_front(x, [axis]), [row], call.value(source, call.dtype)), [axis])


_ALONG_AN_AXIS = "flip unfold gather scatter scatter_add scatter_reduce"
RULES |= {name: taking_scalars(RULES[name]) for name in _ALONG_AN_AXIS.split()}


RULES["_efficientzerotensor"] = lambda call, *_: call.value(0)
