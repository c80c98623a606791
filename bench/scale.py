"""Measures memory on a very large model, compile time on very long ones, and how soon absurd ones are refused."""

from __future__ import annotations

import argparse
import re
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
from onnx import TensorProto, helper, numpy_helper

import ferrule
from measure import TOLERANCES, relative_l2


def chain(nodes: list[onnx.NodeProto], weights: list[TensorProto], width: int) -> onnx.ModelProto:
    """From "x"[batch, width] to the last node's output."""
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", width])
    y = helper.make_empty_tensor_value_info(nodes[-1].output[0])
    return helper.make_model(
        helper.make_graph(nodes, "chain", [x], [y], weights), opset_imports=[helper.make_opsetid("", 21)]
    )


def resident_gigabytes(field: str) -> float:
    """Pages of mapped files count too."""
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e9


def weights(gigabytes: float) -> bool:
    width = 4096
    random = np.random.default_rng(0)
    matrix = random.standard_normal((width, width), dtype=np.float32) / width**0.5
    expected = x = random.standard_normal((2, width), dtype=np.float32)
    nodes: list[onnx.NodeProto] = []
    tensors = []
    with tempfile.TemporaryDirectory() as folder:
        with (Path(folder) / "weights.bin").open("wb") as file:
            while file.tell() < gigabytes * 1e9:
                layer = len(nodes)
                tensor = TensorProto(name=f"w{layer}", data_type=TensorProto.FLOAT, dims=matrix.shape)
                tensor.data_location = TensorProto.EXTERNAL
                tensor.external_data.add(key="location", value="weights.bin")
                tensor.external_data.add(key="offset", value=str(file.tell()))
                tensors.append(tensor)
                nodes.append(
                    helper.make_node("MatMul", [f"y{layer - 1}" if layer else "x", tensor.name], [f"y{layer}"])
                )
                matrix = np.roll(matrix, 1, axis=0)
                matrix.tofile(file)
                expected = expected @ matrix
            size = file.tell() / 1e9
        path = Path(folder) / "model.onnx"
        path.write_bytes(chain(nodes, tensors, width).SerializeToString())
        model = ferrule.compile(path, cache_dir="")
        (y,) = model(x).values()
    error, peak = relative_l2(y, expected), resident_gigabytes("VmHWM")
    print(
        f"{size:.2f} GB of weights: compiled in {model.report.compile_seconds:.1f} s, {peak:.2f} GB resident at the "
        f"peak and {resident_gigabytes('VmRSS'):.2f} GB after a run, relative L2 error {error:.1e}"
    )
    return error <= TOLERANCES["f32"] and peak < 1.1 * size + 0.6


def long_model(count: int) -> onnx.ModelProto:
    """Residual blocks of ten nodes, each with its own weights and a computed shape."""
    width = 16
    random = np.random.default_rng(0)
    nodes: list[onnx.NodeProto] = []
    tensors: list[TensorProto] = []

    def add(op: str, *inputs: str) -> str:
        nodes.append(helper.make_node(op, inputs, [f"y{len(nodes)}"]))
        return str(nodes[-1].output[0])

    def weight(*shape: int) -> str:
        tensors.append(numpy_helper.from_array(random.standard_normal(shape, np.float32) / 4, f"w{len(tensors)}"))
        return tensors[-1].name

    x = "x"
    while len(nodes) < count:
        hidden = add("Relu", add("Add", add("MatMul", x, weight(width, width)), weight(width)))
        mixed = add("Mul", add("Softmax", add("MatMul", hidden, weight(width, width))), weight(width))
        x = add("LayerNormalization", add("Add", x, add("Reshape", mixed, add("Shape", x))), weight(width))
    return chain(nodes, tensors, width)


def nodes(count: int) -> bool:
    seconds = []
    for size in (count // 10, count):
        content = long_model(size).SerializeToString()
        start = time.process_time()
        model = ferrule.compile(content, cache_dir="")
        seconds.append(time.process_time() - start)
        print(f"{size} nodes: {seconds[-1]:.2f} s of processor time for {len(model.report.kernels)} kernels")
    print(f"ten times the nodes take {seconds[1] / seconds[0]:.1f} times as long")
    return seconds[1] < 15 * seconds[0]


def parse(text: str) -> onnx.ModelProto:
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21, "local": 1]>\n{text}')


def calls(depth: int, times: int) -> onnx.ModelProto:
    """Each function calls the next one `times` times."""
    text = "g (float[2] x0) => (x1) { x1 = local.F0(x0) }"
    for level in range(depth):
        op = f"local.F{level + 1}" if level + 1 < depth else "Neg"
        body = " ".join(f"x{i + 1} = {op}(x{i})" for i in range(times))
        text += f'\n<domain: "local", opset_import: ["": 21, "local": 1]> F{level} (x0) => (x{times}) {{ {body} }}'
    return parse(text)


def absurd_models() -> Iterator[tuple[str, onnx.ModelProto]]:
    cycle = long_model(50_000)
    cycle.graph.node[0].input[0] = cycle.graph.node[-1].output[0]
    yield "a cycle of 50,000 nodes", cycle
    recursive = calls(1, 1)
    recursive.functions[0].node[0].CopyFrom(recursive.graph.node[0])
    yield "a function that calls itself", recursive
    yield "functions nested 1,000 deep", calls(1000, 1)
    yield "functions that expand to 2^30 nodes", calls(30, 2)
    yield "an input of 2^80 elements", parse(f"g (float[{2**40}, {2**40}] x) => (y) {{ y = Neg(x) }}")
    yield "a constant of 2^60 elements", parse(f"g () => (y) <int64[1] n = {{{2**60}}}> {{ y = ConstantOfShape(n) }}")


def refusals() -> bool:
    are_prompt = True
    for name, model in absurd_models():
        content = model.SerializeToString()
        start = time.process_time()
        try:
            ferrule.compile(content)
            reason, are_prompt = "NOT REFUSED", False
        except ferrule.ModelError as error:
            reason = str(error).splitlines()[-1].strip()
        seconds = time.process_time() - start
        print(f"{name}: {seconds:.3f} s of processor time, {reason}")
        are_prompt &= seconds < 1
    return are_prompt


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("weights", "nodes", "refusals"))
    parser.add_argument("--gigabytes", type=float, default=5, help="written to the temporary folder")
    parser.add_argument("--nodes", type=int, default=50_000)
    arguments = parser.parse_args()
    # The peak of memory is the whole process's, so the weights come first.
    checks = {
        "weights": lambda: weights(arguments.gigabytes),
        "nodes": lambda: nodes(arguments.nodes),
        "refusals": refusals,
    }
    if failed := [name for name, check in checks.items() if arguments.only in (None, name) and not check()]:
        sys.exit(f"out of bounds: {', '.join(failed)}")


if __name__ == "__main__":
    main()
