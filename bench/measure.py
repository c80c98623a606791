"""What the benchmark scripts share: the reference engine, the error measure, timing and tables."""

from __future__ import annotations

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from models import Feeds, Model

Engine = Callable[[Feeds], NDArray[Any]]

# The largest relative L2 difference from ONNX Runtime in f32. bf16 has three bits fewer than f16.
TOLERANCES = {"f32": 1e-4, "f16": 1e-2, "bf16": 8e-2}


def onnx_runtime(model: Model, path: Path, threads: int = 0, sizes: dict[str, int] | None = None) -> Engine:
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    settings.log_severity_level = 3
    for symbol, size in (sizes or {}).items():
        settings.add_free_dimension_override_by_name(symbol, size)
    session = onnxruntime.InferenceSession(path, settings, providers=["CPUExecutionProvider"])
    return lambda feeds: session.run([model.output], feeds)[0]


def relative_l2(actual: NDArray[Any], expected: NDArray[Any]) -> float:
    """Infinite where the shapes differ or a value is not finite, so that no comparison passes it."""
    if actual.shape != expected.shape:
        return float("inf")
    reference = expected.astype(np.float64)
    error = float(np.linalg.norm(actual.astype(np.float64) - reference) / np.linalg.norm(reference))
    return error if np.isfinite(error) else float("inf")


def time_calls(call: Callable[[], object], seconds: float, warmup: int = 1, least: int = 3) -> list[float]:
    """The milliseconds of each call, for about `seconds` and at least `least` calls."""
    for _ in range(warmup):
        call()
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while (start := time.perf_counter()) < deadline or len(times) < least:
        call()
        times.append(1e3 * (time.perf_counter() - start))
    return times


def speed_up(times: dict[str, float]) -> float:
    return min(time for name, time in times.items() if name != "Ferrule") / times["Ferrule"]


class Table:
    """A Markdown table that is printed row by row, so that a run cut short still shows its results."""

    FIRST_WIDTH = 20
    LEAST_WIDTH = 8

    def __init__(self, *headings: str) -> None:
        self._widths = [self.FIRST_WIDTH, *(max(len(heading), self.LEAST_WIDTH) for heading in headings[1:])]
        self.row(*headings)
        self.row("-" * self.FIRST_WIDTH, *("-" * (width - 1) + ":" for width in self._widths[1:]))

    def row(self, label: str, *cells: object) -> None:
        padded = (str(cell).rjust(width) for cell, width in zip(cells, self._widths[1:], strict=True))
        print("|", " | ".join((label.ljust(self.FIRST_WIDTH), *padded)), "|", flush=True)
