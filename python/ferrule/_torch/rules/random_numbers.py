"""The rules for ATen's random ops. Each draws from its own stream of Philox, under the seed of the run."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ferrule import ops
from ferrule._errors import ModelError
from ferrule._native import Value
from ferrule._torch.rule import F64, I64, RULES, Call, Rule, anywhere, digits_of, rule
from ferrule._torch.rules.selection import search

RANDOM_RULES: dict[str, Rule] = {}


def _bits(call: Call, shape: Sequence[Any], count: int) -> Value:
    """Integers of `count` random bits."""
    if call.context.seed is None:
        raise ModelError("the graph has no seed")
    words = ops.random_bits(call.context.seed, shape, next(call.context.streams))
    if count <= 32:
        return ops.shift_right(words, 32 - count)
    return ops.shift_left(ops.cast(_bits(call, shape, count - 32), "u64"), 32) | ops.cast(words, "u64")


def _uniform(call: Call, dtype: Any = None, shape: Sequence[Any] | None = None) -> Value:
    """From 0 up to 1, with as many digits as the type has, so that none rounds to 1."""
    dtype = dtype or call.wide
    digits = digits_of(dtype)
    wide = F64 if digits > 24 else "f32"
    return ops.cast(_bits(call, call.shape if shape is None else shape, digits), wide) * 2.0**-digits


def _exponential(call: Call, dtype: Any = None, shape: Sequence[Any] | None = None) -> Value:
    """Never 0, since the middle of the first step stands for it."""
    x = _uniform(call, dtype, shape)
    return -ops.log1p(-ops.maximum(x, 2.0 ** -(digits_of(x.dtype) + 1)))


def _normal(call: Call) -> Value:
    """By the Box-Muller transform."""
    return ops.sqrt(2 * _exponential(call)) * ops.cos(2 * math.pi * _uniform(call))


def _integers(call: Call, low: Any, high: Any) -> Value:
    span = ops.cast(call.value(high, I64) - call.value(low, I64), "u64")
    return ops.cast(ops.fmod(_bits(call, call.shape, 64), span), I64) + call.value(low, I64)


def _happens(call: Call, chance: Any) -> Value:
    return _uniform(call, "float32") < call.value(chance, "float32")


@rule("randint", RANDOM_RULES)
def _randint(call: Call, *arguments: Any) -> Value:
    bounds = [each for each in arguments if each is not None and not isinstance(each, list | tuple)]
    return _integers(call, *[0, *bounds][-2:])


@rule("random", RANDOM_RULES)
def _random(call: Call, _: Value, *bounds: Any) -> Value:
    """The last of `bounds` is the generator. With no upper one, any integer that the type holds exactly may come."""
    low, high = {1: (0, None), 2: (0, bounds[0]), 3: bounds[:2]}[len(bounds)]
    if high is not None:
        return _integers(call, low, high)
    if low != 0:
        raise ModelError("it needs an upper bound")
    dtype = call.example.dtype
    digits = digits_of(call.dtype) if dtype.is_floating_point else 8 * dtype.itemsize - dtype.is_signed
    return _bits(call, call.shape, 1 if call.dtype == bool else digits)


@rule("uniform", RANDOM_RULES)
def _uniform_between(call: Call, _: Value, low: float, high: float, *rest: Any) -> Value:
    y = ops.cast(_uniform(call, call.dtype) * (call.value(high) - call.value(low)) + call.value(low), call.dtype)
    return ops.where(y == call.value(high, call.dtype), call.value(low, call.dtype), y)


@rule("normal", RANDOM_RULES)
def _normal_about(call: Call, mean: Any, deviation: Any, *_: Any) -> Value:
    if isinstance(deviation, Value):
        call.refuse_where(~(deviation >= 0), "normal expects all elements of std >= 0")
    return _normal(call) * call.value(deviation) + call.value(mean)


@rule("bernoulli", RANDOM_RULES)
def _bernoulli(call: Call, x: Value, chance: Any, *_: Any) -> Value:
    chance = x if chance is None else chance
    if isinstance(chance, Value):
        call.refuse_where(~((chance >= 0) & (chance <= 1)), "bernoulli needs probabilities from 0 to 1")
    return _happens(call, chance)


@rule("native_dropout", RANDOM_RULES)
def _dropout(call: Call, x: Value, ratio: Any, trains: bool | None) -> tuple[Value, Value | None]:
    if trains is False:
        return x, call.value(True, "bool")
    if call.context.trains:  # The trainer turns it off in its evaluations.
        return ops.dropout(x, ratio), None
    is_kept, kept_share = ~_happens(call, ratio), 1 - call.value(ratio)
    return call.value(x) * call.value(is_kept) * ops.where(kept_share == 0, 0, 1 / kept_share), is_kept


@rule("multinomial", RANDOM_RULES)
def _multinomial(call: Call, weights: Value, count: Any, replaces: bool, *_: Any) -> Value:
    is_valid = (weights >= 0) & (weights < math.inf)
    call.refuse_where(
        ~is_valid | ~anywhere(weights > 0, -1, True), "multinomial needs finite weights of a positive sum"
    )
    if not replaces or count == 1:  # The Gumbel top-k trick.
        return ops.top_k(ops.cast(weights, F64) / ops.cast(_exponential(call, "float32", weights.shape), F64), count)[1]
    totals = ops.cumsum(ops.cast(weights, F64), -1)
    return search(totals, _uniform(call, F64) * totals[..., -1:], is_right=True)


RANDOM_RULES |= dict.fromkeys(("rand", "rand_like"), lambda call, *_: _uniform(call, call.dtype))
RANDOM_RULES |= dict.fromkeys(("randn", "randn_like"), lambda call, *_: _normal(call))
RANDOM_RULES |= {
    "randint_like": lambda call, _, *bounds: _randint(call, *bounds),
    "randperm": lambda call, *_: ops.argsort(_bits(call, call.shape, 64)),
    "normal_functional": lambda call, _, *rest: _normal_about(call, *rest),
    "log_normal": lambda call, _, *rest: ops.exp(_normal_about(call, *rest)),
    "exponential": lambda call, _, rate, *rest: _exponential(call) / call.value(rate),
    "cauchy": lambda call, _, median, width, *rest: median + width * ops.tan(math.pi * (_uniform(call) - 0.5)),
    "geometric": lambda call, _, chance, *rest: ops.ceil(_exponential(call, F64) / -math.log1p(-chance)),
}
RULES |= RANDOM_RULES
