"""Times a whole training step, with AdamW, beside PyTorch's eager mode and torch.compile."""

from __future__ import annotations

import argparse
import collections
import copy
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

import ferrule
from measure import Table, time_calls
from training_models import CASES, Case

LEARNING_RATE = 1e-4
CHECKED_STEPS = 3


def torch_step(case: Case, device: str, precision: str, compiles: bool) -> Callable[[], float]:
    module = copy.deepcopy(case.module).to(device)
    inputs, labels = torch.from_numpy(case.inputs).to(device), torch.from_numpy(case.labels).to(device)
    if inputs.dim() == 4:
        module, inputs = (each.to(memory_format=torch.channels_last) for each in (module, inputs))
    optimizer = torch.optim.AdamW(module.parameters(), LEARNING_RATE, fused=True)

    def loss_of(inputs: Any, labels: Any) -> Any:
        with torch.autocast(device, torch.bfloat16, enabled=precision == "bf16"):
            return torch.nn.functional.cross_entropy(module(inputs).flatten(0, -2), labels.flatten())

    forward = torch.compile(loss_of) if compiles else loss_of

    def step() -> float:
        optimizer.zero_grad()
        loss = forward(inputs, labels)
        loss.backward()
        optimizer.step()
        return float(loss.detach())

    return step


def print_profile(trainer: ferrule.Trainer, case: Case) -> None:
    kernels = collections.defaultdict(list)
    for row in trainer.profile(case.inputs, case.labels):
        kernels[row.kernel.kind, row.flops, row.bytes].append(row)
    table = Table("kind", "count", "ms", "GFLOP/s", "GB/s", "MB each")
    for (kind, flops, moved), rows in sorted(kernels.items(), key=lambda item: -sum(row.seconds for row in item[1]))[
        :40
    ]:
        seconds = sum(row.seconds for row in rows)
        rates = (f"{amount * len(rows) / seconds / 1e9:.0f}" for amount in (flops, moved))
        table.row(kind, len(rows), f"{seconds * 1e3:.2f}", *rates, f"{moved / 1e6:.1f}")


def ferrule_step(case: Case, arguments: argparse.Namespace) -> functools.partial[float]:
    options = {name: getattr(arguments, name) for name in ("device", "precision", "threads")} | {"cache_max_bytes": 0}
    trainer = ferrule.Trainer(case.graph, "cross_entropy", ferrule.optim.AdamW(LEARNING_RATE), options)
    batch = (torch.from_numpy(array).to(arguments.device) for array in (case.inputs, case.labels))
    return functools.partial(trainer.step, *batch)


def gpu_bytes(engine: str, is_peak: bool) -> int:
    """Ferrule is charged all that the driver has handed out, and PyTorch only its tensors."""
    if not torch.cuda.is_available():
        return 0
    if engine == "Ferrule":
        return -int(torch.cuda.mem_get_info()[0])
    if not is_peak:
        torch.cuda.reset_peak_memory_stats()
    return int(torch.cuda.max_memory_allocated())


def compare(name: str, arguments: argparse.Namespace) -> None:
    torch.manual_seed(0)
    case = CASES[name]()
    steps: dict[str, Any] = {}
    losses, costs = {}, {}
    for engine in ["Ferrule", "eager"] + ([] if arguments.no_torch_compile else ["torch.compile"]):
        before, start = gpu_bytes(engine, is_peak=False), time.perf_counter()
        if engine == "Ferrule":
            steps[engine] = ferrule_step(case, arguments)
        else:
            steps[engine] = torch_step(case, arguments.device, arguments.precision, engine != "eager")
        losses[engine] = [steps[engine]()]
        seconds = time.perf_counter() - start
        losses[engine] += [steps[engine]() for _ in range(CHECKED_STEPS - 1)]
        used = gpu_bytes(engine, is_peak=True) - before
        costs[engine] = f"{seconds:.1f}", f"{used / 1e9:.2f}" if arguments.device == "cuda" else ""
    tolerance = 1e-3 if arguments.precision == "f32" else 2e-3
    pairs = zip(losses["Ferrule"], losses["eager"], strict=True)
    if not all(abs(ours / theirs - 1) < tolerance for ours, theirs in pairs):
        raise SystemExit(f"{name}: the losses differ: {losses}")

    times: dict[str, list[float]] = {engine: [] for engine in steps}
    for _ in range(arguments.rounds):
        for engine, step in steps.items():
            times[engine] += time_calls(step, 0.5, least=2)
    medians = {engine: statistics.median(samples) for engine, samples in times.items()}
    table = Table(name, "ms a step", "over Ferrule's", "s to the first step", "GB on the GPU")
    for engine, median in medians.items():
        table.row(engine, f"{median:.1f}", f"{median / medians['Ferrule']:.2f}", *costs[engine])
    if arguments.profile:
        print_profile(steps["Ferrule"].func.__self__, case)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["gpt", "resnet18"], help=", ".join(CASES))
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--precision", default="f32", choices=["f32", "bf16"])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--no-torch-compile", action="store_true")
    parser.add_argument("--profile", action="store_true", help="print the gradient program's slowest kernels")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    for name in arguments.models:
        compare(name, arguments)


if __name__ == "__main__":
    main()
