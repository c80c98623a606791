"""Times whole models that no kernel was tuned for, taking turns with the peers. Checks the outputs first.

On the CPU: f32, beside ONNX Runtime and OpenVINO, with equal bits at one thread and at several.
On a GPU: f16, beside torch.compile with freezing in a CUDA graph. Every engine gets fixed sizes.
"""

from __future__ import annotations

import argparse
import functools
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch

import ferrule
from export import write_onnx
from gpu import capture_pytorch, on_gpu, profile_text, set_up_pytorch, waiting
from measure import (
    TOLERANCES,
    Engine,
    Scores,
    Table,
    add_timing_arguments,
    clock_for,
    onnx_runtime,
    open_vino,
    relative_l2,
    take_turns,
)
from models import DIRECTORY, EXPORTERS, Feeds, Model
from untuned_models import UNTUNED, Untuned

OUTPUT = "y"
COLUMNS = {"cpu": ("Ferrule", "ONNX Runtime", "OpenVINO"), "cuda": ("Ferrule", "PyTorch")}


class Case:
    def __init__(self, name: str, arguments: argparse.Namespace) -> None:
        self.name, self.arguments = name, arguments
        self.size = self.model.cpu_size if arguments.device == "cpu" else self.model.gpu_size
        self.path: Path = DIRECTORY / "untuned" / f"{name}-{self.size}.{arguments.origin}.onnx"
        self.compiles_peer = arguments.device == "cuda" and arguments.peer == "compile" and not self.model.is_recurrent

    @property
    def model(self) -> Untuned:
        """Looked up by name, since its functions cannot be sent to another process."""
        return UNTUNED[self.name]

    def prepare(self, threads: int) -> None:
        """In a process of its own: exports the model, and fills torch.compile's cache."""
        torch.set_num_threads(threads)
        module, feeds = self.model.build(), self.model.feeds(self.size)
        if not self.path.exists():
            print(f"exporting {self.path.name}", file=sys.stderr)
            self.path.parent.mkdir(parents=True, exist_ok=True)
            inputs = {name: torch.from_numpy(array) for name, array in feeds.items()}
            write_onnx(module, inputs, OUTPUT, self.arguments.origin, self.path)
        if self.compiles_peer:
            set_up_pytorch()
            capture_pytorch(module, feeds, "f16", self.peer)

    def peer(self, module: torch.nn.Module) -> torch.nn.Module:
        if self.compiles_peer:
            torch.compiler.reset()
            # Times that were taken while other processes used the GPU must not choose the peer's kernels.
            module.compile(dynamic=False, options={"freezing": True, "autotune_local_cache": False})
        return module

    def on_cpu(self, feeds: Feeds) -> tuple[ferrule.Model, float, dict[str, float]]:
        """This and the next give our model, its error, and each engine's milliseconds."""
        threads, signature = self.arguments.threads, Model(self.name, tuple(feeds), OUTPUT)
        compiled = ferrule.compile(self.path, threads=threads, cache_dir="")
        engines: dict[str, Engine] = {"Ferrule": lambda feeds: compiled.run(feeds)[OUTPUT]}
        engines["ONNX Runtime"] = onnx_runtime(signature, self.path, threads)
        if not self.arguments.no_openvino:
            engines["OpenVINO"] = open_vino(signature, self.path, threads, feeds, "f32")
        ours, *theirs = (engine(feeds) for engine in engines.values())
        if (error := relative_l2(ours, theirs[0])) > TOLERANCES["f32"]:
            raise ValueError(f"the outputs differ from ONNX Runtime's by {error:.1e}")
        other_threads = 1 if threads > 1 else 2
        if ferrule.compile(self.path, threads=other_threads).run(feeds)[OUTPUT].tobytes() != ours.tobytes():
            raise ValueError(f"the bits differ between {threads} and {other_threads} threads")
        calls = {name: functools.partial(engine, feeds) for name, engine in engines.items()}
        clock = clock_for(self.arguments)
        return compiled, error, take_turns(calls, self.arguments.rounds, self.arguments.seconds, clock=clock)

    def on_gpu(self, feeds: Feeds) -> tuple[ferrule.Model, float, dict[str, float]]:
        module, resident = self.model.build().cuda(), on_gpu(feeds)
        expected = module(*resident.values()).cpu().numpy()
        compiled = ferrule.compile(self.path, device="cuda", precision="f16")
        error = relative_l2(compiled.run(feeds)[OUTPUT], expected)
        replay = capture_pytorch(module, feeds, "f16", self.peer)
        peer_error = relative_l2(replay().float().cpu().numpy(), expected)
        # Random weights can magnify rounding, in any engine.
        if error > max(TOLERANCES["f16"], 2 * peer_error if np.isfinite(peer_error) else 0):
            raise ValueError(f"the outputs differ from f32 by {error:.1e}, and PyTorch's by {peer_error:.1e}")
        calls = {"Ferrule": waiting(lambda: compiled.run(resident)), "PyTorch": waiting(replay)}
        return compiled, error, take_turns(calls, self.arguments.rounds, self.arguments.seconds, settles=False)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(UNTUNED), help="to run")
    parser.add_argument("--device", choices=COLUMNS, default="cpu", help="for every engine")
    parser.add_argument("--origin", choices=EXPORTERS, default="script", help="of the ONNX files")
    parser.add_argument("--peer", choices=("compile", "eager"), default="compile", help="on a GPU. Eager starts sooner")
    parser.add_argument("--no-openvino", action="store_true", help="where it is not installed")
    parser.add_argument("--profile", action="store_true", help="print the time of each of our kernels")
    add_timing_arguments(parser, seconds=1, rounds=3)
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.models if name not in UNTUNED]:
        parser.error(f"unknown model {', '.join(unknown)}. Choose among {', '.join(UNTUNED)}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    is_cpu = arguments.device == "cpu"
    torch.set_grad_enabled(False)
    if not is_cpu:
        set_up_pytorch()
    cases = [Case(name, arguments) for name in arguments.models]

    # All of these end before anything is timed.
    unprepared = [case for case in cases if case.compiles_peer or not case.path.exists()]
    cores = len(os.sched_getaffinity(0))
    workers = max(min(cores // 2, len(unprepared)), 1)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        jobs = {case.name: pool.submit(case.prepare, cores // workers) for case in unprepared}

    print(f"Median ms on {arguments.device}. Errors are relative L2 against f32.\n")
    columns = COLUMNS[arguments.device]
    table, scores = Table("model", "error", "compile s", *columns, "speed-up"), Scores()
    for case in cases:
        with scores.attempt(case.name):
            if case.name in jobs:
                jobs[case.name].result()
            feeds = case.model.feeds(case.size)
            compiled, error, times = (case.on_cpu if is_cpu else case.on_gpu)(feeds)
            cells = (f"{times[name]:.2f}" if name in times else "" for name in columns)
            seconds = compiled.report.compile_seconds
            table.row(case.name, f"{error:.1e}", f"{seconds:.2f}", *cells, scores.add(case.name, times))
            if arguments.profile:
                print(profile_text(case.name, compiled.profile(feeds)).lstrip(), end="\n\n", flush=True)
    scores.finish()


if __name__ == "__main__":
    main()
