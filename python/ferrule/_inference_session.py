"""A stand-in for `onnxruntime.InferenceSession`."""

from __future__ import annotations

import dataclasses
import os
import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ferrule._compiler import compile
from ferrule._errors import DeviceError, Error, InputError, ModelError, OptionError
from ferrule._hub import model_path
from ferrule._model import Model, as_dict, as_names
from ferrule._onnx_file import ModelMetadata, NodeArg, OnnxFile
from ferrule._options import CompileOptions, resolve
from ferrule.ort import PROVIDER_NAME

Provider = str | tuple[str, Mapping[str, Any]]

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_GPU_PROVIDERS = (_CUDA, "TensorrtExecutionProvider")
# Session options that ask for a file which would never be written, and what to do instead.
_REFUSED_SETTINGS = {
    "optimized_model_filepath": "session.model.save(path)",
    "enable_profiling": "session.model.profile",
}
# From this version of the format on, an initializer that is also an input is only that input's default.
_FIRST_IR_WITH_DEFAULTS = 4


@dataclasses.dataclass(slots=True)
class SessionOptions:
    """The part of `onnxruntime.SessionOptions` that counts here, for programs that no longer install ONNX Runtime."""

    intra_op_num_threads: int = 0
    _sizes: dict[str, int] = dataclasses.field(default_factory=dict, init=False)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._sizes[name] = size


def _overridden_sizes(settings: Any, file: OnnxFile) -> dict[str, int]:
    """ONNX Runtime's options cannot be asked for their overrides, but a session shows them in its inputs' shapes."""
    import onnxruntime

    declared = {arg.name: arg.shape for arg in file.inputs()}
    if all(isinstance(size, int) for shape in declared.values() for size in shape):
        return {}
    probe = onnxruntime.InferenceSession(file.with_only_its_inputs(), settings, providers=[_CPU])
    return {
        str(symbol or f"{arg.name}:{axis}"): size
        for arg in probe.get_inputs()
        for axis, (symbol, size) in enumerate(zip(declared[arg.name], arg.shape, strict=True))
        if isinstance(size, int) and size >= 0 and size != symbol
    }


def _as_compile_options(settings: Any, file: OnnxFile) -> dict[str, object]:
    if not hasattr(settings, "add_free_dimension_override_by_name"):
        raise OptionError(f"sess_options takes a SessionOptions, not {type(settings).__name__}")
    for name, instead in _REFUSED_SETTINGS.items():
        if getattr(settings, name, None):
            raise OptionError(f"the session option {name} is not supported. Use {instead}")
    sizes = settings._sizes if isinstance(settings, SessionOptions) else _overridden_sizes(settings, file)
    # ONNX Runtime passes over a name that the model lacks, so one set of options serves several models.
    symbols = {size or f"{arg.name}:{axis}" for arg in file.inputs() for axis, size in enumerate(arg.shape)}
    fields = {"threads": settings.intra_op_num_threads, "dim_binding": {n: s for n, s in sizes.items() if n in symbols}}
    return {name: value for name, value in fields.items() if value}


def _devices(providers: Sequence[Provider], settings: Sequence[Mapping[str, Any]] | None, own: str) -> Iterator[str]:
    """In order of preference. As in ONNX Runtime, the CPU comes last if the list does not have it."""
    if isinstance(providers, str) or (settings is not None and len(settings) != len(providers)):
        raise OptionError("providers takes a list, and provider_options a list of the same length")
    for position, provider in enumerate(providers):
        name, own_settings = (
            (provider, settings[position] if settings else {}) if isinstance(provider, str) else provider
        )
        if name == _CPU:
            break
        if name in _GPU_PROVIDERS:
            yield f"cuda:{own_settings.get('device_id', 0)}"
        elif name == PROVIDER_NAME:
            yield own
        else:
            warnings.warn(f"Ferrule has no device for the provider {name}, and tries the next", stacklevel=4)
    yield "cpu"


def _compile_for_first(devices: Iterable[str], source: Path | bytes, options: CompileOptions) -> Model:
    for device in devices:
        try:
            return compile(source, options, device=device)
        except DeviceError as error:
            if device == "cpu":
                raise
            warnings.warn(f"{device} cannot be used, so the next provider is tried: {error}", stacklevel=3)
    raise AssertionError("the CPU is always the last device")


def _version_of(source: Path | bytes) -> tuple[int, ...]:
    if isinstance(source, bytes) or not source.exists():
        return ()
    status = source.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _refined(declared: NodeArg, inferred: Sequence[int | str], symbols: set[int | str | None]) -> NodeArg:
    """Exporters often leave a shape out, or give a symbol to a size that is fixed."""
    names = declared.shape if len(declared.shape) == len(inferred) else [None] * len(inferred)
    shape = [
        size if isinstance(size, int) or (name is None and size in symbols) else name
        for name, size in zip(names, inferred, strict=True)
    ]
    return dataclasses.replace(declared, shape=shape)


class InferenceSession:
    """Runs an ONNX model through the interface of `onnxruntime.InferenceSession`.

    The model is a path, bytes, a folder or a hub name. `sess_options` is ONNX Runtime's `SessionOptions` or Ferrule's,
    and gives the threads and the free dimension overrides. `providers` chooses the device. Other keywords are compile
    options, and win over both.
    """

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: Any = None,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **fields: object,
    ) -> None:
        if not isinstance(path_or_bytes, str | os.PathLike | bytes):
            raise TypeError(f"a model is a path or bytes, not {type(path_or_bytes).__name__}")
        self._source = path_or_bytes if isinstance(path_or_bytes, bytes) else Path(model_path(path_or_bytes)).absolute()
        self._settings = SessionOptions() if sess_options is None else sess_options
        self._fields = fields
        self._lock = threading.Lock()
        self.set_providers(providers, provider_options)

    def set_providers(
        self, providers: Sequence[Provider] | None = None, provider_options: Sequence[Mapping[str, Any]] | None = None
    ) -> None:
        """Compiles the model for the first of these that can be used."""
        file, self._version = OnnxFile(self._source), _version_of(self._source)
        options = resolve(None, _as_compile_options(self._settings, file) | self._fields)
        if providers and "device" not in self._fields:
            self.model = _compile_for_first(
                _devices(providers, provider_options, options.device), self._source, options
            )
        else:
            self.model = compile(self._source, options)
        self._with_params: dict[frozenset[str], Model] = {}
        self._describe(file)

    def _describe(self, file: OnnxFile) -> None:
        inputs, initialized, manifest = file.inputs(), file.initializer_names(), self.model.manifest
        tensors = {info.name: info for info in (*manifest.inputs, *manifest.outputs)}
        symbols = {size for arg in inputs for size in arg.shape}

        def refined(arg: NodeArg) -> NodeArg:
            is_known = arg.type.startswith("tensor") and arg.name in tensors
            return _refined(arg, tensors[arg.name].shape, symbols) if is_known else arg

        self._inputs = [refined(arg) for arg in inputs if arg.name not in initialized]
        self._outputs = [refined(arg) for arg in file.outputs()]
        has_defaults = file.ir_version() >= _FIRST_IR_WITH_DEFAULTS
        self._defaults = {arg.name: arg for arg in inputs if arg.name in initialized and has_defaults}
        self._dtypes = {arg.name: tensors[arg.name].dtype for arg in self._inputs if arg.type.startswith("tensor")}
        self._metadata = file.metadata()

    def run(
        self, output_names: Iterable[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        """These outputs in this order, or all if none is named. Several threads may call it at once."""
        if getattr(run_options, "terminate", False):
            raise Error("the run was not started, because run_options.terminate is set")
        feeds = {name: self._as_input(name, value) for name, value in as_dict(input_feed).items()}
        names = as_names(output_names) if output_names else None
        if self._defaults and not self._defaults.keys().isdisjoint(feeds):
            results = self._run_with_initializers(feeds, names)
        else:
            results = self.model.run(feeds, names)
        return [results[name] for name in names] if names else [results[arg.name] for arg in self._outputs]

    def _as_input(self, name: str, value: Any) -> Any:
        if type(value).__name__ == "OrtValue":
            return value.numpy()
        if not isinstance(value, list) or name not in self._dtypes:
            return value
        try:
            return np.array(value, self._dtypes[name])
        except (TypeError, ValueError, OverflowError) as error:
            raise InputError(
                f"input '{name}' is a list that makes no tensor of {self._dtypes[name]}: {error}"
            ) from None

    def _run_with_initializers(self, feeds: dict[str, Any], names: list[str] | None) -> dict[str, Any]:
        """Initializers are baked into the code, so those that are fed need a model in which they are params."""
        fed = frozenset(self._defaults.keys() & feeds.keys())
        with self._lock:
            if fed not in self._with_params:
                if _version_of(self._source) != self._version:
                    raise ModelError("to feed an initializer, the model is compiled again, but its file has changed")
                options = self.model._origin.options
                self._with_params[fed] = compile(self._source, options, params=fed.union(options.params))
            for name in fed:
                self._with_params[fed].set_param(name, feeds.pop(name))
            return self._with_params[fed].run(feeds, names)

    def get_inputs(self) -> list[NodeArg]:
        return list(self._inputs)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return list(self._defaults.values())

    def get_modelmeta(self) -> ModelMetadata:
        return self._metadata

    def get_session_options(self) -> Any:
        return self._settings

    def get_providers(self) -> list[str]:
        """ONNX Runtime's names for the devices in use."""
        return list(self.get_provider_options())

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        kind, _, number = self.model._origin.options.device.partition(":")
        # ONNX Runtime has no provider for Vulkan.
        gpus = {"cuda": _CUDA, "vulkan": PROVIDER_NAME}
        return ({gpus[kind]: {"device_id": number or "0"}} if kind in gpus else {}) | {_CPU: {}}
