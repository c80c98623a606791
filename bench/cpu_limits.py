"""Measures single kernels against the CPU's limits, and the cost of a call."""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import ferrule
from ferrule import ops
from measure import Table, relative_l2, time_calls

Floats = NDArray[np.float32]
RANDOM = np.random.default_rng(0)
# Far more than any cache holds.
STREAMED_BYTES = 512 << 20


def normal(*shape: int) -> Floats:
    return RANDOM.standard_normal(shape, dtype=np.float32)


def checked(graph: ferrule.Graph, x: Floats, expected: Floats, arguments: argparse.Namespace) -> ferrule.Model:
    """`expected` may be just the first rows."""
    model = ferrule.compile(graph, threads=arguments.threads, target=arguments.target)
    if (error := relative_l2(model(x)["y"][: len(expected)], expected)) > 1e-5:
        raise ValueError(f"the result differs from NumPy's by {error:.1e}")
    return model


def products(arguments: argparse.Namespace) -> None:
    table = Table("rows, depth, columns", "GFLOP/s", "limit", "share")
    for rows, depth, columns in ((128, 768, 3072), (512, 768, 3072), (512, 3072, 768), (2048, 2048, 2048)):
        x, weights = normal(rows, depth), normal(depth, columns)
        graph = ferrule.Graph()
        graph.output("y", graph.input("x", ["rows", depth]) @ graph.constant(weights))
        model = checked(graph, x, np.einsum("ik,kj", x[:4], weights), arguments)
        # The limit is the best of its runs, so the best round counts.
        row = min((model.profile({"x": x})[0] for _ in range(10)), key=lambda row: row.seconds)
        rates = (f"{rate / 1e9:.0f}" for rate in (row.flops / row.seconds, row.peak_flops_per_second))
        table.row(f"{rows}, {depth}, {columns}", *rates, f"{row.share_of_limit:.0%}")


def bandwidth(arguments: argparse.Namespace) -> None:
    def softmax(x: Floats) -> Floats:
        return np.asarray(np.exp(x) / np.exp(x).sum(-1, keepdims=True))

    def layer_norm(x: Floats) -> Floats:
        return np.asarray((x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5))

    kernels: dict[str, tuple[Callable[[ferrule.Value], ferrule.Value], Callable[[Floats], Floats]]] = {
        "elementwise": (lambda x: ops.tanh(x * 1.5 + 2) * x - 1, lambda x: np.tanh(x * 1.5 + 2) * x - 1),
        "softmax": (ops.softmax, softmax),
        "layer norm": (ops.layer_norm, layer_norm),
    }
    x = normal(STREAMED_BYTES // 4096, 1024)
    table = Table("512 MB in and out", "GB/s", "limit", "share")
    for name, (build, reference) in kernels.items():
        graph = ferrule.Graph()
        graph.output("y", build(graph.input("x", ["rows", 1024])))
        (row,) = checked(graph, x, reference(x[:16]), arguments).profile({"x": x})
        rates = (f"{rate / 1e9:.1f}" for rate in (row.bytes / row.seconds, row.peak_bytes_per_second))
        table.row(name, *rates, f"{row.share_of_limit:.0%}")


def calls(arguments: argparse.Namespace) -> None:
    x, first, second = normal(1, 16), normal(16, 32), normal(32, 8)
    graph = ferrule.Graph()
    graph.output("y", ops.relu(graph.input("x", ["batch", 16]) @ graph.constant(first) + 1) @ graph.constant(second))
    model = checked(graph, x, np.maximum(x @ first + 1, 0) @ second, arguments)
    feeds, count = {"x": x}, 1000
    python = statistics.median(time_calls(lambda: [model.run(feeds) and None for _ in range(count)], 1)) / count
    with tempfile.TemporaryDirectory() as folder:
        model.save(path := Path(folder) / "mlp.bc")
        program = Path(ferrule.__file__).parent / "bin" / "ferrule"
        printed = subprocess.check_output([program, "bench", path, "--dim", "batch=1", "--seconds", "0.5", "--json"])
    native = json.loads(printed)["latency_ms"]["p50"]
    print(f"A 16-32-8 MLP: {1e3 * native:.2f} us a call from C++, and {1e3 * python:.2f} us from Python")


def main() -> None:
    parts = {part.__name__: part for part in (products, bandwidth, calls)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--target", default="host")
    arguments = parser.parse_args()
    for name in arguments.parts:
        parts[name](arguments)
        print()


if __name__ == "__main__":
    main()
