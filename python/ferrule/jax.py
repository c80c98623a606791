"""`jit`, which compiles JAX functions with Ferrule in place of XLA.

JAX traces the function and exports it as StableHLO, once for each set of shapes and types. Arrays then pass both ways
without copies.
"""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from ferrule import _compiler
from ferrule._dlpack import CudaArray
from ferrule._errors import InputError, ModelError, OptionError
from ferrule._extras import needing_extra
from ferrule._model import Model, as_names
from ferrule._options import CompileOptions, resolve

with needing_extra("jax"):
    import jax
    from jaxlib import xla_client

__all__ = ["Function", "jit"]

# The settings of JAX that change what a trace gives.
_TRACED_SETTINGS = (
    "jax_default_matmul_precision",
    "jax_default_prng_impl",
    "jax_enable_x64",
    "jax_threefry_partitionable",
)

Conversion = Callable[[Any], Any]


def _is_key(aval: Any) -> bool:
    return bool(jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key))


def _is_complex(aval: Any) -> bool:
    return bool(jax.dtypes.issubdtype(aval.dtype, np.complexfloating))


def _is_on_gpu(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and any(device.platform == "gpu" for device in leaf.devices())


def _importer(aval: Any, *, keeps_device: bool) -> Conversion:
    """From a leaf of this type to what the model takes."""
    if _is_key(aval):
        key_data: Conversion = jax.random.key_data
        return key_data
    if aval.dtype == jax.dtypes.float0:
        return lambda _: np.zeros(aval.shape, bool)
    if _is_complex(aval):
        return lambda leaf: np.array(leaf, aval.dtype, copy=None, order="C")[..., None].view(np.finfo(aval.dtype).dtype)
    # On the host NumPy's view of the buffer shares it as DLPack would, in an eighth of the time.
    on_host = functools.partial(np.asarray, dtype=aval.dtype)
    return (lambda leaf: leaf if _is_on_gpu(leaf) else on_host(leaf)) if keeps_device else on_host


def _exporter(aval: Any, *, keeps_device: bool) -> Conversion:
    """From an output of the model to a JAX array of this type."""
    host = jax.local_devices(backend="cpu")[0]
    sharding = jax.sharding.SingleDeviceSharding(host)

    def shared(array: Any) -> Any:
        return jax.dlpack.from_dlpack(array) if isinstance(array, CudaArray) else jax.device_put(array, may_alias=True)

    if _is_key(aval):
        return lambda bits: jax.random.wrap_key_data(shared(bits), dtype=aval.dtype)
    if aval.dtype == jax.dtypes.float0:
        return lambda _: np.zeros(aval.shape, jax.dtypes.float0)
    if _is_complex(aval):
        return lambda parts: shared(np.asarray(shared(parts)).view(aval.dtype)[..., 0])
    if keeps_device:
        return shared
    # `jax.device_put` ends in this call, and takes five times as long. A training step has hundreds of results.
    plain = jax.core.ShapedArray(aval.shape, aval.dtype, weak_type=aval.weak_type)
    return lambda array: xla_client.batched_device_put(plain, sharding, [array], [host], False, enable_x64=True)


class _Program:
    """A function compiled for one set of shapes and types."""

    def __init__(self, exported: Any, options: CompileOptions, *, keeps_device: bool) -> None:
        self.model = _compiler.compile(exported, options) if exported.out_avals else None
        names = [info.name for info in self.model.manifest.inputs] if self.model else []
        # The export leaves out the arguments that the function does not use.
        self._inputs = [
            (name, position, _importer(exported.in_avals[position], keeps_device=keeps_device))
            for name, position in zip(names, exported.module_kept_var_idx, strict=False)
        ]
        self._exporters = [_exporter(aval, keeps_device=keeps_device) for aval in exported.out_avals]
        self._result_tree = exported.out_tree

    def feeds(self, leaves: Sequence[Any]) -> dict[str, Any]:
        return {name: convert(leaves[position]) for name, position, convert in self._inputs}

    def __call__(self, leaves: Sequence[Any]) -> Any:
        outputs = self.model.run(self.feeds(leaves)).values() if self.model else ()
        return self._result_tree.unflatten([share(each) for share, each in zip(self._exporters, outputs, strict=True)])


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
        self._traced = jax.jit(
            function,
            static_argnums=[each for each in self._static if isinstance(each, int)],
            static_argnames=[each for each in self._static if isinstance(each, str)],
        )
        self._programs: dict[Hashable, _Program] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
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

    def _program_for(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[_Program, list[Any]]:
        fixed, traced = self._split(args, kwargs)
        leaves, tree = jax.tree.flatten(traced)
        if any(issubclass(kind, jax.core.Tracer) for kind in set(map(type, leaves))):
            raise InputError(
                "a function from ferrule.jax.jit cannot be traced. Apply ferrule.jax.jit last, as in "
                "ferrule.jax.jit(jax.grad(function))"
            )
        settings = tuple(getattr(jax.config, name) for name in _TRACED_SETTINGS)
        on_gpu = jax.default_backend() == "gpu" and any(map(_is_on_gpu, leaves))
        key = (fixed, tree, tuple(map(jax.typeof, leaves)), settings, on_gpu)
        program = self._programs.get(key)
        if program is None:
            program = self._programs[key] = self._compile(args, kwargs, on_gpu=on_gpu)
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

    def _compile(self, args: tuple[Any, ...], kwargs: dict[str, Any], *, on_gpu: bool) -> _Program:
        # For a GPU, JAX would call CUDA's libraries. Its CPU form is the plainest StableHLO, and serves any device.
        try:
            exported = jax.export.export(self._traced, platforms=["cpu"])(*args, **kwargs)
        except NotImplementedError as error:
            raise ModelError(f"JAX cannot export the function as StableHLO: {error}") from error
        options = resolve(self._options, {"device": "cuda"}) if on_gpu and self._chooses_device else self._options
        return _Program(exported, options, keeps_device=on_gpu and str(options.device).startswith("cuda"))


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
