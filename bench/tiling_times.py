"""Times every tiling of many products and attention layers on a GPU, and writes them out for `fit_cost_model.py`."""

from __future__ import annotations

import argparse
import json
import os
import re
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

import ferrule
from ferrule import ops
from llm_files import random_bytes

# Larger products take long to time, and any model of them is right.
MOST_FLOPS = 1.3e11
ROWS = (128, 392, 1024, 1568, 4096, 6272, 12544, 25088, 100352)


@dataclass(frozen=True)
class Family:
    kind: str
    graph: ferrule.Graph
    # For each run, the shape of each input.
    runs: list[list[tuple[int, ...]]]


def weights(*shape: int) -> Any:
    return (np.random.default_rng(0).standard_normal(shape, np.float32) / 16).astype(np.float16)


def dense(depth: int, columns: int, epilogue: str) -> Family:
    graph = ferrule.Graph()
    y = graph.input("x", ["rows", depth], "f16") @ graph.constant(weights(depth, columns))
    y += graph.constant(weights(columns))
    widths = [depth]
    if epilogue == "residual":
        y += graph.input("skip", ["rows", columns], "f16")
        widths.append(columns)
    graph.output("y", ops.gelu(y) if epilogue == "gelu" else y)
    counts = [rows for rows in ROWS if 2 * rows * depth * columns <= MOST_FLOPS and rows * columns < 1e8]
    return Family("dense", graph, [[(rows, width) for width in widths] for rows in counts])


def convolution(channels: int, outputs: int, side: int) -> Family:
    graph = ferrule.Graph()
    image = ops.transpose(graph.input("x", ["batch", side, side, channels], "f16"), [0, 3, 1, 2])
    y = ops.relu(ops.conv(image, graph.constant(weights(outputs, channels, 3, 3)), padding=[1, 1]))
    graph.output("y", ops.transpose(y, [0, 2, 3, 1]))
    return Family(
        "dense" if channels % 64 == 0 else "gathered",
        graph,
        [[(batch, side, side, channels)] for batch in (1, 8, 32, 64, 128)],
    )


def quantized(depth: int, columns: int) -> Family:
    graph = ferrule.Graph()
    blocks = random_bytes(np.random.default_rng(0), (columns, depth), "Q4_K")
    turned = ops.transpose(graph.weights(blocks, (columns, depth), "Q4_K"), [1, 0])
    graph.output("y", ops.cast(ops.cast(graph.input("x", ["rows", depth], "f16"), "f32") @ turned, "f16"))
    counts = [rows for rows in (16, 64, 128, 256, 512, 2048) if 2 * rows * depth * columns <= MOST_FLOPS]
    return Family("quantized", graph, [[(rows, depth)] for rows in counts])


def attention(width: int, causal: bool) -> Family:
    graph = ferrule.Graph()
    graph.output(
        "y", ops.attention(*(graph.input(name, ["batch", 4, "length", width], "f16") for name in "qkv"), causal=causal)
    )
    sizes = [(3, 128), (96, 128), (3, 197), (96, 197), (3, 512), (24, 512), (3, 1500), (24, 1500), (4, 4096)]
    return Family(
        "causal" if causal else "attention", graph, [[(batch, 4, length, width)] * 3 for batch, length in sizes]
    )


def families() -> Iterator[Family]:
    for width in (96, 384, 768):
        yield dense(width, 4 * width, "gelu")
        yield dense(4 * width, width, "residual")
    for depth, columns in [(768, 2304), (256, 64), (72, 24), (64, 256), (1024, 256), (4096, 4096)]:
        yield dense(depth, columns, "bias")
    yield from (dense(768, 768, "residual"), dense(512, 2048, "residual"))
    yield from (convolution(width, width, 3584 // width) for width in (64, 128, 256, 512))
    yield from (
        convolution(*sizes) for sizes in [(128, 32, 28), (32, 32, 112), (96, 192, 28), (8, 64, 112), (16, 16, 64)]
    )
    yield from (
        quantized(4096, 4096),
        quantized(4096, 14336),
        quantized(14336, 4096),
        quantized(2048, 1024),
        quantized(4096, 6144),
    )
    yield from (attention(width, causal) for width in (64, 128) for causal in (False, True))


def standard_error_of(model: ferrule.Model, shapes: list[tuple[int, ...]]) -> str:
    """The tuner reports there."""
    inputs = [torch.randn(shape, device="cuda", dtype=torch.float16) for shape in shapes]
    with tempfile.TemporaryFile("w+") as log:
        kept = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            model(*inputs)
        finally:
            os.dup2(kept, 2)
            os.close(kept)
        log.seek(0)
        return log.read()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="a JSON file")
    output = parser.parse_args().output

    def compile_family(family: Family) -> tuple[ferrule.Model, int]:
        options: dict[str, Any] = {"device": "cuda", "precision": "f16", "exhaustive_tiling_search": True}
        model = ferrule.compile(family.graph, verbose=True, **options)
        cost = re.search(r"cost model counts (\d+)", ferrule._inspect(family.graph, "code", **options))
        return model, int(cost[1]) if cost else 0

    everything = list(families())
    with ThreadPoolExecutor() as pool:
        compiled = list(pool.map(compile_family, everything))
    records = []
    for family, (model, cost) in zip(everything, compiled, strict=True):
        for shapes in family.runs:
            for extents, times in re.findall(r"tuned (\[.*\]), in microseconds:(.*)", standard_error_of(model, shapes)):
                choices = {name: float(time) for name, time in (each.split("=") for each in times.split())}
                records.append({"kind": family.kind, "epilogue": cost, "extents": json.loads(extents), "us": choices})
        output.write_text(json.dumps({"sms": torch.cuda.get_device_properties().multi_processor_count, "all": records}))


if __name__ == "__main__":
    main()
