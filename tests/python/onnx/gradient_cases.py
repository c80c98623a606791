"""Checks `grad`, `jvp` and `vmap` on ONNX's node cases, in f64, against finite differences and a loop."""

import argparse
import collections
import functools
import re
import sys

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

import ferrule
from node_cases import as_value, data_sets, load_cases
from workers import print_failures, run_isolated

STEP = 1e-6
HALVES = {TensorProto.FLOAT16, TensorProto.BFLOAT16}
# These round to a narrower type or draw numbers, so differences mean nothing.
NOT_SMOOTH = re.compile(r"test_(cast|bitcast|bernoulli|training_dropout|(dynamic|de)?quantize|range).*")
# The inputs of these ops, from this position on, are settings.
SETTINGS = {"Dropout": 1, "Resize": 1, "Upsample": 1, "OneHot": 0}


def widen_tensor(tensor):
    if tensor.data_type == TensorProto.FLOAT:
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float64), tensor.name))


def widen(graph):
    for info in (*graph.input, *graph.output, *graph.value_info):
        if info.type.tensor_type.elem_type == TensorProto.FLOAT:
            info.type.tensor_type.elem_type = TensorProto.DOUBLE
    for tensor in graph.initializer:
        widen_tensor(tensor)
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.HasField("g"):
            widen(attribute.g)
        if attribute.HasField("t"):
            widen_tensor(attribute.t)
        if attribute.name in ("to", "stash_type", "softmax_precision") and attribute.i == TensorProto.FLOAT:
            attribute.i = TensorProto.DOUBLE


def in_f64(case):
    """The model, with all but its real inputs as initializers, and values for those, nudged off any kink."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    random = np.random.default_rng(0)
    first_setting = SETTINGS.get(model.graph.node[0].op_type, len(model.graph.input))
    feeds, real = {}, []
    for position, (info, given) in enumerate(zip(model.graph.input, data_sets(case)[0][0], strict=True)):
        array = as_value(given)
        if array.dtype in (np.float32, np.float64) and position < first_setting:
            feeds[info.name] = np.asarray(array + random.uniform(1e-3, 2e-3, array.shape))
            real.append(info)
        else:
            model.graph.initializer.append(numpy_helper.from_array(array, info.name))
    model.graph.ClearField("input")
    model.graph.input.extend(real)
    widen(model.graph)
    return model, feeds


def check_derivatives(model, forward, feeds, outputs, compile_graph):
    random = np.random.default_rng(1)
    tangents = {name: random.standard_normal(x.shape) for name, x in feeds.items()}
    ahead, behind = (
        forward({name: np.asarray(x + sign * tangents[name]) for name, x in feeds.items()}) for sign in (STEP, -STEP)
    )
    slopes = {name: (ahead[name] - behind[name]) / (2 * STEP) for name in outputs}
    pushed = compile_graph(ferrule.jvp(model, list(feeds)))(
        feeds | {f"tangent_{name}": t for name, t in tangents.items()}
    )
    for name, slope in slopes.items():
        np.testing.assert_allclose(
            pushed[f"tangent_{name}"], slope, rtol=1e-4, atol=1e-5 * (1 + abs(slope).max()), err_msg="jvp"
        )
    cotangents = {f"cotangent_{name}": random.standard_normal(y.shape) for name, y in outputs.items()}
    pulled = compile_graph(ferrule.grad(model, list(feeds), of=list(outputs), cotangents=True))(feeds | cotangents)
    terms = np.concatenate([(cotangents[f"cotangent_{name}"] * slope).ravel() for name, slope in slopes.items()])
    along = sum((pulled[f"grad_{name}"] * tangent).sum() for name, tangent in tangents.items())
    np.testing.assert_allclose(along, terms.sum(), atol=1e-5 * (1 + np.linalg.norm(terms)), err_msg="grad")


def check_mapping(model, forward, feeds, compile_graph):
    """Only the first input is mapped, so that operands with and without the axis meet."""
    name = next(iter(feeds))
    samples = [feeds[name], np.asarray(feeds[name] * 0.9)]
    mapped = compile_graph(ferrule.vmap(model, name))(feeds | {name: np.stack(samples)})
    for position, sample in enumerate(samples):
        for output, expected in forward(feeds | {name: sample}).items():
            np.testing.assert_allclose(mapped[output][position], expected, rtol=1e-9, atol=1e-12, err_msg="vmap")


def check(case, device):
    def compile_graph(source):
        return ferrule.compile(source, device=device, threads=1).run

    try:
        model, feeds = in_f64(case)
        forward = compile_graph(model)
        outputs = {name: y for name, y in forward(feeds).items() if y.dtype == np.float64 and y.size > 0}
    except (ferrule.Error, ValueError, TypeError, AttributeError) as error:
        return "not in f64", str(error)
    if not feeds or not outputs or not all(np.isfinite(y).all() for y in outputs.values()):
        return "no derivative", ""
    try:
        check_derivatives(model, forward, feeds, outputs, compile_graph)
        check_mapping(model, forward, feeds, compile_graph)
    except ferrule.ModelError as error:
        return ("passed without vmap" if "vmap cannot" in str(error) else "refused"), str(error)
    except (ferrule.Error, AssertionError) as error:
        return "wrong", str(error)
    return "passed", ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--only", default="", help="a pattern of case names")
    parser.add_argument("--each", type=int, help="how many cases of each op")
    arguments = parser.parse_args()
    by_op = collections.defaultdict(list)
    for case in load_cases():
        types = {info.type.tensor_type.elem_type for info in case.model.graph.input}
        is_wanted = (
            re.search(arguments.only, case.name) and "expanded" not in case.name and not NOT_SMOOTH.match(case.name)
        )
        if is_wanted and types & {TensorProto.FLOAT, TensorProto.DOUBLE} and not types & HALVES:
            by_op[case.model.graph.node[-1].op_type].append(case)
    cases = [case for group in by_op.values() for case in group[: arguments.each]]
    runs = run_isolated(functools.partial(check, device=arguments.device), cases, arguments.jobs)
    results = {case.name: result for case, result in runs}
    failures = {name: result for name, result in results.items() if result[0] in ("wrong", "crashed", "refused")}
    print_failures(failures)
    checked = {
        op
        for op, group in by_op.items()
        if any(results.get(case.name, ("",))[0].startswith("passed") for case in group)
    }
    print(f"{len(checked)} ops checked; {dict(collections.Counter(status for status, _ in results.values()))}")
    print("not checked:", *sorted(set(by_op) - checked))
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
