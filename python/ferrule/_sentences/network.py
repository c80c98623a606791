"""The compiled network of a text model, with its tokenizer: from an ONNX file, or else from PyTorch's weights."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import posixpath
import shutil
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ferrule import _native
from ferrule._compiler import compile, load
from ferrule._errors import Error, ModelError
from ferrule._model import Model
from ferrule._options import CompileOptions, artifact_name
from ferrule._sentences.recipe import Recipe

_TOKENIZER_ENDINGS = (".json", ".txt", ".model")
# KernelCache::clear knows this ending too.
_KEPT_ENDING = ".network1"


@dataclass(frozen=True)
class Network:
    model: Model
    tokenizer: str
    """As the text of a tokenizer.json."""


def _own_files(recipe: Recipe, start: str, endings: str | tuple[str, ...]) -> list[str]:
    start = recipe.in_folder(start)
    beside = (path for path in recipe.files.paths if posixpath.dirname(path) == recipe.folder)
    return [path for path in beside if path.startswith(start) and path.endswith(endings)]


def _exporter(recipe: Recipe, lacking: str) -> Any:
    try:
        from ferrule._sentences import export
    except ImportError as error:
        raise Error(
            f"{recipe.files.name} has no {lacking}, so reading it needs {error.name}: pip install torch transformers"
        ) from error
    return export


def _from_onnx(path: str | os.PathLike[str], recipe: Recipe, options: CompileOptions) -> Network:
    if (definition := recipe.in_folder("tokenizer.json")) in recipe.files.paths:
        tokenizer = recipe.files.path(definition).read_text("utf-8")
    else:
        folder = recipe.local_folder(_own_files(recipe, "", _TOKENIZER_ENDINGS))
        tokenizer = _exporter(recipe, "tokenizer.json").load_tokenizer(folder, recipe).backend_tokenizer.to_str()
    return Network(compile(path, options), tokenizer)


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]


def _place_in_cache(recipe: Recipe, sources: list[Path], options: CompileOptions) -> Path:
    """The name's first half says which model it is, and the second which version of its files and of Ferrule."""
    name = recipe.files.name
    settings = {key: value for key, value in options.to_dict().items() if key != "threads"}
    identity = _digest(str(Path(name).resolve()) if Path(name).is_dir() else name, recipe.task, settings)
    files = [path.resolve() for path in (*sources, Path(_native.__file__))]
    version = _digest([(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in files])
    return Path(options.cache_dir, f"{identity}-{version}{_KEPT_ENDING}")


def _keep(network: Network, place: Path) -> None:
    """Other processes may look at any moment, so the folder appears whole. It takes the place of earlier versions."""
    place.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(suffix=_KEPT_ENDING, dir=place.parent) as folder:
        (draft := Path(folder, "draft")).mkdir()
        network.model.save(draft / artifact_name(network.model._origin.options))
        (draft / "tokenizer.json").write_text(network.tokenizer, "utf-8")
        for earlier in place.parent.glob(f"{place.name.partition('-')[0]}-*{_KEPT_ENDING}"):
            shutil.rmtree(earlier, ignore_errors=True)
        draft.rename(place)


def _from_weights(weights: list[str], recipe: Recipe, options: CompileOptions) -> Network:
    paths = weights + _own_files(recipe, "", _TOKENIZER_ENDINGS)
    folder = recipe.local_folder(paths)
    place = _place_in_cache(recipe, [folder / posixpath.basename(path) for path in paths], options)
    if options.cache_dir:
        # One that is missing, damaged or made for another processor is compiled again.
        with contextlib.suppress(Error, OSError):
            return Network(load(place / artifact_name(options), options), (place / "tokenizer.json").read_text("utf-8"))
    exporter = _exporter(recipe, "ONNX file")
    tokenizer = exporter.load_tokenizer(folder, recipe)
    model = compile(exporter.export_network(folder, recipe, tokenizer), options)
    network = Network(model, tokenizer.backend_tokenizer.to_str())
    try:
        if options.cache_dir:
            _keep(network, place)
    except (Error, OSError) as error:
        warnings.warn(
            f"{recipe.files.name} could not be kept in the cache, so it may be compiled again: {error}", stacklevel=2
        )
    return network


def load_network(recipe: Recipe, onnx: str | os.PathLike[str] | None, options: CompileOptions) -> Network:
    files = recipe.files
    if onnx is not None:
        return _from_onnx(onnx, recipe, options)
    weights = _own_files(recipe, "model", ".safetensors") or _own_files(recipe, "pytorch_model", ".bin")
    # Beside weights, an ONNX file of another name is a variant, such as a quantized one.
    if files.main_onnx_file() or (files.onnx_files() and not weights):
        return _from_onnx(files.onnx_path(), recipe, options)
    if not weights:
        raise ModelError(f"{files.name} has no ONNX file, no model.safetensors and no pytorch_model.bin")
    return _from_weights(weights, recipe, options)
