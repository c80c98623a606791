"""The compiler's entry points."""

from __future__ import annotations

import importlib.util
import json
import os
from collections.abc import Mapping
from typing import Any, Literal, Protocol, runtime_checkable

from numpy.typing import NDArray

from ferrule import _native, _nvrtc
from ferrule._encoding import encoded
from ferrule._errors import ModelError, OptionError
from ferrule._hub import model_path
from ferrule._model import Model, Origin, as_dict
from ferrule._native import Graph
from ferrule._options import OF_THE_MACHINE, CompileOptions, resolve
from ferrule._records import CacheStats, DeviceInfo, Verification


@runtime_checkable
class _Proto(Protocol):
    """Stands for `onnx.ModelProto`, so that the package does not need `onnx`."""

    def SerializeToString(self) -> bytes: ...  # noqa: N802


@runtime_checkable
class _ExportedProgram(Protocol):
    """Likewise for `torch.export.ExportedProgram`."""

    def run_decompositions(self) -> object: ...


@runtime_checkable
class _Module(Protocol):
    """And for `torch.nn.Module`."""

    def register_forward_hook(self, hook: Any) -> object: ...


@runtime_checkable
class _Exported(Protocol):
    """And for `jax.export.Exported`."""

    @property
    def platforms(self) -> tuple[str, ...]: ...

    def mlir_module(self) -> str: ...


_Serialized = str | os.PathLike[str] | bytes | bytearray | memoryview
Source = _Serialized | _Proto | _ExportedProgram | _Module | _Exported | Graph


def _is_mlir_text(source: Source) -> bool:
    return isinstance(source, str) and "func.func" in source and "{" in source


def _text_of(exported: _Exported) -> str:
    if len(exported.platforms) > 1:
        raise ModelError(f"the function is exported for {', '.join(exported.platforms)}. Export it for one platform")
    return exported.mlir_module()


def _is_from_pytorch(source: Source) -> bool:
    is_saved = isinstance(source, str | os.PathLike) and os.fsdecode(source).lower().endswith(".pt2")
    return is_saved or isinstance(source, _ExportedProgram | _Module)


def _is_from_a_framework(source: Source) -> bool:
    return _is_from_pytorch(source) or isinstance(source, _Exported) or _is_mlir_text(source)


def _native_source(source: Source, example_inputs: object = None) -> str | bytes | Graph:
    if example_inputs is not None and not isinstance(source, _Module):
        raise OptionError("`example_inputs` are for tracing a torch.nn.Module. This model declares its own inputs")
    if _is_from_pytorch(source):
        if importlib.util.find_spec("torch") is None:
            raise ModelError("a .pt2 file needs PyTorch: pip install torch")
        from ferrule._torch.export import graph_of
        from ferrule._torch.modules import program_of

        return graph_of(program_of(source, example_inputs))
    if isinstance(source, Graph):
        return source
    if isinstance(source, _Exported):
        return _text_of(source).encode()
    if _is_mlir_text(source):
        return str(source).encode()
    if isinstance(source, str | os.PathLike):
        path = os.fsdecode(source)
        if "\0" in path:
            raise ModelError("the model's path holds a null character")
        return model_path(source)
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if isinstance(source, _Proto):
        return source.SerializeToString()
    raise ModelError(
        "a model is a path, bytes, an onnx.ModelProto, a ferrule.Graph, a torch.nn.Module, StableHLO text, or the "
        f"result of torch.export.export or jax.export.export, not {type(source).__name__}"
    )


def _prepare(options: CompileOptions | None, fields: Mapping[str, object]) -> _native.Options:
    resolved = resolve(options, fields)
    if resolved.device.startswith("cuda"):
        _nvrtc.preload()
    return resolved._native


def compile(
    source: Source, options: CompileOptions | None = None, *, example_inputs: object = None, **fields: object
) -> Model:
    """Compiles a model once, for every size of its symbolic dimensions.

    `source` is the path or the bytes of an ONNX file or of graph text, an `onnx.ModelProto`, a `Graph`, a PyTorch
    `ExportedProgram` or its `.pt2` file, or an `nn.Module` with `example_inputs`: a tuple of arguments or a mapping of
    keywords. It may also be a `jax.export.Exported`, or StableHLO text or its path. Other keywords such as
    `device="cuda"` override `options`, which by default are `CompileOptions.from_env()`.

    A folder or a hub name, "owner/name", stands for its ONNX file, and "owner/name/path.onnx" picks one of several.
    """
    resolved = resolve(options, fields)
    model = _native.compile(_native_source(source, example_inputs), _prepare(resolved, {}))
    donated = () if resolved.donated_args in (["auto"], ["none"]) else resolved.donated_args
    return Model(model, donated, Origin(resolved))


def load(
    path: str | os.PathLike[str],
    options: CompileOptions | None = None,
    *,
    constants_dir: str | os.PathLike[str] = "",
    **fields: object,
) -> Model:
    """Opens an artifact of either format. Its constants file is beside it, or in `constants_dir`.

    The options that count are those of the machine, such as `threads`, and `device` for which GPU. A keyword that
    contradicts what the artifact was compiled with is refused.
    """
    resolved = resolve(options, fields)
    model = _native.load(os.fspath(path), resolved._native, os.fspath(constants_dir))
    metadata = json.loads(model.metadata())
    for name, compiled_in in metadata["options"].items():
        if name in fields and name not in (*OF_THE_MACHINE, "opt_level") and getattr(resolved, name) != compiled_in:
            raise OptionError(f"option '{name}' cannot be changed: {path} was compiled with {compiled_in!r}")
    return Model(model, json.loads(model.report())["donated_inputs"], Origin(resolved, is_loaded=True))


def verify(
    source: Source, feeds: Mapping[str, Any], options: CompileOptions | None = None, **fields: object
) -> Verification:
    """Compares compiled code with the reference interpreter, which is slow: keep the inputs small.

    If an output differs or holds NaN, the result names the first node that differs, gives NaN or overflows.
    """
    native_source, native_options = _native_source(source), _prepare(options, fields)
    tensors = encoded(_native.manifest_of(native_source), as_dict(feeds))
    return _native.verify(native_source, tensors, native_options)


def cache_stats(options: CompileOptions | None = None, **fields: object) -> CacheStats:
    """The hits and misses of every compile in this process, and the entries in `cache_dir`."""
    return _native.cache_stats(resolve(options, fields)._native)


def clear_cache(options: CompileOptions | None = None, **fields: object) -> None:
    """Removes every entry from `cache_dir`."""
    _native.clear_cache(resolve(options, fields)._native)


def devices() -> list[DeviceInfo]:
    """This machine's devices. A kind that it lacks has one entry, with the reason."""
    return _native.devices()


def _inspect(
    source: Source,
    level: Literal["hir", "mir", "lir", "code"] = "hir",
    options: CompileOptions | None = None,
    **fields: object,
) -> str:
    """The program as text at one level. Runs nothing and needs no GPU."""
    levels = _native.Level.__members__
    if level not in levels:
        raise OptionError(f"the level must be one of {', '.join(levels)}, not {level!r}")
    return _native.inspect(_native_source(source), levels[level], _prepare(options, fields))


def _interpret(source: Source, feeds: Mapping[str, Any]) -> dict[str, NDArray[Any]]:
    """Runs the slow reference interpreter. States are fed and returned by name, like inputs and outputs."""
    native_source = _native_source(source)
    manifest = _native.manifest_of(native_source)
    names = [info.name for info in (*manifest.outputs, *manifest.states)]
    return dict(zip(names, _native.interpret(native_source, as_dict(feeds)), strict=True))
