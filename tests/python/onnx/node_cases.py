"""Runs the node cases of `onnx.backend.test` through compiled code, and prints how many pass."""

import argparse
import collections
import functools
import json
import re
import sys
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper
from onnx.backend.test.loader import DATA_DIR, load_model_tests
from onnx.reference import ReferenceEvaluator

import ferrule
from ops_page import listed_refusals
from workers import print_failures, run_isolated

# These expect the numbers of NumPy's generator. test_random.py checks their distributions instead.
NUMPY_STREAM = re.compile(r"test_(bernoulli.*|training_dropout(_default)?(_mask)?)")


def in_onnx_runtime(model, inputs):
    onnxruntime.set_default_logger_severity(3)
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    return session.run(None, {info.name: x for info, x in zip(model.graph.input, inputs, strict=True)})


def in_double_precision(model, inputs):
    """`onnx.reference` computes in the types that it is fed."""
    wide = [x.astype(np.float64) if x.dtype.kind == "f" else x for x in inputs]
    results = ReferenceEvaluator(model).run(
        None, {info.name: x for info, x in zip(model.graph.input, wide, strict=True)}
    )
    return [y.astype(inputs[0].dtype) for y in results]


# Where a case's stored result does not follow from its model, another reference judges, at the same tolerance.
DISPUTED = {
    # It counts the overhang of `ceil_mode` as padding, which ONNX Runtime and PyTorch do not.
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": in_onnx_runtime,
    # Adding 1 rounds the stored result away, in `onnx.reference` too. The cases that are not expanded pass.
    "test_logsoftmax_small_log_probability_float(32|64)_.*_expanded(_ver18)?": in_onnx_runtime,
    # The stored result has rounding errors that are larger than the tolerance.
    "test_dft_inverse(_opset19)?": in_double_precision,
    # It rounds to f16 after every node, and fused code does not.
    "test_attention_4d_causal_fp16_expanded": in_onnx_runtime,
}


def load_cases(kind="node", folder=DATA_DIR):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return load_model_tests(str(folder), kind)


def as_value(value):
    """A sequence is a list, and an empty optional is None."""
    if value is None or isinstance(value, list):
        return value and [as_value(each) for each in value]
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def data_sets(case):
    """Older releases of onnx keep their cases in files."""
    if case.data_sets is not None:
        return case.data_sets
    return [
        [[onnx.load_tensor(file) for file in sorted(folder.glob(f"{role}_*.pb"))] for role in ("input", "output")]
        for folder in Path(case.model_dir).glob("test_data_set*")
    ]


def compare(actual, expected, case):
    """The tolerances are those of ONNX's own runner."""
    if not isinstance(expected, np.ndarray):
        assert type(actual) is type(expected), f"got {type(actual).__name__}"
        assert len(actual or ()) == len(expected or ()), f"got {len(actual)} elements"
        for pair in zip(actual or (), expected or (), strict=True):
            compare(*pair, case)
        return
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), f"got {actual.dtype}{actual.shape}"
    if expected.dtype.kind in "biuO":
        np.testing.assert_array_equal(actual, expected)
        return
    rtol = max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol
    if expected.dtype.kind != "f" or expected.dtype.itemsize == 1:
        actual, expected = actual.astype(np.float32), expected.astype(np.float32)
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=case.atol)


def check(case, device):
    source = case.model or onnx.load(Path(case.model_dir) / "model.onnx")
    judge = next((judge for names, judge in DISPUTED.items() if re.fullmatch(names, case.name)), None)
    try:
        model = ferrule.compile(source, device=device, threads=1)
        for given, outputs in data_sets(case):
            inputs = list(map(as_value, given))
            results = model(*inputs)
            if NUMPY_STREAM.fullmatch(case.name):
                return "random", ""
            for actual, expected in zip(results.values(), judge(source, inputs) if judge else outputs, strict=True):
                compare(actual, as_value(expected), case)
    except ferrule.ModelError as error:
        is_listed = any(re.fullmatch(names, case.name) and reason in str(error) for names, reason in listed_refusals())
        return ("refused" if is_listed else "unlisted"), str(error)
    except (ferrule.Error, AssertionError) as error:
        return "wrong", str(error)
    return ("disputed" if judge else "passed"), ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--only", default="", help="a pattern of case names")
    parser.add_argument("--json", type=Path, help="a file for every case's status")
    parser.add_argument("--kind", default="node", help="or simple, or before onnx 1.24 pytorch-converted and -operator")
    parser.add_argument("--data", default=DATA_DIR, help="the folder backend/test/data of another release of onnx")
    arguments = parser.parse_args()
    cases = [case for case in load_cases(arguments.kind, arguments.data) if re.search(arguments.only, case.name)]
    runs = run_isolated(functools.partial(check, device=arguments.device), cases, arguments.jobs)
    results = {case.name: result for case, result in runs}
    if arguments.json:
        arguments.json.write_text(json.dumps(results))
    counts = collections.Counter(status for status, _ in results.values())
    failures = {name: result for name, result in results.items() if result[0] in ("wrong", "crashed", "unlisted")}
    print_failures(failures)
    share = counts["passed"] / max(len(cases), 1)
    print(f"onnx {onnx.__version__} on {arguments.device}: {share:.1%} of {len(cases)} pass; {dict(counts)}")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
