"""Compiles real models once each, and checks every output against ONNX Runtime at several sizes.

A chaotic model is also cut before its chaotic nodes, which then read ONNX Runtime's values. That checks every node.
"""

from __future__ import annotations

import argparse
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper

import ferrule
from coverage_models import MODELS, onnx_file
from measure import TOLERANCES, Table, relative_l2
from models import Feeds


def reference_for(source: Path | bytes) -> Callable[[Feeds], Feeds]:
    settings = onnxruntime.SessionOptions()
    settings.log_severity_level = 3
    session = onnxruntime.InferenceSession(source, settings, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda feeds: dict(zip(names, session.run(None, feeds), strict=True))


def largest_error(actual: Feeds, expected: Feeds) -> float:
    return max(0 if np.array_equal(actual[name], y) else relative_l2(actual[name], y) for name, y in expected.items())


def error_in_parts(path: Path, chaotic_nodes: str, runs: list[Feeds], device: str) -> float:
    model = onnx.load(path)
    readers = [node for node in model.graph.node if re.fullmatch(chaotic_nodes, node.name)]
    cuts = {node.input[0]: f"{node.input[0]}/given" for node in readers}
    model.graph.output.extend(map(helper.make_empty_tensor_value_info, cuts))
    results = list(map(reference_for(model.SerializeToString()), runs))
    for node in readers:
        node.input[0] = cuts[node.input[0]]
    errors = []
    for feeds, expected in zip(runs, results, strict=True):
        # A compile for each size, since nothing declares how the sizes at a cut follow from the inputs'.
        given = {name: expected[cut] for cut, name in cuts.items()}
        declared = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, x.shape) for name, x in given.items()]
        model.graph.input.extend(declared)
        errors.append(largest_error(ferrule.compile(model, device=device).run(feeds | given), expected))
        del model.graph.input[-len(declared) :]
    return max(errors)


def milliseconds(run: Callable[[Feeds], Any], feeds: Feeds) -> str:
    start = time.perf_counter()
    run(feeds)
    return f"{1e3 * (time.perf_counter() - start):.0f}"


def check(name: str, arguments: argparse.Namespace, table: Table) -> bool:
    model = MODELS[name]
    path = onnx_file(name, random_weights=arguments.random_weights)
    compiled, reference = ferrule.compile(path, device=arguments.device), reference_for(path)
    runs = [model.feeds(*size) for size in model.sizes]
    whole = max(largest_error(compiled.run(feeds), reference(feeds)) for feeds in runs)
    parts = error_in_parts(path, model.chaotic_nodes, runs, arguments.device) if model.chaotic_nodes else None
    in_parts = parts is not None and parts <= TOLERANCES["f32"] and np.isfinite(whole)
    result = "ok" if whole <= model.tolerance else "in parts" if in_parts else "FAIL"
    host_ops = sum(kernel.kind == "host" for kernel in compiled.report.kernels)
    table.row(
        name,
        len(compiled.report.kernels) - host_ops,
        host_ops,
        len(runs),
        f"{whole:.1e}",
        "" if parts is None else f"{parts:.1e}",
        milliseconds(compiled.run, runs[-1]),
        milliseconds(reference, runs[-1]),
        result,
    )
    return result != "FAIL"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, help="default: all that can be had")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--random-weights", action="store_true", help="download nothing")
    arguments = parser.parse_args()
    available = [name for name, model in MODELS.items() if not (arguments.random_weights and model.hub_file)]
    if missing := set(arguments.models or ()) - set(available):
        parser.error(f"only published files exist of {', '.join(sorted(missing))}, so there are no random weights")

    table = Table("model", "kernels", "host ops", "sizes", "rel. L2", "in parts", "ms", "ORT ms", "result")
    failed = []
    for name in arguments.models or available:
        try:
            if not check(name, arguments, table):
                failed.append(f"{name} differs by more than {MODELS[name].tolerance:.0e}")
        except ferrule.Error as error:
            failed.append(f"{name}: {error}")
    if failed:
        sys.exit("\n".join(failed))


if __name__ == "__main__":
    main()
