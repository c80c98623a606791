"""ONNX ops that users define with the builder."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from ferrule import _native
from ferrule._errors import ModelError
from ferrule._native import Graph, Value

Definition = Callable[..., Value | Sequence[Value]]
_Defined = TypeVar("_Defined", bound=Definition)

_definitions: dict[str, Definition] = {}


def register_op(name: str) -> Callable[[_Defined], _Defined]:
    """A decorator that defines the ONNX op "Name" or "domain::Name" for every later compile.

    The function is called as `function(graph, *inputs, **attributes)` and returns a `Value` or several. An input that
    the node leaves out is None. The definition takes the place of an earlier or a built-in one.
    """
    if not isinstance(name, str):
        raise ModelError('register_op takes the name of the op, as in @register_op("com.example::Fancy")')

    def register(function: _Defined) -> _Defined:
        if not callable(function):
            raise ModelError(f"the definition of {name} must be a function, not {type(function).__name__}")
        _native.register_op(name)
        _definitions[name] = function
        return function

    return register


def unregister_op(name: str) -> None:
    """Forgets a definition. A built-in op of that name applies again."""
    _native.unregister_op(name)
    del _definitions[name]


def build(name: str, graph: Graph, inputs: list[Value | None], attributes: dict[str, Any]) -> list[Value]:
    """The importer calls this for each node of a registered op."""
    if name not in _definitions:
        raise ModelError("its definition is no longer registered")
    function = _definitions[name]
    try:
        inspect.signature(function).bind(graph, *inputs, **attributes)
    except TypeError as error:
        raise ModelError(f"its definition does not fit the node: {error}") from None
    result = function(graph, *inputs, **attributes)
    results = list(result) if isinstance(result, Sequence) else [result]
    if not all(isinstance(value, Value) for value in results):
        raise ModelError(f"its definition must return a Value or several, not {result!r}")
    return results
