"""Measures a cold compile, weight packing included, and what repeated runs allocate, in a fresh process."""

from __future__ import annotations

import argparse
import multiprocessing
import subprocess
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from ctypes import CDLL, c_size_t
from dataclasses import dataclass
from os import environ, getpid
from pathlib import Path

import ferrule
from measure import Table
from models import Model, add_selection_arguments, selected_files

RUNS = 10
SAMPLING_SECONDS = 0.002


@dataclass(frozen=True)
class Cost:
    compile_seconds: float
    first_run_seconds: float
    weight_bytes: int
    output_bytes: int
    allocated_bytes: int  # In each later run.
    allocations: float


def build_counter(folder: Path) -> Path:
    library = folder / "count_allocations.so"
    source = Path(__file__).with_name("count_allocations.c")
    subprocess.run(["clang-19", "-O2", "-shared", "-fPIC", source, "-o", library], check=True)
    return library


def measure(model: Model, path: Path, threads: int) -> Cost:
    feeds = model.feeds()
    start = time.perf_counter()
    compiled = ferrule.compile(path, threads=threads, cache_dir="")
    ready = time.perf_counter()
    output_bytes = sum(array.nbytes for array in compiled.run(feeds).values())
    finished = time.perf_counter()

    process = CDLL(None)
    counters = [c_size_t.in_dll(process, name) for name in ("allocated_bytes", "allocation_count")]
    before = [counter.value for counter in counters]
    for _ in range(RUNS):
        compiled.run(feeds)
    allocated, count = (counter.value - earlier for counter, earlier in zip(counters, before, strict=True))
    return Cost(
        ready - start, finished - ready, compiled.report.weight_bytes, output_bytes, allocated // RUNS, count / RUNS
    )


def private_bytes(process: int) -> int:
    """Resident memory, less the pages of mapped files, which the system can drop at will."""
    lines = Path(f"/proc/{process}/status").read_text().splitlines()
    return sum(1024 * int(line.split()[1]) for line in lines if line.startswith(("RssAnon", "RssShmem")))


def measure_with_peak(model: Model, path: Path, threads: int) -> tuple[Cost, int]:
    """Linux keeps no high-water mark of private memory, so it is sampled from outside. Python's own is included."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        worker = pool.submit(getpid).result()
        cost = pool.submit(measure, model, path, threads)
        peak = 0
        while not cost.done():
            peak = max(peak, private_bytes(worker))
            time.sleep(SAMPLING_SECONDS)
        return cost.result(), peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_selection_arguments(parser, origins=["dynamo"])
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    files = list(selected_files(arguments))

    table = Table(
        "model", "compile s", "first run s", "file MB", "weights MB", "peak MB", "output B", "B per run", "allocations"
    )
    with tempfile.TemporaryDirectory() as folder:
        environ["LD_PRELOAD"] = str(build_counter(Path(folder)))
        for model, path in files:
            cost, peak = measure_with_peak(model, path, arguments.threads)
            file_bytes = sum(file.stat().st_size for file in path.parent.glob(f"{path.name}*"))
            table.row(
                path.stem,
                *(f"{seconds:.2f}" for seconds in (cost.compile_seconds, cost.first_run_seconds)),
                *(f"{size / 1e6:.0f}" for size in (file_bytes, cost.weight_bytes, peak)),
                cost.output_bytes,
                cost.allocated_bytes,
                f"{cost.allocations:g}",
            )


if __name__ == "__main__":
    main()
