"""What the benchmark scripts share: the reference engine, the error measure, timing and tables."""

from __future__ import annotations

import argparse
import contextlib
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from models import Feeds, Model

Engine = Callable[[Feeds], NDArray[Any]]
Call = Callable[[], Any]
Clock = Callable[[], float]

# The largest relative L2 difference from ONNX Runtime in f32. bf16 has three bits fewer than f16.
TOLERANCES = {"f32": 1e-4, "f16": 1e-2, "bf16": 8e-2}
# A speed-up below this is a cliff.
CLIFF = 0.67


def onnx_session(source: Path | bytes, threads: int = 0, sizes: dict[str, int] | None = None) -> Any:
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    settings.log_severity_level = 3
    for symbol, size in (sizes or {}).items():
        settings.add_free_dimension_override_by_name(symbol, size)
    return onnxruntime.InferenceSession(source, settings, providers=["CPUExecutionProvider"])


def onnx_runtime(model: Model, path: Path, threads: int = 0, sizes: dict[str, int] | None = None) -> Engine:
    session = onnx_session(path, threads, sizes)
    return lambda feeds: session.run([model.output], feeds)[0]


def open_vino(model: Model, path: Path, threads: int, feeds: Feeds, precision: str) -> Engine:
    # Importing the package would also start its model converter, which reports usage over the network.
    sys.modules.setdefault("openvino.tools.ovc", None)  # type: ignore[arg-type]
    import openvino

    core = openvino.Core()
    network = core.read_model(path)
    network.reshape({name: list(array.shape) for name, array in feeds.items()})
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": precision, "PERFORMANCE_HINT": "LATENCY"}
    request = core.compile_model(network, "CPU", settings).create_infer_request()
    return lambda feeds: request.infer(feeds, share_inputs=True, share_outputs=True)[model.output]


def relative_l2(actual: NDArray[Any], expected: NDArray[Any]) -> float:
    """Infinite where the shapes differ or a value is not finite, so that no comparison passes it."""
    if actual.shape != expected.shape:
        return float("inf")
    reference = expected.astype(np.float64)
    error = float(np.linalg.norm(actual.astype(np.float64) - reference) / np.linalg.norm(reference))
    return error if np.isfinite(error) else float("inf")


def time_calls(
    call: Call, seconds: float, warmup: int = 1, least: int = 3, clock: Clock = time.perf_counter
) -> list[float]:
    """The milliseconds of each call, for about `seconds` and at least `least` calls."""
    for _ in range(warmup):
        call()
    times: list[float] = []
    deadline = clock() + seconds
    while (start := clock()) < deadline or len(times) < least:
        call()
        times.append(1e3 * (clock() - start))
    return times


def settle() -> None:
    """Waits until this process is idle: an engine's threads spin after its last run, and would slow the next engine."""
    pause, most_pauses = 0.012, 20  # Longer than the tick at which the system counts other threads' time.
    for _ in range(most_pauses):
        start = time.process_time()
        time.sleep(pause)
        if time.process_time() - start < pause / 10:
            return


def add_timing_arguments(parser: argparse.ArgumentParser, *, seconds: float, rounds: int) -> None:
    parser.add_argument("--threads", type=int, default=2, help="for every engine")
    parser.add_argument("--seconds", type=float, default=seconds, help="for each engine and case")
    parser.add_argument("--rounds", type=int, default=rounds, help="turns that each engine gets")
    parser.add_argument("--cpu-time", action="store_true", help="count CPU time, for one thread on a busy machine")


def clock_for(arguments: argparse.Namespace) -> Clock:
    return time.process_time if arguments.cpu_time else time.perf_counter


def take_turns(
    calls: Mapping[str, Call], rounds: int, seconds: float, *, clock: Clock = time.perf_counter, settles: bool = True
) -> dict[str, float]:
    """Each engine's median time. Turns spread the machine's changes of speed over all of them."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            if settles:
                settle()
            times[name] += time_calls(call, seconds / rounds, least=1, clock=clock)
    return {name: statistics.median(samples) for name, samples in times.items()}


def speed_up(times: dict[str, float]) -> float:
    return min(time for name, time in times.items() if name != "Ferrule") / times["Ferrule"]


class Scores:
    """The speed-ups and the failures of a sweep."""

    def __init__(self) -> None:
        self._speed_ups: dict[str, float] = {}
        self._failed: list[str] = []

    @contextlib.contextmanager
    def attempt(self, label: str) -> Iterator[None]:
        """One case's failure must not cost the results of the others."""
        try:
            yield
        except Exception as error:
            self._failed.append(label)
            print(f"FAILED {label}: {type(error).__name__}: {error}", flush=True)

    def add(self, label: str, times: dict[str, float]) -> str:
        """Gives the speed-up as a table shows it."""
        if len(times) == 1:
            return "no peer"
        self._speed_ups[label] = speed_up(times)
        return f"{self._speed_ups[label]:#.3g}x"

    def finish(self) -> None:
        """Prints the summary, and exits with an error if a case failed."""
        if self._speed_ups:
            mean = statistics.geometric_mean(self._speed_ups.values())
            cliffs = sorted((ratio, label) for label, ratio in self._speed_ups.items() if ratio < CLIFF)
            print(f"\nGeometric mean of {len(self._speed_ups)}: {mean:.2f}x, with {len(cliffs)} below {CLIFF}x")
            for ratio, label in cliffs:
                print(f"{ratio:#10.2g}x  {label}")
        if self._failed:
            sys.exit(f"{len(self._failed)} failed: {'; '.join(self._failed)}")


class Table:
    """A Markdown table that is printed row by row, so that a run cut short still shows its results."""

    LEAST_WIDTH = 8

    def __init__(self, *headings: str, first_width: int = 20) -> None:
        self._widths = [first_width, *(max(len(heading), self.LEAST_WIDTH) for heading in headings[1:])]
        self.row(*headings)
        self.row("-" * first_width, *("-" * (width - 1) + ":" for width in self._widths[1:]))

    def row(self, label: str, *cells: object) -> None:
        padded = (str(cell).rjust(width) for cell, width in zip(cells, self._widths[1:], strict=True))
        print("|", " | ".join((label.ljust(self._widths[0]), *padded)), "|", flush=True)
