"""A model is pickled as the files of its artifact, so that unpickling compiles nothing."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ferrule._options import OF_THE_MACHINE, CompileOptions

if TYPE_CHECKING:
    from ferrule._model import Model


@dataclass
class Origin:
    """Where a model came from."""

    options: CompileOptions = field(default_factory=CompileOptions)
    is_loaded: bool = False
    params: dict[str, Any] = field(default_factory=dict)
    """Those that have been set since it was loaded."""

    def reduce(self, model: Model, files: Mapping[str, bytes]) -> tuple[Any, ...]:
        """`files` are those that the model was read from, if it has no program to save."""
        if files and not self.is_loaded:
            return _compile, (list(files.values()), list(files), self.options)
        settings = {name: getattr(self.options, name) for name in OF_THE_MACHINE}
        if files:
            return _restore, (list(files.values()), list(files), settings, self.params)
        names = ["model.bc" if self.options.output_mode == "llvm_ir" else "model.so", self.options.constants_file]
        with tempfile.TemporaryDirectory() as folder:
            model.save(Path(folder, names[0]))
            return _restore, ([Path(folder, name).read_bytes() for name in names], names, settings, {})


@contextlib.contextmanager
def _written(contents: list[bytes], names: list[str]) -> Iterator[Path]:
    """Gives the path of the first."""
    with tempfile.TemporaryDirectory() as folder:
        for name, content in zip(names, contents, strict=True):
            path = Path(folder, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        yield Path(folder, names[0])


# Pickles name these two functions, so they keep their place and their arguments.
def _compile(contents: list[bytes], names: list[str], options: CompileOptions) -> Model:
    from ferrule._compiler import compile

    with _written(contents, names) as path:
        return compile(path, options)


def _restore(contents: list[bytes], names: list[str], settings: Mapping[str, Any], params: Mapping[str, Any]) -> Model:
    from ferrule._compiler import load

    with _written(contents, names) as path:
        model = load(path, **settings)
    for name, array in params.items():
        model.set_param(name, array)
    return model
