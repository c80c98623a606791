"""The rules for singular values and symmetric eigenvalues, by one-sided Jacobi rotations in f64.

The vectors are left to PyTorch: their signs are arbitrary, and ours would not be those that eager mode gives.
"""

from __future__ import annotations

import math
from typing import Any

from ferrule import ops
from ferrule._native import Value
from ferrule._torch.rule import F64, Call, anywhere, digits_of, rule
from ferrule._torch.rules.factorizations import identity, matrices, positions, transposed

# Two columns count as orthogonal below this cosine. It takes under a dozen sweeps, unless rounding stalls it.
_TOLERANCE = 2.0**-50
_MOST_SWEEPS = 40


def _orthogonalized(a: Value, rows: Any) -> Value:
    """Rotates pairs of columns until their first `rows` are orthogonal. In round k, column j meets column k - j."""
    columns, count = positions(a)[1], a.graph.size(a.shape[-1])

    def step(carried: list[Value]) -> list[Value]:
        k, last_turn, a = carried
        partners = ops.remainder(k - columns, count)
        others = ops.gather(a, partners, -1)
        x, y = (ops.narrow(each, -2, 0, rows) for each in (a, others))
        own, theirs, shared = (ops.sum(each, -2, True) for each in (x * x, y * y, x * y))
        turns = (partners != columns) & (abs(shared) > _TOLERANCE * ops.sqrt(own) * ops.sqrt(theirs))
        ratio = (theirs - own) / (2 * shared)
        is_positive = ops.where(ratio == 0, columns < partners, ratio > 0)
        tangent = 1 / (abs(ratio) + ops.sqrt(1 + ratio * ratio))
        tangent = ops.where(turns, ops.where(is_positive, tangent, -tangent), 0)
        return [
            k + 1,
            ops.where(anywhere(turns), k + 1, last_turn),
            (a - tangent * others) / ops.sqrt(1 + tangent * tangent),
        ]

    def goes_on(carried: list[Value]) -> Value:
        return (carried[0] < carried[1] + count) & (carried[0] < _MOST_SWEEPS * count)

    return ops.while_loop(goes_on, step, [a.graph.size(0), a.graph.size(0), a])[2]


def _scaled(call: Call, a: Value) -> tuple[Value, Value]:
    """So that no square overflows."""
    call.refuse_where(~(abs(a) < math.inf), "a matrix has elements that are not finite")
    largest = ops.max(abs(a), [-2, -1], True)
    scale = ops.where(largest > 0, largest, 1)
    return a / scale, scale


def _is_wide(a: Value) -> bool:
    rows, columns = a.shape[-2:]
    return isinstance(rows, int) and isinstance(columns, int) and rows < columns


def _singular_values(a: Value) -> Value:
    """From the largest."""
    a = transposed(a) if _is_wide(a) else a
    columns = _orthogonalized(a, a.shape[-2])
    return ops.top_k(ops.sqrt(ops.sum(columns * columns, -2)), ops.min_size(*a.shape[-2:]))[0]


def _symmetric(a: Value, triangle: str) -> Value:
    i, j = positions(a)
    return ops.where(i >= j if triangle.upper() == "L" else i <= j, a, transposed(a))


@rule("_linalg_svd")
def _svd(call: Call, a: Value, *_: Any) -> tuple[None, Value, None]:
    a, scale = _scaled(call, matrices(call, a))
    return None, _singular_values(a) * scale[..., 0], None


@rule("_linalg_eigh")
def _eigenvalues(call: Call, a: Value, triangle: str, _: bool) -> tuple[Value, None]:
    """Shifted by its norm, the matrix has no negative eigenvalue, so they are its singular values."""
    a, scale = _scaled(call, _symmetric(matrices(call, a), triangle))
    shift = ops.sqrt(ops.sum(a * a, [-2, -1], True))
    values = _singular_values(a + shift * identity(a, *a.shape[-2:])) - shift[..., 0]
    return ops.flip(values, -1) * scale[..., 0], None


@rule("linalg_pinv")
def _pseudoinverse(call: Call, a: Value, absolute: Value | None, relative: Value | None, is_symmetric: bool) -> Value:
    """The identity is stacked under the matrix, where the rotations turn it into the right singular vectors."""
    if _is_wide(a):
        return transposed(_pseudoinverse(call, transposed(a), absolute, relative, is_symmetric))
    rows, columns = a.shape[-2:]
    a, scale = _scaled(call, _symmetric(matrices(call, a), "L") if is_symmetric else matrices(call, a))
    rotated = _orthogonalized(ops.concat([a, identity(a, columns, columns)], -2), rows)
    left, right = ops.narrow(rotated, -2, 0, rows), ops.narrow(rotated, -2, rows, columns)
    squares = ops.sum(left * left, -2, True)
    least = call.value(0 if absolute is None else absolute, F64)[..., None, None] / scale
    by_default = call.value(ops.max_size(rows, columns), F64) * 2.0 ** (1 - digits_of(call.dtype))
    share = ops.where(least > 0, 0, by_default) if relative is None else call.value(relative, F64)[..., None, None]
    is_kept = ops.sqrt(squares) > ops.maximum(least, share * ops.sqrt(ops.max(squares, -1, True)))
    return ops.where(is_kept, right / squares, 0) @ transposed(left) / scale
