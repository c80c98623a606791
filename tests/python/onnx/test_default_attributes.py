"""Attributes with their default values change nothing. `assert_matches_onnx_runtime` checks further ops for it."""

import collections
import copy

import numpy as np
import onnx
import pytest
from onnx import helper
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

from defaults import DEFAULTS, imported, with_defaults
from node_cases import load_cases
from small_models import Weight, floats, single
from support import normal

SCHEMAS = [*get_all_operator_schema(), *onnx.defs.get_all_schemas_with_history()]
MOST_INPUTS = {(schema.name, schema.since_version): schema.max_input for schema in SCHEMAS if not schema.domain}


def test_standard_ops_at_every_opset():
    tried, compared, differing = collections.Counter(), set(), {}
    for case in load_cases():
        if len(case.model.graph.node) != 1:
            continue
        model = copy.deepcopy(case.model)
        (node,) = model.graph.node
        form = node.op_type, len(node.input), len(node.output), *(str(each)[:60] for each in node.attribute)
        tried[form] += 1
        if node.domain or tried[form] > 1:
            continue
        for opset, defaults in DEFAULTS["", node.op_type].items():
            del model.opset_import[:]
            model.opset_import.append(helper.make_opsetid("", max(opset, 7)))
            is_replaced = any(opset < later <= 7 for later in DEFAULTS["", node.op_type])
            is_valid = len(node.input) <= MOST_INPUTS[node.op_type, opset]
            if defaults and is_valid and not is_replaced and isinstance(plain := imported(model), str):
                if (filled := imported(with_defaults(model))) != plain:
                    differing[node.op_type, opset] = filled
                compared.add(node.op_type)
    assert not differing
    assert len(compared) > 80


def codes(*shape):
    return np.ones(shape, np.uint8)


X, ROW, SCALE, ZERO = normal(1, 2, 16), normal(16), floats(0.5), np.uint8(1)
CODED = codes(2, 16, 2), SCALE, ZERO
# The least that each op needs, where it has an attribute with a default.
OTHER_OPS = {
    "SimplifiedLayerNormalization": ([X, ROW], {}),
    "com.microsoft::Attention": ([X, normal(16, 48), normal(48)], {"num_heads": 2}),
    "com.microsoft::EmbedLayerNormalization": ([np.int32([[0]]), None, X[0], X[0], None, ROW, ROW], {}),
    "com.microsoft::FusedMatMul": ([X, normal(16, 2)], {}),
    "com.microsoft::GroupQueryAttention": (
        [X, X, X, None, None, np.int32([1]), Weight(np.int32(2))],
        {"num_heads": 2, "kv_num_heads": 2},
    ),
    "com.microsoft::MatMulBnb4": ([X, codes(16), ROW[:2]], {"K": 16, "N": 2, "block_size": 16, "quant_type": 1}),
    "com.microsoft::MatMulNBits": ([X, codes(2, 1, 8), ROW[:2]], {"K": 16, "N": 2, "block_size": 16}),
    "com.microsoft::MultiHeadAttention": ([X, X, X], {"num_heads": 2}),
    "com.microsoft::QGemm": ([codes(2, 2), SCALE, ZERO] * 2, {}),
    "com.microsoft::QLinearGlobalAveragePool": ([*CODED, SCALE, ZERO], {}),
    "com.microsoft::QLinearLeakyRelu": ([*CODED, SCALE, ZERO], {}),
    "com.microsoft::QuickGelu": ([X], {}),
    "com.microsoft::SkipLayerNormalization": ([X, X, ROW], {}),
    "com.microsoft::SkipSimplifiedLayerNormalization": ([X, X, ROW], {}),
}


@pytest.mark.parametrize("op", OTHER_OPS)
def test_onnx_runtimes_ops(op):
    operands, attributes = OTHER_OPS[op]
    model, _ = single(op, *operands, **attributes)
    (node,) = model.graph.node
    defaults = DEFAULTS[node.domain, node.op_type][1]
    assert defaults
    assert imported(with_defaults(model)) == imported(model)
