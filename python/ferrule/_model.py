"""Compiled models and their sessions."""

from __future__ import annotations

import copy
import functools
import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ferrule import _native
from ferrule._encoding import Encoding, encoded
from ferrule._errors import InputError
from ferrule._from_json import from_json
from ferrule._options import CompileOptions
from ferrule._records import KernelProfile, Manifest, Report


def as_dict(feeds: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(feeds, Mapping):
        raise InputError(f"the inputs must be a mapping from names to arrays, not {type(feeds).__name__}")
    return dict(feeds)


def as_names(names: str | Iterable[str]) -> list[str]:
    listed: list[Any] = [names] if isinstance(names, str) or not isinstance(names, Iterable) else list(names)
    if not all(isinstance(name, str) for name in listed):
        raise TypeError(f"expected a name or several, not {names!r}")
    return listed


class Session:
    """A model with its own copy of the declared state, which starts as zeros. Runs that share state take turns."""

    def __init__(self, session: _native.Session, donated: Iterable[str] = ()) -> None:
        self._session = session
        self._donated = tuple(donated)
        self._encoding = Encoding(session.manifest()) if session.has_encoding() else None

    @functools.cached_property
    def manifest(self) -> Manifest:
        return self._encoding.manifest if self._encoding else self._session.manifest()

    def run(
        self, feeds: Mapping[str, Any], outputs: Iterable[str] | None = None, *, stream: int | None = None
    ) -> dict[str, Any]:
        """Runs the model without the GIL, and returns its outputs by name: all of them in order, or `outputs`.

        Inputs are NumPy arrays or anything with DLPack, of any strides. Outputs are NumPy arrays, or `CudaArray`s if
        any input is on a CUDA device. The work is then queued on `stream`, a `CUstream` as an integer, which by
        default is the current stream of PyTorch or CuPy for their arrays.

        As in ONNX Runtime, strings are arrays of `str` objects, a sequence is a list, a map is a dict, and an empty
        optional is None.
        """
        if type(feeds) is not dict:
            feeds = as_dict(feeds)
        if self._donated:
            feeds = self._with_writable_donations(feeds)
        wanted = None if outputs is None else self._checked_outputs(outputs)  # The run may change the state.
        if self._encoding:
            tensors, strings = self._encoding.encode(feeds)
            results = self._encoding.decode(self._session.run(tensors, stream), strings)
        else:
            results = self._session.run(feeds, stream)
        return results if wanted is None else {name: results[name] for name in wanted}

    def __call__(self, /, *inputs: Any, **feeds: Any) -> dict[str, Any]:
        """Like `run`, with the inputs in the manifest's order, by name, or both."""
        names = self._input_names
        if len(inputs) > len(names):
            raise InputError(f"{len(inputs)} inputs were given, but the model takes {len(names)}: {', '.join(names)}")
        for name, array in zip(names, inputs, strict=False):
            if name in feeds:
                raise InputError(f"input '{name}' was given both by position and by name")
            feeds[name] = array
        return self.run(feeds)

    def reset(self) -> None:
        """Zeroes the state."""
        self._session.reset()

    @functools.cached_property
    def _input_names(self) -> list[str]:
        return [info.name for info in self.manifest.inputs]

    def _with_writable_donations(self, feeds: dict[str, Any]) -> dict[str, Any]:
        """A read-only array may be mapped memory, which cannot be overwritten."""
        arrays = ((name, feeds.get(name)) for name in self._donated)
        return feeds | {
            name: array.copy()
            for name, array in arrays
            if isinstance(array, np.ndarray | np.generic) and not array.flags.writeable
        }

    def _checked_outputs(self, outputs: Iterable[str]) -> list[str]:
        wanted = as_names(outputs)
        known = [info.name for info in self.manifest.outputs]
        for name in wanted:
            if name not in known:
                raise InputError(f"the model has no output {name!r}. Its outputs are: {', '.join(known)}")
        return wanted


@dataclass
class Origin:
    """Where a model came from, which `ferrule._pickling` needs to know."""

    options: CompileOptions = field(default_factory=CompileOptions)
    is_loaded: bool = False
    params: dict[str, Any] = field(default_factory=dict)
    """Those that have been set since it was loaded."""


class Model(Session):
    """Compiled code for every input size, with a default session. Several threads may run it at once.

    A pickle holds its code, weights and params, but not its state.
    """

    def __init__(self, model: _native.Model, donated: Iterable[str] = (), origin: Origin | None = None) -> None:
        super().__init__(model.default_session(), donated)
        self._model = model
        self._origin = origin or Origin()

    @functools.cached_property
    def report(self) -> Report:
        return from_json(Report, self._model.report())

    @functools.cached_property
    def metadata(self) -> dict[str, Any]:
        """The targets, the options, and the inputs and outputs, as an artifact records them."""
        return dict(json.loads(self._model.metadata()))

    def save(self, path: str | os.PathLike[str], *, constants_dir: str | os.PathLike[str] = "") -> None:
        """Writes a NATIVE `.so` or an LLVM_IR `.bc`, with its constants beside it or in `constants_dir`."""
        self._model.save(os.fspath(path), os.fspath(constants_dir))

    def set_param(self, name: str, array: Any) -> None:
        """Copies a new value for a param, which every session sees from its next run."""
        self._model.set_param(name, array)
        if self._origin.is_loaded:
            self._origin.params[name] = copy.deepcopy(array)

    def session(self) -> Session:
        """Shares the code and weights, but not the state."""
        return Session(self._model.new_session(), self._donated)

    def profile(self, feeds: Mapping[str, Any]) -> tuple[KernelProfile, ...]:
        """Times each kernel over a few runs on fresh state, and gives the medians in launch order."""
        return self._model.profile(encoded(self._session.manifest(), as_dict(feeds)))
