"""Compiled models and their sessions."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from typing import Any

from ferrule import _native
from ferrule._errors import InputError
from ferrule._records import KernelProfile, Manifest, Report


def as_dict(feeds: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(feeds, Mapping):
        raise InputError(f"the inputs must be a mapping from names to arrays, not {type(feeds).__name__}")
    return dict(feeds)


class Session:
    """A model with its own copy of the declared state, which starts as zeros. Runs that share state take turns."""

    def __init__(self, session: _native.Session) -> None:
        self._session = session

    @functools.cached_property
    def manifest(self) -> Manifest:
        return self._session.manifest()

    def run(
        self, feeds: Mapping[str, Any], outputs: Iterable[str] | None = None, *, stream: int | None = None
    ) -> dict[str, Any]:
        """Runs the model without the GIL, and returns its outputs by name: all of them in order, or `outputs`.

        Inputs are NumPy arrays or anything with DLPack, of any strides. Outputs are NumPy arrays, or `CudaArray`s if
        any input is on the GPU. The work is then queued on `stream`, a `CUstream` as an integer, which by default is
        the current stream of PyTorch or CuPy for their arrays.
        """
        if type(feeds) is not dict:
            feeds = as_dict(feeds)
        if outputs is None:
            return self._session.run(feeds, stream)
        wanted = self._checked_outputs(outputs)  # Before the run, which may change the state.
        results = self._session.run(feeds, stream)
        return {name: results[name] for name in wanted}

    def __call__(self, /, *inputs: Any, **feeds: Any) -> dict[str, Any]:
        """Like `run`, with the inputs in the manifest's order, by name, or both."""
        names = self._input_names
        if len(inputs) > len(names):
            raise InputError(f"{len(inputs)} inputs were given, but the model takes {len(names)}: {', '.join(names)}")
        for name, array in zip(names, inputs, strict=False):
            if name in feeds:
                raise InputError(f"input '{name}' was given both by position and by name")
            feeds[name] = array
        return self._session.run(feeds, None)

    def reset(self) -> None:
        """Zeroes the state."""
        self._session.reset()

    @functools.cached_property
    def _input_names(self) -> list[str]:
        return [info.name for info in self.manifest.inputs]

    def _checked_outputs(self, outputs: Iterable[str]) -> list[str]:
        wanted = [outputs] if isinstance(outputs, str) else list(outputs)
        known = [info.name for info in self.manifest.outputs]
        for name in wanted:
            if name not in known:
                raise InputError(f"the model has no output {name!r}. Its outputs are: {', '.join(known)}")
        return wanted


class Model(Session):
    """Compiled code for every input size, with a default session. Several threads may run it at once."""

    def __init__(self, model: _native.Model) -> None:
        super().__init__(model.default_session())
        self._model = model

    @functools.cached_property
    def report(self) -> Report:
        return self._model.report()

    def session(self) -> Session:
        """Shares the code and weights, but not the state."""
        return Session(self._model.new_session())

    def profile(self, feeds: Mapping[str, Any]) -> tuple[KernelProfile, ...]:
        """Times each kernel over a few runs on fresh state, and gives the medians in launch order."""
        return self._model.profile(as_dict(feeds))
