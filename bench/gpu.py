"""Checks Ferrule on a GPU against ONNX Runtime on the CPU, and times it beside PyTorch eager in a CUDA graph.

Weights are random, so nothing is downloaded. Inputs and outputs stay on the GPU, and a call includes the wait for it.
With Vulkan they start and end on the host, and PyTorch is timed that way too.
"""

from __future__ import annotations

import argparse
import copy
import statistics
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import export
import ferrule
from measure import TOLERANCES, Call, Table, onnx_runtime, relative_l2, time_calls
from models import MODELS, Feeds, Model, onnx_file

TORCH_TYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
WARMUP_CALLS = 10
ROUNDS = 3
SLOWEST_KERNELS = 25


def on_gpu(feeds: Feeds) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(array).cuda() for name, array in feeds.items()}


def set_up_pytorch() -> None:
    if not torch.cuda.is_available():
        sys.exit("error: PyTorch finds no CUDA device")
    # f32 means f32 for both engines.
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True


def waiting(launch: Call) -> Call:
    def call() -> None:
        launch()
        torch.cuda.synchronize()

    return call


def median_milliseconds(launch: Call, seconds: float) -> float:
    return statistics.median(time_calls(waiting(launch), seconds, WARMUP_CALLS))


@dataclass(frozen=True)
class Peer:
    module: torch.nn.Module
    inputs: list[torch.Tensor | None]

    def capture(self) -> Call:
        """The call replays a CUDA graph, and gives the output."""
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.no_grad():
            with torch.cuda.stream(stream):
                for _ in range(3):
                    self.module(*self.inputs)
            with torch.cuda.graph(graph, stream=stream):
                output = self.module(*self.inputs)

        # The graph holds only the addresses of what it reads.
        def replay(_alive: Peer = self) -> Any:
            graph.replay()
            return output

        return replay

    def capture_from_host(self) -> Call:
        """The call also brings the inputs from the host, and the output back."""
        replay = self.capture()
        copies = [(tensor, tensor.cpu()) for tensor in self.inputs if tensor is not None]

        def call() -> Any:
            for on_device, on_host in copies:
                on_device.copy_(on_host)
            return replay().cpu()

        return call


def as_peer(module: torch.nn.Module, feeds: Feeds, precision: str) -> Peer:
    """PyTorch at its best: channels last, inputs already in its type, and no mask to apply."""
    dtype = TORCH_TYPES[precision]
    module = copy.deepcopy(module).to("cuda", dtype)
    for parameter in module.parameters():
        parameter.data = channels_last(parameter.data)
    tensors = on_gpu(feeds).items()
    return Peer(module, [None if name == "attention_mask" else torch_input(tensor, dtype) for name, tensor in tensors])


def channels_last(tensor: torch.Tensor) -> torch.Tensor:
    layouts = {4: torch.channels_last, 5: torch.channels_last_3d}
    return tensor.to(memory_format=layouts[tensor.dim()]) if tensor.dim() in layouts else tensor


def torch_input(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return channels_last(tensor.to(dtype) if tensor.is_floating_point() else tensor)


def profile_text(title: str, profile: Sequence[ferrule.KernelProfile]) -> str:
    """Launches of one kind that do the same amount of work share a line, as the layers of a model do."""
    groups: dict[tuple[str, float, float], list[ferrule.KernelProfile]] = defaultdict(list)
    for row in profile:
        groups[row.kernel.kind, row.flops, row.bytes].append(row)
    totals = [(1e6 * sum(row.seconds for row in rows), rows) for rows in groups.values()]
    lines = [f"\n{title}: {len(profile)} kernels, {sum(total for total, _ in totals):.0f} us"]
    for total, rows in sorted(totals, key=lambda group: -group[0])[:SLOWEST_KERNELS]:
        first, each = rows[0], max(total / len(rows), 1e-3)
        lines.append(
            f"{total:9.1f} us = {len(rows):3} x {each:7.1f}  {first.flops / each / 1e6:6.1f} TFLOP/s"
            f"  {first.bytes / each / 1e3:6.0f} GB/s  {first.kernel.kind:<10}{' '.join(first.kernel.nodes[:1])}"
        )
    return "\n".join(lines)


class Benchmark:
    """One model, with what its precisions share."""

    def __init__(self, model: Model, exported: Future[Path], arguments: argparse.Namespace) -> None:
        self.model, self.arguments = model, arguments
        self.module = None if arguments.no_pytorch else export.build(model, random_weights=True)
        self.path = exported.result()
        reference = onnx_runtime(model, self.path)
        samples = (model.feeds(1, arguments.length), model.feeds(3, 37, padded=True), model.feeds(2, 1))
        self.checks = [(feeds, reference(feeds)) for feeds in samples]

    def worst_error(self, compiled: ferrule.Model) -> float:
        """Inputs from the host and from the GPU take different paths, so both are checked."""
        errors = []
        for feeds, expected in self.checks:
            errors.append(relative_l2(compiled.run(feeds)[self.model.output], expected))
            if self.arguments.device == "cuda":
                resident = torch.from_dlpack(compiled.run(on_gpu(feeds))[self.model.output])
                errors.append(relative_l2(resident.cpu().numpy(), expected))
        return max(errors)

    def run(self, precision: str, table: Table) -> None:
        compiled = ferrule.compile(self.path, device=self.arguments.device, precision=precision)
        error = self.worst_error(compiled)
        for batch in self.arguments.batches:
            feeds = self.model.feeds(batch, self.arguments.length)
            label = f"{self.model.name} {precision} b{batch}"
            report = compiled.report
            table.row(
                label,
                f"{error:.1e}",
                f"{report.compile_seconds:.1f}",
                len(report.kernels),
                *self.timings(compiled, feeds, precision),
            )
            if self.arguments.profile:
                print(profile_text(label, compiled.profile(feeds)), end="\n\n", file=sys.stderr, flush=True)
        if error > TOLERANCES[precision]:
            raise ValueError(f"the outputs differ from ONNX Runtime's by {error:.1e}")

    def timings(self, compiled: ferrule.Model, feeds: Feeds, precision: str) -> list[str]:
        is_resident = self.arguments.device == "cuda"
        given = on_gpu(feeds) if is_resident else feeds
        calls: list[Call] = [lambda: compiled.run(given)]
        try:
            if self.module is not None:
                peer = as_peer(self.module, feeds, precision)
                calls += [peer.capture()] if is_resident else [peer.capture(), peer.capture_from_host()]
        except RuntimeError:  # Not every model can be captured, and Ferrule's time is still of use.
            traceback.print_exc(limit=-3)
        rounds = [[median_milliseconds(call, self.arguments.seconds / ROUNDS) for call in calls] for _ in range(ROUNDS)]
        ours, *theirs = map(statistics.median, zip(*rounds, strict=True))
        cells = [f"{ours:.3f}", *(cell for each in theirs for cell in (f"{each:.3f}", f"{each / ours:.2f}x"))]
        return cells + [""] * (3 + 2 * (not is_resident) - len(cells))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["minilm", "bert", "resnet50"], help="to run")
    parser.add_argument("--device", choices=["cuda", "vulkan"], default="cuda", help="for Ferrule")
    parser.add_argument("--precisions", nargs="+", choices=TOLERANCES, default=["f16", "f32"], help="to run each in")
    parser.add_argument("--batches", nargs="+", type=int, default=[1], help="to time")
    parser.add_argument("--length", type=int, default=128, help="tokens, for text models")
    parser.add_argument("--seconds", type=float, default=0.3, help="for each timing")
    parser.add_argument("--profile", action="store_true", help="print the time of each kernel to standard error")
    parser.add_argument("--no-pytorch", action="store_true", help="time Ferrule alone")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    set_up_pytorch()

    failed: list[str] = []

    def attempt(label: str, job: Callable[..., Any], *inputs: object) -> Any:
        try:
            return job(*inputs)
        except Exception as error:  # One model's failure must not cost the results of the others.
            failed.append(label)
            print(f"{label}: {type(error).__name__}: {error}", file=sys.stderr, flush=True)
            return None

    # Each export is a process of its own. All of them end before anything is timed.
    with ThreadPoolExecutor() as pool:
        models = [MODELS[name] for name in arguments.models]
        exports = {model: pool.submit(onnx_file, model, "script", random_weights=True) for model in models}
        print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, median ms per call\n", flush=True)
        benchmarks = [attempt(model.name, Benchmark, model, exports[model], arguments) for model in models]

    from_host = ["PyTorch from the host", "speed-up"] if arguments.device == "vulkan" else []
    table = Table("model", "rel. L2", "compile s", "kernels", "Ferrule", "PyTorch", "speed-up", *from_host)
    for benchmark in filter(None, benchmarks):
        for precision in arguments.precisions:
            attempt(f"{benchmark.model.name} {precision}", benchmark.run, precision, table)
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
