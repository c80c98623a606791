"""Times one iteration of ONNX loops with tiny bodies, beside ONNX Runtime on the CPU. The count is an input."""

from __future__ import annotations

import argparse
import functools
import statistics

import numpy as np
import onnx.parser
import onnxruntime

import ferrule
from measure import Table, relative_l2, time_calls

WIDTH = 16
LOOP = """<ir_version: 10, opset_import: ["": 21]>
g (float[1, {width}] start, float[steps, 1, {width}] x, int64 trips) => (y)
  <float half = {{0.5}}, float limit = {{1e9}}> {{
    always = Constant<value = bool {{1}}>()
    {results} = Loop(trips, always, start)
        <body = each (int64 i, bool go, float[1, {width}] before) => (again, {given}) {{ {body} }}>
}}"""
FOR = "again = Identity(go) "
# Each is a body, and whether it collects.
BODIES = {
    "update": (FOR + "scaled = Mul(before, half) after = Add(scaled, start)", False),
    "running sum": (FOR + "row = Gather(x, i) after = Add(before, row)", True),
    "recurrent cell": (
        FOR + "row = Gather(x, i) mixed = MatMul(before, w) sum = Add(mixed, row) after = Tanh(sum)",
        True,
    ),
    "while": ("after = Add(before, half) most = ReduceMax<keepdims = 0>(after) again = Less(most, limit)", False),
}


def model_of(body: str, collects: bool) -> bytes:
    results, given = ("last, y", "after, shown") if collects else ("y", "after")
    body += " shown = Identity(after)" * collects
    model = onnx.parser.parse_model(LOOP.format(width=WIDTH, results=results, given=given, body=body))
    weights = np.random.default_rng(1).standard_normal((WIDTH, WIDTH), np.float32) / WIDTH
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    return bytes(model.SerializeToString())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--trips", type=int, nargs="+", default=[100, 10_000], help="iterations of a run")
    arguments = parser.parse_args()
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, 3
    random = np.random.default_rng(0)

    table = Table("us an iteration", "trips", "Ferrule", "ONNX Runtime")
    for name, (body, collects) in BODIES.items():
        source = model_of(body, collects)
        model = ferrule.compile(source, device=arguments.device, threads=1)
        peer = onnxruntime.InferenceSession(source, settings, providers=["CPUExecutionProvider"])
        for trips in arguments.trips:
            start, x = (random.standard_normal(shape, np.float32) for shape in ((1, WIDTH), (trips, 1, WIDTH)))
            feeds = {"start": start, "x": x, "trips": np.array(trips)}
            if (error := relative_l2(model.run(feeds)["y"], peer.run(None, feeds)[0])) > 1e-5:
                raise ValueError(f"{name} differs from ONNX Runtime by {error:.1e}")
            calls = functools.partial(model.run, feeds), functools.partial(peer.run, None, feeds)
            times = (statistics.median(time_calls(call, 0.2, warmup=2)) for call in calls)
            table.row(name, trips, *(f"{1e3 * time / trips:.3f}" for time in times))


if __name__ == "__main__":
    main()
