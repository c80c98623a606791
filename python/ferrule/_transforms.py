"""Transforms from a model to a graph. The result is a source like any other, so they compose."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from ferrule import _native
from ferrule._compiler import Source, _native_source
from ferrule._model import as_names
from ferrule._native import Dim, Graph
from ferrule._options import CompileOptions, resolve


def grad(
    source: Source,
    wrt: str | Iterable[str] = (),
    *,
    of: str | Iterable[str] = (),
    cotangents: bool = False,
    keep_outputs: bool = False,
    options: CompileOptions | None = None,
    **fields: object,
) -> Graph:
    """A graph with the output `grad_NAME` for each name in `wrt`, by default every floating-point input and weight.

    The gradients of the outputs in `of`, by default all, are summed. Each must be one number, unless `cotangents` adds
    an input `cotangent_NAME` to weigh it. With `keep_outputs`, the model's own outputs come first.
    """
    native_options = resolve(options, fields)._native
    return _native.grad(_native_source(source), as_names(wrt), as_names(of), cotangents, keep_outputs, native_options)


def jvp(
    source: Source, wrt: str | Iterable[str] = (), *, options: CompileOptions | None = None, **fields: object
) -> Graph:
    """Adds an input `tangent_NAME` for each name in `wrt`, by default the floating-point inputs.

    After the model's own outputs come their derivatives in that direction, each as `tangent_NAME`.
    """
    return _native.jvp(_native_source(source), as_names(wrt), resolve(options, fields)._native)


def vmap(
    source: Source,
    inputs: str | Iterable[str] | Mapping[str, int] = (),
    *,
    size: int | str | Dim | None = None,
    options: CompileOptions | None = None,
    **fields: object,
) -> Graph:
    """Gives `inputs`, by default all, a new axis: first, or where a mapping says. Outputs have it first."""
    axes = dict(inputs) if isinstance(inputs, Mapping) else dict.fromkeys(as_names(inputs), 0)
    return _native.vmap(_native_source(source), axes, size, resolve(options, fields)._native)
