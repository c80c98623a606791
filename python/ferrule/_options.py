"""Compile options. Their names, types and checks all come from the library's one table."""

from __future__ import annotations

import json
import os
import reprlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ferrule import _native
from ferrule._errors import InputError, OptionError
from ferrule._native import Options

# The options that say how an artifact runs, whatever it was compiled with.
OF_THE_MACHINE = ("device", "threads", "disable_device_graph", "effort", "autotune_level", "exhaustive_tiling_search")


def _to_json_value(value: object) -> object:
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, set | frozenset):
        return sorted(value)
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"a value of type {type(value).__name__}")


def _with_json(options: Options, name: str, value: object) -> Options:
    return options.with_json(json.dumps({name: value}, default=_to_json_value, allow_nan=False))


def _with_blocks(options: Options, bindings: Mapping[str, Any]) -> Options:
    """Each binding is `{"format": ..., "data": ...}`, or those two as a pair."""
    settings, arrays = {}, {}
    for name, binding in bindings.items():
        settings[name] = (
            dict(binding) if isinstance(binding, Mapping) else dict(zip(("format", "data"), binding, strict=True))
        )
        data = settings[name].pop("data", b"")
        arrays[name] = (
            np.frombuffer(data, np.uint8) if isinstance(data, bytes | bytearray | memoryview) else np.asarray(data)
        )
    return _with_json(options, "quant_param_bindings", settings).with_blocks(arrays)


def _overlay(options: Options, fields: Mapping[str, object]) -> Options:
    for name, value in fields.items():
        try:
            if name == "param_bindings" and isinstance(value, Mapping):
                options = options.with_arrays({param: np.asarray(array) for param, array in value.items()})
            elif name == "quant_param_bindings" and isinstance(value, Mapping):
                options = _with_blocks(options, value)
            else:
                options = _with_json(options, name, value)
        except OptionError:
            raise
        except (TypeError, ValueError, InputError) as error:
            raise OptionError(f"option '{name}' cannot take {reprlib.repr(value)}: {error}") from None
    return options


class CompileOptions:
    """How to compile: the defaults, overlaid with `fields`. Each option is an attribute, checked when it is set.

    `ferrule options` lists them all.
    """

    __slots__ = ("_has_precision", "_native")
    _native: Options
    _has_precision: bool
    """Whether it was given. A language model treats an explicit f32 differently from the default."""

    def __init__(self, **fields: object) -> None:
        self.__setstate__(fields)

    @classmethod
    def baseline(cls) -> CompileOptions:
        """The defaults."""
        return cls()

    @classmethod
    def from_env(cls) -> CompileOptions:
        """The defaults, overlaid with the `FERRULE_UPPER_CASE` variables."""
        return cls().apply_env()

    def apply_env(self) -> CompileOptions:
        """Overlays the `FERRULE_UPPER_CASE` variables, and returns this object."""
        self._apply(Options.with_env)
        return self

    def replace(self, **fields: object) -> CompileOptions:
        """A copy with `fields` changed."""
        copy = CompileOptions.__new__(CompileOptions)
        copy._native = _overlay(self._native, fields)
        copy._has_precision = self._has_precision or "precision" in fields
        return copy

    def to_dict(self) -> dict[str, Any]:
        fields: dict[str, Any] = json.loads(self._native.to_json())
        return fields

    def _apply(self, change: Callable[[Options], Options]) -> None:
        self._native = change(self._native)
        # A change to f32 shows only against another precision.
        other = Options().with_text("precision", "f16")
        self._has_precision |= change(other).to_json("precision") != other.to_json("precision")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in _native.option_names():
            raise AttributeError(f"there is no option '{name}'", name=name, obj=self)
        return json.loads(self._native.to_json(name))

    def __setattr__(self, name: str, value: object) -> None:
        if name in self.__slots__:
            object.__setattr__(self, name, value)
        else:
            self._native = _overlay(self._native, {name: value})
            self._has_precision |= name == "precision"

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *_native.option_names()]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CompileOptions) and self.to_dict() == other.to_dict()

    def __getstate__(self) -> dict[str, Any]:
        fields = self.to_dict()
        if not self._has_precision and fields["precision"] == "f32":
            del fields["precision"]
        return fields

    def __setstate__(self, fields: dict[str, Any]) -> None:
        self._native = _overlay(Options(), fields)
        self._has_precision = "precision" in fields

    def __repr__(self) -> str:
        return f"CompileOptions({', '.join(f'{name}={value!r}' for name, value in self.to_dict().items())})"


def resolve(options: CompileOptions | None, fields: Mapping[str, object]) -> CompileOptions:
    """Keywords win over `options`. Only where there is no such object does the environment count."""
    if options is None:
        options = CompileOptions.from_env()
    elif not isinstance(options, CompileOptions):
        raise OptionError(f"options= takes a CompileOptions, not {type(options).__name__}")
    return options.replace(**fields)


def artifact_name(options: CompileOptions) -> str:
    """For a model that Ferrule saves for its own use."""
    return "model.bc" if options.output_mode == "llvm_ir" else "model.so"
