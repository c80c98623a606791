"""The rules for Bessel and Airy functions, in f64: power series near 0, and Hankel's asymptotic series beyond."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from ferrule import ops
from ferrule._native import Value
from ferrule._torch.rule import F64, RULES
from ferrule._torch.rules.special import in_f64

# Where the power series have lost about as many digits to cancellation as the asymptotic ones lack.
_FAR = {"j": 13, "y": 13, "i": 18, "k": 9}
_FAR_AIRY = (-7.5, 5.6)
_SERIES_TERMS = 40
_HANKEL_TERMS = 18


def _polynomial(coefficients: Sequence[float], x: Value) -> Value:
    """By Horner's rule. The constant comes first."""
    return functools.reduce(
        lambda y, each: y * x + each, reversed(coefficients[:-1]), x.graph.scalar(coefficients[-1], F64)
    )


def _hankel_terms(order: float) -> list[float]:
    ratios = ((4 * order**2 - (2 * k - 1) ** 2) / (8 * k) for k in range(1, _HANKEL_TERMS))
    return [1.0, *np.cumprod(list(ratios)).tolist()]


def _oscillation(order: float, x: Value) -> tuple[Value, Value]:
    """J and Y for a large `x`. The phase is applied by a rotation, since subtracting it would round a huge angle."""
    terms, phase = _hankel_terms(order), (order / 2 + 0.25) * math.pi
    p, q = _polynomial(terms[0::2], -1 / (x * x)), _polynomial(terms[1::2], -1 / (x * x)) / x
    cosine = ops.cos(x) * math.cos(phase) + ops.sin(x) * math.sin(phase)
    sine = ops.sin(x) * math.cos(phase) - ops.cos(x) * math.sin(phase)
    size = ops.sqrt(2 / (math.pi * x))
    return size * (p * cosine - q * sine), size * (p * sine + q * cosine)


def _series(order: int, x: Value, sign: int, weight: Callable[[int], float] = lambda _: 1) -> Value:
    """With a sign of -1 this is J, and with 1 it is I."""
    terms = [weight(k) / (math.factorial(k) * math.factorial(k + order)) for k in range(_SERIES_TERMS)]
    y = _polynomial(terms, x * x * (sign / 4))
    return y * x / 2 if order else y


def _second_kind(order: int, x: Value, sign: int) -> Value:
    """With a sign of -1 this is pi Y / 2, and with 1 it is K, but for the sign of order 0."""

    def digamma(n: int) -> float:
        return sum(1 / k for k in range(1, n)) - np.euler_gamma

    y = (
        ops.log(x / 2) * _series(order, x, sign)
        - _series(order, x, sign, lambda k: digamma(k + 1) + digamma(k + order + 1)) / 2
    )
    return ops.where(x == 0, sign * math.inf, y + sign / x) if order else y


def _bessel_j(order: int, x: Value) -> Value:
    far = _oscillation(order, abs(x))[0]
    return ops.where(abs(x) < _FAR["j"], _series(order, x, -1), far * ops.sign(x) if order else far)


def _bessel_y(order: int, x: Value) -> Value:
    return ops.where(x < _FAR["y"], 2 / math.pi * _second_kind(order, x, -1), _oscillation(order, x)[1])


def _bessel_i(order: int, x: Value, *, is_scaled: bool) -> Value:
    near = _series(order, x, 1)
    far = _polynomial(_hankel_terms(order), -1 / abs(x)) / ops.sqrt(2 * math.pi * abs(x))
    near, far = (near * ops.exp(-abs(x)), far) if is_scaled else (near, far * ops.exp(abs(x)))
    return ops.where(abs(x) < _FAR["i"], near, far * ops.sign(x) if order else far)


def _scaled_decay(order: float, x: Value) -> Value:
    """K times exp(x), for a large `x`."""
    return _polynomial(_hankel_terms(order), 1 / x) * ops.sqrt(math.pi / (2 * x))


def _bessel_k(order: int, x: Value, *, is_scaled: bool) -> Value:
    near, far = _second_kind(order, x, 1) * (1 if order else -1), _scaled_decay(order, x)
    return ops.where(x < _FAR["k"], *((near * ops.exp(x), far) if is_scaled else (near, far * ops.exp(-x))))


def _airy(x: Value) -> Value:
    """Far from 0 it follows from the Bessel functions of order 1/3."""
    even, odd = (
        [1.0, *np.cumprod([1 / (3 * k * (3 * k + side)) for k in range(1, _SERIES_TERMS)]).tolist()] for side in (-1, 1)
    )
    near = _polynomial(even, x * x * x) / (3 ** (2 / 3) * math.gamma(2 / 3))
    near -= x * _polynomial(odd, x * x * x) / (3 ** (1 / 3) * math.gamma(1 / 3))
    root = ops.sqrt(abs(x))
    z = 2 / 3 * abs(x) * root
    j, y = _oscillation(1 / 3, z)
    decaying = root / (math.pi * math.sqrt(3)) * _scaled_decay(1 / 3, z) * ops.exp(-z)
    return ops.where(x < _FAR_AIRY[0], root / 2 * (j - y / math.sqrt(3)), ops.where(x > _FAR_AIRY[1], decaying, near))


RULES["special_airy_ai"] = in_f64(_airy)
RULES["special_spherical_bessel_j0"] = in_f64(
    lambda x: ops.where(x == 0, 1, ops.where(abs(x) == math.inf, 0, ops.sin(x) / x))
)
for _order in (0, 1):
    _FUNCTIONS = {
        f"special_bessel_j{_order}": functools.partial(_bessel_j, _order),
        f"special_bessel_y{_order}": functools.partial(_bessel_y, _order),
        f"special_i{_order}e": functools.partial(_bessel_i, _order, is_scaled=True),
        f"special_modified_bessel_i{_order}": functools.partial(_bessel_i, _order, is_scaled=False),
        f"special_modified_bessel_k{_order}": functools.partial(_bessel_k, _order, is_scaled=False),
        f"special_scaled_modified_bessel_k{_order}": functools.partial(_bessel_k, _order, is_scaled=True),
    }
    RULES |= {name: in_f64(function) for name, function in _FUNCTIONS.items()}
RULES |= {"i0": RULES["special_modified_bessel_i0"], "special_i1": RULES["special_modified_bessel_i1"]}
