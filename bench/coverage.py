"""Compiles real models once each, and checks every output against ONNX Runtime at several sizes."""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import onnxruntime

import ferrule
from coverage_models import MODELS, onnx_file
from measure import Table, relative_l2


def milliseconds(run: Callable[..., Any], *arguments: object) -> str:
    start = time.perf_counter()
    run(*arguments)
    return f"{1e3 * (time.perf_counter() - start):.0f}"


def check(name: str, arguments: argparse.Namespace, table: Table) -> bool:
    model = MODELS[name]
    path = onnx_file(name, random_weights=arguments.random_weights)
    compiled = ferrule.compile(path, device=arguments.device)
    settings = onnxruntime.SessionOptions()
    settings.log_severity_level = 3
    reference = onnxruntime.InferenceSession(path, settings, providers=["CPUExecutionProvider"])
    errors = []
    for size in model.sizes:
        feeds = model.feeds(*size)
        pairs = zip(compiled.run(feeds).values(), reference.run(None, feeds), strict=True)
        errors.append(max(0.0 if np.array_equal(*pair) else relative_l2(*pair) for pair in pairs))
    kinds = [kernel.kind for kernel in compiled.report.kernels]
    is_right = max(errors) <= model.tolerance
    table.row(
        name,
        f"{compiled.report.compile_seconds:.1f}",
        len(kinds) - kinds.count("host"),
        kinds.count("host"),
        len(errors),
        f"{max(errors):.1e}",
        f"{model.tolerance:.0e}",
        milliseconds(compiled.run, feeds),
        milliseconds(reference.run, None, feeds),
        "ok" if is_right else "FAIL",
    )
    return is_right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, help="default: all that can be had")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--random-weights", action="store_true", help="download nothing")
    arguments = parser.parse_args()
    available = [name for name, model in MODELS.items() if not (arguments.random_weights and model.hub_file)]
    if missing := set(arguments.models or ()) - set(available):
        parser.error(f"only published files exist of {', '.join(sorted(missing))}, so there are no random weights")

    table = Table("model", "compile s", "kernels", "host ops", "sizes", "rel. L2", "limit", "ms", "ORT ms", "result")
    failed = []
    for name in arguments.models or available:
        try:
            if not check(name, arguments, table):
                failed.append(f"{name} differs")
        except ferrule.Error as error:
            failed.append(f"{name}: {error}")
    if failed:
        sys.exit("\n".join(failed))


if __name__ == "__main__":
    main()
