"""The rules for ATen's ops on complex numbers, and for its Fourier transforms."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from ferrule import ops
from ferrule._native import Value
from ferrule._torch.rule import COMPLEX_RULES, RULES, Call, Complex, moved, rule, zeros

# These ops work on each part alone. The numbers are the positions of the arguments that hold elements.
_PART_BY_PART = {
    (0,): """clone alias detach lift_fresh_copy expand view _unsafe_view squeeze unsqueeze permute slice select cat flip
        split_with_sizes repeat unfold diagonal index _unsafe_index index_select gather embedding sum mean cumsum neg
        _neg_view scalar_tensor masked_select reflection_pad1d replication_pad1d""",
    (1,): "full full_like fill",
    (1, 2): "where",
    (0, 1): "slice_scatter select_scatter diagonal_scatter",
    (0, 2): "constant_pad_nd index_put _unsafe_index_put",
    (0, 3): "scatter_add",
    (): "empty empty_strided empty_permuted new_empty_strided",
}


def _part(x: Any, name: str) -> Any:
    if isinstance(x, list | tuple):
        return [_part(each, name) for each in x]
    if isinstance(x, Value):
        return x if name == "real" else zeros(x, x.shape)
    return getattr(x, name) if isinstance(x, Complex | complex) else x if name == "real" else 0


def _part_by_part(op: str, positions: Sequence[int], call: Call, *arguments: Any) -> Any:
    real, imag = (
        RULES[op](call, *(_part(each, name) if at in positions else each for at, each in enumerate(arguments)))
        for name in ("real", "imag")
    )
    return list(map(Complex, real, imag)) if isinstance(real, list) else Complex(real, imag)


for _positions, _names in _PART_BY_PART.items():
    COMPLEX_RULES |= {name: functools.partial(_part_by_part, name, _positions) for name in _names.split()}


def _complex(call: Call, x: Any, dtype: Any = None) -> Complex:
    return Complex(*(call.value(_part(x, name), dtype) for name in ("real", "imag")))


def _added(x: Complex, y: Complex) -> Complex:
    return Complex(x.real + y.real, x.imag + y.imag)


def _multiplied(x: Complex, y: Complex, times: Callable[[Value, Value], Value] = operator.mul) -> Complex:
    return Complex(times(x.real, y.real) - times(x.imag, y.imag), times(x.real, y.imag) + times(x.imag, y.real))


def _conjugate(x: Complex) -> Complex:
    return Complex(x.real, -x.imag)


def _divided(x: Complex, y: Complex) -> Complex:
    """The divisor is scaled first, so that its square cannot overflow."""
    scale = ops.maximum(abs(y.real), abs(y.imag))
    unit = y.map(lambda part: part / scale)
    quotient = _multiplied(x, _conjugate(unit)).map(lambda part: part / (unit.real * unit.real + unit.imag * unit.imag))
    return Complex(
        *(ops.where(scale == 0, *pair) / scale for pair in ((x.real, quotient.real), (x.imag, quotient.imag)))
    )


def _polar(size: Value, angle: Value) -> Complex:
    return Complex(size * ops.cos(angle), ops.where(angle == 0, angle, size * ops.sin(angle)))


def _exp(x: Complex) -> Complex:
    return _polar(ops.exp(x.real), x.imag)


def _log(x: Complex) -> Complex:
    return Complex(ops.log(ops.hypot(x.real, x.imag)), ops.atan2(x.imag, x.real))


def _sqrt(x: Complex) -> Complex:
    large = ops.sqrt(abs(x.real) / 2 + ops.hypot(x.real, x.imag) / 2)
    small = ops.where(large == 0, 0, abs(x.imag) / (2 * large))
    return Complex(ops.where(x.real < 0, small, large), ops.copysign(ops.where(x.real < 0, large, small), x.imag))


def _sign(x: Complex) -> Complex:
    size = ops.hypot(x.real, x.imag)
    return x.map(lambda part: ops.where(size == 0, 0, part / size))


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "mul": _multiplied,
    "reciprocal": lambda x: _divided(Complex(x.real.graph.scalar(1, x.real.dtype), zeros(x.real, [])), x),
    "abs": lambda x: ops.hypot(x.real, x.imag),
    "angle": lambda x: ops.atan2(x.imag, x.real),
    "sgn": _sign,
    "exp": _exp,
    "log": _log,
    "sqrt": _sqrt,
    "sin": lambda x: Complex(ops.sin(x.real) * ops.cosh(x.imag), ops.cos(x.real) * ops.sinh(x.imag)),
    "cos": lambda x: Complex(ops.cos(x.real) * ops.cosh(x.imag), -ops.sin(x.real) * ops.sinh(x.imag)),
    "view_as_real": Complex.packed,
    **dict.fromkeys(("_conj", "_conj_physical", "conj_physical"), _conjugate),
    **dict.fromkeys(("mm", "bmm", "matmul"), functools.partial(_multiplied, times=operator.matmul)),
}


def _elementwise(function: Callable[..., Any], call: Call, *operands: Any) -> Any:
    return function(*(_complex(call, each) for each in operands))


def _sum(sign: int, call: Call, x: Any, y: Any, alpha: Any = 1) -> Complex:
    y = _complex(call, y) if alpha == 1 else _multiplied(_complex(call, y), _complex(call, alpha))
    return _added(_complex(call, x), y if sign > 0 else y.map(operator.neg))


def _equal(call: Call, x: Any, y: Any) -> Value:
    x, y = _complex(call, x, call.promoted()), _complex(call, y, call.promoted())
    return ops.equal(x.real, y.real) & ops.equal(x.imag, y.imag)


@rule("pow", COMPLEX_RULES)
def _power(call: Call, x: Any, exponent: Any) -> Complex:
    x = _complex(call, x)
    if isinstance(exponent, int | float) and exponent in (1, 2, 3):
        factors: list[Complex] = [x] * int(exponent)
        return functools.reduce(_multiplied, factors)
    exponent = _complex(call, exponent)
    y, is_zero = _exp(_multiplied(exponent, _log(x))), (x.real == 0) & (x.imag == 0)
    is_one = (exponent.real == 0) & (exponent.imag == 0)
    y = y.map(lambda part: ops.where((is_zero & (exponent.real > 0)) | is_one, 0, part))
    return Complex(ops.where(is_one, 1, y.real), y.imag)


@rule("_to_copy convert_element_type", COMPLEX_RULES)
def _converted(call: Call, x: Any, *_: Any) -> Any:
    if call.example.is_complex():
        return _complex(call, x, call.dtype)
    return (x.real != 0) | (x.imag != 0) if call.dtype == bool else x.real


COMPLEX_RULES |= {name: functools.partial(_elementwise, function) for name, function in _ELEMENTWISE.items()}
COMPLEX_RULES |= {
    "add": functools.partial(_sum, 1),
    "sub": functools.partial(_sum, -1),
    "div": lambda call, x, y, *_: _divided(_complex(call, x), _complex(call, y)),
    "eq": _equal,
    "ne": lambda *arguments: ~_equal(*arguments),
    "isnan": lambda call, x: (x.real != x.real) | (x.imag != x.imag),
    "copy": lambda call, _, source, *rest: _converted(call, source),
    "complex": lambda call, real, imag: Complex(real, imag),
    "polar": lambda call, size, angle: _polar(size, angle),
    "view_as_complex": lambda call, pairs: Complex.unpacked(pairs),
}


# Fourier transforms.


def _transformed(pairs: Value, axes: Sequence[int], *, is_inverse: bool) -> Value:
    return functools.reduce(lambda y, axis: ops.dft(y, axis, is_inverse), reversed(axes), pairs)


def _normalized(call: Call, y: Value, sizes: Sequence[Any], normalization: int) -> Value:
    """ATen gives none, the root of the size and the size as numbers."""
    count = call.value(math.prod(sizes))
    return y * (1 / (count if normalization == 2 else ops.sqrt(count))) if normalization else y


@rule("_fft_c2c", COMPLEX_RULES)
def _complex_to_complex(call: Call, x: Complex, axes: Sequence[int], normalization: int, is_forward: bool) -> Complex:
    y = _transformed(call.value(x.packed()), axes, is_inverse=not is_forward)
    return Complex.unpacked(_normalized(call, y, [x.shape[axis] for axis in axes], normalization))


@rule("_fft_r2c", COMPLEX_RULES)
def _real_to_complex(call: Call, x: Value, axes: Sequence[int], normalization: int, _: bool) -> Complex:
    y = _transformed(
        ops.dft(call.value(x)[..., None], axes[-1], False, call.shape[axes[-1]]), axes[:-1], is_inverse=False
    )
    return Complex.unpacked(_normalized(call, y, [x.shape[axis] for axis in axes], normalization))


@rule("_fft_c2r", COMPLEX_RULES)
def _complex_to_real(call: Call, x: Complex, axes: Sequence[int], normalization: int, length: Any) -> Value:
    """Each bin but the first and the middle one also stands for its mirror image, which doubles the real part."""
    bins = call.graph.arange(length // 2 + 1)
    y = _transformed(call.value(ops.narrow(x.packed(), axes[-1], 0, bins.shape[0])), axes[:-1], is_inverse=True)
    is_single = ((bins == 0) | (2 * bins == call.graph.size(length)))[:, None]
    y = moved(y, axes[-1], -2)
    y = ops.where(is_single, ops.where(call.graph.arange(2) == 0, y, 0), 2 * y)
    y = ops.dft(ops.pad(y, -2, 0, length - bins.shape[0]), -2, True)[..., 0]
    return _normalized(call, moved(y, -1, axes[-1]), [call.shape[axis] for axis in axes], normalization)
