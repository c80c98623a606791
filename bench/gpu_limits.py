"""Measures single kernels against a GPU's limits, and what compiling and new sizes cost there."""

from __future__ import annotations

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable

import numpy as np
import torch

import ferrule
from ferrule import ops
from gpu import on_gpu
from measure import Table
from models import MODELS, onnx_file

GIGABYTE = 2**30
SIDE = 8192


def milliseconds(launch: Callable[[], object], repeats: int = 10) -> float:
    """The GPU's own time for one call, when calls are queued back to back."""
    times = []
    for _ in range(4):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        launch()
        start.record()
        for _ in range(repeats):
            launch()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / repeats)
    return float(statistics.median(times[1:]))


def check(actual: torch.Tensor, expected: torch.Tensor, tolerance: float) -> float:
    error = float((actual.float() - expected.float()).norm() / expected.float().norm())
    if not error <= tolerance:
        raise ValueError(f"the result differs from PyTorch's by {error:.1e}")
    return error


def bandwidth() -> None:
    functional = torch.nn.functional
    kernels: dict[str, tuple[Callable[..., ferrule.Value], Callable[..., torch.Tensor]]] = {
        "elementwise": (lambda x: ops.silu(x * 1.5 + 2) * x - 1, lambda x: functional.silu(x * 1.5 + 2) * x - 1),
        "softmax": (ops.softmax, lambda x: x.softmax(-1)),
        "layer norm": (ops.layer_norm, lambda x: functional.layer_norm(x, x.shape[-1:])),
        "transpose": (lambda x: ops.transpose(x, [1, 0]), lambda x: x.T),
    }
    table = Table("1 GB", "row", "GB/s", "of a copy")
    for name, dtype in (("f32", torch.float32), ("f16", torch.float16)):
        for width in (1024, 16384):
            x = torch.randn(GIGABYTE // dtype.itemsize // width, width, device="cuda", dtype=dtype)
            copy = milliseconds(x.clone)
            for label, (build, reference) in kernels.items():
                graph = ferrule.Graph()
                graph.output("y", build(graph.input("x", list(x.shape), name)))
                model = ferrule.compile(graph, device="cuda", precision=name)
                check(torch.from_dlpack(model(x)["y"]), reference(x.float()), 1e-3 if name == "f16" else 1e-5)
                ours = milliseconds(lambda model=model, x=x: model(x))  # type: ignore[misc]
                table.row(f"{label} {name}", width, f"{2 * GIGABYTE / ours / 1e6:.0f}", f"{copy / ours:.0%}")


def products() -> None:
    x, weights = (torch.randn(SIDE, SIDE, device="cuda", dtype=torch.float16) for _ in range(2))
    graph = ferrule.Graph()
    product = ops.cast(graph.input("x", [SIDE, SIDE], "f16"), "f32") @ graph.constant(weights.float().cpu().numpy())
    graph.output("y", ops.cast(product, "f16"))
    table = Table(f"{SIDE} cubed", "rel. L2", "product ms", "TFLOP/s", "other kernels ms")
    cublas = milliseconds(lambda: x @ weights)
    table.row("PyTorch f16", "", f"{cublas:.3f}", f"{2 * SIDE**3 / cublas / 1e9:.0f}", "")
    f8 = {"format": "f8e4m3", "layout": "per_tensor"}
    for label, quantization, tolerance in (("f16", None, 1e-3), ("f8e4m3", f8, 5e-2)):
        model = ferrule.compile(graph, device="cuda", precision="f16", effort=2, scaled_quant=quantization)
        error = check(torch.from_dlpack(model(x)["y"]), x @ weights, tolerance)
        profile = model.profile({"x": x})
        ours = 1e3 * sum(row.seconds for row in profile if row.kernel.kind == "contract")
        others = 1e3 * sum(row.seconds for row in profile) - ours
        table.row(label, f"{error:.1e}", f"{ours:.3f}", f"{2 * SIDE**3 / ours / 1e9:.0f}", f"{others:.3f}")


def costs() -> None:
    bert = MODELS["bert"]
    path = onnx_file(bert, "script", random_weights=True)

    def seconds_to_run(model: ferrule.Model, batch: int, length: int) -> float:
        feeds = on_gpu(bert.feeds(batch, length))
        start = time.perf_counter()
        model.run(feeds)
        torch.cuda.synchronize()
        return time.perf_counter() - start

    table = Table("BERT-base f16", "cold s", "warm s")
    for effort in (3, 1):
        with tempfile.TemporaryDirectory() as cache:
            seconds = []
            for _ in range(2):
                model = ferrule.compile(path, device="cuda", precision="f16", effort=effort, cache_dir=cache)
                seconds.append(model.report.compile_seconds + seconds_to_run(model, 1, 128))
        table.row(f"effort {effort}", *(f"{each:.2f}" for each in seconds))

    fresh = [1e3 * seconds_to_run(model, 1, length) for length in range(130, 512, 7)]
    print(f"\nThe first run at a new length: median {statistics.median(fresh):.1f} ms, at most {max(fresh):.1f} ms")
    seconds_to_run(model, 4, 512)
    used = []
    for number, (batch, length) in enumerate(np.random.default_rng(0).integers(1, (5, 513), (1000, 2)), 1):
        seconds_to_run(model, batch, length)
        if number % 200 == 0:
            free, total = torch.cuda.mem_get_info()
            used.append((total - free) // 2**20)
    print(f"MB in use after each 200 of 1,000 random shapes: {used}")


def main() -> None:
    parts = {part.__name__: part for part in (bandwidth, products, costs)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    print(torch.cuda.get_device_name())
    for name in parser.parse_args().parts:
        print()
        parts[name]()


if __name__ == "__main__":
    main()
