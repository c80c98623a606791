"""Times Ferrule beside ONNX Runtime, and optionally OpenVINO, on the CPU in f32. Checks the outputs first."""

from __future__ import annotations

import argparse
import functools
import statistics
import sys
import time
from pathlib import Path

import ferrule
from measure import TOLERANCES, Engine, Table, onnx_runtime, relative_l2, time_calls
from models import Feeds, Model, add_selection_arguments, selected_files

# An engine's threads spin for a while after its last run, and would slow the next engine's first runs.
SETTLING_SECONDS = 0.1


def open_vino(model: Model, path: Path, threads: int, feeds: Feeds) -> Engine:
    # Importing the package would also start its model converter, which reports usage over the network.
    sys.modules.setdefault("openvino.tools.ovc", None)  # type: ignore[arg-type]
    import openvino

    core = openvino.Core()
    network = core.read_model(path)
    network.reshape({name: list(array.shape) for name, array in feeds.items()})  # It is fastest with fixed sizes.
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    request = core.compile_model(network, "CPU", settings).create_infer_request()
    return lambda feeds: request.infer(feeds)[model.output]


def take_turns(engines: list[Engine], feeds: Feeds, rounds: int, seconds: float) -> list[list[float]]:
    """Each engine's times. Turns spread the machine's changes of speed over all of them."""
    times: list[list[float]] = [[] for _ in engines]
    for _ in range(rounds):
        for engine, samples in zip(engines, times, strict=True):
            time.sleep(SETTLING_SECONDS)
            samples += time_calls(functools.partial(engine, feeds), seconds / rounds)
    return times


def compare(model: Model, path: Path, arguments: argparse.Namespace, table: Table) -> bool:
    """Adds a row to the table, and says whether the outputs match."""
    feeds = model.feeds(arguments.batch, arguments.length)
    compiled = ferrule.compile(path, device="cpu", precision="f32", threads=arguments.threads)
    engines = [lambda feeds: compiled.run(feeds)[model.output], onnx_runtime(model, path, arguments.threads)]
    if arguments.openvino:
        engines.append(open_vino(model, path, arguments.threads, feeds))
    error = relative_l2(engines[0](feeds), engines[1](feeds))

    times = take_turns(engines, feeds, arguments.rounds, arguments.seconds)
    medians = [statistics.median(samples) for samples in times]
    cells = (f"{median:.2f} ({min(samples):.2f})" for median, samples in zip(medians, times, strict=True))
    table.row(path.stem, f"{error:.1e}", len(compiled.report.kernels), *cells, f"{medians[1] / medians[0]:.2f}x")
    return error <= TOLERANCES["f32"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add_selection_arguments(parser, origins=["dynamo"])
    parser.add_argument("--batch", type=int, default=1, help="samples in a run")
    parser.add_argument("--length", type=int, default=128, help="tokens, for text models")
    parser.add_argument("--threads", type=int, default=2, help="for every engine")
    parser.add_argument("--seconds", type=float, default=3, help="for each engine and model")
    parser.add_argument("--rounds", type=int, default=5, help="turns that each engine gets")
    parser.add_argument("--openvino", action="store_true", help="also time OpenVINO")
    arguments = parser.parse_args()
    files = list(selected_files(arguments))

    print(f"Median (best) ms: f32, {arguments.threads} threads, batch {arguments.batch}, {arguments.length} tokens\n")
    names = ["Ferrule", "ONNX Runtime", *(["OpenVINO"] if arguments.openvino else [])]
    table = Table("model", "rel. L2", "kernels", *(name.rjust(17) for name in names), "speed-up over ORT")
    failed = []
    for model, path in files:
        try:
            if not compare(model, path, arguments, table):
                failed.append(f"{path.stem}: the outputs differ from ONNX Runtime's")
        except ferrule.Error as error:
            failed.append(f"{path.stem}: {error}")
    if failed:
        sys.exit("\n".join(failed))


if __name__ == "__main__":
    main()
