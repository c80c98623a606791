"""A model is pickled as the files of its artifact, so that unpickling compiles nothing.

Unpickling needs the compiler, which lies above `Model`. So the reducer is registered from here, and is not a method.
"""

from __future__ import annotations

import contextlib
import copyreg
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ferrule._compiler import compile, load
from ferrule._model import Model
from ferrule._options import OF_THE_MACHINE, CompileOptions, artifact_name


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
    with _written(contents, names) as path:
        return compile(path, options)


def _restore(contents: list[bytes], names: list[str], settings: Mapping[str, Any], params: Mapping[str, Any]) -> Model:
    with _written(contents, names) as path:
        model = load(path, **settings)
    for name, array in params.items():
        model.set_param(name, array)
    return model


def _reduce(model: Model) -> tuple[Any, ...]:
    origin = model._origin
    files = model._model.source_files()  # Those that the model was read from, if it has no program to save.
    if files and not origin.is_loaded:
        return _compile, (list(files.values()), list(files), origin.options)
    settings = {name: getattr(origin.options, name) for name in OF_THE_MACHINE}
    if files:
        return _restore, (list(files.values()), list(files), settings, origin.params)
    names = [artifact_name(origin.options), origin.options.constants_file]
    with tempfile.TemporaryDirectory() as folder:
        model.save(Path(folder, names[0]))
        return _restore, ([Path(folder, name).read_bytes() for name in names], names, settings, {})


copyreg.pickle(Model, _reduce)
