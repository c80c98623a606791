"""The rules for ATen's solvers and factorizations, with LAPACK's conventions.

They are the textbook algorithms in f64, one column in each step, over a whole batch at once. That suits the small
matrices in models. For a large one PyTorch's blocked algorithms are far faster, so it gets those where it can.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ferrule import ops
from ferrule._errors import ModelError
from ferrule._native import Value
from ferrule._torch.rule import F64, I64, RULES, Call, moved, repeated, rule, zeros

_LARGEST_WITH_FALLBACK = 64


def matrices(call: Call, a: Value, batch: Sequence[Any] | None = None) -> Value:
    if call.context.can_fall_back and all(
        isinstance(size, int) and size > _LARGEST_WITH_FALLBACK for size in a.shape[-2:]
    ):
        raise ModelError("PyTorch is faster for a matrix of this size")
    return ops.cast(a, F64) if batch is None else ops.broadcast_to(ops.cast(a, F64), [*batch, *a.shape[-2:]])


def transposed(a: Value) -> Value:
    return moved(a, -1, -2)


def positions(a: Value) -> tuple[Value, Value]:
    """The row and the column of each element."""
    return a.graph.arange(a.shape[-2])[:, None], a.graph.arange(a.shape[-1])


def identity(a: Value, rows: Any, columns: Any) -> Value:
    ones = a.graph.arange(rows)[:, None] == a.graph.arange(columns)
    return ops.broadcast_to(ops.cast(ones, F64), [*a.shape[:-2], rows, columns])


def _row(a: Value, k: Value) -> Value:
    return ops.gather(a, k[None], -2)


def _column(a: Value, k: Value) -> Value:
    return ops.gather(a, k[None], -1)


def _shorter_side(a: Value) -> Any:
    return ops.min_size(*a.shape[-2:]) + 0


def _diagonal(a: Value) -> Value:
    i, j = positions(a)
    return ops.narrow(ops.sum(ops.where(i == j, a, 0), -1), -1, 0, _shorter_side(a))


def _first_where(is_bad: Value) -> Value:
    """LAPACK's `info`: the position from 1, or else 0."""
    first = ops.min(ops.where(is_bad, is_bad.graph.arange(is_bad.shape[-1]) + 1, 2**31), -1)
    return ops.where(first < 2**31, first, 0)


@rule("_linalg_check_errors")
def _check(call: Call, info: Value, name: str, *_: Any) -> tuple[()]:
    call.refuse_where(info != 0, f"{name}: a matrix is singular, or is not positive definite")
    return ()


def _checked(call: Call, info: Value, checks: bool) -> Value:
    if checks:
        _check(call, info, "linalg")
    return info


def _solve_triangular(a: Value, b: Value, *, is_upper: bool, is_unit: bool = False) -> Value:
    return ops.solve_triangular(ops.broadcast_to(a, [*b.shape[:-2], *a.shape[-2:]]), b, not is_upper, is_unit)


@rule("linalg_solve_triangular")
def _linalg_solve_triangular(call: Call, a: Value, b: Value, is_upper: bool, is_left: bool, is_unit: bool) -> Value:
    a, b = matrices(call, a), matrices(call, b, call.shape[:-2])
    if is_left:
        return _solve_triangular(a, b, is_upper=is_upper, is_unit=is_unit)
    return transposed(_solve_triangular(transposed(a), transposed(b), is_upper=not is_upper, is_unit=is_unit))


@rule("triangular_solve")
def _triangular_solve(call: Call, b: Value, a: Value, is_upper: bool, transposes: bool, is_unit: bool) -> Any:
    return _linalg_solve_triangular(
        call, transposed(a) if transposes else a, b, is_upper != transposes, True, is_unit
    ), a


@rule("linalg_cholesky_ex")
def _cholesky(call: Call, a: Value, is_upper: bool, checks: bool) -> tuple[Value, Value]:
    lower = ops.cholesky(matrices(call, transposed(a) if is_upper else a))
    return transposed(lower) if is_upper else lower, _checked(call, _first_where(~(_diagonal(lower) > 0)), checks)


@rule("cholesky_solve")
def _cholesky_solve(call: Call, b: Value, factor: Value, is_upper: bool) -> Value:
    lower = matrices(call, transposed(factor) if is_upper else factor)
    halfway = _solve_triangular(lower, matrices(call, b, call.shape[:-2]), is_upper=False)
    return _solve_triangular(transposed(lower), halfway, is_upper=True)


RULES["cholesky_inverse"] = lambda call, a, is_upper: _cholesky_solve(call, identity(a, *a.shape[-2:]), a, is_upper)


def _swapped(a: Value, k: Value, other: Value) -> Value:
    """`other` is [..., 1, 1]."""
    i = positions(a)[0]
    return ops.gather_along(a, ops.broadcast_to(ops.where(i == k, other, ops.where(i == other, k, i)), a.shape), -2)


def _factor_lu(a: Value, *, pivots: bool = True) -> tuple[Value, Value, Value]:
    """Both factors in one, the row swaps from 1, and `info`."""
    lu, swaps = ops.lu_factor(a, pivots)
    return lu, swaps + 1, _first_where(_diagonal(lu) == 0)


def _row_order(swaps: Value, rows: Any) -> Value:
    """[..., rows, 1]: which row of the matrix each row of its factors stands for."""
    order = ops.broadcast_to(swaps.graph.arange(rows)[:, None], [*swaps.shape[:-1], rows, 1])
    others = ops.cast(swaps, I64)[..., None] - 1
    return repeated(swaps.shape[-1], lambda k, order: [_swapped(order, k, _row(others, k))], order)[0]


def _solve_lu(lu: Value, swaps: Value, b: Value, *, is_left: bool = True, is_adjoint: bool = False) -> Value:
    if not is_left:
        return transposed(_solve_lu(lu, swaps, transposed(b), is_adjoint=not is_adjoint))
    order = _row_order(swaps, b.shape[-2])
    if is_adjoint:
        b = _solve_triangular(transposed(lu), b, is_upper=False)
        b = _solve_triangular(transposed(lu), b, is_upper=True, is_unit=True)
        return ops.gather_along(b, ops.broadcast_to(ops.argsort(order, -2), b.shape), -2)
    b = _solve_triangular(lu, ops.gather_along(b, ops.broadcast_to(order, b.shape), -2), is_upper=False, is_unit=True)
    return _solve_triangular(lu, b, is_upper=True)


@rule("linalg_lu_factor_ex")
def _lu_factor(call: Call, a: Value, pivots: bool, checks: bool) -> tuple[Value, Value, Value]:
    lu, swaps, info = _factor_lu(matrices(call, a), pivots=pivots)
    return lu, swaps, _checked(call, info, checks)


@rule("lu_unpack")
def _lu_unpack(call: Call, lu: Value, swaps: Value, unpacks_data: bool = True, unpacks_swaps: bool = True) -> Any:
    (i, j), rank, nothing = positions(lu), _shorter_side(lu), zeros(lu, [0])
    permutation = transposed(_row_order(swaps, lu.shape[-2])) == i if unpacks_swaps else nothing
    lower = ops.narrow(ops.where(i == j, 1, ops.tril(lu)), -1, 0, rank)
    return permutation, *((lower, ops.narrow(ops.triu(lu), -2, 0, rank)) if unpacks_data else (nothing, nothing))


RULES["linalg_lu"] = lambda call, a, pivots: _lu_unpack(call, *_lu_factor(call, a, pivots, False)[:2], True, pivots)
RULES["linalg_lu_solve"] = lambda call, lu, swaps, b, is_left, is_adjoint: _solve_lu(
    matrices(call, lu), swaps, matrices(call, b, call.shape[:-2]), is_left=is_left, is_adjoint=is_adjoint
)


@rule("_linalg_solve_ex")
def _solve(call: Call, a: Value, b: Value, is_left: bool, checks: bool) -> tuple[Value, ...]:
    lu, swaps, info = _lu_factor(call, a, True, checks)
    is_vector = len(b.shape) == 1 or b.shape == a.shape[:-1]
    columns = matrices(call, b[..., None] if is_vector else b, call.shape[: -1 if is_vector else -2])
    x = _solve_lu(lu, swaps, columns, is_left=is_left)
    return x[..., 0] if is_vector else x, lu, swaps, info


@rule("linalg_inv_ex")
def _inverse(call: Call, a: Value, checks: bool) -> tuple[Value, Value]:
    lu, swaps, info = _lu_factor(call, a, True, checks)
    return _solve_lu(lu, swaps, identity(a, *a.shape[-2:])), info


def _signed_pivots(call: Call, a: Value) -> tuple[Value, Value, Value]:
    """The factors of the determinant, then the LU factors and their swaps."""
    lu, swaps, _ = _factor_lu(matrices(call, a))
    return ops.where(swaps == call.graph.arange(a.shape[-1]) + 1, _diagonal(lu), -_diagonal(lu)), lu, swaps


@rule("_linalg_det")
def _determinant(call: Call, a: Value) -> tuple[Value, ...]:
    factors, *rest = _signed_pivots(call, a)
    return ops.prod(factors, -1), *rest


@rule("_linalg_slogdet")
def _log_determinant(call: Call, a: Value) -> tuple[Value, ...]:
    factors, *rest = _signed_pivots(call, a)
    return ops.prod(ops.sign(factors), -1), ops.sum(ops.log(abs(factors)), -1), *rest


def _reflected(b: Value, column: Value, k: Value, tau: Value) -> Value:
    """By the Householder reflector that is 1 in row k, and `column` below it."""
    i = positions(column)[0]
    vector = ops.where(i > k, column, ops.cast(i == k, F64))
    return b - tau * vector * ops.sum(vector * b, -2, True)


@rule("geqrf")
def _factor_qr(call: Call, a: Value) -> list[Value]:
    a = matrices(call, a)
    (i, j), steps = positions(a), call.graph.arange(_shorter_side(a))

    def step(k: Value, a: Value, taus: Value) -> list[Value]:
        column = _column(a, k)
        alpha, rest = _row(column, k), ops.sum(ops.where(i > k, column * column, 0), -2, True)
        length = ops.sqrt(alpha * alpha + rest)
        beta = ops.where(rest == 0, alpha, ops.where(alpha < 0, length, -length))
        tau, below = (ops.where(rest == 0, 0, each) for each in ((beta - alpha) / beta, column / (alpha - beta)))
        own = ops.where(i > k, below, ops.where(i == k, beta, column))
        return [
            ops.where(j > k, _reflected(a, below, k, tau), ops.where(j == k, own, a)),
            ops.where(steps == k, tau[..., 0], taus),
        ]

    return repeated(steps.shape[0], step, a, zeros(a, [*a.shape[:-2], steps.shape[0]]))


@rule("ormqr")
def _times_q(call: Call, a: Value, taus: Value, b: Value, is_left: bool = True, transposes: bool = False) -> Value:
    if not is_left:
        return transposed(_times_q(call, a, taus, transposed(b), True, not transposes))
    a, taus, last = matrices(call, a), ops.cast(taus, F64)[..., None, :], call.graph.size(taus.shape[-1] - 1)

    def step(count: Value, b: Value) -> list[Value]:
        k = count if transposes else last - count
        return [_reflected(b, _column(a, k), k, _column(taus, k))]

    return repeated(taus.shape[-1], step, matrices(call, b))[0]


RULES["linalg_householder_product"] = lambda call, a, taus: _times_q(call, a, taus, identity(a, *a.shape[-2:]))


@rule("linalg_qr")
def _qr(call: Call, a: Value, mode: str) -> tuple[Value, Value]:
    factors, taus = _factor_qr(call, a)
    rank = a.shape[-2] if mode == "complete" else _shorter_side(a)
    q = zeros(a, [0]) if mode == "r" else _times_q(call, factors, taus, identity(a, a.shape[-2], rank))
    return q, ops.narrow(ops.triu(factors), -2, 0, rank)


@rule("linalg_matrix_exp")
def _exponential(call: Call, a: Value) -> Value:
    """Scaling and squaring, around a Taylor series that is exact to f64 for norms below a half."""
    a, terms = matrices(call, a), 14
    norm = ops.relu(ops.max(ops.sum(abs(a), -2, True), -1, True))
    halvings = ops.where(norm < math.inf, ops.relu(ops.ceil(ops.log(norm) / math.log(2)) + 1), 0)
    small, one = a / 2**halvings, identity(a, *a.shape[-2:])
    (y,) = repeated(terms, lambda k, y: [one + small @ y / ops.cast(terms - k, F64)], one)
    most = ops.cast(ops.relu(ops.max(halvings)), I64)
    return repeated(most, lambda k, y: [ops.where(ops.cast(k, F64) < halvings, y @ y, y)], y)[0]
