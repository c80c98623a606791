"""ONNX Runtime writes out every attribute that has a default, so such a value is never a reason to refuse a node."""

import collections
import copy
import re

import onnx
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

import ferrule


def defaults_by_op():
    """For each op and each opset in which it changed, the attributes that onnx or ONNX Runtime gives a default."""
    defaults = collections.defaultdict(dict)
    for schema in get_all_operator_schema():
        parsed = [onnx.AttributeProto.FromString(each._default_value) for each in schema.attributes.values()]
        defaults[schema.domain, schema.name][schema.since_version] = [each for each in parsed if each.type]
    for schema in onnx.defs.get_all_schemas_with_history():
        values = [each.default_value for each in schema.attributes.values() if each.default_value.type]
        known = defaults[schema.domain, schema.name].get(schema.since_version, [])
        defaults[schema.domain, schema.name][schema.since_version] = values + known
    return defaults


DEFAULTS = defaults_by_op()


def with_defaults(model):
    model = copy.deepcopy(model)
    opsets = {entry.domain: entry.version for entry in model.opset_import}
    for node in model.graph.node:
        versions = DEFAULTS[node.domain, node.op_type]
        given = {attribute.name for attribute in node.attribute}
        for default in versions.get(max((each for each in versions if each <= opsets[node.domain]), default=0), []):
            if default.name not in given:
                node.attribute.append(default)
                given.add(default.name)
    return model


def imported(model):
    """The graph as text, or the error. A default that is written out is a float, so numbers are cut to its digits."""
    try:
        return re.sub(
            r"\d+(\.\d+)?e-\d+|\d+\.\d+", lambda number: f"{float(number[0]):.6g}", ferrule._inspect(model, "hir")
        )
    except ferrule.ModelError as error:
        return error
