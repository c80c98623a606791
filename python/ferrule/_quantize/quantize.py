"""The entry point. It imports the package `onnx` only when it is called."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ferrule._compiler import Source, _is_from_a_framework, _native_source
from ferrule._errors import InputError, ModelError, OptionError
from ferrule._extras import needing_extra
from ferrule._options import CompileOptions, resolve
from ferrule._quantize.result import Quantization


def _listed_feeds(data: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
    if isinstance(data, Mapping | str | np.ndarray) or not isinstance(data, Iterable):
        raise InputError(f"data must be a list of feeds, such as [{{'x': array}}], not {type(data).__name__}")
    listed = []
    for feeds in data:
        if not isinstance(feeds, Mapping):
            raise InputError(
                f"item {len(listed)} of data must map input names to arrays, not be {type(feeds).__name__}"
            )
        # A generator may fill the same array again.
        listed.append({name: np.asarray(value).copy() for name, value in feeds.items()})
    if not listed:
        raise InputError("data is empty. Calibration needs inputs like those that the model will see")
    return listed


def _check_output(output: Path, source: str | bytes) -> None:
    if output.is_dir() or not output.parent.is_dir():
        raise OptionError(f"cannot write {output}: it must be a file in a folder that exists")
    if isinstance(source, str) and output.exists() and Path(source).exists() and output.samefile(source):
        raise OptionError(f"output would overwrite the float model, {source}")


def quantize(
    source: Source,
    data: Iterable[Mapping[str, Any]],
    output: str | os.PathLike[str] | None = None,
    *,
    max_error: float = 0.05,
    reduce_range: bool = False,
    options: CompileOptions | None = None,
    **fields: object,
) -> Quantization:
    """Quantizes an ONNX model's products, convolutions and embedding tables to int8, and writes it in QDQ form.

    `data` gives feeds like those that the model will see. The most sensitive nodes stay in float, until the error on
    that data is at most `max_error`. `reduce_range` keeps weights to 7 bits, for runtimes whose sums saturate on
    processors without VNNI. Other keywords are compile options for the runs that calibrate and measure.
    """
    if not isinstance(max_error, int | float | np.floating) or not max_error >= 0:
        raise OptionError(f"max_error must be a number of at least 0, not {max_error!r}")
    if _is_from_a_framework(source) or not isinstance(file := _native_source(source), str | bytes):
        raise ModelError("quantize takes an ONNX model. Export this one to ONNX first")
    if output is not None:
        _check_output(Path(output), file)
    with needing_extra("onnx"):
        from ferrule._quantize.search import quantize_model

    result = quantize_model(file, _listed_feeds(data), max_error, reduce_range, resolve(options, fields))
    if output is not None:
        with tempfile.TemporaryDirectory(dir=Path(output).parent) as folder:
            (draft := Path(folder, "draft")).write_bytes(result.model)
            draft.replace(output)
    return result
