"""The rules for the gamma and error functions, and for orthogonal polynomials. All compute in f64."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from ferrule import ops
from ferrule._native import Value
from ferrule._torch.rule import F64, RULES, Call, Rule, anywhere, repeated, rule, truncated, zeros

# The Bernoulli numbers B2, B4 and so on. Their asymptotic series are exact to f64 once the argument is above `_SHIFT`.
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)
_SHIFT = 10
_EPSILON = 2.0**-53


def in_f64(function: Callable[..., Value]) -> Rule:
    return lambda call, *operands: function(*(ops.cast(call.operand(each), F64) for each in operands))


def _is_pole(x: Value) -> Value:
    return (x <= 0) & (x == ops.floor(x))


def _zeta_beyond(s: Value, q: Value) -> Value:
    """The Hurwitz zeta function for a large `q`, by the Euler-Maclaurin formula."""
    power = q**-s
    total, factor = power * (q / (s - 1) + 0.5), power * s / q
    for k, bernoulli in enumerate(_BERNOULLI):
        total += factor * (bernoulli / math.factorial(2 * k + 2))
        factor = factor * (s + (2 * k + 1)) * (s + (2 * k + 2)) / (q * q)
    return ops.where(power == 0, q ** (1 - s) / (s - 1), total)


def _zeta(s: Value, q: Value) -> Value:
    """The first terms are summed one by one. For a `q` below 0, so are the last of the negative ones."""
    q = ops.broadcast_to(q, (s + q).shape)
    is_negative = q < 0
    fraction = ops.where(is_negative, q - ops.floor(q), q)

    def from_positive(start: Value) -> Value:
        (head,) = repeated(
            2 * _SHIFT, lambda k, total: [total + (start + ops.cast(k, F64)) ** -s], zeros(start, start.shape)
        )
        return head + _zeta_beyond(s, start + 2 * _SHIFT)

    negative_terms = (-1) ** s * (from_positive(1 - fraction) - from_positive(1 - q))
    y = from_positive(fraction) + ops.where(is_negative, negative_terms, 0)
    # At an infinity, eager mode gives NaN and not the limit.
    y = ops.where((is_negative & (s != ops.floor(s))) | (s + q == math.inf), math.nan, y)
    return ops.where(s == 1, math.inf, ops.where(s < 1, math.nan, ops.where(_is_pole(q), math.inf, y)))


@rule("polygamma")
def _polygamma(call: Call, order: int, x: Value) -> Value:
    x = ops.cast(x, F64)
    if order == 0:
        return ops.digamma(x)
    y = _zeta(call.value(order + 1, F64), x) * (math.pow(-1, order + 1) * math.gamma(min(order + 1, 171)))
    return ops.where(x == math.inf, 0, y) if order == 1 else y


def _incomplete_gamma(a: Value, x: Value, *, is_upper: bool) -> Value:
    """Regularised. The lower is a series, and where that is slow, the upper is Legendre's continued fraction."""
    a, x = (ops.broadcast_to(each, (a + x).shape) for each in (a, x))
    by_series, is_plain = x < a + 1, (a > 0) & (x > 0) & (a < math.inf) & (x < math.inf)
    weight = ops.exp(a * ops.log(x) - x - ops.lgamma(a))

    def step(carried: list[Value]) -> list[Value]:
        """Both are sums of terms that shrink, the fraction by Steed's algorithm."""
        k, total, term, ratio = carried
        next_ratio = 1 / (x + 2 * k + 1 - a + k * (a - k) * ratio)
        term *= ops.where(by_series, x / (a + k), (x + 2 * k + 1 - a) * next_ratio - 1)
        return [k + 1, total + term, term, next_ratio]

    first = ops.where(by_series, 1 / a, 1 / (x + 1 - a))
    total = ops.while_loop(
        lambda carried: anywhere(is_plain & (weight > 0) & (abs(carried[2]) > _EPSILON * abs(carried[1]))),
        step,
        [a.graph.scalar(1, F64), first, first, first],
    )[1]
    found = ops.where(weight > 0, total * weight, 0)
    y = ops.where(by_series != is_upper, found, 1 - found)
    is_undefined = ~((a >= 0) & (x >= 0)) | ((a == x) & ((a == 0) | (a == math.inf)))
    return ops.where(is_undefined, math.nan, ops.where(is_plain, y, ops.cast((a < x) != is_upper, F64)))


_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "lgamma": ops.lgamma,
    "digamma": ops.digamma,
    "special_zeta": _zeta,
    "igamma": functools.partial(_incomplete_gamma, is_upper=False),
    "igammac": functools.partial(_incomplete_gamma, is_upper=True),
    "erfc": ops.erfc,
    "special_erfcx": ops.erfcx,
    "erfinv": ops.erfinv,
    "special_ndtri": ops.ndtri,
}
RULES |= {name: in_f64(function) for name, function in _FUNCTIONS.items()}


def _orthogonal(first: Callable[[Value], Value], following: Callable[..., Value], *, is_shifted: bool = False) -> Rule:
    """By the recurrence `following(k, x, P[k], P[k - 1])`, from 1 and `first(x)`. A negative degree gives 0."""

    def build(call: Call, x: Any, degree: Any) -> Value:
        x, degree = (ops.broadcast_to(ops.cast(call.operand(each), F64), call.shape) for each in (x, degree))
        x, degree = 2 * x - 1 if is_shifted else x, ops.where(abs(degree) < 2.0**63, truncated(degree), -1)

        def is_running(k: Value, current: Value) -> Value:
            return ops.less(k, degree) & ops.equal(current, current)

        def step(carried: list[Value]) -> list[Value]:
            k, current, previous = carried
            return [k + 1, ops.where(is_running(k, current), following(k, x, current, previous), current), current]

        initial = [call.value(1, F64), first(x), ops.broadcast_to(call.value(1, F64), call.shape)]
        y = ops.while_loop(lambda carried: anywhere(is_running(*carried[:2])), step, initial)[1]
        return ops.where(degree < 0, 0, ops.where(degree == 0, 1, y))

    return build


_CHEBYSHEV: dict[str, Callable[[Value], Value]] = {
    "t": lambda x: x,
    "u": lambda x: 2 * x,
    "v": lambda x: 2 * x - 1,
    "w": lambda x: 2 * x + 1,
}
RULES |= {
    f"special_{prefix}chebyshev_polynomial_{kind}": _orthogonal(
        first, lambda k, x, p, q: 2 * x * p - q, is_shifted=bool(prefix)
    )
    for prefix in ("", "shifted_")
    for kind, first in _CHEBYSHEV.items()
}
RULES |= {
    "special_hermite_polynomial_h": _orthogonal(lambda x: 2 * x, lambda k, x, p, q: 2 * x * p - 2 * k * q),
    "special_hermite_polynomial_he": _orthogonal(lambda x: x, lambda k, x, p, q: x * p - k * q),
    "special_laguerre_polynomial_l": _orthogonal(
        lambda x: 1 - x, lambda k, x, p, q: ((2 * k + 1 - x) * p - k * q) / (k + 1)
    ),
    "special_legendre_polynomial_p": _orthogonal(
        lambda x: x, lambda k, x, p, q: ((2 * k + 1) * x * p - k * q) / (k + 1)
    ),
}
