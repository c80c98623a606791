"""The rules for ATen's elementwise ops and casts. `ferrule._torch.rule` says what a rule is."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ferrule import ops
from ferrule._errors import ModelError
from ferrule._native import Dim, Value
from ferrule._torch.rule import F64, RULES, Call, Rule, anywhere, as_in_eager, rule, to_numpy, truncated, zero_unless

_LARGEST_UNROLLED_POWER = 63
# Below this, an f32 exponential is subnormal.
_SUBNORMAL_EXPONENT = -87
_EXPONENT_SHIFT = 64


def elementwise(function: Callable[..., Value]) -> Rule:
    return lambda call, *operands: function(*map(call.operand, operands))


def _comparison(function: Callable[..., Value]) -> Rule:
    return lambda call, x, y: function(call.value(x, call.promoted()), call.value(y, call.promoted()))


def _is_number(x: Any) -> bool:
    return not isinstance(x, Value | Dim)


def _on_floats(function: Callable[[Value], Value]) -> Callable[[Value], Value]:
    return lambda x: x if x.dtype.kind in "iub" else function(x)


def _in_f64(function: Callable[[Value], Value]) -> Callable[[Value], Value]:
    """For a formula that would cancel, or miss a result that is a whole number."""
    return lambda x: function(ops.cast(x, F64))


def _exp(x: Value) -> Value:
    """The builder's f32 exponential flushes subnormal results to 0, so those are computed higher up and scaled."""
    if x.dtype == F64:
        return ops.exp(x)
    is_tiny = x < _SUBNORMAL_EXPONENT
    return ops.exp(ops.where(is_tiny, x + _EXPONENT_SHIFT, x)) * ops.where(is_tiny, math.exp(-_EXPONENT_SHIFT), 1)


def _sign(x: Value) -> Value:
    """Eager mode gives 0 for NaN, and for a zero of either sign."""
    if x.dtype == bool:
        return x
    return ops.where(abs(x) > 0, ops.sign(x), 0) if x.dtype.kind == "f" else ops.sign(x)


_ELEMENTWISE: dict[str, Callable[..., Value]] = {
    name: getattr(ops, name)
    for names in (
        "log log1p expm1 sqrt erf",
        "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh",
        "relu sigmoid hypot copysign atan2",
    )
    for name in names.split()
} | {
    "abs": abs,
    "neg": operator.neg,
    "minimum": ops.minimum,
    "maximum": ops.maximum,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / ops.sqrt(x),
    "log2": _in_f64(lambda x: ops.log(x) / math.log(2)),
    "log10": _in_f64(lambda x: ops.log(x) / math.log(10)),
    "exp": _exp,
    "exp2": lambda x: 2**x,
    "fmax": lambda x, y: ops.where(x != x, y, ops.where(y != y, x, ops.maximum(x, y))),
    "fmin": lambda x, y: ops.where(x != x, y, ops.where(y != y, x, ops.minimum(x, y))),
    "angle": lambda x: ops.where(x != x, x, ops.where(ops.signbit(x), math.pi, x.graph.scalar(0, x.dtype))),
    "_neg_view": operator.neg,
    **dict.fromkeys(("bitwise_left_shift", "__lshift__"), ops.shift_left),
    **dict.fromkeys(("bitwise_right_shift", "__rshift__"), ops.shift_right),
    "silu": ops.silu,
    "sign": _sign,
    "floor": _on_floats(ops.floor),
    "ceil": _on_floats(ops.ceil),
    "trunc": _on_floats(truncated),
    **dict.fromkeys(("bitwise_and", "logical_and"), operator.and_),
    **dict.fromkeys(("bitwise_or", "logical_or"), operator.or_),
    **dict.fromkeys(("bitwise_xor", "logical_xor"), operator.xor),
    **dict.fromkeys(("bitwise_not", "logical_not"), operator.invert),
}
RULES |= {name: elementwise(function) for name, function in _ELEMENTWISE.items()}
RULES |= {name: _comparison(getattr(operator, name)) for name in ("eq", "ne", "lt", "le", "gt", "ge")}

# Arithmetic. With halves, eager mode keeps some scalars in f32, where 1e5 is still finite.


def _term(call: Call, x: Any, alpha: Any = 1) -> Value:
    convert = call.value if call.example.is_cuda else call.checked
    term = call.value(x) if call.example.is_cuda and not isinstance(x, Value) else call.operand(x)
    return term if alpha == 1 else _times(term, call.value(convert(alpha)))


def _factor(call: Call, x: Any) -> Value:
    return call.operand(x) if isinstance(x, Value) and x.shape else call.value(x)


def _times(x: Value, y: Value) -> Value:
    return x & y if x.dtype == bool else x * y


@rule("add")
def _add(call: Call, x: Any, y: Any, alpha: Any = 1) -> Value:
    first, second = _term(call, x), _term(call, y, alpha)
    return first | second if call.dtype == bool else first + second


@rule("sub")
def _sub(call: Call, x: Any, y: Any, alpha: Any = 1) -> Value:
    return _term(call, x) - _term(call, y, alpha)


@rule("mul")
def _mul(call: Call, x: Any, y: Any) -> Value:
    return _times(_factor(call, x) if call.example.is_cuda else call.operand(x), _factor(call, y))


def _divisor(call: Call, y: Any, value: Value) -> Value:
    """On a CPU, an integer division by zero is an error."""
    if value.dtype.kind not in "iu" or call.example.is_cuda:
        return value
    if _is_number(y) and np.asarray(y).astype(value.dtype) != 0:
        return value
    return value + ops.cast(zero_unless(value == 0, "integer division by zero"), value.dtype)


@rule("fmod")
def _fmod(call: Call, x: Any, y: Any) -> Value:
    return ops.fmod(call.operand(x), _divisor(call, y, call.operand(y)))


@rule("remainder")
def _remainder(call: Call, x: Any, y: Any) -> Value:
    return ops.remainder(call.operand(x), _divisor(call, y, call.operand(y)))


@rule("floor_divide")
def _floor_divide(call: Call, dividend: Any, divisor: Any) -> Value:
    x, y = call.operand(dividend), _divisor(call, divisor, _factor(call, divisor))
    rest = ops.fmod(x, y)
    correction = ops.cast((rest != 0) & ((rest < 0) != (y < 0)), x.dtype)
    if x.dtype.kind in "iu":
        return x / y - correction
    whole = (x - rest) / y - correction
    nearest = ops.floor(whole) + ops.cast(whole - ops.floor(whole) > 0.5, x.dtype)
    return ops.where(y == 0, x / y, ops.where(whole == 0, x / y * 0, nearest))  # A zero has the quotient's sign.


@rule("div true_divide")
def _div(call: Call, x: Any, y: Any, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "floor":
        return _floor_divide(call, x, y)
    quotient = call.operand(x) / _divisor(call, y, _factor(call, y))
    return _on_floats(truncated)(quotient) if rounding_mode else quotient


@rule("pow")
def _pow(call: Call, base: Any, exponent: Any) -> Value:
    x = call.operand(base)
    if not _is_number(exponent):
        return x ** call.operand(exponent)
    most = 3 if call.wide.kind == "f" else _LARGEST_UNROLLED_POWER  # The builder has no power of integers.
    if exponent in range(1, most + 1):
        return functools.reduce(_times, [x] * int(exponent))
    # A root differs from a power at -0 and -inf. A CPU takes none of f16.
    if abs(exponent) == 0.5 and (call.example.is_cuda or call.dtype.name != "float16"):
        return ops.sqrt(x) if exponent > 0 else 1 / ops.sqrt(x)
    return x ** call.value(call.checked(exponent))


def _clamping(op: Callable[..., Any]) -> Rule:
    def build(call: Call, x: Value, low: Any = None, high: Any = None) -> Value:
        bounds = [low, high]
        if _is_number(low) and _is_number(high) and call.dtype != bool:
            # A bound may lie outside the type's range. What eager mode makes of that range's ends shows what it means.
            dtype = call.example.dtype
            ends = (
                [-math.inf, math.inf] if dtype.is_floating_point else [torch.iinfo(dtype).min, torch.iinfo(dtype).max]
            )
            with as_in_eager():
                clamped = op(torch.tensor(ends, dtype=dtype, device=call.example.device), low, high)
            bounds = [None if given is None else end for given, end in zip(bounds, to_numpy(clamped), strict=True)]
        x = call.operand(x)
        for limit, bound in zip((ops.maximum, ops.minimum), bounds, strict=True):
            x = x if bound is None else limit(x, call.operand(bound))
        return x

    return build


@rule("elu")
def _elu(call: Call, x: Value, alpha: float, scale: float, input_scale: float) -> Value:
    return ops.elu(call.value(x), alpha, input_scale) * scale


RULES |= {
    "clamp": _clamping(torch.ops.aten.clamp.default),
    "hardtanh": _clamping(torch.ops.aten.hardtanh.default),
    "where": lambda call, condition, x, y: ops.where(condition, call.value(x, call.dtype), call.value(y, call.dtype)),
    "gelu": lambda call, x, approximate: ops.gelu(call.value(x), approximate == "tanh"),
    "leaky_relu": lambda call, x, slope: ops.leaky_relu(call.value(x), slope),
    "isnan": lambda call, x: x != x,
    "isinf": lambda call, x: abs(ops.cast(x, "f64" if x.dtype == F64 else "f32")) == math.inf,
}


@rule("_to_copy convert_element_type")
def converted(call: Call, x: Value, *_: Any) -> Value:
    """Ready for the builder's cast, which differs from eager mode's only for 8-bit floats."""
    dtype = call.example.dtype
    if x.dtype == call.dtype or not dtype.is_floating_point or dtype.itemsize > 1:
        return x
    if call.dtype.name == "float8_e8m0fnu":
        raise ModelError(f"a cast to {dtype} is not supported")
    # Whether a value beyond the range saturates depends on the type, and on PyTorch's version.
    largest = torch.finfo(dtype).max
    saturates = torch.tensor(4 * largest, device=call.example.device).to(dtype).float().item() == largest
    return ops.minimum(ops.maximum(ops.cast(x, "f32"), -largest), largest) if saturates else x


# The bits of floats.


@rule("nextafter")
def _next_after(call: Call, x: Value, y: Value) -> Value:
    return ops.nextafter(call.value(x, call.dtype), call.value(y, call.dtype))


@rule("frexp")
def _split_exponent(call: Call, x: Value) -> tuple[Value, Value]:
    """By the fields of an f64. A subnormal one is scaled up first."""
    mantissa_bits, exponent_mask, exponent_of_half, scaling = 52, 0x7FF, 1022, 64
    x = ops.cast(x, F64)
    is_tiny, is_plain = abs(x) < 2.0**-exponent_of_half, (x != 0) & (abs(x) < math.inf)
    bits = ops.bitcast(ops.where(is_tiny, x * 2.0**scaling, x), "i64")
    exponent = (ops.shift_right(bits, mantissa_bits) & exponent_mask) - exponent_of_half
    mantissa = ops.bitcast(bits - ops.shift_left(exponent, mantissa_bits), F64)
    return ops.where(is_plain, mantissa, x), ops.where(is_plain, ops.where(is_tiny, exponent - scaling, exponent), 0)


@rule("ldexp")
def _scale_by_exponent(call: Call, x: Value, exponent: Value) -> Value:
    if exponent.dtype.kind not in "iub" or x.dtype.kind in "iub":
        return call.value(x) * 2 ** call.value(exponent)
    exponent = ops.minimum(ops.maximum(ops.cast(exponent, F64), -3000), 3000)  # Each third is then a finite power.
    third = ops.floor(exponent / 3)
    return ops.cast(x, F64) * 2**third * 2**third * 2 ** (exponent - 2 * third)


@rule("gcd")
def _gcd(call: Call, x: Value, y: Value) -> Value:
    def euclid(pair: list[Value]) -> list[Value]:
        is_done = pair[1] == 0
        return [ops.where(is_done, *pair), ops.fmod(pair[0], ops.where(is_done, 1, pair[1]))]

    pair = [ops.broadcast_to(abs(call.value(each)), call.shape) for each in (x, y)]
    return ops.while_loop(lambda pair: anywhere(pair[1]), euclid, pair)[0]


@rule("lcm")
def _lcm(call: Call, x: Value, y: Value) -> Value:
    return abs(call.value(x) / ops.maximum(_gcd(call, x, y), 1) * call.value(y))


# Checks and single numbers.


@rule("_assert_async _functional_assert_async")
def _assert(call: Call, holds: Value, message: str = "an assertion failed", *token: Any) -> Value:
    call.refuse_where(~ops.cast(holds, "bool"), message)
    return call.value(0)


RULES["signbit"] = lambda call, x: call.value(False) if x.dtype == bool else ops.signbit(x)
RULES["_local_scalar_dense"] = lambda call, x: x


@rule("round")
def _round(call: Call, x: Value, decimals: int = 0) -> Value:
    if call.dtype.kind in "iub" or not decimals:
        return x if call.dtype.kind in "iub" else ops.round(call.value(x))
    power = call.value(10.0 ** abs(decimals))
    return ops.round(call.value(x) * power) / power if decimals > 0 else ops.round(call.value(x) / power) * power
