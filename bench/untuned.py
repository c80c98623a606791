"""Times whole models that no kernel was tuned for, taking turns with the peers. Checks the outputs first.

On the CPU: f32, beside ONNX Runtime and OpenVINO, with equal bits at one thread and at several.
On a GPU: f16, beside torch.compile with freezing in a CUDA graph. Each model has a process, so that they compile side
by side. Every engine gets fixed sizes.
"""

from __future__ import annotations

import argparse
import functools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

import ferrule
from export import write_onnx
from gpu import as_peer, on_gpu, profile_text, set_up_pytorch, waiting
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
from models import DIRECTORY, EXPORTERS, Model
from untuned_models import UNTUNED

OUTPUT = "y"
COLUMNS = {"cpu": ("Ferrule", "ONNX Runtime", "OpenVINO"), "cuda": ("Ferrule", "PyTorch")}


@dataclass(frozen=True)
class Result:
    error: float
    compile_seconds: float
    milliseconds: dict[str, float]
    profile: str


class Case:
    def __init__(self, name: str, arguments: argparse.Namespace) -> None:
        self.name, self.arguments, self.model = name, arguments, UNTUNED[name]
        size = self.model.cpu_size if arguments.device == "cpu" else self.model.gpu_size
        self.feeds = self.model.feeds(size)
        self.path: Path = DIRECTORY / "untuned" / f"{name}-{size}.{arguments.origin}.onnx"
        if not self.path.exists():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            inputs = {name: torch.from_numpy(array) for name, array in self.feeds.items()}
            write_onnx(self.model.build(), inputs, OUTPUT, arguments.origin, self.path)

    def result(self, compiled: ferrule.Model, error: float, times: dict[str, float]) -> Result:
        profile = profile_text(self.name, compiled.profile(self.feeds)).lstrip() if self.arguments.profile else ""
        return Result(error, compiled.report.compile_seconds, times, profile)


class CpuCase(Case):
    def measure(self) -> Result:
        feeds = self.feeds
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
        times = take_turns(calls, self.arguments.rounds, self.arguments.seconds, clock=clock)
        return self.result(compiled, error, times)


class GpuCase(Case):
    def __init__(self, name: str, arguments: argparse.Namespace) -> None:
        super().__init__(name, arguments)
        set_up_pytorch()
        self.compiled = ferrule.compile(self.path, device="cuda", precision="f16")
        module = self.model.build().cuda()
        with torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False):
            self.expected = module(*on_gpu(self.feeds).values()).cpu().numpy()
            self.peer = as_peer(module, self.feeds, "f16")
            if arguments.peer == "compile" and not self.model.is_recurrent:
                self.peer.module.compile(dynamic=False, options={"freezing": True})
            if arguments.peer != "none":
                self.peer.module(*self.peer.inputs)

    def measure(self) -> Result:
        resident = on_gpu(self.feeds)
        error, peer_error = relative_l2(self.compiled.run(self.feeds)[OUTPUT], self.expected), 0.0
        calls = {"Ferrule": waiting(lambda: self.compiled.run(resident))}
        if self.arguments.peer != "none":
            # cuDNN keeps its choices for each thread. A new one times them, now that nothing else uses the GPU.
            with ThreadPoolExecutor(1) as fresh:
                replay = fresh.submit(self.peer.capture).result()
            peer_error = relative_l2(replay().float().cpu().numpy(), self.expected)
            calls["PyTorch"] = waiting(replay)
        # Random weights can magnify rounding, in any engine.
        if error > max(TOLERANCES["f16"], 2 * peer_error if np.isfinite(peer_error) else 0):
            raise ValueError(f"the outputs differ from f32 by {error:.1e}, and PyTorch's by {peer_error:.1e}")
        times = take_turns(calls, self.arguments.rounds, self.arguments.seconds, settles=False)
        return self.result(self.compiled, error, times)


# Those that this process has prepared.
CASES: dict[str, CpuCase | GpuCase] = {}


def prepare(name: str, arguments: argparse.Namespace) -> None:
    torch.set_grad_enabled(False)
    torch.set_num_threads(arguments.threads)
    CASES[name] = (CpuCase if arguments.device == "cpu" else GpuCase)(name, arguments)


def measure(name: str) -> Result:
    return CASES.pop(name).measure()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(UNTUNED), help="to run")
    parser.add_argument("--device", choices=COLUMNS, default="cpu", help="for every engine")
    parser.add_argument("--origin", choices=EXPORTERS, default="script", help="of the ONNX files")
    parser.add_argument("--peer", choices=("compile", "eager", "none"), default="compile", help="on a GPU")
    parser.add_argument("--no-openvino", action="store_true", help="where it is not installed")
    parser.add_argument("--profile", action="store_true", help="print the time of each of our kernels")
    add_timing_arguments(parser, seconds=1, rounds=3)
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.models if name not in UNTUNED]:
        parser.error(f"unknown model {', '.join(unknown)}. Choose among {', '.join(UNTUNED)}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    print(f"Median ms on {arguments.device}. Errors are relative L2 against f32.\n")
    columns = COLUMNS[arguments.device]
    table, scores = Table("model", "error", "compile s", *columns, "speed-up"), Scores()
    groups = [arguments.models] if arguments.device == "cuda" else [[name] for name in arguments.models]
    for names in groups:
        with ExitStack() as stack:
            spawn = multiprocessing.get_context("spawn")
            processes = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in names}
            jobs = {name: process.submit(prepare, name, arguments) for name, process in processes.items()}
            wait(jobs.values())
            for name, process in processes.items():
                with scores.attempt(name):
                    jobs[name].result()
                    result = process.submit(measure, name).result()
                    times = result.milliseconds
                    cells = (f"{times[engine]:.2f}" if engine in times else "" for engine in columns)
                    seconds = f"{result.compile_seconds:.2f}"
                    table.row(name, f"{result.error:.1e}", seconds, *cells, scores.add(name, times))
                    if result.profile:
                        print(result.profile, end="\n\n", flush=True)
    scores.finish()


if __name__ == "__main__":
    main()
