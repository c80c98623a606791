"""Models of one node, and models in ONNX's text form."""

import numpy as np
import onnx.parser
from onnx import helper

import ferrule
from defaults import imported, with_defaults
from support import assert_close, onnx_model, reference, tensor

OTHER_DOMAINS = {"ai.onnx.ml": 4, "com.microsoft": 1}


def parse(text, opset=21):
    more = "".join(f', "{domain}": {version}' for domain, version in OTHER_DOMAINS.items() if domain in text)
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "local": 1{more}]>\n{text}')


def floats(values):
    return np.array(values, np.float32)


class Weight:
    """Marks an operand as an initializer."""

    def __init__(self, array):
        self.array = np.asarray(array)


def single(op, *operands, opset=21, outputs=1, **attributes):
    """A model of the op "Name" or "domain::Name", and its feeds. An operand that is None is left out."""
    domain, _, op_type = op.rpartition("::")
    named = {f"x{i}": operand for i, operand in enumerate(operands)}
    weights = {name: x.array for name, x in named.items() if isinstance(x, Weight)}
    feeds = {name: np.asarray(x) for name, x in named.items() if x is not None and name not in weights}
    results = [f"y{i}" for i in range(outputs)]
    inputs = ["" if x is None else name for name, x in named.items()]
    node = helper.make_node(op_type, inputs, results, "the_node", domain=domain, **attributes)
    declared = [tensor(name, array.shape, array.dtype) for name, array in feeds.items()]
    return onnx_model([node], declared, list(map(helper.make_empty_tensor_value_info, results)), weights, opset), feeds


def run(op, *operands, device="cpu", **settings):
    """The first output."""
    model, feeds = single(op, *operands, **settings)
    return ferrule.compile(model, device=device).run(feeds)["y0"]


def assert_matches_onnx_runtime(model, *runs, tolerance=1e-5, **options):
    compiled = ferrule.compile(model, **options)
    if any(node.domain for node in model.graph.node):
        assert str(imported(with_defaults(model))) == str(imported(model))
    for feeds in runs:
        assert_close(compiled.run(feeds), reference(model, feeds), tolerance)
    return compiled
