"""A compiled model as one op of a JAX program: a custom call, for which XLA provides the arrays and the stream."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import numpy as np

from ferrule import _native
from ferrule._errors import InputError
from ferrule._model import Model

_TARGET = "ferrule"


def _is_key(aval: Any) -> bool:
    return bool(jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key))


def needs_conversion(aval: Any) -> bool:
    """StableHLO has neither JAX's random keys nor its `float0`. It stores a key's bits, and booleans."""
    return _is_key(aval) or aval.dtype == jax.dtypes.float0


@functools.cache
def _register() -> None:
    for platform, (handler, type_id, type_info) in _native.xla_handlers().items():
        jax.ffi.register_ffi_type(f"{_TARGET}.model", {"type_id": type_id, "type_info": type_info}, platform=platform)
        jax.ffi.register_ffi_target(_TARGET, {"instantiate": handler, "execute": handler}, platform=platform)


def as_stored(value: Any) -> Any:
    if _is_key(value):
        return jax.random.key_data(value)
    if value.dtype == jax.dtypes.float0:
        return np.zeros(value.shape, bool)
    return value


def _stored_type(aval: Any) -> Any:
    if _is_key(aval):
        return jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(aval.shape, aval.dtype))
    dtype = bool if aval.dtype == jax.dtypes.float0 else aval.dtype
    return jax.ShapeDtypeStruct(aval.shape, dtype, weak_type=aval.weak_type)


def from_stored(value: Any, aval: Any) -> Any:
    if _is_key(aval):
        return jax.random.wrap_key_data(value, dtype=aval.dtype)
    return np.zeros(aval.shape, aval.dtype) if aval.dtype == jax.dtypes.float0 else value


def custom_call(model: Model, arguments: Sequence[Any], avals: Sequence[Any]) -> list[Any]:
    """Adds a run of `model` to the program that JAX is tracing. `avals` are the types of its results."""
    _register()
    operands = [as_stored(jax.numpy.asarray(each) if np.isscalar(each) else each) for each in arguments]
    types = [_stored_type(aval) for aval in avals]
    for each in (*operands, *types):
        if each.dtype != bool and jax.dtypes.itemsize_bits(each.dtype) < 8:
            raise InputError(
                f"XLA packs arrays of {each.dtype}, so they cannot pass here. Convert them to a wider type"
            )
    # The traced program refers to the functions below, which keeps this alive until XLA has compiled it.
    callee = _native.XlaCallee(model._model)

    @jax.custom_jvp  # type: ignore[untyped-decorator]
    def run(*given: Any) -> Any:
        return jax.ffi.ffi_call(_TARGET, types, vmap_method="sequential")(*given, callee=np.int64(callee.number))

    def refuse(*_: Any, kept: object = callee) -> NoReturn:
        raise InputError(
            "a function from ferrule.jax.jit has no derivative. Apply ferrule.jax.jit last, as in "
            "ferrule.jax.jit(jax.grad(function))"
        )

    run.defjvp(refuse)
    return [from_stored(value, aval) for value, aval in zip(run(*operands), avals, strict=True)]
