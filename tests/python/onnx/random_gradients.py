"""Checks a model's gradient, in f32, against finite differences of `onnx.reference` in f64."""

import warnings

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper
from onnx.reference import ReferenceEvaluator

import ferrule
from gradient_cases import widen

STEP = 1e-5
TOLERANCE = 3e-4
# These read settings, such as scales, from their later inputs.
HAS_SETTINGS = {"Resize", "QuantizeLinear"}


class NoDerivativeError(Exception):
    """The model has none at this point, or the reference cannot measure it."""


def weights_of(model):
    settings = {name for node in model.graph.node if node.op_type in HAS_SETTINGS for name in node.input[1:]}
    read = {name for node in model.graph.node for name in node.input} - settings
    return {
        tensor.name: numpy_helper.to_array(tensor)
        for tensor in model.graph.initializer
        if tensor.name in read and tensor.data_type == TensorProto.FLOAT and np.prod(tensor.dims) > 1
    }


def in_f64(model):
    """A function from feeds to outputs. Feeds may replace initializers."""
    wide = onnx.ModelProto()
    wide.CopyFrom(model)
    widen(wide.graph)
    evaluator = ReferenceEvaluator(wide)

    def run(feeds):
        widened = {name: x.astype(np.float64) if x.dtype == np.float32 else x for name, x in feeds.items()}
        try:
            with warnings.catch_warnings(action="ignore"):
                return dict(zip(evaluator.output_names, map(np.asarray, evaluator.run(None, widened)), strict=True))
        except Exception as error:
            raise NoDerivativeError from error

    return run


def gradient_error(model, feeds, outputs, seed, options):
    """Of the derivative along one random direction, as a share of what is allowed."""
    random = np.random.default_rng(seed)
    # The numbers are all quarters, and so lie on every kink.
    feeds = {
        name: np.asarray(x + random.uniform(0.01, 0.1, x.shape), x.dtype) if x.dtype.kind == "f" else x
        for name, x in feeds.items()
    }
    sources = {name: x for name, x in feeds.items() if x.dtype.kind == "f"} | weights_of(model)
    if not sources or not outputs:
        raise NoDerivativeError
    tangents = {name: random.standard_normal(x.shape) for name, x in sources.items()}
    reference = in_f64(model)
    behind, here, ahead = (
        reference(feeds | {name: np.asarray(x + step * tangents[name]) for name, x in sources.items()})
        for step in (-STEP, 0, STEP)
    )
    if any(len({each[name].shape for each in (behind, here, ahead)}) > 1 for name in outputs):
        raise NoDerivativeError
    cotangents = {name: random.standard_normal(here[name].shape).astype(dtype) for name, dtype in outputs.items()}
    left, right = (
        np.concatenate([(cotangents[name] * (end[name] - start[name]) / STEP).ravel() for name in outputs])
        for start, end in ((behind, here), (here, ahead))
    )
    allowed = TOLERANCE * (1 + np.linalg.norm(left))
    if not np.abs(left - right).sum() < 10 * allowed or not abs(left.sum() - right.sum()) < allowed:
        raise NoDerivativeError

    compiled = ferrule.compile(ferrule.grad(model, list(sources), of=list(outputs), cotangents=True), **options)
    pulled = compiled.run(feeds | {f"cotangent_{name}": array for name, array in cotangents.items()})
    along = sum((pulled[f"grad_{name}"] * tangent).sum() for name, tangent in tangents.items())
    return abs(along - (left.sum() + right.sum()) / 2) / allowed
