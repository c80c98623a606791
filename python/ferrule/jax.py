"""`jit`, which compiles JAX functions with Ferrule in place of XLA.

JAX traces the function and exports it as StableHLO, once for each set of shapes and types. Arrays then pass both ways
without copies: on the host as views, and on a GPU, or inside another traced function, through a custom call of XLA.
"""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from ferrule import _compiler
from ferrule._errors import ModelError, OptionError
from ferrule._extras import needing_extra
from ferrule._model import Model, as_names
from ferrule._options import CompileOptions, resolve

with needing_extra("jax"):
    import jax
    from jaxlib import xla_client

    from ferrule._jax_call import as_stored, custom_call, from_stored, needs_conversion

__all__ = ["Function", "jit"]

# The settings of JAX that change what a trace gives.
_TRACED_SETTINGS = (
    "jax_default_matmul_precision",
    "jax_default_prng_impl",
    "jax_enable_x64",
    "jax_threefry_partitionable",
)

# JAX reports these in terms of its own workings.
_EXPORT_FAILURES = {
    "different from the lowering platform": "it has host callbacks",
    "Too many leaves for PyTreeDef": "it closes over a value that JAX is tracing. Pass that as an argument",
}

Conversion = Callable[[Any], Any]


def _is_complex(aval: Any) -> bool:
    return bool(jax.dtypes.issubdtype(aval.dtype, np.complexfloating))


def _importer(aval: Any) -> Conversion:
    """From a leaf of this type to what the model takes."""
    if needs_conversion(aval):
        return as_stored
    if _is_complex(aval):
        return lambda leaf: np.array(leaf, aval.dtype, copy=None, order="C")[..., None].view(np.finfo(aval.dtype).dtype)
    # NumPy's view of the buffer shares it as DLPack would, in an eighth of the time.
    return functools.partial(np.asarray, dtype=aval.dtype)


def _exporter(aval: Any) -> Conversion:
    """From an output of the model to a JAX array of this type."""
    host = jax.local_devices(backend="cpu")[0]
    sharding = jax.sharding.SingleDeviceSharding(host)
    shared = functools.partial(jax.device_put, may_alias=True)
    if needs_conversion(aval):
        return lambda stored: from_stored(shared(stored), aval)
    if _is_complex(aval):
        return lambda parts: shared(parts.view(aval.dtype)[..., 0])
    # `jax.device_put` ends in this call, and takes five times as long. A training step has hundreds of results.
    plain = jax.core.ShapedArray(aval.shape, aval.dtype, weak_type=aval.weak_type)
    return lambda array: xla_client.batched_device_put(plain, sharding, [array], [host], False, enable_x64=True)


class _Program:
    """A function compiled for one set of shapes and types."""

    def __init__(self, exported: Any, options: CompileOptions) -> None:
        self.model = _compiler.compile(exported, options) if exported.out_avals else None
        names = [info.name for info in self.model.manifest.inputs] if self.model else []
        # The export leaves out the arguments that the function does not use.
        self._inputs = [
            (name, position, _importer(exported.in_avals[position]))
            for name, position in zip(names, exported.module_kept_var_idx, strict=False)
        ]
        self._exporters = [_exporter(aval) for aval in exported.out_avals]
        self._result_types, self._result_tree = exported.out_avals, exported.out_tree

    def feeds(self, leaves: Sequence[Any]) -> dict[str, Any]:
        return {name: convert(leaves[position]) for name, position, convert in self._inputs}

    def __call__(self, leaves: Sequence[Any]) -> Any:
        if self.model and any(issubclass(kind, jax.core.Tracer) for kind in set(map(type, leaves))):
            return self.staged(leaves)
        outputs = self.model.run(self.feeds(leaves)).values() if self.model else ()
        return self._result_tree.unflatten([share(each) for share, each in zip(self._exporters, outputs, strict=True)])

    def staged(self, leaves: Sequence[Any]) -> Any:
        """The call, as part of the program that JAX is tracing."""
        used = [leaves[position] for _, position, _ in self._inputs]
        return self._result_tree.unflatten(custom_call(self.model, used, self._result_types) if self.model else ())


class Function:
    """What `jit` gives. It is called as the function is, and compiles when it meets new shapes or types."""

    def __init__(
        self,
        function: Callable[..., Any],
        static_argnums: Iterable[int],
        static_argnames: Iterable[str],
        options: CompileOptions | None,
        fields: dict[str, object],
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._options = resolve(options, fields)
        if self._options.donated_args not in (["auto"], ["none"]):
            raise OptionError("option 'donated_args' cannot serve ferrule.jax.jit, since JAX's arrays never change")
        self._chooses_device = options is None and "device" not in fields
        self._static = _static_arguments(function, set(static_argnums), set(static_argnames))
        self._traced = self._jitted(function)
        self._programs: dict[Hashable, _Program] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._on_gpu:
            return self._on_gpu(*args, **kwargs)
        program, leaves = self._program_for(args, kwargs)
        return program(leaves)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def compiled(self, /, *args: Any, **kwargs: Any) -> tuple[Model, dict[str, Any]]:
        """The model that serves these arguments, and its feeds: for `Model.profile`, `report` and `save`."""
        program, leaves = self._program_for(args, kwargs)
        if program.model is None:
            raise ModelError("the function returns no arrays, so there is nothing to compile")
        return program.model, program.feeds(leaves)

    def _jitted(self, function: Callable[..., Any]) -> Any:
        positions = [each for each in self._static if isinstance(each, int)]
        return jax.jit(function, static_argnums=positions, static_argnames=list(self._static - set(positions)))

    @functools.cached_property
    def _on_gpu(self) -> Any:
        """Where both JAX and the model are on a GPU, a function of `jax.jit` whose only op is the model."""
        if jax.default_backend() != "gpu" or not (self._chooses_device or str(self._options.device).startswith("cuda")):
            return None

        def ferrule(*args: Any, **kwargs: Any) -> Any:
            program, leaves = self._program_for(args, kwargs)
            return program.staged(leaves)

        return self._jitted(ferrule)

    def _program_for(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[_Program, list[Any]]:
        fixed, traced = self._split(args, kwargs)
        leaves, tree = jax.tree.flatten(traced)
        settings = tuple(getattr(jax.config, name) for name in _TRACED_SETTINGS)
        key = (fixed, tree, tuple(map(jax.typeof, leaves)), settings)
        program = self._programs.get(key)
        if program is None:
            program = self._programs[key] = self._compile(args, kwargs)
        return program, leaves

    def _split(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], Any]:
        """The static arguments, with their types since 1 equals 1.0, and the others."""
        if not self._static:
            return (), (args, kwargs)
        given: dict[int | str, Any] = {**dict(enumerate(args)), **kwargs}  # type: ignore[dict-item]
        places = {each + len(args) if isinstance(each, int) and each < 0 else each for each in self._static}
        fixed = tuple((place, type(value), value) for place, value in given.items() if place in places)
        positional = tuple(value for position, value in enumerate(args) if position not in places)
        return fixed, (positional, {name: value for name, value in kwargs.items() if name not in places})

    def _compile(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Program:
        # For a GPU, JAX would call CUDA's libraries. Its CPU form is the plainest StableHLO, and serves any device.
        try:
            exported = jax.export.export(self._traced, platforms=["cpu"])(*args, **kwargs)
        except NotImplementedError as error:
            raise ModelError(f"JAX cannot export the function as StableHLO: {error}") from error
        except ValueError as error:
            for symptom, cause in _EXPORT_FAILURES.items():
                if symptom in str(error):
                    raise ModelError(f"JAX cannot export the function as StableHLO, since {cause}") from error
            raise
        fields = {"device": "cuda"} if self._on_gpu and self._chooses_device else {}
        return _Program(exported, resolve(self._options, fields))


def _static_arguments(function: Callable[..., Any], positions: set[int], names: set[str]) -> set[int | str]:
    """An argument that is static by its position is so by its name too, and the reverse."""
    static: set[int | str] = {*positions, *names}
    parameters = inspect.signature(function).parameters.values() if static else ()
    for position, parameter in enumerate(parameters):
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD and (position in positions or parameter.name in names):
            static |= {position, parameter.name}
    return static


def jit(
    function: Callable[..., Any],
    options: CompileOptions | None = None,
    *,
    static_argnums: int | Iterable[int] = (),
    static_argnames: str | Iterable[str] = (),
    **fields: object,
) -> Function:
    """As `jax.jit`: the function takes and returns pytrees of arrays. Other keywords are compile options."""
    positions = [static_argnums] if isinstance(static_argnums, int) else static_argnums
    return Function(function, positions, as_names(static_argnames), options, fields)
