"""Times single workloads beside PyTorch eager and, on the CPU, ONNX Runtime, taking turns. Checks the outputs first.

On a GPU, inputs and outputs stay there, and a call includes the wait for it.
"""

from __future__ import annotations

import argparse
import functools
import os
import re
import sys
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

import ferrule
import workloads_arrays
import workloads_layers
from gpu import profile_text, set_up_pytorch, waiting
from measure import (
    TOLERANCES,
    Call,
    Scores,
    Table,
    add_timing_arguments,
    clock_for,
    onnx_session,
    relative_l2,
    take_turns,
)
from models import Feeds
from workload import Workload, as_tuple

ENGINES = ("Ferrule", "ONNX Runtime", "PyTorch")
# Integers must be equal.
TOLERANCE_BY_TYPE = {"float32": TOLERANCES["f32"], "float64": 1e-12}


@dataclass(frozen=True)
class Compiled:
    arrays: Feeds
    source: bytes
    model: ferrule.Model


def compile_workload(workload: Workload, arguments: argparse.Namespace) -> Compiled:
    arrays = workload.draw()
    source = workload.to_onnx(arrays)
    return Compiled(arrays, source, ferrule.compile(source, device=arguments.device, threads=arguments.threads))


def on_host(array: Any) -> NDArray[Any]:
    return array if isinstance(array, np.ndarray) else np.asarray(torch.from_dlpack(array).cpu().numpy())


def check(engine: str, actual: Sequence[Any], expected: Sequence[Any]) -> float:
    """Gives the largest error."""
    errors = []
    for ours, theirs in zip(map(on_host, actual), map(on_host, expected), strict=True):
        errors.append(relative_l2(ours, theirs))
        if ours.dtype != theirs.dtype or errors[-1] > TOLERANCE_BY_TYPE.get(theirs.dtype.name, 0):
            raise ValueError(
                f"{engine} is wrong by {errors[-1]:.1e}: {ours.dtype}{ours.shape} for {theirs.dtype}{theirs.shape}"
            )
    return max(errors)


def compare(workload: Workload, compiled: Compiled, arguments: argparse.Namespace) -> tuple[float, dict[str, float]]:
    """Our error, and each engine's milliseconds."""
    is_cpu = arguments.device == "cpu"
    tensors = {name: torch.from_numpy(array).to(arguments.device) for name, array in compiled.arrays.items()}
    host_feeds = workload.inputs_among(compiled.arrays)
    calls: dict[str, Call] = {
        "Ferrule": functools.partial(compiled.model.run, host_feeds if is_cpu else workload.inputs_among(tensors)),
        "PyTorch": functools.partial(workload.eager, *workload.prepare(*tensors.values())),
    }
    try:
        expected = as_tuple(calls["PyTorch"]())
    except ModuleNotFoundError as missing:
        print(f"{workload.name}: PyTorch is left out: {missing}", file=sys.stderr)
        del calls["PyTorch"]
        expected = onnx_session(compiled.source).run(None, host_feeds)
    error = check("Ferrule", list(calls["Ferrule"]().values()), expected)
    if is_cpu:
        session = onnx_session(compiled.source, arguments.threads)
        calls["ONNX Runtime"] = functools.partial(session.run, None, host_feeds)
        check("ONNX Runtime", calls["ONNX Runtime"](), expected)
    timed = {name: call if is_cpu else waiting(call) for name, call in calls.items()}
    settles = is_cpu and arguments.threads > 1
    return error, take_turns(timed, arguments.rounds, arguments.seconds, clock=clock_for(arguments), settles=settles)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression to find in a name or a family")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="for every engine")
    parser.add_argument("--batch", type=int, default=1, help="multiplies every workload's batch")
    parser.add_argument("--profile", action="store_true", help="print the time of each of our kernels")
    add_timing_arguments(parser, seconds=0.05, rounds=3)
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    workloads = [
        workload
        for family in (*workloads_layers.FAMILIES, *workloads_arrays.FAMILIES)
        for workload in family(arguments.batch)
        if any(re.search(arguments.pattern, text, re.IGNORECASE) for text in (workload.name, family.__name__))
    ]
    if not workloads:
        sys.exit(f"error: no workload matches {arguments.pattern}")
    torch.set_num_threads(arguments.threads)
    torch.set_grad_enabled(False)
    if arguments.device == "cuda":
        set_up_pytorch()

    # All compiling ends before anything is timed.
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        jobs: list[Future[Compiled]] = [pool.submit(compile_workload, each, arguments) for each in workloads]

    print(f"Median ms of {len(workloads)} workloads on {arguments.device}. Errors are relative L2.\n")
    table = Table("workload", "error", *ENGINES, "speed-up", first_width=max(len(each.name) for each in workloads))
    scores = Scores()
    for workload in workloads:
        with scores.attempt(workload.name):
            compiled = jobs.pop(0).result()
            error, times = compare(workload, compiled, arguments)
            cells = (f"{times[name]:.4f}" if name in times else "" for name in ENGINES)
            table.row(workload.name, f"{error:.0e}", *cells, scores.add(workload.name, times))
            if arguments.profile:
                profile = compiled.model.profile(workload.inputs_among(compiled.arrays))
                print(profile_text(workload.name, profile).lstrip(), end="\n\n", flush=True)
    scores.finish()


if __name__ == "__main__":
    main()
