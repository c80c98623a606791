"""A model is pickled as the files of its artifact, so that unpickling compiles nothing."""

from __future__ import annotations

import mmap
import tempfile
from collections.abc import Mapping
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
    source: Any = None
    """Of a model that has no one program to save, since its structure depends on its inputs."""
    files: dict[str, mmap.mmap] = field(default_factory=dict)
    """Of one that was loaded: the artifact, then its constants. They stay readable if the names are replaced."""
    params: dict[str, Any] = field(default_factory=dict)
    """Those that have been set since."""

    def reduce(self, model: Model) -> tuple[Any, ...]:
        from ferrule._compiler import compile

        if self.source is not None:
            return compile, (self.source, self.options)
        settings = {name: getattr(self.options, name) for name in OF_THE_MACHINE}
        if self.files:
            return _restore, ([file[:] for file in self.files.values()], list(self.files), settings, self.params)
        names = ["model.bc" if self.options.output_mode == "llvm_ir" else "model.so", self.options.constants_file]
        with tempfile.TemporaryDirectory() as folder:
            model.save(Path(folder, names[0]))
            return _restore, ([Path(folder, name).read_bytes() for name in names], names, settings, {})


def mapped(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _restore(contents: list[bytes], names: list[str], settings: Mapping[str, Any], params: Mapping[str, Any]) -> Model:
    """Pickles name this function, so it keeps its place and its arguments."""
    from ferrule._compiler import load

    with tempfile.TemporaryDirectory() as folder:
        for name, content in zip(names, contents, strict=True):
            path = Path(folder, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        model = load(Path(folder, names[0]), **settings)
    for name, array in params.items():
        model.set_param(name, array)
    return model
