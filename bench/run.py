"""Times Ferrule beside ONNX Runtime and OpenVINO on the CPU, taking turns. Checks the outputs first.

Ferrule keeps its sizes symbolic. The peers get them fixed, and ONNX Runtime counts with whichever of the two is faster.
"""

from __future__ import annotations

import argparse
import functools
import json
import statistics
import sys
from dataclasses import dataclass
from pathlib import Path

import ferrule
from measure import (
    TOLERANCES,
    Engine,
    Table,
    add_timing_arguments,
    clock_for,
    onnx_runtime,
    open_vino,
    relative_l2,
    speed_up,
    take_turns,
)
from models import EXPORTERS, MODELS, Model, onnx_file, quantized_file

_MAIN = "minilm:1x16 minilm minilm:32x128 bert bert:1x512 gpt2 vit whisper resnet18 resnet50 mobilenetv2 convnext"
SUITES = {
    "main": _MAIN.split(),
    "untuned": ["distilbert", "mpnet", "dinov2", "efficientnet", "regnet", "densenet"],
    "quantized": ["minilm", "bert", "resnet50"],
}


@dataclass(frozen=True)
class Case:
    label: str
    model: Model
    batch: int
    length: int

    @staticmethod
    def named(text: str) -> Case:
        name, _, sizes = text.partition(":")
        batch, _, length = sizes.partition("x")
        return Case(text, MODELS[name], int(batch or 1), int(length or 128))


def compare(case: Case, arguments: argparse.Namespace, table: Table) -> dict[str, float]:
    """Adds a row to the table, and gives each engine's milliseconds."""
    model, threads, precision = case.model, arguments.threads, arguments.precision
    feeds = model.feeds(case.batch, case.length)
    path = onnx_file(model, arguments.origin, random_weights=arguments.random_weights)
    expected = onnx_runtime(model, path)(feeds)
    if precision == "int8":
        path, precision = quantized_file(model, path), "f32"
    compiled = ferrule.compile(path, device="cpu", precision=precision, threads=threads, cache_dir="")
    engines: dict[str, Engine] = {"Ferrule": lambda feeds: compiled.run(feeds)[model.output]}
    if precision == "f32":
        engines["ONNX Runtime"] = onnx_runtime(model, path, threads)
        engines["fixed"] = onnx_runtime(model, path, threads, {"batch": case.batch, "sequence": case.length})
    if not arguments.no_openvino:
        engines["OpenVINO"] = open_vino(model, path, threads, feeds, precision)
    error, *peer_errors = (relative_l2(engine(feeds), expected) for engine in engines.values())

    calls = {name: functools.partial(engine, feeds) for name, engine in engines.items()}
    times = take_turns(calls, arguments.rounds, arguments.seconds, clock=clock_for(arguments))
    if "fixed" in times:
        times["ONNX Runtime"] = min(times["ONNX Runtime"], times.pop("fixed"))
    cells = (f"{times[name]:.2f}" if name in times else "" for name in ("Ferrule", "ONNX Runtime", "OpenVINO"))
    errors = (f"{error:.1e}", f"{peer_errors[-1]:.1e}")
    table.row(case.label, *errors, f"{compiled.report.compile_seconds:.2f}", *cells, f"{speed_up(times):.2f}x")
    if error > (TOLERANCES["f32"] if arguments.precision == "f32" else 2 * peer_errors[-1]):
        raise ValueError("the outputs are too far from ONNX Runtime's in f32")
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("cases", nargs="*", default=["main"], help=f"MODEL[:BATCHxTOKENS], or {', '.join(SUITES)}")
    parser.add_argument("--precision", choices=("f32", "bf16", "int8"), default="f32", help="for every engine")
    parser.add_argument("--origin", choices=(*EXPORTERS, "hub"), default="dynamo", help="of the ONNX files")
    parser.add_argument("--random-weights", action="store_true", help="download nothing")
    parser.add_argument("--no-openvino", action="store_true", help="where it is not installed")
    parser.add_argument("--json", type=Path, help="a file for the times, which chart.py draws")
    add_timing_arguments(parser, seconds=2, rounds=5)
    arguments = parser.parse_args()
    cases = [Case.named(text) for name in arguments.cases for text in SUITES.get(name, [name])]
    for case in cases:
        onnx_file(case.model, arguments.origin, random_weights=arguments.random_weights)

    print(f"Median ms, {arguments.precision}, {arguments.threads} threads. Errors are relative L2 against f32.\n")
    table = Table("case", "error", "peer's", "compile s", "Ferrule", "ONNX Runtime", "OpenVINO", "speed-up")
    results, failed = {}, []
    for case in cases:
        try:
            results[case.label] = compare(case, arguments, table)
        except (ferrule.Error, ValueError) as error:
            failed.append(f"{case.label}: {error}")
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=1))
    if failed:
        sys.exit("\n".join(failed))
    print(f"\nGeometric mean over the faster peer: {statistics.geometric_mean(map(speed_up, results.values())):.2f}x")


if __name__ == "__main__":
    main()
